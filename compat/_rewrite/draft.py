"""The graph while it is being rewritten, and the one signature of a rewrite."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Protocol

import torch
from torch import fx, nn

from .._base.paths import AccessPath
from .._dynamo.examples import example_of
from .._dynamo.graphs import Member, is_erased, new_module
from .names import member_name, unused

Topic = Literal[
    "numbers", "identities", "layers", "operators", "sizes", "weights", "pinned weights", "metadata"
]
# The key of `gm.meta` that lists each translation.
TRANSLATED = "compat_translated"


class Rewrite(Protocol):
    topic: ClassVar[Topic]

    def apply(self, draft: Draft) -> None:
        """Change the draft. Its graph must pass `lint` afterwards."""


@dataclass(frozen=True)
class ModelState:
    """One model's values for what a layout has the graph hold."""

    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    floats: Mapping[str, float] = field(default_factory=dict)
    layers: Mapping[int, nn.Module] = field(default_factory=dict)


class Draft:
    def __init__(
        self, original: fx.GraphModule, graph: fx.Graph, nodes: dict[str, fx.Node], held: ModelState
    ) -> None:
        self.original, self.graph, self.held = original, graph, held
        # By its name in Dynamo's graph, the node that now has each value.
        self.nodes = nodes
        # What the new module gains, and its name for each layer or tensor, by id.
        self.members: dict[str, Member] = {}
        self.names: dict[int, str] = {}
        self.member_ranks: dict[object, int] = {}
        self.translated: list[str] = []
        self.meta: dict[str, object] = {}
        self.examples = {name: example_of(node) for name, node in nodes.items()}
        self.targets = {name: node.target for name, node in nodes.items()}
        self._before = dict(zip(list(nodes)[1:], nodes, strict=False))
        # A variable may be called `graph` or `forward`.
        self._taken = set(dir(original))

    def surviving(self, name: str | None) -> fx.Node | None:
        """The named node or, if a rewrite has erased it, the nearest one ahead of it."""
        while name is not None and is_erased(self.nodes[name]):
            name = self._before.get(name)
        return None if name is None else self.nodes[name]

    def positions(self) -> dict[fx.Node, int]:
        return {node: position for position, node in enumerate(self.graph.nodes)}

    def first_statement(self) -> fx.Node:
        first: fx.Node = next(node for node in self.graph.nodes if node.op != "placeholder")
        return first

    def add(self, identity: int, member: Member, path: AccessPath) -> str:
        """Give the new module a layer or tensor, under one name however often it is added."""
        if identity not in self.names:
            self.names[identity] = self.add_as(member_name(path), member)
        return self.names[identity]

    def add_as(self, wanted: str, member: Member) -> str:
        name = unused(wanted, self._taken)
        self._taken.add(name)
        self.members[name] = member
        return name

    def note_translation(self, new: str, old: str) -> None:
        self.translated.append(f"{new.removeprefix('torch.ops.')} to {old}")

    def member(self, name: str) -> object:
        return (
            self.members[name].value if name in self.members else getattr(self.original, name, None)
        )

    def subgraphs(self, user: fx.Node) -> list[tuple[fx.Node, fx.GraphModule]]:
        """The bodies that only this higher-order operator runs, each with its `get_attr` node."""
        found = []
        for holder in user.all_input_nodes:
            if holder.op == "get_attr" and len(holder.users) == 1:
                body = self.member(str(holder.target))
                if isinstance(body, fx.GraphModule):
                    found.append((holder, body))
        return found

    def rewrite_subgraph(
        self, holder: fx.Node, body: fx.GraphModule, rewrite: Rewrite, held: ModelState
    ) -> None:
        """Point `holder` at a rewritten copy. Other nodes may still read the old one."""
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        output = graph.output(graph.graph_copy(body.graph, copies))
        last = next(iter(reversed(body.graph.nodes)))
        nodes = {old.name: new for old, new in copies.items()} | {last.name: output}
        inner = Draft(body, graph, nodes, held)
        rewrite.apply(inner)
        self.translated += inner.translated
        member, name = Member(new_module(body, graph, inner.members, {})), str(holder.target)
        if sum(node.op == "get_attr" and node.target == name for node in self.graph.nodes) > 1:
            holder.target = self.add_as(name, member)
        else:
            self.members[name] = member


def replace_uses(node: fx.Node, value: fx.node.Argument) -> None:
    """`replace_all_uses_with`, for a value that need not be a node."""
    for user in list(node.users):
        args, kwargs = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = args, kwargs
