"""Decompositions that lead to torch 2.3's operators, where today's do not or are gone.

A function returns `NotImplemented` where it would not be exact, and the operator then stays.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from .._base.code import Code
from .._dynamo.aten.aot_autograd import torch_decompositions
from .._dynamo.examples import hint
from .._dynamo.execution.dispatch import intercepting

ops = torch.ops.aten
Function = TypeVar("Function", bound=Code)
_SUM = 0  # The mode of an embedding bag.


def torchs_own(name: str, replacing: Mapping[object, Code] | None = None) -> Code:
    """Return torch's decomposition of the named operator, with some of its operators replaced."""

    def run(operator: Code, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return (replacing or {}).get(operator, operator)(*args, **kwargs)

    def decomposition(*args: object, **kwargs: object) -> object:
        body = torch_decompositions()[getattr(ops, name).default]
        with intercepting(run) if replacing else contextlib.nullcontext():
            return body(*args, **kwargs)

    return decomposition


def batch_norm(name: str) -> Code:
    """Return a decomposition of this batch norm that in evaluation divides by a square root."""
    in_training = torchs_own(name)
    in_evaluation = torchs_own(name, {ops.rsqrt.default: lambda x: 1 / x.sqrt()})
    return lambda *args: (in_training if args[5] else in_evaluation)(*args)


def _multiply_and_add(x: Tensor, first: Tensor, second: Tensor, value: float = 1) -> Tensor:
    return x + first * second if value == 1 else x + value * first * second


def _broadcast_later(x: Tensor, other: Tensor) -> Tensor:
    """Stand in for `x.expand_as(other)`, where the two are then added."""
    return x if torch.broadcast_shapes(x.shape, other.shape) == other.shape else x.expand_as(other)


group_norm_backward = torchs_own(
    "native_group_norm_backward", {ops.addcmul.default: _multiply_and_add}
)
addmm = torchs_own("addmm", {ops.expand_as.default: _broadcast_later})


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *sizes_and_eps: Any
) -> object:
    """Normalise first and scale afterwards. torch's own folds the two, with `as_strided`."""
    batch, channels, pixels, groups, eps = sizes_and_eps
    layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = torch.contiguous_format if x.is_contiguous() else layouts.get(x.dim())
    if layout is None or not x.is_contiguous(memory_format=layout) or x.numel() == 0:
        return torchs_own("native_group_norm")(x, weight, bias, *sizes_and_eps)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    grouped = wide.reshape(batch, groups, channels // groups, pixels)
    variance, mean = torch.var_mean(grouped, (2, 3), correction=0, keepdim=True)
    inverse_deviation = torch.rsqrt(variance + eps)
    result = ((grouped - mean) * inverse_deviation).view(x.shape)
    if weight is not None:
        result = result * _per_channel(weight, x.dim())
    if bias is not None:
        result = result + _per_channel(bias, x.dim())
    # With half-precision inputs and single-precision weights, the kernel's statistics are single.
    dtype = next((tensor.dtype for tensor in (weight, bias) if tensor is not None), x.dtype)
    statistics = [value.to(dtype).squeeze((2, 3)) for value in (mean, inverse_deviation)]
    return result.to(x.dtype).contiguous(memory_format=layout), *statistics


def _per_channel(vector: Tensor, rank: int) -> Tensor:
    """Return the vector as the second axis of a tensor with this many axes."""
    return functools.reduce(torch.unsqueeze, (0, *range(2, rank)), vector)


def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """Slice the pieces out. torch's own takes them with `as_strided`."""
    stops = list(itertools.accumulate(sizes))
    is_known = None not in map(hint, sizes)
    if not (stops and is_known) or stops[-1] != x.shape[dim] or any(size < 0 for size in sizes):
        return torchs_own("split_with_sizes")(x, sizes, dim)  # type: ignore[no-any-return]
    return [x.narrow(dim, stop - size, size) for size, stop in zip(sizes, stops, strict=True)]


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
    """Decompose `_assert_tensor_metadata` to nothing, since the graph's metadata says the same."""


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
    """Call the dense kernel, after working out the bag of each index if need be."""
    sizes, maxima, rows, scales_by_frequency, mode, is_sparse, *weights_and_padding = rest
    if is_sparse:
        return NotImplemented
    dtype = torch.promote_types(indices.dtype, offsets.dtype)
    indices = indices.to(dtype).contiguous()
    offsets = offsets.to(dtype)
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
    device = options.get("device")
    dtype = options.get("dtype") or torch.get_default_dtype()
    row, column = (
        torch.arange(n, device=device) for n in (rows, rows if columns is None else columns)
    )
    is_diagonal = row.unsqueeze(-1) == column
    if dtype is torch.bool:
        return is_diagonal
    return torch.where(is_diagonal, torch.ones(1, dtype=dtype, device=device), 0)


@_in_float
def silu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(x)
