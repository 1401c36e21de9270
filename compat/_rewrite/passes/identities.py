"""Put back the calls of layers such as `Identity`, which return their input and left no node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import fx, nn

from ..._base.problem import Problem, Reason
from ..._dynamo.examples import is_unpacking
from ..._options import Options
from ..._order.layers.matching import LayerCall, Operand
from ..._order.result import Analysis, WalkedFrame
from ..editor import GraphEditor
from .decisions import Decisions
from .layer_calls import REMEDY, CallPlanner, NodeArgument, PlannedCall, insert_call, node_argument

_MAY_BE_MISSING = Problem(
    Reason.MISSING_IDENTITY,
    "Identity layers may be missing from the graph, because the code could not be followed to its "
    "end",
    REMEDY,
)


class PlacedCall(NamedTuple):
    call: PlannedCall
    # The node that came last before the call.
    after: str | None


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan a node for each call that the walk saw returning its input."""
    walked = analysis.guardable
    if walked is None or options.weights != "modules":
        return
    if not walked.walk.is_complete and nn.Identity in map(type, walked.modules.by_id.values()):
        decisions.problems.append(_MAY_BE_MISSING)
    seen_calls = [call for call in walked.walk.calls if not call.region.nodes]
    # If there are layers already, another wrapper has been here, or this torch keeps them itself.
    if not seen_calls or any(node.op == "call_module" for node in analysis.gm.graph.nodes):
        return
    planner = CallPlanner(analysis, walked, decisions)
    counterpart = walked.matcher.counterpart
    calls = {}
    for seen in seen_calls:
        if not analysis.is_whole and not _is_in_this_part(seen, walked):
            continue
        call = planner.plan(seen.region, seen)
        after = counterpart(seen.after)
        if call and not (after and after.name in decisions.inside_forward_calls):
            calls[f"call {seen.number}"] = PlacedCall(call, after.name if after else None)
    planner.report_failures()
    users = {}
    for node, written in walked.walk.operands.items():
        operands = [Operand(counterpart(operand.node), operand.via) for operand in written]
        if user := counterpart(node):
            users[user.name] = tuple(node_argument(operand) for operand in operands if operand.node)
    if calls:
        decisions.rewrites.append(InsertIdentities(calls, users))


def _is_in_this_part(call: LayerCall, walked: WalkedFrame) -> bool:
    """Tell whether the call belongs to this part of a graph that DDP has split."""
    neighbours = [
        node
        for node, operands in walked.walk.operands.items()
        if node.op != "output" and any(operand.via == call.number for operand in operands)
    ]
    if not neighbours and call.after:
        neighbours = [call.after]
    counterparts = map(walked.matcher.counterpart, neighbours)
    return not neighbours or any(node and node.op.startswith("call") for node in counterparts)


@dataclass(frozen=True)
class InsertIdentities:
    name: ClassVar[str] = "identities"
    # By the name that its result goes by.
    calls: Mapping[str, PlacedCall]
    # By node, its tensor operands as the code wrote them.
    users: Mapping[str, tuple[NodeArgument, ...]]

    def apply(self, editor: GraphEditor) -> None:
        positions = editor.positions()
        anchor = editor.first_statement().prev
        # For a node of Dynamo's, the last call that has been put behind it.
        last_calls: dict[fx.Node, fx.Node] = {}
        for name, (call, after) in self.calls.items():
            if call.layer_key not in editor.state.layers:
                continue
            arguments = (*call.args, *call.kwargs.values())
            operands = [editor.nodes[a.node_name] for a in arguments if isinstance(a, NodeArgument)]
            earlier = filter(None, [anchor, editor.nearest_surviving(after), *operands])
            anchor = max(earlier, key=positions.__getitem__)
            # 2.3 took a tuple of results apart at once.
            while anchor not in last_calls and is_unpacking(anchor.next):
                anchor = anchor.next
            with editor.graph.inserting_before(last_calls.get(anchor, anchor).next):
                last_calls[anchor] = editor.nodes[name] = insert_call(call, editor)
        positions = editor.positions()
        for name, written in self.users.items():
            _use_calls(editor.nodes[name], written, editor.nodes, positions)


def _use_calls(
    user: fx.Node,
    written: tuple[NodeArgument, ...],
    nodes: Mapping[str, fx.Node],
    positions: Mapping[fx.Node, int],
) -> None:
    """Give a node the result of an identity wherever the code passed that.

    With `a = skip(x)`, the first operand of `cat([a, x])` is the call and the second is not.
    """
    present: list[fx.Node] = []
    fx.map_arg((user.args, user.kwargs), present.append)
    replacements: dict[fx.Node, list[fx.Node]] = {}
    for argument in written:
        operand = nodes[argument.node_name]
        call = nodes.get(argument.via or "", operand)
        is_in_time = positions.get(call, 0) < positions.get(user, 0)
        replacements.setdefault(operand, []).append(call if is_in_time else operand)
    for operand, calls in replacements.items():
        if len(calls) != present.count(operand):  # Dynamo has repeated or merged operands.
            calls[:] = [operand if operand in calls else calls[-1]] * present.count(operand)
    user.args, user.kwargs = fx.map_arg(
        (user.args, user.kwargs), lambda n: replacements[n].pop(0) if n in replacements else n
    )
