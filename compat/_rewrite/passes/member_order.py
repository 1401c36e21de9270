"""List the graph module's parameters, buffers and children in the order that a pin has recorded."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from torch import fx, nn

from ..editor import GraphEditor


@dataclass(frozen=True)
class OrderMembers:
    name: ClassVar[str] = "pinned weights"
    # As `named_parameters` and then `named_buffers` gave them.
    weights: tuple[str, ...]

    def apply(self, editor: GraphEditor) -> None:
        """Rank the members. The `get_attr` nodes follow, so that copies keep the order."""

        def is_parameter(node: fx.Node) -> bool:
            return isinstance(editor.member(str(node.target)), nn.Parameter)

        ranks: dict[object, int] = {}
        for name in self.weights:
            ranks.setdefault(name.partition(".")[0], len(ranks))
        editor.member_ranks = ranks
        reads = [n for n in editor.graph.nodes if n.op == "get_attr" and n.target in ranks]
        ranked = sorted(reads, key=lambda node: ranks[node.target])
        # Parameters and buffers are listed apart, so their order among each other means nothing.
        if sorted(reads, key=is_parameter) != sorted(ranked, key=is_parameter):
            for node in reversed(ranked):
                if (first := editor.first_statement()) is not node:
                    first.prepend(node)
