"""The two sides of a joint graph, which has the forward and the backward pass."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from torch import fx

from .._dynamo.aten import aot_autograd
from .._dynamo.aten import graphs as aten
from .._dynamo.examples import storages
from .._dynamo.graphs import outputs_of

# The key of `gm.meta` that says that `AotHooks` will compile the graph, and that of `node.meta`
# which asks it for a copy of this output, because the backward pass has come to use the original.
IS_LOWERED_BY_COMPAT = "compat_lowering"
NEEDS_A_COPY = "compat_needs_a_copy"
# The key of `gm.meta` that says that the program writes into one of its arguments.
WRITES_ARGUMENTS = "compat_writes_arguments"
# The key of `gm.meta` that asks it for copies of the gradients at these positions.
MERGED_GRADIENTS = "compat_merged_gradients"


def memory_of(value: object) -> frozenset[int]:
    """Return the ids of the storages behind a node's value."""
    return frozenset(storages(value.meta.get("val")) if isinstance(value, fx.Node) else ())


class Sides:
    """The nodes of a joint graph, by the side that needs them. Some are needed by neither alone."""

    def __init__(self, graph: fx.Graph, num_fwd_outputs: int) -> None:
        self.nodes: list[fx.Node] = [node for node in graph.nodes if node.op != "output"]
        outputs = outputs_of(graph)
        tangents = list(filter(aot_autograd.is_gradient_input, self.nodes))
        self.inputs = {node for node in self.nodes if node.op == "placeholder"} - set(tangents)
        # The nodes that depend on an output's gradient.
        self.backward = _reachable(tangents, lambda node: node.users)
        self.gradients = {node for node in outputs[num_fwd_outputs:] if isinstance(node, fx.Node)}
        # The nodes that were traced in the forward pass. On releases that do not tag them, this is
        # every node that depends on no gradient.
        count = aot_autograd.count_forward_nodes(self.nodes)
        self.is_tagged = count is not None
        self.traced_in_forward = set(self.nodes[:count]) - self.backward
        # The nodes that the forward outputs and side effects need. Any other node, such as a
        # `detach`, can run in the backward graph.
        effects = [node for node in self.traced_in_forward if has_effect(node)]
        effects += filter(aot_autograd.is_forward_write, self.nodes)
        self.forward = set(self.inputs)
        self.add_to_forward([*outputs[:num_fwd_outputs], *effects])

    def add_to_forward(self, nodes: Iterable[object]) -> None:
        """Have the forward graph compute these nodes, and all that they need."""
        self.forward |= _reachable(nodes, lambda node: node.all_input_nodes)


def has_effect(node: fx.Node) -> bool:
    """Tell whether the node draws random numbers, writes into an input or checks a value."""
    return aten.is_operator(node.target) and not aten.is_pure(node)


def is_view(node: fx.Node) -> bool:
    """Tell whether the node's value shares memory with one of its operands."""
    if getattr(node.target, "is_view", False):  # A rewrite may have replaced the operand's value.
        return True
    return any(memory_of(node) & memory_of(operand) for operand in node.all_input_nodes)


def _reachable(
    start: Iterable[object], neighbours: Callable[[fx.Node], Iterable[fx.Node]]
) -> set[fx.Node]:
    pending = [node for node in start if isinstance(node, fx.Node)]
    reached = set(pending)
    for node in pending:
        new = [neighbour for neighbour in neighbours(node) if neighbour not in reached]
        reached.update(new)
        pending += new
    return reached


def merge_equal_nodes(joint: fx.GraphModule, num_fwd_outputs: int) -> None:
    """Replace each node by an earlier one that computes the same, as torch 2.3 did.

    Unlike there, outputs and gradients stay distinct tensors, which the user can edit in place.
    """
    outputs = outputs_of(joint.graph)
    output_counts = collections.Counter(s for output in outputs for s in memory_of(output))
    returned = {s for output in outputs[:num_fwd_outputs] for s in memory_of(output)}
    may_copy = joint.meta.get(IS_LOWERED_BY_COMPAT, False)
    gradients = [memory_of(output) for output in outputs[num_fwd_outputs:]]
    merged_gradients = joint.meta[MERGED_GRADIENTS] = set[int]()
    first_nodes: dict[object, fx.Node] = {}
    for node in filter(aten.is_pure, list(joint.graph.nodes)):
        key = (node.target, repr(node.args), repr(node.kwargs))
        memory = memory_of(node)
        if key in first_nodes and memory.isdisjoint(returned if may_copy else output_counts):
            if not memory_of(first_nodes[key]).isdisjoint(returned):
                first_nodes[key].meta[NEEDS_A_COPY] = True
            if not is_view(node):
                merged_gradients.update(n for n, other in enumerate(gradients) if memory & other)
            node.replace_all_uses_with(first_nodes[key])
            joint.graph.erase_node(node)
        elif memory.isdisjoint(returned):
            first_nodes.setdefault(key, node)
        elif may_copy and node in outputs and not is_view(node):
            is_returned_once = all(output_counts[storage] == 1 for storage in memory)
            if is_returned_once:
                first_nodes.setdefault(key, node)
