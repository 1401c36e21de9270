"""Give the graph its weights as `get_attr` nodes, each where the code loaded the attribute.

A graph module lists its parameters in the order of these nodes, and AOTAutograd passes them so.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from ..._base.paths import AccessPath
from ..._dynamo.graphs import Member, attribute_of
from ..._dynamo.sources import Source
from ..draft import Draft, Topic
from ..names import member_name
from ..twins import tensors_of


@dataclass(frozen=True)
class Weight:
    # Its placeholder, or the `get_attr` node that Dynamo itself made.
    node: str
    source: Source
    # None where Dynamo's name stays.
    path: AccessPath | None
    # The walk has seen it being loaded, and this node came last before that.
    is_placed: bool
    after: str | None
    # AOTAutograd fails on a tensor that is changed in place and that a module lists twice.
    is_written: bool = False


@dataclass(frozen=True)
class AttachWeights:
    topic: ClassVar[Topic] = "weights"
    # In the order of loading.
    weights: tuple[Weight, ...]

    def apply(self, draft: Draft) -> None:
        positions, ordered = draft.positions(), list(draft.graph.nodes)
        first = positions[draft.first_statement()]
        places = []
        limit = len(ordered) - 1
        for weight in reversed(self.weights):
            old = draft.nodes[weight.node]
            if old.users and (old.op == "get_attr" or weight.node in draft.held.weights):
                place = min(positions[user] for user in old.users)
                if weight.is_placed:
                    after = draft.surviving(weight.after)
                    wanted = max(first, positions[after] + 1) if after else first
                    place = limit = min(limit, wanted, place)
                places.append((weight, ordered[place]))
        for weight, place in reversed(places):
            old, target = draft.nodes[weight.node], _target(weight, draft)
            with draft.graph.inserting_before(place):
                node = draft.graph.create_node("get_attr", target, name=target.lower())
            node.meta = {key: value for key, value in old.meta.items() if key != "grapharg"}
            old.replace_all_uses_with(node)
        for weight, _ in places:
            if draft.nodes[weight.node].op == "get_attr":
                draft.graph.erase_node(draft.nodes[weight.node])


def _target(weight: Weight, draft: Draft) -> str:
    old = draft.nodes[weight.node]
    is_dynamos = old.op == "get_attr"
    if weight.path is None or (is_dynamos and old.target == member_name(weight.path)):
        return str(old.target)
    tensor = (
        attribute_of(draft.original, old.target) if is_dynamos else draft.held.weights[weight.node]
    )
    for layer_name, (layer, _) in draft.members.items() if weight.is_written else ():
        for name, held in tensors_of(layer) if isinstance(layer, nn.Module) else ():
            if held is tensor:
                return f"{layer_name}.{name}"
    return draft.add(id(tensor), Member(tensor, weight.source), weight.path)
