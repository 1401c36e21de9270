"""Put back the calls of layers such as `Identity`, which return their input and left no node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import fx

from ..._dynamo.examples import is_unpacking
from ..draft import Draft, Topic
from .layers import Call, NodeValue, insert_call


@dataclass(frozen=True)
class InsertIdentities:
    topic: ClassVar[Topic] = "identities"
    # By the name that its result goes by: the call, and the node that came last before it.
    calls: Mapping[str, tuple[Call, str | None]]
    # By node, its tensor operands as the code wrote them.
    users: Mapping[str, tuple[NodeValue, ...]]

    def apply(self, draft: Draft) -> None:
        positions = draft.positions()
        start = draft.first_statement().prev
        # For a node of Dynamo's, the last call that has been put behind it.
        tails: dict[fx.Node, fx.Node] = {}
        anchor = start
        for name, (call, after) in self.calls.items():
            if call.identity not in draft.held.layers:
                continue
            operands = [v for v in (*call.args, *call.kwargs.values()) if isinstance(v, NodeValue)]
            ahead = [anchor, draft.surviving(after), *(draft.nodes[v.name] for v in operands)]
            anchor = max(filter(None, ahead), key=positions.__getitem__)
            # 2.3 took a tuple of results apart at once.
            while anchor not in tails and is_unpacking(anchor.next):
                anchor = anchor.next
            with draft.graph.inserting_before(tails.get(anchor, anchor).next):
                tails[anchor] = draft.nodes[name] = insert_call(call, draft)
        positions = draft.positions()
        for name, operands_as_written in self.users.items():
            _feed(draft.nodes[name], operands_as_written, draft, positions)


def _feed(
    user: fx.Node, written: tuple[NodeValue, ...], draft: Draft, positions: dict[fx.Node, int]
) -> None:
    """With `a = skip(x)`, the first operand of `cat([a, x])` is the call and the second is not."""
    present: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), present.append)
    wanted: dict[fx.Node, list[fx.Node]] = {}
    for value in written:
        operand = draft.nodes[value.name]
        call = draft.nodes.get(value.via or "", operand)
        is_in_time = positions.get(call, 0) < positions.get(user, 0)
        wanted.setdefault(operand, []).append(call if is_in_time else operand)
    for operand, calls in wanted.items():
        if len(calls) != present.count(operand):  # Dynamo has repeated or merged operands.
            calls[:] = [operand if operand in calls else calls[-1]] * present.count(operand)
    user.args, user.kwargs = fx.map_arg(
        (user.args, user.kwargs), lambda node: wanted[node].pop(0) if node in wanted else node
    )
