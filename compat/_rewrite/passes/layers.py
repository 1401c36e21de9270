"""Replace the nodes of each inlined layer with one node that calls it."""

from __future__ import annotations

import hashlib
import operator
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import fx, nn

from ..._dynamo.examples import is_scalar
from ..._dynamo.graphs import is_erased
from ..._dynamo.layer_copies import register_plain_tensors
from ..._dynamo.modules import called_module, keep_fused_kernels
from ..._dynamo.operators import FUSED_ENCODER, is_opaque, qualified_name
from ..._options import Options
from ..._order.layers.matching import LayerCall
from ..._order.layers.regions import Region, find_regions
from ..._order.result import Analysis, WalkedFrame
from ..editor import GraphEditor
from .decisions import Decisions
from .layer_calls import CallPlanner, PlannedCall, insert_call


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan one call for each inlined layer that is proven to do what its nodes do."""
    if analysis.guardable is None or options.weights != "modules":
        return
    calls: list[PlannedCall] = []
    folded: set[fx.Node] = set()
    if regions := list(_regions(analysis.guardable, analysis)):
        planner = CallPlanner(analysis, analysis.guardable, decisions)
        for region, seen in regions:
            if folded.isdisjoint(region.nodes) and (call := planner.plan(region, seen)):
                calls.append(call)
                folded.update(region.nodes)
                decisions.inside_forward_calls.update(
                    call.node_names[:-1] if call.is_method else ()
                )
        planner.report_failures()
    for weight in decisions.weights:
        if weight.is_owned and folded.issuperset(weight.node.users):
            decisions.removed_inputs[weight.node.name] = "unused"
    methods = (node for node in analysis.gm.graph.nodes if node.op == "call_method")
    forwards = {node.name: target for node in methods if (target := called_module(node))}
    if calls or forwards:
        decisions.rewrites.append(FoldLayers(tuple(calls), forwards))


def _regions(walked: WalkedFrame, analysis: Analysis) -> Iterator[tuple[Region, LayerCall | None]]:
    """Yield each layer's nodes, and its call if the walk saw that. Outer ones come first."""
    regions = walked.regions
    if regions is None:
        regions = find_regions(analysis.gm.graph, walked.modules)
    by_last_node: dict[fx.Node | None, Region] = {r.nodes[-1]: r for r in regions}
    seen: dict[Region, LayerCall] = {}
    for call in walked.walk.calls:
        if not call.region.nodes:
            continue
        region = by_last_node.get(walked.matcher.counterpart(call.region.nodes[-1]))
        if region and region.layer is call.region.layer:
            seen[region] = call
        elif call.is_method and analysis.is_whole:
            # Dynamo does not tag the nodes of `layer.forward(x)`.
            yield call.region, call
    yield from ((region, seen.get(region)) for region in regions)


@dataclass(frozen=True)
class FoldLayers:
    name: ClassVar[str] = "layers"
    calls: tuple[PlannedCall, ...]
    # Dynamo's own `call_method` nodes that become a call of the layer with this target.
    forwards: Mapping[str, str]

    def apply(self, editor: GraphEditor) -> None:
        weight_ids = {id(tensor) for tensor in editor.state.weights.values()}
        for call in self.calls:
            if call.layer_key in editor.state.layers:
                register_plain_tensors(_fold(call, editor), weight_ids)
        for name, target in self.forwards.items():
            node = editor.nodes[name]
            receiver = node.all_input_nodes[0]
            node.op = "call_module"
            node.target = target
            node.args = node.args[1:]
            if not receiver.users:
                editor.graph.erase_node(receiver)


def _fold(call: PlannedCall, editor: GraphEditor) -> nn.Module:
    """Put the call in the place of its nodes, and return the graph's copy of the layer."""
    graph = editor.graph
    nodes = editor.nodes
    inlined = [nodes[name] for name in call.node_names if not is_erased(nodes[name])]
    with graph.inserting_before(inlined[-1]):
        # By the indices that lead to it, the node for each part of the result.
        parts: dict[tuple[int, ...], fx.Node] = {(): insert_call(call, editor, inlined)}
        for name, indices in sorted(call.results.items(), key=operator.itemgetter(1)):
            for depth, index in enumerate(indices):
                if indices[: depth + 1] not in parts:
                    whole = parts[indices[:depth]]
                    part = graph.call_function(operator.getitem, (whole, index))
                    part.meta = whole.meta | {"example_value": whole.meta["example_value"][index]}
                    parts[indices[: depth + 1]] = part
            nodes[name].replace_all_uses_with(parts[indices])
    for name in call.node_names:
        nodes[name] = parts[call.results.get(name, ())]
    layer_copy: Any = editor.members[editor.member_names[call.layer_key]].value
    _mark_for_inductors_cache(layer_copy, inlined)
    if any(qualified_name(node) == FUSED_ENCODER for node in inlined):
        keep_fused_kernels(layer_copy)
    operands = {operand for node in inlined for operand in node.all_input_nodes} - set(inlined)
    for node in reversed(inlined):
        graph.erase_node(node)
    _erase_unused(graph, operands)
    return layer_copy  # type: ignore[no-any-return]


def _mark_for_inductors_cache(layer_copy: nn.Module, inlined: list[fx.Node]) -> None:
    """Give the copy a digest of its nodes, since that cache knows a function in it only by name."""
    steps: object = [(qualified_name(node), node.args, node.kwargs) for node in inlined]
    # A change to the user's code cannot be detected, so use a key that never hits the cache.
    if any(map(is_opaque, inlined)):
        steps = uuid.uuid4()
    text = repr((vars(layer_copy).get("_compat_digest"), steps))
    vars(layer_copy)["_compat_digest"] = hashlib.sha256(text.encode()).hexdigest()[:16]


def _erase_unused(graph: fx.Graph, candidates: set[fx.Node]) -> None:
    """Erase the sizes and `get_attr` nodes that only a folded layer's nodes needed."""
    while candidates:
        node = candidates.pop()
        is_pure = node.op == "get_attr" or (node.op.startswith("call") and is_scalar(node))
        if is_pure and not node.users:
            candidates.update(node.all_input_nodes)
            graph.erase_node(node)
