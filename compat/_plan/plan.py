"""Turn what is known about a graph, and the options, into a plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from torch import nn

from .._analysis.result import Analysis
from .._dynamo.examples import expression
from .._dynamo.graphs import is_ddp_part
from .._dynamo.guards import Guards
from .._dynamo.modules import forward_hook_ids, module_id
from .._dynamo.release import RELEASE
from .._dynamo.sources import Source
from .._options import Options
from .._rewrite.draft import ModelState, Rewrite, Topic
from .._rewrite.layout import Layout
from .._rewrite.passes import operators
from .._rewrite.passes.member_order import OrderMembers
from .._rewrite.rebuild import blaming
from . import names, order
from .layers import Folds, plan_layers
from .numbers import Numbers, plan_numbers
from .problems import Problem
from .sizes import plan_sizes
from .weights import Weights, attach, choose_weights, replaced_by_the_code

_UNGUARDED = (
    "weights and floats stay inputs, because no guard can be added here (as under aot_compile). "
    "Pass weights='inputs' and floats='inputs' to accept that"
)


@dataclass(frozen=True)
class Plan:
    layout: Layout
    # The traced model's own values for what the layout holds.
    held: ModelState = field(default_factory=ModelState)
    # To be installed once the rewrites have succeeded.
    guards: Guards | None = None
    problems: tuple[Problem, ...] = ()


def plan(analysis: Analysis, options: Options, skipped: Container[Topic] = ()) -> Plan:
    """`skipped` has the rewrites that have failed. Raises RewriteFailed for another."""
    weights, folds, numbers = _choose_holdings(analysis, options, skipped)
    if "weights" in skipped:
        options = dataclasses.replace(options, weights="inputs")
    gone = numbers.dropped | {one.node.name for one in weights.held}
    changes_body = options.order != "native" and not RELEASE.is_reference
    sizes = translate = attributes = metadata = None
    if (changes_body or options.sizes == "tensors") and "sizes" not in skipped:
        with blaming("sizes"):
            sizes, readable = plan_sizes(analysis, gone)
        if options.sizes == "tensors":
            gone |= readable
    if changes_body and "operators" not in skipped:
        with blaming("operators"):
            mirrored = analysis.walk.mirrored if analysis.walk and analysis.is_whole else {}
            if mirrored or operators.has_work(analysis.gm):
                translate = operators.TranslateOperators({n.name: f for n, f in mirrored.items()})
    if analysis.can_guard and options.weights != "inputs":
        with blaming("weights"):
            attributes = attach(analysis, weights.held, folds.written)
    if (weights.held or folds.held) and "metadata" not in skipped:
        with blaming("metadata"):
            metadata = names.metadata(analysis)

    kept = [one for one in analysis.inputs if one.node.name not in gone]
    # The splitter orders a part's inputs itself, and did so on 2.3.
    is_part = is_ddp_part(analysis.gm)
    arranged = (
        order.Arrangement(kept, "native") if is_part else order.arrange(analysis, options, kept)
    )
    renamed = {}
    if not RELEASE.is_reference and arranged.basis != "native":
        extra = {one for one in kept if order.is_extra(one, options)}
        renamed = names.placeholder_names(analysis, arranged.inputs, extra)
    pinned = None
    if arranged.pin and arranged.pin.weights and "pinned weights" not in skipped:
        pinned = OrderMembers(arranged.pin.weights)

    rewrites: list[Rewrite | None] = [numbers.rewrite if numbers.has_work else None]
    rewrites += [folds.identities, folds.layers, translate, sizes, attributes, pinned, metadata]
    held = dict.fromkeys([*weights.held, *folds.weights])
    layout = Layout(
        {one.node.name: one.record for one in analysis.inputs},
        tuple(one.node.name for one in arranged.inputs),
        arranged.basis,
        renamed,
        tuple(rewrite for rewrite in rewrites if rewrite is not None),
        {one.node.name: one.source for one in held},
        tuple(one.node.name for one in numbers.floats),
        folds.held,
    )
    holdings = ModelState(
        {one.node.name: one.value for one in held},
        {one.node.name: one.value for one in numbers.floats},
        {key: analysis.layers.modules.by_id[key] for key in folds.held} if analysis.layers else {},
    )
    guards = None
    if analysis.can_guard:
        called = [key for key, layer in folds.held.items() if layer.is_called]
        holds_model = bool(held or folds.held)
        hooks = _inlined_modules(analysis, called) if holds_model else {}
        values = {**weights.shapes, **numbers.values}
        for source, module in hooks.items():
            values[f"the hooks of {analysis.locate(source).path}"] = forward_hook_ids(module)
        guards = Guards(weights.symbols + numbers.symbols, tuple(hooks), values, holds_model)
    problems = weights.problems + folds.problems + numbers.problems + arranged.problems
    return Plan(layout, holdings, guards, problems)


def _choose_holdings(
    analysis: Analysis, options: Options, skipped: Container[Topic]
) -> tuple[Weights, Folds, Numbers]:
    weights, folds, numbers = Weights(), Folds(), Numbers()
    if not analysis.can_guard:
        if not RELEASE.is_reference and _would_hold(analysis, options):
            weights = Weights(problems=(Problem(_UNGUARDED),))
        return weights, folds, numbers
    if options.weights != "inputs" and "weights" not in skipped:
        with blaming("weights"):
            weights = choose_weights(analysis)
    if options.weights == "modules" and "layers" not in skipped:
        with blaming("layers"):
            changing = weights.changing | replaced_by_the_code(analysis)
            folds = plan_layers(analysis, changing, "identities" not in skipped)
    if "weights" in skipped:  # A layer still holds its own, unless they are also used directly.
        weights = Weights(
            tuple(one for one in folds.weights if one.owned and one in folds.enclosed)
        )
    if "numbers" not in skipped:
        fixed = frozenset(map(expression, weights.symbols))
        with blaming("numbers"):
            numbers = plan_numbers(analysis, options, folds.floats, fixed)
    return weights, folds, numbers


def _would_hold(analysis: Analysis, options: Options) -> bool:
    weights = any(o.role == "tensor" and o.owned and o.location.path for o in analysis.inputs)
    floats = any(one.role == "float" for one in analysis.inputs)
    return (weights and options.weights != "inputs") or (floats and options.floats == "constants")


def _inlined_modules(analysis: Analysis, watched: Iterable[int]) -> dict[Source, nn.Module]:
    """Dynamo shares a trace among models without looking for hooks that only one of them has.

    The adapter looks for those in the layers that are `watched`. The others need a guard.
    """
    assert analysis.layers is not None and analysis.walk is not None
    called = {id(call.region.layer): None for call in analysis.walk.calls}
    for node in analysis.gm.graph.nodes:
        called.update(dict.fromkeys(map(module_id, node.meta.get("nn_module_stack", ()))))
    modules = analysis.layers.modules
    for key in watched:
        for part in modules.by_id[key].modules():
            called.pop(id(part), None)
    inlined = [modules.by_id[key] for key in called if key in modules.by_id]
    return {modules.source(m): m for m in inlined if analysis.locate(modules.source(m)).path}
