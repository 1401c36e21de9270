"""Read dynamic sizes from tensors and compute with Python's operators, as torch 2.3 did."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from ..._dynamo.effects import Effects
from ..._dynamo.examples import dimensions, example_of, expression, is_scalar
from ..._dynamo.graphs import is_erased
from ..._dynamo.operators import qualified_name
from ..._dynamo.release import RELEASE
from ..._options import Options
from ..._order.result import AnalysedInput, Analysis
from ..editor import GraphEditor, replace_uses
from .decisions import Decisions

_NEW_ARITHMETIC = ("torch.Size", "torch.sym_sum")
_METHODS = {"SIZE": "size", "STRIDE": "stride", "STORAGE_OFFSET": "storage_offset"}


@dataclass(frozen=True)
class Read:
    """A way to read a size, a stride or the offset from a tensor."""

    tensor_name: str
    method: str
    axis: int | None
    # The method's arguments. Without any, `size` gives the whole shape, which is then indexed.
    args: tuple[int | None, ...] = ()
    kwargs: tuple[tuple[str, int], ...] = ()
    # The node that came last before the code asked.
    after: str | None = None


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan to read sizes from tensors. Under `sizes="tensors"`, also remove their inputs."""
    if options.sizes != "tensors" and (options.order == "native" or RELEASE.is_reference):
        return
    if not any(graph_input.role in ("size", "int") for graph_input in analysis.inputs):
        return
    graph = analysis.gm.graph
    removed = decisions.removed_inputs
    sizes = [graph_input for graph_input in analysis.inputs if graph_input.role == "size"]
    remaining = [size for size in sizes if size.node.name not in removed]
    reshaped = Effects(graph).reshaped
    tensors = [t for t in analysis.inputs if t.role == "tensor" and t.node.name not in removed]
    reads = _reads_from(tensors, analysis, reshaped)
    # torch 2.3 had no input for a size that only a weight has.
    from_weights = _reads_from(decisions.resized_weights, analysis, reshaped)
    needless = from_weights.keys() - reads.keys()
    reads.update({size: from_weights[size] for size in needless})
    if options.sizes == "tensors":
        needless = set(reads)
    removed |= {
        s.node.name: "read from its tensor" for s in remaining if expression(s.value) in needless
    }
    restored: dict[object, fx.Node] = {given.key: given.node for given in analysis.restored}
    size_reads = analysis.walked.walk.size_reads if analysis.walked and analysis.is_whole else []
    for asked in size_reads:
        tensor = restored.get(asked.tensor, asked.tensor)
        if isinstance(tensor, int) or (tensor is asked.tensor and tensor.graph is not graph):
            continue
        example = example_of(tensor)
        if id(example) not in reshaped and tensor.name not in removed:
            after = asked.after.name if asked.after else None
            read = Read(
                tensor.name, "size", asked.axis, asked.args, (*asked.kwargs.items(),), after
            )
            reads[expression(example.shape[asked.axis])].append(read)
    is_used = any(size.node.users for size in sizes)
    if is_used or any(qualified_name(node) in _NEW_ARITHMETIC for node in graph.nodes):
        frozen_reads = {size: tuple(ways) for size, ways in reads.items()}
        decisions.rewrites.append(
            ReadSizes(frozen_reads, frozenset(s.node.name for s in remaining))
        )


def _reads_from(
    tensors: Iterable[AnalysedInput], analysis: Analysis, reshaped_ids: Container[int]
) -> dict[Hashable, list[Read]]:
    """Return for each symbol the way to read it from the first of the tensors that has it."""
    ranks = {key: rank for rank, key in enumerate(analysis.reference_order)}
    reads: dict[Hashable, list[Read]] = collections.defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: ranks.get(tensor.key, len(ranks))):
        example = example_of(tensor.node)
        if id(example) in reshaped_ids:
            continue
        for dimension in dimensions(example):
            if dimension.kind in _METHODS and dimension.expression not in reads:
                args = (dimension.axis,) if dimension.kind == "STRIDE" else ()
                read = Read(tensor.node.name, _METHODS[dimension.kind], dimension.axis, args)
                reads[dimension.expression].append(read)
    return reads


@dataclass(frozen=True)
class ReadSizes:
    name: ClassVar[str] = "sizes"
    # By expression: an input that has it, and then each time that the code asked for it.
    reads: Mapping[Hashable, tuple[Read, ...]]
    size_inputs: frozenset[str]

    def apply(self, editor: GraphEditor) -> None:
        positions = editor.positions()
        # The size inputs, and the numbers that are computed from them alone.
        sizes = dict.fromkeys(editor.nodes[name] for name in self.size_inputs)
        inserted: dict[tuple[object, ...], fx.Node] = {}
        for user in list(positions):
            operands = user.all_input_nodes
            if operands and _is_arithmetic(user) and all(operand in sizes for operand in operands):
                sizes[user] = None
            for size in filter(sizes.__contains__, operands):
                if read := self._latest_read(size, user, editor, positions):
                    tensor = editor.nodes[read.tensor_name]
                    key = tensor, read.method, read.axis, read.args, read.kwargs
                    if key not in inserted:
                        inserted[key] = _insert_read(tensor, read, size, user)
                        editor.note_translation("a size input", f".{read.method}")
                    user.replace_input_with(size, inserted[key])
        shapes = [
            node.all_input_nodes[0] for node in inserted.values() if node.op == "call_function"
        ]
        for node in [*reversed(sizes), *inserted.values(), *shapes]:
            if not node.users and node.op != "placeholder":
                editor.graph.erase_node(node)
        for node in list(editor.graph.nodes):
            if node.op == "call_function" and qualified_name(node) in _NEW_ARITHMETIC:
                _use_plain_python(node, editor)

    def _latest_read(
        self, size: fx.Node, user: fx.Node, editor: GraphEditor, positions: dict[fx.Node, int]
    ) -> Read | None:
        """Return the last way to read this size that is possible ahead of `user`."""
        value = example_of(size)
        reads = self.reads.get(expression(value), ()) if isinstance(value, torch.SymInt) else ()
        for read in reversed(reads):
            tensor = editor.nodes[read.tensor_name]
            after = editor.nearest_surviving(read.after)
            # A tensor from inside a layer is gone, and its name now stands for the layer's result.
            is_same = example_of(tensor) is editor.original_examples[read.tensor_name]
            if not is_same or is_erased(tensor):
                continue
            if max(positions[tensor], positions[after or tensor]) < positions[user]:
                return read
        return None


def _is_arithmetic(node: fx.Node) -> bool:
    is_builtin = qualified_name(node).startswith(("operator.", "math.", "torch.sym_", "torch.Size"))
    return node.op == "call_function" and is_builtin and is_scalar(node)


def _insert_read(tensor: fx.Node, read: Read, size: fx.Node, user: fx.Node) -> fx.Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_method(read.method, (tensor, *read.args), dict(read.kwargs))
        if read.axis is not None and not read.args and not read.kwargs:
            shape = _with_meta(node, user, example_of(tensor).shape)
            node = user.graph.call_function(operator.getitem, (shape, read.axis))
    return _with_meta(node, user, example_of(size))


def _with_meta(node: fx.Node, neighbour: fx.Node, example: object) -> fx.Node:
    """Give a new node this example value, and the stack trace of the node beside it."""
    inherited = neighbour.meta.keys() & ("stack_trace", "nn_module_stack")
    node.meta = {key: neighbour.meta[key] for key in inherited}
    node.meta.update(example_value=example, source_fn_stack=[(node.name, node.target)])
    return node


def _use_plain_python(node: fx.Node, editor: GraphEditor) -> None:
    """Replace `torch.sym_sum` by additions, and `torch.Size` by a tuple where that is the same."""

    def add(left: fx.Node | int, right: fx.Node | int) -> fx.Node:
        a, b = (example_of(v) if isinstance(v, fx.Node) else v for v in (left, right))
        return _with_meta(node.graph.call_function(operator.add, (left, right)), node, a + b)

    items = node.args[0] if len(node.args) == 1 else node.args
    if not isinstance(items, (list, tuple)) or not items:
        return
    if node.target is not torch.Size:
        with node.graph.inserting_before(node):
            replace_uses(node, functools.reduce(add, items))
        editor.note_translation(qualified_name(node), "operator.add")
    elif all(map(_takes_a_tuple, node.users)):
        replace_uses(node, tuple(items))
        editor.note_translation(qualified_name(node), "a tuple")
    else:
        return
    node.graph.erase_node(node)


def _takes_a_tuple(user: fx.Node) -> bool:
    """Tell whether the node reads a tuple as a shape. `x.new`, for example, reads it as data."""
    name = qualified_name(user)
    is_torch = name.startswith((".", "torch.", "operator.")) and not isinstance(user.target, type)
    return user.op != "output" and is_torch and name not in (".new", ".numel")
