"""The backend's graph while it is being rewritten, and what a rewrite looks like."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import torch
from torch import fx, nn

from .._base.paths import AccessPath
from .._dynamo.examples import example_of
from .._dynamo.graphs import Member, is_erased, new_module, output_node
from .names import member_name, unused_name

# The key of `gm.meta` that lists each translation.
TRANSLATED = "compat_translated"


class Rewrite(Protocol):
    """A change to a graph. It names nodes and holds none, since each model gets its own graph."""

    name: ClassVar[str]

    def apply(self, editor: GraphEditor) -> None:
        """Change the editor's graph, which must pass `lint` afterwards."""


@dataclass(frozen=True)
class ModelState:
    """One model's weights and numbers by placeholder, and its layers by the traced ones' ids."""

    weights: Mapping[str, torch.Tensor] = field(default_factory=dict)
    numbers: Mapping[str, float] = field(default_factory=dict)
    layers: Mapping[int, nn.Module] = field(default_factory=dict)


class Subgraph(NamedTuple):
    # The `get_attr` node through which a higher-order operator gets the module.
    reader: fx.Node
    module: fx.GraphModule


class GraphEditor:
    """A copy of Dynamo's graph, with what the module around it will need."""

    def __init__(
        self,
        original: fx.GraphModule,
        graph: fx.Graph,
        nodes: dict[str, fx.Node],
        state: ModelState,
    ) -> None:
        self.original = original
        self.graph = graph
        self.state = state
        # By its name in Dynamo's graph, the node that now has each value.
        self.nodes = nodes
        self.original_examples = {name: example_of(node) for name, node in nodes.items()}
        # What the new module gains, and its name for each layer or tensor, by id.
        self.members: dict[str, Member] = {}
        self.member_names: dict[int, str] = {}
        self.member_ranks: dict[object, int] = {}
        self.translations: list[str] = []
        # The mode of a new module that has no layers.
        self.is_training = original.training
        self.meta: dict[str, object] = {}
        self._previous_names = dict(zip(list(nodes)[1:], nodes, strict=False))
        # A variable may be called `graph` or `forward`.
        self._taken_names = set(dir(original))

    def nearest_surviving(self, name: str | None) -> fx.Node | None:
        """Return the named node or, if a rewrite has erased it, the nearest one ahead of it."""
        while name is not None and is_erased(self.nodes[name]):
            name = self._previous_names.get(name)
        return None if name is None else self.nodes[name]

    def positions(self) -> dict[fx.Node, int]:
        return {node: position for position, node in enumerate(self.graph.nodes)}

    def first_statement(self) -> fx.Node:
        """Return the first node that is no placeholder."""
        first: fx.Node = next(node for node in self.graph.nodes if node.op != "placeholder")
        return first

    def add_member(self, key: int, member: Member, path: AccessPath) -> str:
        """Give the new module a layer or tensor, under one name however often it is added."""
        if key not in self.member_names:
            self.member_names[key] = self.add_as(member_name(path), member)
        return self.member_names[key]

    def add_as(self, wanted_name: str, member: Member) -> str:
        """Give the new module a member, and return the name that was free for it."""
        name = unused_name(wanted_name, self._taken_names)
        self._taken_names.add(name)
        self.members[name] = member
        return name

    def member(self, name: str) -> object:
        """Return what the new module will have under this name, or None."""
        if name in self.members:
            return self.members[name].value
        return getattr(self.original, name, None)

    def note_translation(self, new_name: str, old_name: str) -> None:
        """Note for reports that this torch's operator has been spelled as on 2.3."""
        self.translations.append(f"{new_name.removeprefix('torch.ops.')} to {old_name}")

    def subgraphs(self, user: fx.Node) -> list[Subgraph]:
        """Return the subgraphs that only this higher-order operator runs."""
        readers = [n for n in user.all_input_nodes if n.op == "get_attr" and len(n.users) == 1]
        members = {reader: self.member(str(reader.target)) for reader in readers}
        return [Subgraph(node, m) for node, m in members.items() if isinstance(m, fx.GraphModule)]

    def rewrite_subgraph(
        self, reader: fx.Node, subgraph: fx.GraphModule, rewrite: Rewrite, state: ModelState
    ) -> None:
        """Point `reader` at a rewritten copy of its subgraph. Other nodes keep the old one."""
        graph = fx.Graph()
        copies = dict[fx.Node, fx.Node]()
        output = graph.output(graph.graph_copy(subgraph.graph, copies))
        old_output = output_node(subgraph.graph)
        nodes = {old.name: new for old, new in copies.items()} | {old_output.name: output}
        inner = GraphEditor(subgraph, graph, nodes, state)
        rewrite.apply(inner)
        self.translations += inner.translations
        member = Member(new_module(subgraph, graph, inner.members, {}))
        name = str(reader.target)
        if sum(node.op == "get_attr" and node.target == name for node in self.graph.nodes) > 1:
            reader.target = self.add_as(name, member)
        else:
            self.members[name] = member


def replace_uses(node: fx.Node, value: fx.node.Argument) -> None:
    """Replace each use of a node by a value, which need not be a node."""
    for user in list(node.users):
        args, kwargs = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args = args
        user.kwargs = kwargs
