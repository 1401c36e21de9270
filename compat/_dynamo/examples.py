"""Read the fake tensors and symbolic numbers that Dynamo leaves on nodes, without adding guards."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from operator import methodcaller
from typing import Any, NamedTuple, cast

import torch
from torch import fx

from .release import since

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Dimension(NamedTuple):
    """A symbolic size, stride or offset."""

    # "SIZE", "STRIDE", "STORAGE_OFFSET", "BASE" (a size of a view's base) or "VALUE" (an integer).
    kind: str
    axis: int | None
    # The symbol that it was given, and what that has since been found to equal.
    first_symbol: Hashable
    expression: Hashable


class TensorKind(NamedTuple):
    """What the examples that torch 2.3 gave an ATen compiler showed of the real tensors."""

    is_parameter: bool
    requires_grad: bool

    @classmethod
    def of(cls, value: object) -> TensorKind:
        """Return the kind of a tensor. Any other value is of the plain kind."""
        requires_grad = isinstance(value, torch.Tensor) and value.requires_grad
        return cls(isinstance(value, torch.nn.Parameter), requires_grad)

    def given_to(self, example: Any) -> object:
        """Return the example as a tensor of this kind, which later releases have detached."""
        if not is_plain_tensor(example) or TensorKind.of(example) == self:
            return example
        with example.fake_mode:
            if self.is_parameter:
                return torch.nn.Parameter(example.detach(), self.requires_grad)
            return example.detach().requires_grad_(self.requires_grad)


def example_of(node: fx.Node) -> Any:
    """Return the fake tensor or number that Dynamo has noted for a node, or None."""
    return node.meta.get("example_value")


def dimensions(example: object) -> list[Dimension]:
    """Return the symbols of a fake tensor or integer, in the order in which Dynamo makes them."""
    numbers: list[tuple[str, int | None, object]] = [("VALUE", None, example)]
    if isinstance(example, torch.Tensor):
        base_sizes = () if example._base is None else example._base.shape
        # The tensor that a view is taken from gets its symbols first.
        numbers = [("BASE", None, size) for size in base_sizes]
        numbers += [("SIZE", axis, size) for axis, size in enumerate(example.shape)]
        if example.layout is torch.strided:
            numbers += [("STRIDE", axis, stride) for axis, stride in enumerate(example.stride())]
            numbers.append(("STORAGE_OFFSET", None, example.storage_offset()))
    return [
        Dimension(kind, axis, value.node._expr, expression(value))
        for kind, axis, value in numbers
        if isinstance(value, torch.SymInt) and _has_formula(value) and is_symbol(value.node._expr)
    ]


def _has_formula(number: Any) -> bool:
    """Tell whether a symbolic number is one of sympy's. A nested tensor's ragged size is not."""
    return isinstance(number.node, torch.fx.experimental.sym_node.SymNode)


def is_symbol(expression: object) -> bool:
    return bool(getattr(expression, "is_Symbol", False))


def float_symbol(example: object) -> object:
    """Return the symbol of the float that Dynamo has wrapped in this fake tensor, or None."""
    memo = (
        example.item_memo
        if since(4) and isinstance(example, torch._subclasses.FakeTensor)
        else None
    )
    symbol = memo.node._expr if isinstance(memo, torch.SymFloat) else None
    return symbol if is_symbol(symbol) else None


def constant_of(example: object) -> object:
    """Return the real value of a fake tensor that was computed from constants alone, or None."""
    return example.constant if isinstance(example, torch._subclasses.FakeTensor) else None


def hint(value: object) -> Any:
    """Return the value that a symbolic number has in this call, or None."""
    if isinstance(value, SYMBOLIC):
        return value.node.hint if _has_formula(value) else None
    return value


def expression(value: object) -> Hashable:
    """Return what a symbolic number is known to equal. Any other value is returned as it is."""
    if isinstance(value, SYMBOLIC):
        known: Any = value.node.expr if _has_formula(value) else None
        return int(known) if getattr(known, "is_Integer", False) else known
    return value


def is_scalar(node: fx.Node) -> bool:
    """Tell whether the node computes a number or a shape."""
    value = example_of(node)
    values = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, (*SYMBOLIC, int, float)) for item in values)


def is_unpacking(node: fx.Node) -> bool:
    """Tell whether the node picks one of an operation's several results."""
    whole = node.args[0] if node.target is operator.getitem else None
    return isinstance(whole, fx.Node) and isinstance(example_of(whole), (tuple, list))


def storages(value: object) -> set[int]:
    """Return an id for the memory behind each tensor in an example. Views have the same."""
    if isinstance(value, (tuple, list)):
        return {storage for item in value for storage in storages(item)}
    if not isinstance(value, torch.Tensor):
        return set()
    tensor = _unwrapped(value)
    return {tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)}


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside the wrappers of `vmap` and `grad`, which have no storage."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_plain_tensor(value: object) -> bool:
    """Tell whether an example is a strided tensor that no subclass and no transform wraps."""
    is_fake = type(value) is torch._subclasses.FakeTensor
    return is_fake and value.layout is torch.strided and _unwrapped(value) is value  # type: ignore[attr-defined, arg-type]


def was_written(tensor: object) -> bool:
    """Tell whether an operation has changed this fake tensor, or a view of it, in place."""
    return isinstance(tensor, torch.Tensor) and not tensor.is_inference() and tensor._version > 0


def dimension_reader(kind: str, axis: int | None) -> Callable[[object], int]:
    """Return the function that reads a symbol's value from the tensor or the integer that has it.

    The kind is a tensor's "SIZE", "STRIDE" or "STORAGE_OFFSET", or an integer's "VALUE".
    """
    if kind == "VALUE":
        return lambda number: cast(int, number)
    if kind == "STORAGE_OFFSET":
        return methodcaller("storage_offset")
    return methodcaller("size" if kind == "SIZE" else "stride", axis)
