"""Plan and insert one `call_module` node. The passes for layers and for identities share this."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import fx, nn

from ..._base.paths import AccessPath
from ..._base.problem import Problem, Reason
from ..._dynamo.effects import Effects
from ..._dynamo.examples import example_of, is_scalar, storages
from ..._dynamo.graphs import Member
from ..._dynamo.layer_copies import copy_layer, tensors_of
from ..._dynamo.modules import module_id
from ..._dynamo.sources import Source
from ..._order.layers.matching import LayerCall, Operand, Unfoldable, has_user_code, map_operands
from ..._order.layers.regions import Region
from ..._order.result import Analysis, WalkedFrame
from ..editor import GraphEditor
from ..layout import HeldLayer
from .decisions import Decisions

REMEDY = "pass weights='attributes' if the backend needs no layers"


@dataclass(frozen=True)
class NodeArgument:
    """An argument that is the value of the named node."""

    node_name: str
    # The name of the call of an `Identity` that has passed the value on.
    via: str | None = None


@dataclass(frozen=True)
class PlannedCall:
    # The id of the layer that was traced.
    layer_key: int
    source: Source
    path: AccessPath
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    example: object
    # 2.3 read the layer with `get_attr`, and called its method `forward`.
    is_method: bool
    # The nodes that it replaces.
    node_names: tuple[str, ...]
    # For each of those that is used outside the layer, the indices that lead to it in the result.
    results: Mapping[str, tuple[int, ...]]


class _Failure(NamedTuple):
    layer: nn.Module
    reason: Unfoldable


class CallPlanner:
    """Plans `call_module` nodes, and collects the layers that have to stay inlined."""

    def __init__(self, analysis: Analysis, walked: WalkedFrame, decisions: Decisions) -> None:
        self._analysis = analysis
        self._walked = walked
        self._decisions = decisions
        self._inputs = {graph_input.node: graph_input for graph_input in analysis.inputs}
        self._floats = [given.node for given in analysis.inputs if given.role == "float"]
        self._held_weights = set(decisions.weights)
        self._written_storages = Effects(analysis.gm.graph).written
        self._failures: list[_Failure] = []

    def plan(self, region: Region, seen: LayerCall | None) -> PlannedCall | None:
        """Return a call that does what the region does, or None. `seen` is the walk's, if any."""
        layer = region.layer
        decisions = self._decisions
        is_method = seen.is_method if seen else not self._walked.modules.is_layer(layer)
        nodes = self._walked.matcher.weight_nodes(layer)
        weights = [self._inputs[node] for node in nodes.values() if node in self._inputs]
        written = {
            k: n for k, n in nodes.items() if self._written_storages & storages(example_of(n))
        }
        source = self._walked.modules.source(layer)
        path = self._path(layer)
        try:
            if any(weight.is_replaced for weight in weights):
                raise Unfoldable("its weights change from call to call")
            self._check_written(layer, written)
            if not (path and source and all(weight.location.path for weight in weights)):
                raise Unfoldable("Dynamo cannot guard it")
            match = self._walked.matcher.match(region, seen)
        except Unfoldable as reason:
            self._failures.append(_Failure(layer, reason))
            return None

        decisions.written_weights.update(dict.fromkeys(written.values(), id(layer)))
        decisions.weights += [weight for weight in weights if weight not in self._held_weights]
        self._held_weights.update(weights)
        inputs = {weight.node.name for weight in weights} | self._floats_used_by(set(region.nodes))
        earlier = decisions.layers.get(id(layer))
        decisions.layers[id(layer)] = HeldLayer(
            source,
            frozenset(inputs.union(earlier.inputs if earlier else ())),
            is_called=not is_method or bool(earlier and earlier.is_called),
            has_user_code=has_user_code(layer),
        )
        args, kwargs = map_operands(match.arguments, node_argument)
        return PlannedCall(
            id(layer),
            source,
            self._analysis.declaration.naming_path(path),
            args,
            kwargs,
            match.example,
            is_method,
            tuple(node.name for node in region.nodes),
            {node.name: indices for node, indices in match.results.items()},
        )

    def report_failures(self) -> None:
        """Add one problem for all the layers that stay inlined."""
        if not self._failures:
            return
        first = self._failures[0]
        path = self._path(first.layer)
        name = self._analysis.declaration.declared_path(path) if path else "?"
        more = f" and {len(self._failures) - 1} more" if len(self._failures) > 1 else ""
        text = f"the layer {name}{more} cannot be a call_module node: {first.reason}"
        self._decisions.problems.append(Problem(Reason.INLINED_LAYER, text, REMEDY))

    def _path(self, layer: nn.Module) -> AccessPath | None:
        dynamos_path = self._analysis.locate(self._walked.modules.source(layer)).path
        return self._analysis.paths.get(id(layer), dynamos_path)

    def _check_written(self, layer: nn.Module, written: Mapping[int, fx.Node]) -> None:
        """Refuse a layer that would give AOTAutograd a written tensor twice, which it fails on."""
        counts = (
            collections.Counter(id(tensor) for _, tensor in tensors_of(layer)) if written else {}
        )
        for tensor_id, node in written.items():
            is_also_an_input = node in self._inputs and not self._inputs[node].is_owned
            is_in_another = self._decisions.written_weights.get(node, id(layer)) != id(layer)
            if is_also_an_input or is_in_another or counts[tensor_id] > 1:
                raise Unfoldable("it shares a weight that the graph changes in place")

    def _floats_used_by(self, nodes: Set[fx.Node]) -> set[str]:
        """Return the float inputs that lead into these nodes. A layer reads its own `eps`."""
        return {placeholder.name for placeholder in self._floats if _reaches(placeholder, nodes)}


def _reaches(number: fx.Node, nodes: Set[fx.Node]) -> bool:
    """Tell whether one of the nodes uses this number, or a number that is computed from it."""
    return any(
        user in nodes or (is_scalar(user) and _reaches(user, nodes)) for user in number.users
    )


def node_argument(operand: Operand) -> NodeArgument:
    """Return how a planned call names an operand, which must have a node."""
    name = operand.node.name if operand.node else ""
    return NodeArgument(name, None if operand.via is None else f"call {operand.via}")


def insert_call(
    call: PlannedCall, editor: GraphEditor, replaced: Sequence[fx.Node] = ()
) -> fx.Node:
    """Add the call's node at the graph's insertion point, and the layer's copy to the module."""

    def resolve(value: object) -> Any:
        if not isinstance(value, NodeArgument):
            return value
        return editor.nodes.get(value.via or value.node_name) or editor.nodes[value.node_name]

    layer = editor.state.layers[call.layer_key]
    graph = editor.graph
    if call.layer_key not in editor.member_names:
        editor.add_member(call.layer_key, Member(copy_layer(layer), call.source), call.path)
    target = editor.member_names[call.layer_key]
    arguments: Any = call.args, dict(call.kwargs)
    args, kwargs = fx.node.map_aggregate(arguments, resolve)
    if call.is_method:
        receiver = graph.create_node("get_attr", target, name=target.lower())
        receiver.meta["example_value"] = editor.members[target].value
        node = graph.call_method("forward", (receiver, *args), kwargs)
    else:
        node = graph.create_node("call_module", target, args, kwargs, name=target.lower())
    inherited = replaced[0].meta if replaced else {}
    callers = _until_layer(inherited.get("nn_module_stack", {}).items(), call.layer_key)
    node.meta = {
        "nn_module_stack": callers | {target: (call.path.source(), type(layer))},
        "source_fn_stack": [(node.name, "forward" if call.is_method else type(layer))],
        "example_value": call.example,
        **{key: inherited[key] for key in ("stack_trace", "custom") if key in inherited},
    }
    return node


def _until_layer(stack: Iterable[tuple[str, object]], layer_key: int) -> dict[str, object]:
    """Return the entries of an `nn_module_stack` that come before this layer's."""
    return dict(itertools.takewhile(lambda entry: module_id(entry[0]) != layer_key, stack))
