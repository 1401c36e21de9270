"""Decompositions that lead to torch 2.3's operators, where today's do not or are gone."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._dynamo import aten
from . import reference

ops = torch.ops.aten
Function = TypeVar("Function", bound=Callable[..., Any])
# What 2.3 took apart whatever the table. The user's table wins over these.
ALWAYS: dict[Any, Callable[..., Any]] = {}
# In the place of torch's own decomposition, for a table that has the operator.
OLD_BODIES: dict[Any, Callable[..., Any]] = {}


def _register(table: dict[Any, Callable[..., Any]], name: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if operator := _operator(name):
            table[operator] = function
        return function

    return register


def _operator(name: str) -> Any:
    """Return the operator with a name such as `add.Tensor`, or None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(ops, packet, None), overload or "default", None)


def core_table() -> dict[Any, Callable[..., Any]]:
    """Return decompositions for the members of 2.3's core table."""
    members = filter(None, map(_operator, reference.CORE_TABLE))
    bodies = {op: OLD_BODIES.get(op) or aten.DECOMPOSITIONS.get(op) for op in members}
    return {op: body for op, body in bodies.items() if body}


def with_old_bodies(table: aten.Table, asked: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """Return torch's table for the operators that were asked for, with 2.3's bodies."""
    old = {op: body for op, body in OLD_BODIES.items() if op in asked or op.overloadpacket in asked}
    return {**table, **old}


def for_tracing(
    table: aten.Table, uses: Counter[str] | None = None
) -> dict[Any, Callable[..., Any]]:
    """Return the user's table, completed with `ALWAYS`. `uses` counts the runs of those."""

    def counted(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if uses is not None:
            uses[f"{operator} to its decomposition"] += 1
        return ALWAYS[operator](*args, **kwargs)

    result = {operator: functools.partial(counted, operator) for operator in ALWAYS} | dict(table)
    # This one is respelled afterwards, so that an output can still be edited in place.
    if result.get(ops._unsafe_view.default) is aten.DECOMPOSITIONS.get(ops._unsafe_view.default):
        result.pop(ops._unsafe_view.default, None)
    return result


def _in_float(function: Function) -> Function:
    """Compute in float32 for a half-precision gradient, as the kernel does."""

    @functools.wraps(function)
    def widened(*args: Any) -> Tensor:
        dtype = args[0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        result: Tensor = function(
            *(a.to(wide) if getattr(a, "dtype", None) == dtype else a for a in args)
        )
        return result.to(dtype)

    return widened  # type: ignore[return-value]


@_register(ALWAYS, "silu_backward")
@_register(OLD_BODIES, "silu_backward")
@_in_float
def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    sigmoid = torch.sigmoid(x)
    complement = ops.fill.Scalar(torch.empty_like(sigmoid), 1) - sigmoid
    return grad * (sigmoid * ops.add.Scalar(x * complement, 1))  # type: ignore[no-any-return]


@_register(ALWAYS, "mish_backward")
@_register(OLD_BODIES, "mish_backward")
@_in_float
def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    tanh = torch.tanh(torch.nn.functional.softplus(x))
    weighted = x * torch.sigmoid(x)
    complement = ops.fill.Scalar(torch.empty_like(tanh), 1) - tanh * tanh
    return grad * (tanh + weighted * complement)  # type: ignore[no-any-return]


@_register(ALWAYS, "_assert_tensor_metadata")
def _no_assertion(*args: object, **kwargs: object) -> None:
    """Leave out a check of what the graph's metadata already says."""


@_register(OLD_BODIES, "embedding_dense_backward")
@_in_float
def _embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding_index: int, scales_by_frequency: bool
) -> Tensor:
    indices = indices.long()
    if scales_by_frequency:
        counts = ops._unsafe_index_put(
            indices.new_zeros(rows), [indices], torch.ones_like(indices), True
        )
        grad = grad / counts[indices].unsqueeze(-1)
    grad = grad.masked_fill((indices == padding_index).unsqueeze(-1), 0)
    return ops._unsafe_index_put(grad.new_zeros(rows, grad.shape[-1]), [indices], grad, True)  # type: ignore[no-any-return]


@_register(ALWAYS, "_embedding_bag_backward")
def _embedding_bag_backward(
    grad: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, *rest: Any
) -> Any:
    """Call the dense kernel, with the bag of each index worked out if the forward pass has not."""
    sizes, maxima, rows, scales_by_frequency, mode, is_sparse, *weights_and_padding = rest
    if is_sparse:
        return NotImplemented
    if bags.numel() == 0 and indices.numel() != 0:
        starts = offsets.new_zeros(len(indices) + 1).index_add(0, offsets, torch.ones_like(offsets))
        starts = starts.select_scatter(ops.sub.Scalar(starts[0], 1), 0, 0)
        bags = starts.cumsum(0, dtype=offsets.dtype)[:-1]
    arguments = bags, sizes, maxima, rows, scales_by_frequency, mode, *weights_and_padding
    return ops._embedding_bag_dense_backward(grad, indices, *arguments)


@_register(ALWAYS, "softshrink")
@_register(OLD_BODIES, "softshrink")
def _softshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    # A product keeps nan, as this torch does.
    return torch.where(x.abs() > lambd, x - x.sign() * lambd, x * 0)


@_register(ALWAYS, "softshrink_backward")
def _softshrink_backward(grad: Tensor, x: Tensor, lambd: float) -> Tensor:
    return torch.where(x.abs() <= lambd, 0, grad)


@_register(ALWAYS, "rrelu_with_noise_functional")
def _rrelu(
    x: Tensor,
    noise: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    *_: Any,
) -> Any:
    return NotImplemented if training else (ops.leaky_relu(x, (lower + upper) / 2), noise)


@_register(OLD_BODIES, "eye.m")
@_register(OLD_BODIES, "eye")
def _eye(rows: int, columns: int | None = None, **options: Any) -> Tensor:
    device, dtype = options.get("device"), options.get("dtype") or torch.get_default_dtype()
    row, column = (
        torch.arange(n, device=device) for n in (rows, rows if columns is None else columns)
    )
    is_diagonal = row.unsqueeze(-1) == column
    if dtype is torch.bool:
        return is_diagonal
    return torch.where(is_diagonal, torch.ones(1, dtype=dtype, device=device), 0)


def additive_mask(blocked: Tensor, dtype: torch.dtype) -> Tensor:
    """Return -inf where a boolean mask is set, and 0 elsewhere."""
    return torch.zeros_like(blocked, dtype=dtype).masked_fill(blocked, -math.inf)


def safe_softmax(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, blocked: Tensor | None = None
) -> Tensor:
    """Return the softmax, with zeros for a row that is masked in full, which would be nan."""
    if blocked is None:
        blocked = x.amax(dim, keepdim=True) == -math.inf
    return x.softmax(dim, dtype).masked_fill(blocked, 0)


@_register(OLD_BODIES, "_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return attention and its log-sum-exp, which the backward kernel needs and torch's lacks."""
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if key.shape[1] != query.shape[1]:  # Several heads of the query share one of the key.
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scale = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale  # type: ignore[attr-defined]
    root = abs(scale) ** 0.5
    query = ops.mul.Scalar(query, root if scale > 0 else -root)
    if is_causal:
        square = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        causal_mask = additive_mask(square.tril().logical_not(), wide)
    scores = query @ ops.mul.Scalar(key.transpose(-2, -1), root)
    if is_causal:
        scores = scores + causal_mask
    if attn_mask is None:
        weights, log_sum = scores.softmax(-1), scores.logsumexp(-1)
    else:
        scores = scores + attn_mask
        softmax = getattr(ops, "_safe_softmax", ops.softmax)  # torch 2.4 gives nan for such a row.
        weights, log_sum = softmax(scores, -1), scores.logsumexp(-1)
        log_sum = log_sum.masked_fill(log_sum == -math.inf, 0)
    # The kernel's results are laid out by position first, and later views count on that.
    output = (weights @ value).to(dtype)
    return _like_kernel(output), _like_kernel(log_sum)


def _like_kernel(tensor: Tensor) -> Tensor:
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


# An operator that 2.3 lacked is taken apart if torch knows how. `spellings` has `_safe_softmax`.
for _new, _body in aten.DECOMPOSITIONS.items():
    if reference.is_new(_new) and aten.is_aten_operator(_new) and not aten.is_composite(_new):
        ALWAYS.setdefault(_new, _body)
ALWAYS.pop(_operator("_safe_softmax"), None)
