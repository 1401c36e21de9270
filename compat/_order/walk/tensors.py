"""Tensor operations. None is computed: its result is read from the node that Dynamo made of it."""

from __future__ import annotations

import operator
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..._base import static
from ..._base.paths import attribute_path
from ..._dynamo.examples import constant_of, example_of, hint
from ..._dynamo.graphs import output_node
from ..layers.matching import Operand
from . import rules
from .cursor import MIRRORED, Cursor, is_mirrorable, operation_name
from .result import SizeRead
from .state import Walk
from .values import (
    CONSTANTS,
    UNKNOWN,
    Bound,
    Keywords,
    NativeMethod,
    Object,
    Raised,
    Tensor,
    Value,
    run_builtin,
)

_FACTS = {"dtype", "device", "layout", "ndim", "requires_grad", "is_cuda", "is_cpu", "is_meta"}
_FACTS |= {"is_sparse", "is_nested", "is_quantized", "is_leaf", "is_mkldnn"}
_SIZE_QUERIES = {"size", "numel", "nelement", "stride"}
QUERIES = _SIZE_QUERIES | {"dim", "ndimension", "is_contiguous", "is_floating_point"}
QUERIES |= {"is_complex", "element_size"}


def attribute(walk: Walk, tensor: Tensor, name: str) -> Value:
    """Return an attribute of a tensor."""
    if name == "shape":
        return method(walk, "size", tensor)
    if name in _FACTS:
        return getattr(tensor.example, name, UNKNOWN)
    assigned = walk.heap.tensor_attributes.get(id(tensor.origin.live)) if tensor.origin else None
    if name in (fields := assigned or tensor.fields or {}):
        return rules.load_global_or_attribute(walk, fields[name])
    if origin := tensor.origin:
        attributes = static.instance_dict(origin.live)
        if name in attributes or (name == "grad" and origin.live.is_leaf):
            path = attribute_path(origin.path, name)
            live = static.stored(origin.live, name)
            return rules.load_global_or_attribute(walk, walk.heap.load(live, path, origin.is_owned))
    cls = type(origin.live) if origin else torch.Tensor
    entry = static.class_attribute(cls, name)
    if entry is static.MISSING and tensor.node and walk.cursor.has_call(name, tensor.node):
        # A method of NumPy's.
        return Bound(NativeMethod(name), (tensor,))
    if entry is static.MISSING:
        if origin and static.inherits(cls, torch.Tensor):
            raise Raised(AttributeError)
        return UNKNOWN
    if type(entry) in (types.GetSetDescriptorType, property):
        node = _claim(walk, "detach" if name == "data" else "getattr", [tensor])
        return UNKNOWN if node is None else from_node(node)
    return Bound(NativeMethod(name), (tensor,))


def method(walk: Walk, name: str, tensor: Tensor, /, *args: Value, **kwargs: Value) -> Value:
    """Call a method of a tensor."""
    operands = rules.graph_operation(walk, [tensor, *args], kwargs)
    if name in QUERIES:
        return _query(
            walk, name, tensor, rules.as_constant(walk, args), rules.as_constant(walk, kwargs)
        )
    if name in ("item", "tolist"):
        constant = constant_of(tensor.example)
        return UNKNOWN if constant is None else run_builtin(getattr(constant, name))
    result = apply(walk, name, operands)
    if name.endswith("_") and isinstance(result, Tensor):
        result.origin = tensor.origin
        result.example = tensor.example
    return result


def _query(walk: Walk, name: str, tensor: Tensor, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Answer a question about a tensor's shape or type from its example."""
    example = tensor.example
    key = id(tensor.origin.live) if tensor.origin else 0
    if key in walk.trace.dropped and name in _SIZE_QUERIES:
        _note_dropped_read(walk, key, name, args, kwargs)
    if not isinstance(example, torch.Tensor) or example.is_nested:
        return UNKNOWN
    if name == "size" and tensor.node and not walk.in_subgraph:
        _note_size_read(walk, tensor.node, example_of(tensor.node), args, kwargs)
    # Asking a symbolic tensor could add guards, so a stand-in with this call's sizes answers.
    sizes = [hint(size) for size in example.shape]
    if None in sizes:
        shape = tuple(UNKNOWN if size is None else size for size in sizes)
        answers: Keywords = {"size": shape, "dim": len(shape)}
        whole = answers.get(name, UNKNOWN)
        return run_builtin(operator.getitem, whole, *args) if args else whole
    if name == "size" and not kwargs:
        return (
            run_builtin(operator.getitem, sizes, *args) if args else run_builtin(torch.Size, sizes)
        )
    strides = [hint(stride) for stride in example.stride()]
    stand_in = torch.empty_strided(sizes, strides, dtype=example.dtype, device="meta")
    return run_builtin(getattr(stand_in, name), *args, **kwargs)


def _note_dropped_read(walk: Walk, key: int, name: str, args: Any, kwargs: Any) -> None:
    """Note that the code asks for a size of a tensor that is no input."""
    example = walk.trace.dropped[key]
    if example.is_nested:
        return
    sizes = example.stride() if name == "stride" else tuple(example.shape)
    axis = next(iter([*args, *kwargs.values()]), None)
    rules.read_sizes(walk, key, [sizes[axis]] if type(axis) is int else sizes)
    if name == "size" and not walk.in_subgraph:
        _note_size_read(walk, key, example, args, kwargs)


def _note_size_read(
    walk: Walk, node: fx.Node | int, example: object, args: Any, kwargs: Any
) -> None:
    shape = getattr(example, "shape", ())
    asked = [*args, *kwargs.values(), walk.frames[-1].upcoming_index][0]
    for axis, size in enumerate(shape):
        is_asked = asked is None or (type(asked) is int and asked % len(shape) == axis)
        if is_asked and isinstance(size, torch.SymInt):
            read = SizeRead(node, axis, tuple(args), kwargs, walk.cursor.latest)
            walk.findings.size_reads.append(read)


def operate(walk: Walk, name: str, values: Sequence[Value]) -> Value:
    """Apply the operator with this name to values of which one is a tensor, or unknown."""
    operands = rules.graph_operation(walk, values, {})
    name = operation_name(name)
    if not operands:  # Unknown numbers, or the results of operations that the walk lost sight of.
        return UNKNOWN
    result = apply(walk, name, operands, values[1] if name == "getitem" else None)
    node = result.node if isinstance(result, Tensor) else None
    if name in MIRRORED and type(values[0]) in (int, float, bool) and node and is_mirrorable(node):
        walk.findings.mirrored[node] = getattr(operator, name)
    is_in_place = name[0] == "i" and name != "invert"
    if is_in_place and isinstance(values[0], Tensor) and isinstance(result, Tensor):
        result.origin = values[0].origin
    return result


def apply(walk: Walk, name: str, operands: list[Tensor], index: Value = None) -> Value:
    """Claim the node of an operation on these tensors, and return its result."""
    node = _claim(walk, name, operands, index)
    if node is not None:
        return from_node(node)
    if name != "setitem" and not walk.cursor.finished:
        walk.cursor.misses += 1
    return Tensor()


def _claim(walk: Walk, name: str, operands: list[Tensor], index: Value = None) -> fx.Node | None:
    node = walk.cursor.claim(operation_name(name), operands, index)
    walk.findings.note_use([node] if node else [], operands)
    return node


def as_operand(value: Value) -> object:
    """Return a constant as it is, and any other argument as an `Operand`."""
    if isinstance(value, Tensor):
        return Operand(value.node, value.via)
    return value if type(value) in CONSTANTS else Operand()


def from_node(node: fx.Node) -> Value:
    """Return the walk's value for a node's result."""
    example = example_of(node)
    if not isinstance(example, (tuple, list)):
        return _from_example(example, node)
    picks = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    return from_result(example, [picks.get(index, item) for index, item in enumerate(example)])


def from_result(like: object, items: Sequence[object]) -> Value:
    """Return the walk's value for a tuple of results, of which the used ones are nodes."""
    values = tuple(from_node(i) if isinstance(i, fx.Node) else _from_example(i) for i in items)
    return Object(type(like), content=values) if static.field_names(type(like)) else values


def _from_example(example: object, node: fx.Node | None = None) -> Value:
    if isinstance(example, (tuple, list)):
        return from_result(example, example)
    if isinstance(example, torch.Tensor):
        return Tensor(node, example)
    return None if example is None else UNKNOWN


def higher_order(
    walk: Walk, name: str, bodies: Sequence[Value], args: Sequence[Value], kwargs: Keywords
) -> Value:
    """Walk functions that Dynamo traced as subgraphs of one node, as for `cond`."""
    node = walk.cursor.claim(name)
    if node is None:  # This release traced it in line.
        return walk.call(bodies[0], list(args), kwargs)
    owner = node.graph.owning_module
    parts = [getattr(owner, str(a.target)) for a in node.all_input_nodes if a.op == "get_attr"]
    graphs = [part.graph for part in parts if isinstance(part, fx.GraphModule)]
    outer = walk.cursor
    try:
        for body, graph in zip(bodies, graphs, strict=False):
            walk.cursor = Cursor(graph)
            result = walk.call(body, list(args), kwargs)
            outer.misses += walk.cursor.mismatch
    finally:
        walk.cursor = outer
    # The subgraph's nodes mean nothing outside it. Its outputs stand for them.
    (returned,) = output_node(graph).args
    outside = from_node(node)
    pairs = zip(
        *(v if isinstance(v, (tuple, list)) else [v] for v in (returned, outside)), strict=False
    )
    nodes = {inner: value.node for inner, value in pairs if isinstance(value, Tensor)}
    for tensor in rules.graph_operation(walk, [result], {}):
        if tensor.node is not None and tensor.node.graph is graph:
            tensor.node = nodes.get(tensor.node)
    return result
