"""Translate between torch 2.3's keywords for inductor's `inner_compile` and this torch's."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from ..._base.code import Code
from ..graphs import output_node, outputs_of
from ..release import RELEASE

# The keywords that 2.3 passed and that this torch still knows.
_KEPT = (
    "cudagraphs",
    "graph_id",
    "is_inference",
    "is_backward",
    "layout_opt",
    "boxed_forward_device_index",
)
# What this torch has passed to the `inner_compile` that is running.
_given = contextvars.ContextVar[Mapping[str, Any]]("compat inner_compile")


def with_old_keywords(inner_compile: Code) -> Code:
    """Return a function that takes this torch's keywords, and passes 2.3's to `inner_compile`."""
    if RELEASE.is_reference:
        return inner_compile

    def call(gm: fx.GraphModule, example_inputs: Sequence[object], **given: Any) -> object:
        keywords = {name: given[name] for name in _KEPT if name in given}
        keywords["num_fixed"] = _count_leading(given.get("static_input_idxs") or ())
        if not given.get("is_backward"):
            keywords["user_visible_outputs"] = frozenset(_visible_outputs(gm, given))
        token = _given.set(given)
        try:
            return inner_compile(gm, example_inputs, **keywords)
        finally:
            _given.reset(token)

    return call


def as_new_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return this torch's keywords for a call of `compile_fx_inner` that has 2.3's."""
    if RELEASE.is_reference:
        return dict(keywords)
    given = _given.get({})
    renamed = dict(keywords)
    renamed.pop("user_visible_outputs", None)  # This torch reads them from the graph or `given`.
    if not renamed.get("aot_mode", True):
        del renamed["aot_mode"]
    count = renamed.pop("num_fixed", None)
    if count is not None and count != _count_leading(given.get("static_input_idxs") or ()):
        renamed["static_input_idxs"] = list(range(count))
    return {**given, **renamed}


def _count_leading(indices: Sequence[int]) -> int:
    """Return how many of the first inputs are among these."""
    static = set(indices)
    return next(count for count in range(len(static) + 1) if count not in static)


def _visible_outputs(gm: fx.GraphModule, given: Mapping[str, Any]) -> list[str]:
    if "user_visible_outputs" in given:
        return list(given["user_visible_outputs"] or ())
    outputs = outputs_of(gm.graph)
    meta = output_node(gm.graph).meta
    return [str(outputs[index]) for index in meta.get("user_visible_output_idxs", ())]
