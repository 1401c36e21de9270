"""Replace the nodes of each inlined layer with one `call_module` node."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from .._dynamo.describe import is_scalar
from .._dynamo.regions import module_id
from .layout import Fold, Layout, Use
from .names import Members


def fold(graph: fx.Graph, nodes: dict[str, fx.Node], layout: Layout, members: Members) -> None:
    # First, while the nodes that use their results are still there.
    _insert_silent([call for call in layout.folds if not call.nodes], graph, nodes, members)
    for call in layout.folds:
        if call.nodes:
            _replace(call, graph, nodes, members)
    for name, target in layout.forwards.items():
        node = nodes[name]
        receiver = node.all_input_nodes[0]
        node.op, node.target, node.args = "call_module", target, node.args[1:]
        if not receiver.users:
            graph.erase_node(receiver)


def _insert_silent(
    calls: list[Fold], graph: fx.Graph, nodes: dict[str, fx.Node], members: Members
) -> None:
    """Layers such as Identity, which left no node."""
    start = next(node for node in graph.nodes if node.op != "placeholder").prev
    tails: dict[str | None, fx.Node] = {}
    passed_on: dict[fx.Node, fx.Node] = {}
    for call in calls:
        with graph.inserting_after(tails.get(call.after) or nodes.get(call.after or "", start)):
            node = tails[call.after] = nodes[call.name] = _call(call, graph, nodes, members)
        operand = node.all_input_nodes[0]
        passed_on[node] = passed_on.get(operand, operand)
        for name in call.users:
            nodes[name].replace_input_with(passed_on[node], node)


def _replace(call: Fold, graph: fx.Graph, nodes: dict[str, fx.Node], members: Members) -> None:
    inlined = [nodes[name] for name in call.nodes]
    with graph.inserting_before(inlined[-1]):
        picked: dict[tuple[int, ...], fx.Node] = {
            (): _call(call, graph, nodes, members, inlined[0])
        }
        for name, indices in call.results.items():
            for depth, index in enumerate(indices):
                if indices[: depth + 1] not in picked:
                    whole = picked[indices[:depth]]
                    part = graph.call_function(operator.getitem, (whole, index))
                    part.meta = whole.meta | {"example_value": whole.meta["example_value"][index]}
                    picked[indices[: depth + 1]] = part
            nodes[name].replace_all_uses_with(picked[indices])
            nodes[name] = picked[indices]
    inside = set(inlined)
    outside = {operand for node in inlined for operand in node.all_input_nodes} - inside
    for node in reversed(inlined):
        graph.erase_node(node)
    _erase_unused_sizes(graph, outside)


def _erase_unused_sizes(graph: fx.Graph, candidates: set[fx.Node]) -> None:
    while candidates:
        node = candidates.pop()
        if not node.users and node.op.startswith("call") and is_scalar(node):
            candidates.update(node.all_input_nodes)
            graph.erase_node(node)


def _call(
    call: Fold,
    graph: fx.Graph,
    nodes: dict[str, fx.Node],
    members: Members,
    first: fx.Node | None = None,
) -> fx.Node:
    def resolve(value: Any) -> Any:
        return nodes[value.name] if type(value) is Use else value

    target = members.add(call.identity, call.layer, call.source, call.path)
    args, kwargs = fx.node.map_aggregate((call.args, call.kwargs), resolve)
    node = graph.create_node("call_module", target, args, kwargs, name=target.lower())
    inherited = first.meta if first else {}
    stack = {}
    for key, entry in inherited.get("nn_module_stack", {}).items():
        if module_id(key) == call.identity:
            break
        stack[key] = entry
    node.meta = {
        "nn_module_stack": stack | {target: (call.path.source(), type(call.layer))},
        "source_fn_stack": [(node.name, type(call.layer))],
        "example_value": call.example,
        **{key: inherited[key] for key in ("stack_trace", "custom") if key in inherited},
    }
    return node
