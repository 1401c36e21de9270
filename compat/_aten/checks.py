"""Keep torch's checks of values away from the user's compiler, and run them after its code.

torch 2.3 left out the check for a singular matrix, and those for values out of range, so a vendor's
compiler may not know them. Eager mode raises there, and so must the compiled code. The compiler's
graph returns what is to be checked as its last outputs.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import fx, nn
from torch.nn import functional

from .._dynamo.aten import graphs as aten
from .._dynamo.graphs import output_node, outputs_of
from .._dynamo.inputs import placeholders
from .results import BoxedCode, boxed

ops = torch.ops.aten
Item = TypeVar("Item")
_CHECKING_CALLS = (functional.one_hot, functional.binary_cross_entropy, nn.BCELoss)


def is_check(node: fx.Node) -> bool:
    """Tell whether the node is a check that one of torch's operators makes, and not the user."""
    if _has_token(node):
        return aten.name_of(node.args[1]) == "_linalg_check_errors.default"
    if aten.name_of(node.target) == "_assert_async.msg":
        is_decomposed = node.meta.get("original_aten", node.target) is not node.target
        return is_decomposed or aten.caller_of(node) in _CHECKING_CALLS
    return aten.name_of(node.target) == "_linalg_check_errors.default"


def _has_token(node: fx.Node) -> bool:
    return aten.name_of(node.target) == "with_effects"


@dataclass(frozen=True)
class Checks:
    """A graph without its checks, and what is needed to run them around its compiled code."""

    gm: fx.GraphModule
    # The number of outputs ahead of those that are only there to be checked.
    output_count: int
    # Takes the arguments at `checked_inputs`, and then those last outputs.
    check: fx.GraphModule | None = None
    checked_inputs: Sequence[int] = ()
    # The position among the inputs and among the outputs of each token that only checks needed.
    tokens: Sequence[tuple[int, int]] = ()

    def without_tokens(self, inputs: Sequence[Item]) -> list[Item]:
        positions = {position for position, _ in self.tokens}
        return [item for position, item in enumerate(inputs) if position not in positions]

    def around(self, code: BoxedCode) -> BoxedCode:
        """Return code that takes and returns what the whole graph did, and makes its checks."""
        check = self.check
        if check is None:
            return code

        def run(args: list[object]) -> list[object]:
            checked = [args[position] for position in self.checked_inputs]
            tokens = sorted((out, args[position]) for position, out in self.tokens)
            args[:] = self.without_tokens(args)
            results = code(args)
            check.forward(*checked, *results[self.output_count :])
            del results[self.output_count :]
            for position, token in tokens:
                results.insert(position, token)
            return results

        return boxed(run)


def split_off(gm: fx.GraphModule) -> Checks:
    """Return the graph without its checks. The graph that is given stays as it is."""
    if not _movable_nodes(gm.graph):
        return Checks(gm, len(outputs_of(gm.graph)))
    graph = copy.deepcopy(gm.graph)
    moved = _movable_nodes(graph)
    inputs = placeholders(graph)
    tokens = dict.fromkeys(_bypass_token(node) for node in moved if _has_token(node))
    operands = dict.fromkeys(o for node in moved for o in node.all_input_nodes if o not in moved)
    given = [operand for operand in operands if operand.op == "placeholder"]
    computed = [operand for operand in operands if operand.op != "placeholder"]

    check_graph = fx.Graph()
    copies = {operand: check_graph.placeholder(operand.name) for operand in [*given, *computed]}
    for node in moved:
        copies[node] = check_graph.node_copy(node, copies.__getitem__)
    check_graph.output(None)
    for node in reversed(moved):
        graph.erase_node(node)

    outputs: list[Any] = outputs_of(graph)
    idle = [t for t in tokens if t in inputs and list(t.users) == [output_node(graph)]]
    token_positions = [(inputs.index(token), outputs.index(token)) for token in idle]
    outputs = [output for output in outputs if output not in idle]
    output_node(graph).args = ([*outputs, *computed],)
    output_node(graph).meta = {}  # It describes the outputs by their old positions.
    for token in idle:
        graph.erase_node(token)
    result = fx.GraphModule(gm, graph)
    result.meta.update(gm.meta)
    check = fx.GraphModule({}, check_graph)
    return Checks(result, len(outputs), check, list(map(inputs.index, given)), token_positions)


def _movable_nodes(graph: fx.Graph) -> list[fx.Node]:
    """Return the checks, and the boolean values that only they use, in the graph's order."""
    written = {node.args[0] for node in graph.nodes if node.target is ops.copy_.default}
    moved: dict[fx.Node, None] = {}
    for node in reversed(graph.nodes):
        is_boolean = getattr(aten.value_of(node), "dtype", None) is torch.bool
        serves_checks = is_boolean and node.users and moved.keys() >= node.users.keys()
        # The checks run last, and so must not read an input that the graph has overwritten.
        may_wait = written.isdisjoint(node.all_input_nodes)
        if is_check(node) or (serves_checks and may_wait and aten.is_aten_operator(node.target)):
            moved[node] = None
    return list(reversed(moved))


def _bypass_token(node: fx.Node) -> fx.Node:
    """Make a plain call of a check that passes on an effect token, and return that token."""
    token, target, *args = node.args
    assert isinstance(token, fx.Node)
    for item in list(node.users):
        item.replace_all_uses_with(token)
        node.graph.erase_node(item)
    node.target = target  # type: ignore[assignment]
    node.args = tuple(args)
    return token
