"""What a rewrite of a node is given and returns, and the edits that several rewrites share."""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from .._base.code import Code
from .._dynamo.aten import graphs as aten
from .._dynamo.aten.graphs import value_of
from .._dynamo.examples import expression, hint
from .._dynamo.graphs import is_erased, output_node
from .._dynamo.inputs import placeholders

_ABOUT_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "desc", "eager_input_vals")


class Outcome(enum.Enum):
    DONE = enum.auto()
    # The graph does not show that the rewrite would be exact, so this torch's form stays.
    KEPT = enum.auto()
    # The node has the operator that the rewrite is for, but torch 2.3 had it there too.
    UNRELATED = enum.auto()


class Slice(NamedTuple):
    # The size of the whole tensor along the axis.
    length: int
    axis: int
    start: int
    # None for a `select`.
    stop: int | None


@dataclass(frozen=True)
class Context:
    """What the rewrites of one graph know beyond the node itself."""

    # The user's decompositions, and those completed with compat's own for tracing.
    requested: aten.Table
    tracing_table: aten.Table
    # The tensors that the forward pass returns.
    results: list[fx.Node] = field(default_factory=list)
    # For each node of a backward pass, the operator whose gradient it helps to compute.
    differentiated: Mapping[fx.Node, object] = field(default_factory=dict)
    # For each slice that equals a piece of a split, the function that takes that piece.
    pieces: Mapping[Slice, Code] = field(default_factory=dict)
    # The nodes that rewrites have added, which further rewrites may apply to.
    added: list[fx.Node] = field(default_factory=list)


def erase_if_unused(nodes: Iterable[fx.Node]) -> None:
    """Erase those of the nodes that nothing uses, and then their operands in turn."""
    pending = list(nodes)
    for node in pending:
        if aten.is_pure(node) and not node.users and not is_erased(node):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def inherited_meta(node: fx.Node) -> dict[str, object]:
    """Return the metadata that a new node takes over from the one that it replaces."""
    return {key: value for key, value in node.meta.items() if key not in _ABOUT_THE_VALUE}


def retarget(node: fx.Node, target: aten.Operator, context: Context) -> Outcome:
    """Give the node another operator with the same result, decomposed if the user asks for that."""
    node.target = target
    decompose_if_requested(node, context)
    return Outcome.DONE


def decompose_if_requested(node: fx.Node, context: Context) -> None:
    """Apply the user's table to a node that was made after tracing."""
    target: Any = node.target
    if target in context.requested:
        inline(node, target, context, checks_layout=False)


def inline(node: fx.Node, function: Code, context: Context, checks_layout: bool = True) -> Outcome:
    """Replace the node by the operators that `function` runs on its arguments.

    The node stays if the result would have another dtype, shape or strides.
    """
    if any(value_of(operand) is None for operand in node.all_input_nodes):
        return Outcome.KEPT
    traced = aten.trace_call(node, function, context.tracing_table)
    traced.eliminate_dead_code()
    if any(new.op == "get_attr" or new.target is function for new in traced.nodes):
        return Outcome.KEPT
    returned: Any = output_node(traced).args[0]
    if checks_layout and _layout(fx.map_arg(returned, value_of)) != _layout(value_of(node)):
        return Outcome.KEPT
    operands = node.all_input_nodes
    copies = dict(zip(placeholders(traced), operands, strict=True))
    with node.graph.inserting_before(node):
        result: Any = node.graph.graph_copy(traced, copies)
    for new, copy in copies.items():
        if new.op != "placeholder":
            copy.meta.update(inherited_meta(node))
            aten.add_tensor_meta(copy)
            context.added.append(copy)
    for user in list(node.users):
        if user.target is operator.getitem and isinstance(result, (tuple, list)):
            user.replace_all_uses_with(result[user.args[1]])  # type: ignore[index]
            node.graph.erase_node(user)
        else:
            user.replace_input_with(node, result)
    node.graph.erase_node(node)
    for copy in copies.values():
        if copy.target is torch.ops.aten.sym_size.int and copy not in operands:
            _reuse_earlier_size(copy)
    return Outcome.DONE


def _reuse_earlier_size(read: fx.Node) -> None:
    """Use the node that already has this size. A second read would split a vendor's partition."""
    size = expression(value_of(read))
    symbolic = filter(aten.is_symbolic, read.graph.nodes)
    first = next((node for node in symbolic if expression(value_of(node)) == size), read)
    if first is not read and aten.is_symbolic(read):
        read.replace_all_uses_with(first)
        read.graph.erase_node(read)


def _layout(value: object) -> object:
    """Return the dtype, the shape and the strides that matter, of each tensor in a value."""
    if isinstance(value, (tuple, list)):
        return list(map(_layout, value))
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None
    sizes = list(map(hint, value.shape))
    strides = [
        hint(stride) for size, stride in zip(sizes, value.stride(), strict=True) if size != 1
    ]
    return value.dtype, sizes, [] if expression(value.numel()) == 0 else strides
