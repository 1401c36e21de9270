"""Translate the graphs that `make_fx`, `aot_export_joint_simple` and `translate` return."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable

from torch import fx

from .._base.code import Code
from .._dynamo.aten import graphs as aten
from .._dynamo.release import RELEASE
from . import in_place, reporting
from .fallback import attempt_or_none
from .rewriting import Context
from .translator import Translator

_TASK = "translate an ATen graph"
_OUTCOME = "It keeps this torch's operators"


def trace(
    tracer: Callable[[Code, aten.Table | None], fx.GraphModule],
    function: Code,
    table: aten.Table | None,
    is_make_fx: bool = False,
) -> fx.GraphModule:
    """Trace the function once, and return its graph in 2.3's operators."""

    def prepare() -> tuple[Translator, Code]:
        translator = Translator(table, is_make_fx)
        return translator, translator.with_old_calls(function)

    prepared = None if RELEASE.is_reference else attempt_or_none(_TASK, _OUTCOME, prepare)
    if prepared is None:
        return tracer(function, table)
    translator, function = prepared
    with aten.dropping_foreign_guards():
        gm = tracer(function, translator.tracing_table)
        return (
            attempt_or_none(_TASK, _OUTCOME, functools.partial(_translated_copy, gm, translator))
            or gm
        )


def translated(gm: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a finished graph in 2.3's operators."""
    if RELEASE.is_reference:
        return gm
    return (
        attempt_or_none(_TASK, _OUTCOME, lambda: _translated_copy(gm, Translator(None), True)) or gm
    )


def _translated_copy(
    gm: fx.GraphModule, translator: Translator, removes_writes: bool = False
) -> fx.GraphModule:
    graph = copy.deepcopy(gm.graph)
    for node in list(graph.nodes):
        # An exported program checks the shapes of its inputs in this module, which 2.3 lacked.
        if node.op == "call_module" and node.target == "_guards_fn" and not node.users:
            graph.erase_node(node)
    result = fx.GraphModule(gm, graph)
    for name, part in list(result.named_children()):
        if isinstance(part, fx.GraphModule):  # A subgraph is edited too.
            setattr(result, name, _translated_copy(part, translator))
    result.meta.update(gm.meta)
    vars(result).update({key: vars(gm)[key] for key in vars(gm).keys() & {"shape_env"}})
    if removes_writes:
        in_place.remove_writes(result.graph, Context({}, {}))
    translator.rewrite_nodes(result, is_finished=True)
    reporting.announce_returned(result, translator)
    return result
