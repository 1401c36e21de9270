"""Run the passes' planning, choose the inputs' order and names, and return the whole plan."""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from ..._base.problem import Problem, Reason, as_problem
from ..._dynamo.examples import dimensions, example_of, hint, is_symbol
from ..._dynamo.graphs import (
    PlaceholderName,
    attribute_of,
    is_ddp_part,
    outputs_of,
    own_tensors,
    unguarded_tensors,
)
from ..._dynamo.guards import Guards
from ..._dynamo.modules import hook_ids, module_id
from ..._dynamo.release import RELEASE
from ..._options import Options
from ..._order.declaration import Declaration
from ..._order.result import AnalysedInput, Analysis, WalkedFrame
from ..._records import Received
from .. import names
from ..editor import ModelState, Rewrite
from ..layout import HeldLayer, Layout
from ..passes import (
    autograd_functions,
    identities,
    layers,
    metadata,
    numbers,
    operators,
    own_layers,
    sizes,
    spell_out,
    weights,
)
from ..passes.decisions import Decisions
from ..passes.member_order import OrderMembers
from ..rebuild import blaming
from . import order, outputs
from .order import keeps_its_place


class Pass(NamedTuple):
    # The name of the rewrite that it plans, which messages show.
    name: str
    plan: Callable[[Analysis, Options, Decisions], None]
    # The rewrites ahead of which it must be applied.
    before: tuple[str, ...] = ()


# In the order of planning: a planner sees what the earlier ones have decided.
PASSES = (
    Pass("weights", weights.choose),
    Pass("layers", layers.plan, before=("operators",)),
    # These two need nodes that folding a layer erases.
    Pass("identities", identities.plan, before=("layers",)),
    Pass("numbers", numbers.plan, before=("identities",)),
    # A size may be read from a weight, which then needs a node.
    Pass("sizes", sizes.plan, before=("weights",)),
    # It goes by Dynamo's nodes, which the later ones replace.
    Pass("operators", operators.plan, before=("sizes",)),
    Pass("weights", weights.plan, before=("autograd functions",)),
    Pass("autograd functions", autograd_functions.plan, before=("spelled-out operators",)),
    Pass("spelled-out operators", spell_out.plan, before=("metadata",)),
    Pass("metadata", metadata.plan, before=(OrderMembers.name,)),
    Pass("copies of layers", own_layers.plan, before=("spelled-out operators",)),
)
_UNGUARDED = Problem(
    Reason.NO_GUARDS,
    "weights and floats stay inputs, because no guard can be added here (as under aot_compile)",
    "if the backend can take that, pass weights='inputs' and floats='inputs'",
)
_WITHOUT_FRAME = Problem(
    Reason.LIFTED_INPUTS,
    "weights and floats stay inputs, because the backend is called after Dynamo has finished with "
    "the frame",
    "wrap the outermost backend",
)


@dataclass(frozen=True)
class Plan:
    layout: Layout
    # The traced model's weights, numbers and layers, as far as the new graph holds them.
    state: ModelState = field(default_factory=ModelState)
    # To be installed once the rewrites have succeeded.
    guards: Guards | None = None
    problems: tuple[Problem, ...] = ()
    # The recorded graphs that fit this one. They differ at most in what they hold and return.
    pins: tuple[Received, ...] = ()


def make_plan(analysis: Analysis, options: Options, failed: Collection[str] = ()) -> Plan:
    """Return a plan without the rewrites named in `failed`. Raise RewriteFailed for another."""
    decisions = Decisions()
    if analysis.guardable is None and not RELEASE.is_reference and _would_hold(analysis, options):
        decisions.problems.append(_UNGUARDED if analysis.walked else _WITHOUT_FRAME)
    for name, planner, _ in PASSES:
        if name not in failed and not (name == "identities" and "layers" in failed):
            with blaming(name):
                planner(analysis, options, decisions)
    if "weights" in failed:
        options = dataclasses.replace(options, weights="inputs")

    inputs = [given for given in analysis.inputs if given.node.name not in decisions.removed_inputs]
    if is_ddp_part(analysis.gm):  # The splitter orders a part's inputs itself, and did so on 2.3.
        arrangement = order.Arrangement(inputs, "native")
    else:
        arrangement = order.arrange(analysis, options, inputs)
    renamed = {}
    if not RELEASE.is_reference and arrangement.basis != "native":
        renamed = _placeholder_names(analysis.declaration, arrangement.inputs, options)
    # If the matching pins disagree on the weights, none of them decides the weights' order.
    pinned_weights = {pin.weights or () for pin in arrangement.pins}
    if len(pinned_weights) == 1 and any(pinned_weights) and OrderMembers.name not in failed:
        decisions.rewrites.append(OrderMembers(*pinned_weights))

    output_order = outputs.OutputOrder()
    if "outputs" not in failed:
        with blaming("outputs"):
            output_order = outputs.arrange(analysis, options)

    layout = Layout(
        inputs={given.node.name: given.record for given in analysis.inputs},
        order=tuple(given.node.name for given in arrangement.inputs),
        basis=arrangement.basis,
        renamed=renamed,
        rewrites=_in_order_of_applying(decisions.rewrites),
        restored=tuple(given.node for given in analysis.restored),
        weights={weight.node.name: weight.source for weight in decisions.weights},
        resized_weights=frozenset(weight.node.name for weight in decisions.resized_weights),
        numbers=tuple(number.node.name for number in decisions.numbers),
        layers=decisions.layers,
        removed_inputs=decisions.removed_inputs,
        output_positions=output_order.positions,
    )
    if options.isolate and layout.is_dynamic:  # It may have to be compiled again for other sizes.
        layout = dataclasses.replace(layout, needs_copy=not RELEASE.is_reference)
    problems = (*decisions.problems, *arrangement.problems, *output_order.problems)
    if analysis.guardable is None:
        return Plan(layout, problems=problems, pins=arrangement.pins)
    layout, attributes = _with_attributes(layout, analysis, options, decisions)
    state = ModelState(
        {weight.node.name: weight.value for weight in decisions.weights} | attributes,
        {number.node.name: hint(number.value) for number in decisions.numbers},
        {key: _traced_layer(analysis, key, layer) for key, layer in decisions.layers.items()},
    )
    guards = _guards(analysis, analysis.guardable, decisions)
    return Plan(layout, state, guards, problems, arrangement.pins)


def _with_attributes(
    layout: Layout, analysis: Analysis, options: Options, decisions: Decisions
) -> tuple[Layout, dict[str, Any]]:
    """Return the layout with the weights that Dynamo's own graph holds, and their values."""
    gm = analysis.gm
    unguarded = unguarded_tensors(gm)
    watched = own_tensors(gm) if options.watch_weights and not is_ddp_part(gm) else {}
    held = watched | unguarded
    values = {n.name: attribute_of(gm, n.target) for n in gm.graph.nodes if n.name in held}
    values |= {name: analysis.locate(source).value for name, source in decisions.attributes.items()}
    unguarded |= decisions.attributes
    return dataclasses.replace(layout, attributes=watched | unguarded, unguarded=unguarded), values


def _in_order_of_applying(rewrites: Sequence[Rewrite]) -> tuple[Rewrite, ...]:
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, _, before in PASSES:
        for later in before:
            sorter.add(later, name)
    names = list(sorter.static_order())
    return tuple(sorted(rewrites, key=lambda rewrite: names.index(rewrite.name)))


def _traced_layer(analysis: Analysis, key: int, layer: HeldLayer) -> nn.Module:
    known = analysis.walked.modules.by_id if analysis.walked else {}
    return known[key] if key in known else analysis.locate(layer.source).value


def lost_rewrite(name: str, error: Exception, analysis: Analysis, options: Options) -> Problem:
    """Return the problem for a rewrite that has failed, by what the backend's graph then lacks."""
    task = f"restore the {name}"
    if name == "outputs" and len(outputs_of(analysis.gm.graph)) > 1:
        return as_problem(error, task, "They keep this torch's order", Reason.UNCERTAIN_OUTPUTS)
    has_numbers = any(given.role in ("float", "int", "size") for given in analysis.inputs)
    if (name == "weights" and _would_hold(analysis, options)) or (
        name == "numbers" and has_numbers
    ):
        return as_problem(
            error, task, "The graph has more inputs than on 2.3", Reason.LIFTED_INPUTS
        )
    return as_problem(error, task, "They stay as this torch gives them")


def with_pinned_outputs(plan: Plan, received: tuple[str, ...]) -> Plan:
    """Return the plan with a pin's order of outputs. `received` names the present outputs."""
    recorded = [pin.outputs for pin in plan.pins if pin.outputs]
    for wanted in sorted(recorded, key=lambda names: names != received):
        positions = outputs.as_pinned(plan.layout.output_positions, received, wanted)
        if positions is not None:
            layout = dataclasses.replace(plan.layout, output_positions=positions)
            problems = tuple(p for p in plan.problems if p.reason is not Reason.UNCERTAIN_OUTPUTS)
            return dataclasses.replace(plan, layout=layout, problems=problems)
    return plan


def _would_hold(analysis: Analysis, options: Options) -> bool:
    """Tell whether the graph has an input that 2.3's would have held."""
    inputs = analysis.inputs
    has_weights = any(i.role == "tensor" and i.is_owned and i.location.path for i in inputs)
    has_floats = any(i.role == "float" for i in inputs)
    return (has_weights and options.weights != "inputs") or (
        has_floats and options.floats == "constants"
    )


def _guards(analysis: Analysis, walked: WalkedFrame, decisions: Decisions) -> Guards:
    """Return the guards for what the passes have fixed, and for hooks that the cache cannot run.

    Dynamo shares a trace among models without looking for hooks that only one of them has.
    """
    # Where Dynamo keeps the weights, it guards each model and its hooks itself.
    holds_model = bool(decisions.weights or decisions.layers) and not RELEASE.keeps_weights
    values = dict(decisions.fixed_values)
    sources = []
    guarded_modules = _inlined_modules(analysis, walked, decisions.layers) if holds_model else []
    for key in guarded_modules:
        module = walked.modules.by_id[key]
        source = walked.modules.source(module)
        if path := analysis.locate(source).path:
            sources.append(source)
            values[f"the hooks of {path}"] = hook_ids(module)
    return Guards(tuple(decisions.fixed_symbols), tuple(sources), values, holds_model)


def _inlined_modules(
    analysis: Analysis, walked: WalkedFrame, layers: Mapping[int, HeldLayer]
) -> list[int]:
    """Return the ids of the modules that the code calls and the new graph does not."""
    called = {id(call.region.layer): None for call in walked.walk.calls}
    for node in analysis.gm.graph.nodes:
        called.update(dict.fromkeys(map(module_id, node.meta.get("nn_module_stack", ()))))
    for key, layer in layers.items():
        if layer.is_called:
            for part in walked.modules.by_id[key].modules():
                called.pop(id(part), None)
    return [key for key in called if key in walked.modules.by_id]


def _placeholder_names(
    declaration: Declaration, inputs: Sequence[AnalysedInput], options: Options
) -> dict[str, PlaceholderName]:
    """Return the new target and node name of each placeholder that gets one, by its old name."""
    targets = {}
    for graph_input in inputs:
        had_a_name = graph_input.role in ("tensor", "array", "int")
        if graph_input.size_name:
            targets[graph_input] = graph_input.size_name
        elif graph_input.path and had_a_name and not keeps_its_place(graph_input, options):
            targets[graph_input] = names.placeholder_name(declaration.naming_path(graph_input.path))
    # A size's node is named after its symbol, by which a backend finds it.
    symbols = {size: _symbol_name(size) for size in targets if size.size_name}
    in_use = {str(d.expression) for given in inputs for d in dimensions(example_of(given.node))}
    in_use.update(symbols.values())
    if any(targets[size] != symbol and targets[size] in in_use for size, symbol in symbols.items()):
        targets |= symbols  # A copy of the graph would mistake one size for the other.
    taken = {str(given.node.target) for given in inputs if given not in targets}
    renamed = {}
    for graph_input, wanted in targets.items():
        taken.add(target := names.unused_name(wanted, taken))
        node = graph_input.node
        name = symbols.get(graph_input, target.lower())
        if target != node.target or (graph_input.size_name and name != node.name):
            renamed[node.name] = PlaceholderName(target, name)
    return renamed


def _symbol_name(size: AnalysedInput) -> str:
    return str(size.size) if is_symbol(size.size) else size.node.name
