"""Replace the nodes of each inlined layer with one node that calls it."""

from __future__ import annotations

import hashlib
import operator
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import fx, nn

from ..._base.paths import AccessPath
from ..._dynamo.examples import is_scalar
from ..._dynamo.graphs import Member, is_erased
from ..._dynamo.modules import keep_fused_kernels, module_id
from ..._dynamo.operators import FUSED_ENCODER, is_opaque, name_of
from ..._dynamo.sources import Source
from ..draft import Draft, Topic
from ..twins import register_plain_tensors, twin_of


@dataclass(frozen=True)
class NodeValue:
    """An argument that is the value of the named node, perhaps passed on by an `Identity`."""

    name: str
    via: str | None = None


@dataclass(frozen=True)
class Call:
    """One call of one layer."""

    # The id of the layer that was traced.
    identity: int
    source: Source
    path: AccessPath
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    example: object
    # 2.3 read the layer with `get_attr`, and called its method `forward`.
    is_method: bool = False
    # The nodes that it stands for.
    nodes: tuple[str, ...] = ()
    # For each of those that is used outside, the indices that lead to it in the result.
    results: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class FoldLayers:
    topic: ClassVar[Topic] = "layers"
    calls: tuple[Call, ...]
    # `call_method` nodes that become a call of the layer with this target.
    forwards: Mapping[str, str]

    def apply(self, draft: Draft) -> None:
        used = {id(tensor) for tensor in draft.held.weights.values()}
        for call in self.calls:
            if call.identity in draft.held.layers:
                register_plain_tensors(_replace(call, draft), used)
        for name, target in self.forwards.items():
            node = draft.nodes[name]
            receiver = node.all_input_nodes[0]
            node.op, node.target, node.args = "call_module", target, node.args[1:]
            if not receiver.users:
                draft.graph.erase_node(receiver)


def _replace(call: Call, draft: Draft) -> nn.Module:
    graph, nodes = draft.graph, draft.nodes
    inlined = [nodes[name] for name in call.nodes if not is_erased(nodes[name])]
    with graph.inserting_before(inlined[-1]):
        picked: dict[tuple[int, ...], fx.Node] = {(): insert_call(call, draft, inlined[0])}
        for name, indices in sorted(call.results.items(), key=operator.itemgetter(1)):
            for depth, index in enumerate(indices):
                if indices[: depth + 1] not in picked:
                    whole = picked[indices[:depth]]
                    part = graph.call_function(operator.getitem, (whole, index))
                    part.meta = whole.meta | {"example_value": whole.meta["example_value"][index]}
                    picked[indices[: depth + 1]] = part
            nodes[name].replace_all_uses_with(picked[indices])
    for name in call.nodes:
        nodes[name] = picked[call.results.get(name, ())]
    twin = draft.members[draft.names[call.identity]].value
    assert isinstance(twin, nn.Module)
    _note_code(twin, inlined)
    if any(name_of(node) == FUSED_ENCODER for node in inlined):
        keep_fused_kernels(twin)
    outside = {operand for node in inlined for operand in node.all_input_nodes} - set(inlined)
    for node in reversed(inlined):
        graph.erase_node(node)
    _erase_unused(graph, outside)
    return twin


def _note_code(twin: nn.Module, inlined: list[fx.Node]) -> None:
    """Inductor's cache knows a function inside a layer by name. This changes when its code does."""
    steps = [(name_of(node), node.args, node.kwargs) for node in inlined]
    if any(map(is_opaque, inlined)):  # Nothing tells when that changes, so nothing may match.
        steps = [(uuid.uuid4().hex, (), {})]
    text = repr((vars(twin).get("_compat_digest"), steps))
    vars(twin)["_compat_digest"] = hashlib.sha256(text.encode()).hexdigest()[:16]


def _erase_unused(graph: fx.Graph, candidates: set[fx.Node]) -> None:
    """The sizes that only the layer needed, and the weights where Dynamo itself held them."""
    while candidates:
        node = candidates.pop()
        is_pure = node.op == "get_attr" or (node.op.startswith("call") and is_scalar(node))
        if is_pure and not node.users:
            candidates.update(node.all_input_nodes)
            graph.erase_node(node)


def insert_call(call: Call, draft: Draft, first: fx.Node | None = None) -> fx.Node:
    """`first` is the first of the nodes that it replaces."""

    def resolve(value: object) -> Any:
        if not isinstance(value, NodeValue):
            return value
        return draft.nodes.get(value.via or value.name) or draft.nodes[value.name]

    layer, graph = draft.held.layers[call.identity], draft.graph
    if call.identity not in draft.names:
        draft.add(call.identity, Member(twin_of(layer), call.source), call.path)
    target = draft.names[call.identity]
    given: Any = call.args, dict(call.kwargs)
    args, kwargs = fx.node.map_aggregate(given, resolve)
    if call.is_method:
        receiver = graph.create_node("get_attr", target, name=target.lower())
        receiver.meta["example_value"] = draft.members[target].value
        node = graph.call_method("forward", (receiver, *args), kwargs)
    else:
        node = graph.create_node("call_module", target, args, kwargs, name=target.lower())
    inherited = first.meta if first else {}
    stack = {}
    for key, entry in inherited.get("nn_module_stack", {}).items():
        if module_id(key) == call.identity:
            break
        stack[key] = entry
    node.meta = {
        "nn_module_stack": stack | {target: (call.path.source(), type(layer))},
        "source_fn_stack": [(node.name, "forward" if call.is_method else type(layer))],
        "example_value": call.example,
        **{key: inherited[key] for key in ("stack_trace", "custom") if key in inherited},
    }
    return node
