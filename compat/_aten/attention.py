"""Write attention in the operators that torch 2.3 used for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from .._dynamo.aten import graphs as aten
from .._dynamo.aten.graphs import value_of
from .._dynamo.examples import example_of, hint, is_plain_tensor
from .._dynamo.release import RELEASE
from .rewriting import Context, Outcome, erase_if_unused, inline

ops = torch.ops.aten
_ATTENTION = (
    functional.scaled_dot_product_attention,
    functional.multi_head_attention_forward,
    nn.MultiheadAttention,
    nn.Transformer,
    nn.TransformerDecoder,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerEncoderLayer,
)


def call_without_kernel(node: fx.Node) -> Outcome:
    """Point a call of attention in Dynamo's graph at a version that uses no fused kernel."""
    result = example_of(node)
    if result.dim() == 4:
        return Outcome.UNRELATED
    operands = [example_of(operand) for operand in node.all_input_nodes]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not all(is_plain_tensor(tensor) and hint(tensor.numel()) for tensor in tensors):
        return Outcome.KEPT
    if any(tensor.dim() > result.dim() for tensor in tensors):  # Products would keep its axes.
        return Outcome.KEPT
    node.target = _attention_without_kernel
    node.kwargs = {**node.kwargs, "axes": aten.axes_by_stride(result)}
    return Outcome.DONE


def _attention_without_kernel(*args: Any, **kwargs: Any) -> Tensor:
    operands = [*args, *kwargs.values()]
    with aten.sparing_dynamos_guards(operands), aten.allowing_symbolic_sizes(operands):
        return _attention_by_products(*args, **kwargs)


def _attention_by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    axes: Sequence[int],
    **options: Any,
) -> Tensor:
    """Compute attention by products and a softmax, with the result's `axes` in memory order."""
    if torch.is_autocast_enabled(query.device.type) or (is_causal and attn_mask is not None):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if is_causal and not dropout_p and RELEASE.fuses_any_attention:
        grouped = key, value
        key, value = _for_each_head(query, *grouped) if options.get("enable_gqa") else grouped
        result = _attend(query, key, value, is_causal, None, options.get("scale"))[0]
    else:
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            zero = torch.scalar_tensor(0.0, dtype=query.dtype, device=query.device)
            infinity = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
            attn_mask = torch.where(attn_mask, zero, infinity)
        attend = ops._scaled_dot_product_attention_math
        result = attend(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    return result if aten.axes_by_stride(result) == list(axes) else _laid_out(result, axes)


def _for_each_head(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    """Repeat the heads of keys and values that several heads of the query share."""
    heads = query.shape[-3]
    return [
        t if t.shape[-3] == heads else t.repeat_interleave(heads // t.shape[-3], -3)
        for t in grouped
    ]


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the result and the scores, as the CPU's fused kernel computes them."""
    dtype = query.dtype
    wide = torch.promote_types(query.dtype, torch.float32)
    query = query.to(wide)
    key = key.to(wide)
    value = value.to(wide)
    scale = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale  # type: ignore[attr-defined]
    root = abs(scale) ** 0.5
    query = ops.mul.Scalar(query, root if scale > 0 else -root)
    scores = query @ ops.mul.Scalar(key.transpose(-2, -1), root)
    if is_causal:  # Adding a mask would keep the nan of a future key that was never written.
        square = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        scores = scores.masked_fill(square.tril().logical_not(), -math.inf)
    if attn_mask is not None:
        scores = scores + attn_mask
    softmax = getattr(ops, "_safe_softmax", ops.softmax)  # torch 2.4 gives nan for a row of -inf.
    return (softmax(scores, -1) @ value).to(dtype), scores


def _laid_out(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    """Return the tensor with these axes from the outermost in memory to the innermost."""
    inverse = sorted(range(len(axes)), key=axes.__getitem__)
    return tensor.permute(*axes).contiguous().permute(*inverse)


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Decompose the CPU's fused attention into its result and its log-sum-exp.

    The backward kernel needs the log-sum-exp, and torch's own decomposition does not return it.
    """
    with aten.untraced():  # Later views count on the strides of the kernel's results.
        kernel = ops._scaled_dot_product_flash_attention_for_cpu.default
        fused = kernel(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)
    key, value = _for_each_head(query, key, value)
    result, scores = _attend(query, key, value, is_causal, attn_mask, scale)
    log_sum = scores.logsumexp(-1)
    log_sum = log_sum.masked_fill(log_sum == -math.inf, 0)
    output = _laid_out(result, aten.axes_by_stride(fused[0]))
    return output, _laid_out(log_sum, aten.axes_by_stride(fused[1]))


def decompose_padded_kernel(node: fx.Node, context: Context) -> Outcome:
    """Decompose a fused attention whose tensors were given a fourth dimension for its sake."""
    is_padded = all(
        getattr(operand, "target", None) is ops.unsqueeze.default for operand in node.args[:3]
    )
    if not is_padded:
        return Outcome.UNRELATED
    return inline(node, flash_attention, context)


def plain_softmax(node: fx.Node, context: Context) -> Outcome:
    """Make `_softmax` of `_safe_softmax`, and set the rows that are all -inf to zero."""
    count = hint(value_of(node).numel())
    if count is None:  # It depends on data, and `amax` raises for an empty row.
        return Outcome.KEPT
    return inline(node, _softmax_with_zero_rows if count else torch.softmax, context)


def _softmax_with_zero_rows(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return the softmax, with zeros for a row that is all -inf, which would be nan."""
    return x.softmax(dim, dtype).masked_fill(x.amax(dim, keepdim=True) == -math.inf, 0)


def _is_in_attention(node: fx.Node) -> bool:
    """Tell whether one of torch's attention functions or layers has made the node."""
    caller = aten.caller_of(node)
    if caller is None:  # `make_fx` notes no callers.
        return bool(node.users) and all(map(_takes_attention_mask, node.users))
    if isinstance(caller, type):
        return any(base in _ATTENTION for base in caller.__mro__)
    return caller in _ATTENTION


def _takes_attention_mask(node: fx.Node) -> bool:
    """Tell whether the node is the CPU's fused attention, or adds a mask to attention's scores."""
    if node.target is ops.add.Tensor:
        return any(aten.name_of(user.target) == "_safe_softmax.default" for user in node.users)
    return node.target is ops._scaled_dot_product_flash_attention_for_cpu.default


def mask_by_filling(node: fx.Node, context: Context) -> Outcome:
    """Turn attention's boolean mask into an additive one with `masked_fill`, and not `where`."""
    condition, *choices = operands = node.all_input_nodes
    values = [choice.args[0] for choice in choices if choice.target is ops.scalar_tensor.default]
    if not _is_in_attention(node) or values not in ([0, -math.inf], [-math.inf, 0]):
        return Outcome.UNRELATED

    def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
        return _additive_mask(mask.logical_not() if values[0] == 0 else mask, dtype)

    node.args = (condition, value_of(node).dtype)
    # Attention only adds the mask to its scores, so the mask's own strides do not matter.
    inline(node, additive, context, checks_layout=False)
    erase_if_unused(operands)
    return Outcome.DONE


def _additive_mask(blocked: Tensor, dtype: torch.dtype) -> Tensor:
    """Return -inf where a boolean mask is set, and 0 elsewhere."""
    return torch.zeros_like(blocked, dtype=dtype).masked_fill(blocked, -math.inf)
