"""Run the hooks that the trace did not see, by calling the user's layer in its copy's place."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from .._dynamo import modules
from .._dynamo.fakes import is_being_traced

# For the call under way: by the id of a layer's copy, what to call in its place.
_targets: contextvars.ContextVar[Mapping[int, Callable[..., Any]]]
_targets = contextvars.ContextVar("compat layers", default={})  # noqa: B039


def run_with_layers(
    run: Callable[[], object],
    copies: Iterable[tuple[int, nn.Module]],
    layers: Mapping[int, Callable[..., Any]],
) -> object:
    """Call `run`, and in it each of the `layers` where the copy with the same key is called."""
    targets = {}
    for key, layer_copy in copies:
        if key in layers:
            modules.intercept_calls(layer_copy, functools.partial(_redirect, layer_copy))
            targets[id(layer_copy)] = layers[key]
    token = _targets.set(targets)
    try:
        return run()
    finally:
        _targets.reset(token)


def run_noting_calls(
    run: Callable[[], object], copies: Sequence[tuple[int, nn.Module]], called: set[int]
) -> object:
    """Call `run`, and add to `called` the key of each layer copy that it calls."""
    noted: set[int] = set()

    def note(key: int, layer_copy: nn.Module, /, *args: object, **kwargs: object) -> object:
        noted.add(key)
        return modules.call_unintercepted(layer_copy, *args, **kwargs)

    try:
        return run_with_layers(run, copies, {c[0]: functools.partial(note, *c) for c in copies})
    finally:
        for _, layer_copy in copies:
            modules.intercept_calls(layer_copy, None)
        called |= noted


def _redirect(layer_copy: nn.Module, /, *args: object, **kwargs: object) -> object:
    """Call the copy's present target. A backend that traces at run time must not see a hook."""
    target = _targets.get().get(id(layer_copy))
    if target is None or is_being_traced():
        return modules.call_unintercepted(layer_copy, *args, **kwargs)
    return target(*args, **kwargs)
