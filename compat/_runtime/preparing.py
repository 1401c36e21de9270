"""Analyse a graph of Dynamo's, plan the backend's graph, and build it."""

from __future__ import annotations

import dataclasses

from torch import fx

from .._base.problem import Problem, Reason
from .._dynamo.inputs import placeholders
from .._dynamo.release import RELEASE
from .._options import Options
from .._order.result import Analysis
from .._records import Input
from .._reports.describing import output_makers
from .._rewrite.layout import Layout
from .._rewrite.plan.plan import Plan, lost_rewrite, make_plan, with_pinned_outputs
from .._rewrite.rebuild import INPUT, Rebuilt, RewriteFailed, rebuild

_COMPILED_AUTOGRAD = Problem(
    Reason.COMPILED_AUTOGRAD,
    "compiled autograd fixes the order of its inputs, so its graph cannot be given torch 2.3's",
    "turn compiled autograd off",
)


def plan_and_build(
    analysis: Analysis, options: Options, is_compiled_autograd: bool
) -> tuple[Plan, Rebuilt]:
    """Return the plan for a graph, and the graph that the backend gets for the traced model."""
    gm = analysis.gm
    if is_compiled_autograd:
        keeps_order = RELEASE.is_reference or options.order == "native"
        problems = () if keeps_order else (_COMPILED_AUTOGRAD,)
        return Plan(_layout_as_given(gm), problems=problems), Rebuilt(gm)
    if analysis.walked is None and options.order == "2.3" and _is_restored(gm):
        return Plan(_layout_as_given(gm)), Rebuilt(gm)
    faults: dict[str, Problem] = {}
    while True:
        try:
            plan, rebuilt = _build(analysis, make_plan(analysis, options, faults))
        except RewriteFailed as failed:  # Plan again without that rewrite.
            if failed.name in faults:
                raise failed.error from None
            faults[failed.name] = lost_rewrite(failed.name, failed.error, analysis, options)
        else:
            return dataclasses.replace(plan, problems=(*faults.values(), *plan.problems)), rebuilt


def _build(analysis: Analysis, plan: Plan) -> tuple[Plan, Rebuilt]:
    rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
    if plan.pins:  # A pin names the outputs by the nodes of the finished graph.
        derived = plan.layout.output_positions
        plan = with_pinned_outputs(plan, output_makers(rebuilt.gm))
        if plan.layout.output_positions != derived:
            rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
    return plan, rebuilt


def _is_restored(gm: fx.GraphModule) -> bool:
    """Tell whether another wrapper has built this graph."""
    return all(INPUT in node.meta for node in placeholders(gm.graph))


def _layout_as_given(gm: fx.GraphModule) -> Layout:
    """Return the layout that changes nothing."""
    nodes = placeholders(gm.graph)
    inputs = {n.name: n.meta.get(INPUT) or Input("other", str(n.target)) for n in nodes}
    return Layout(inputs, tuple(inputs), "native")
