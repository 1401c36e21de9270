"""List the graph module's parameters, buffers and children in a recorded order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from torch import fx, nn

from ..draft import Draft, Topic


@dataclass(frozen=True)
class OrderMembers:
    topic: ClassVar[Topic] = "pinned weights"
    # As `named_parameters` and then `named_buffers` gave them.
    weights: tuple[str, ...]

    def apply(self, draft: Draft) -> None:
        """The order of `get_attr` nodes follows too, so that it survives a copy of the module."""
        ranks: dict[object, int] = {}
        for name in self.weights:
            ranks.setdefault(name.partition(".")[0], len(ranks))
        draft.member_ranks = ranks
        reads = [n for n in draft.graph.nodes if n.op == "get_attr" and n.target in ranks]
        if _by_kind(reads, draft) != _by_kind(sorted(reads, key=lambda n: ranks[n.target]), draft):
            for node in sorted(reads, key=lambda node: -ranks[node.target]):
                if (first := draft.first_statement()) is not node:
                    first.prepend(node)


def _by_kind(reads: list[fx.Node], draft: Draft) -> list[fx.Node]:
    """Parameters and buffers are listed apart, so their order among each other means nothing."""
    return sorted(reads, key=lambda node: isinstance(draft.member(str(node.target)), nn.Parameter))
