"""Decompositions that lead to torch 2.3's operators, where today's do not or are gone.

A function returns `NotImplemented` where it would not be exact, and the operator then stays.
"""

from __future__ import annotations

import functools
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._base.code import Code
from .._dynamo.aot_autograd import torch_decompositions

ops = torch.ops.aten
Function = TypeVar("Function", bound=Code)
_SUM = 0  # The mode of an embedding bag.


def torchs_own(name: str) -> Code:
    """Return a function that calls torch's decomposition of the operator with this name."""
    return lambda *args, **kwargs: torch_decompositions()[getattr(ops, name).default](
        *args, **kwargs
    )


def _in_float(function: Function) -> Function:
    """Make the function compute in float32 for half-precision tensors, as the kernel does."""

    @functools.wraps(function)
    def widened(*args: Any) -> Tensor:
        dtype = args[0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        result: Tensor = function(
            *(a.to(wide) if getattr(a, "dtype", None) == dtype else a for a in args)
        )
        return result.to(dtype)

    return cast(Function, widened)


@_in_float
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    sigmoid = torch.sigmoid(x)
    complement = ops.fill.Scalar(torch.empty_like(sigmoid), 1) - sigmoid
    slope: Tensor = sigmoid * ops.add.Scalar(x * complement, 1)
    return grad * (slope.conj() if slope.is_complex() else slope)


@_in_float
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    tanh = torch.tanh(torch.nn.functional.softplus(x))
    weighted = x * torch.sigmoid(x)
    complement: Tensor = ops.fill.Scalar(torch.empty_like(tanh), 1) - tanh * tanh
    return grad * (tanh + weighted * complement)


def nothing(*args: object, **kwargs: object) -> None:
    """Leave out a check of what the graph's metadata already says."""


@_in_float
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding_index: int, scales_by_frequency: bool
) -> Tensor:
    indices = indices.long()
    if scales_by_frequency:
        counts = ops._unsafe_index_put(
            indices.new_zeros(rows), [indices], torch.ones_like(indices), True
        )
        grad = grad / counts[indices].unsqueeze(-1)
    grad = grad.masked_fill((indices == padding_index).unsqueeze(-1), 0)
    total: Tensor = ops._unsafe_index_put(
        grad.new_zeros(rows, grad.shape[-1]), [indices], grad, True
    )
    return total


def embedding_bag_backward(
    grad: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *rest: Any
) -> object:
    """Call the dense kernel, with the bag of each index worked out where the forward may skip it."""
    sizes, maxima, rows, scales_by_frequency, mode, is_sparse, *weights_and_padding = rest
    if is_sparse:
        return NotImplemented
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    indices, offsets = indices.to(dtype).contiguous(), offsets.to(dtype)
    # For a sum, the real kernel may return no bags also where the fake one does.
    if mode == _SUM:
        starts = offsets.new_zeros(indices.shape[0] + 1)
        starts = starts.index_add(0, offsets, torch.ones_like(offsets))
        starts = starts.select_scatter(ops.sub.Scalar(starts[0], 1), 0, 0)
        bags = starts.cumsum(0, dtype=dtype)[:-1]
    arguments = bags, sizes, maxima, rows, scales_by_frequency, mode, *weights_and_padding
    return ops._embedding_bag_dense_backward(grad, indices, *arguments)


@_in_float
def softshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    # A product keeps nan, as this torch does.
    return torch.where(x.abs() > lambd, x - x.sign() * lambd, x * 0)


def softshrink_backward(grad: Tensor, x: Tensor, lambd: float) -> Tensor:
    # The CPU's kernel passes no gradient at nan.
    return torch.where(x.abs() > lambd, grad, 0)


def rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *_: object,
) -> object:
    return NotImplemented if training else (ops.leaky_relu(x, (lower + upper) / 2), noise)


def eye(rows: int, columns: int | None = None, **options: Any) -> Tensor:
    device, dtype = options.get("device"), options.get("dtype") or torch.get_default_dtype()
    row, column = (
        torch.arange(n, device=device) for n in (rows, rows if columns is None else columns)
    )
    is_diagonal = row.unsqueeze(-1) == column
    if dtype is torch.bool:
        return is_diagonal
    return torch.where(is_diagonal, torch.ones(1, dtype=dtype, device=device), 0)
