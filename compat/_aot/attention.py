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
from .rewriting import (
    Context,
    Outcome,
    decompose_if_requested,
    erase_if_unused,
    inherited_meta,
    inline,
)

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
_PRODUCTS = (ops.mm, ops.bmm, ops.mv)
# The key of `node.meta` under which an additive mask has the node of its blocked places.
_BLOCKED = "compat_blocked"


def call_without_kernel(node: fx.Node) -> Outcome:
    """Point a call of attention in Dynamo's graph at a version that uses no fused kernel."""
    result = example_of(node)
    if result.dim() == 4:
        return Outcome.UNRELATED
    operands = [example_of(operand) for operand in node.all_input_nodes]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not all(is_plain_tensor(tensor) and hint(tensor.numel()) for tensor in tensors):
        return Outcome.KEPT
    node.target = _attention_by_products
    node.kwargs = {**node.kwargs, "axes": aten.axes_by_stride(result)}
    return Outcome.DONE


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
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        zero = torch.scalar_tensor(0.0, dtype=query.dtype, device=query.device)
        infinity = torch.scalar_tensor(-math.inf, dtype=query.dtype, device=query.device)
        attn_mask = torch.where(attn_mask, zero, infinity)
    attend = ops._scaled_dot_product_attention_math
    result: Tensor = attend(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]
    return result if aten.axes_by_stride(result) == list(axes) else _laid_out(result, axes)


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
    dtype, wide = query.dtype, torch.promote_types(query.dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if key.shape[1] != query.shape[1]:  # Several heads of the query share one of the key.
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scale = 1 / torch.sym_sqrt(query.shape[-1]) if scale is None else scale  # type: ignore[attr-defined]
    root = abs(scale) ** 0.5
    query = ops.mul.Scalar(query, root if scale > 0 else -root)
    if is_causal:
        square = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device)
        causal_mask = _additive_mask(square.tril().logical_not(), wide)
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
    output = _laid_out((weights @ value).to(dtype), aten.axes_by_stride(fused[0]))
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
    """Make `_softmax` of `_safe_softmax`, and set rows that are masked in full to zero."""
    scores = node.all_input_nodes[0]
    count = hint(value_of(node).numel())
    if count is None:  # It depends on data, and `amax` raises for an empty row.
        return Outcome.KEPT
    while aten.packet_of(scores.target) in (ops.view, ops._unsafe_view):
        scores = scores.all_input_nodes[0]
    mask = scores.all_input_nodes[-1] if scores.target is ops.add.Tensor else None
    is_unmasked = aten.packet_of(scores.target) in _PRODUCTS
    if is_unmasked or (mask and _is_causal(mask, node)) or count == 0:
        return inline(node, torch.softmax, context)
    blocked = mask.meta.get(_BLOCKED) if mask else None
    if blocked is None:
        return inline(node, _softmax_with_zero_rows, context)
    keywords, node.kwargs = node.kwargs, {**node.kwargs, "blocked": blocked}
    outcome = inline(node, _softmax_with_zero_rows, context)
    if outcome is Outcome.KEPT:
        node.kwargs = keywords
    return outcome


def _softmax_with_zero_rows(
    x: Tensor, dim: int, dtype: torch.dtype | None = None, blocked: Tensor | None = None
) -> Tensor:
    """Return the softmax, with zeros for a row that is masked in full, which would be nan."""
    if blocked is None:
        blocked = x.amax(dim, keepdim=True) == -math.inf
    return x.softmax(dim, dtype).masked_fill(blocked, 0)


def _is_in_attention(node: fx.Node) -> bool:
    """Tell whether one of torch's attention functions or layers has made the node."""
    caller = aten.caller_of(node)
    if isinstance(caller, type):
        return any(base in _ATTENTION for base in caller.__mro__)
    return caller in _ATTENTION


def _is_causal(mask: fx.Node, softmax: fx.Node) -> bool:
    """Tell whether attention has made the mask itself, which then leaves a place in every row."""
    call, pending = softmax.meta.get("source_fn_stack"), [mask]
    for node in pending:
        if not aten.is_symbolic(node):
            if node.op != "call_function" or node.meta.get("source_fn_stack") != call:
                return False
            pending += node.all_input_nodes
    return _is_in_attention(softmax)


def mask_by_filling(node: fx.Node, context: Context) -> Outcome:
    """Turn attention's boolean mask into an additive one with `masked_fill`, and not `where`."""
    condition, *choices = operands = node.all_input_nodes
    values = [choice.args[0] for choice in choices if choice.target is ops.scalar_tensor.default]
    if not _is_in_attention(node) or values not in ([0, -math.inf], [-math.inf, 0]):
        return Outcome.UNRELATED
    blocked = condition
    if values[0] == 0:
        with node.graph.inserting_before(node):
            blocked = node.graph.call_function(ops.logical_not.default, (condition,))
        blocked.meta = inherited_meta(node) | {"val": ops.logical_not(value_of(condition))}
    node.args = (blocked, value_of(node).dtype)
    if blocked is not condition:
        decompose_if_requested(blocked, context)
    node.meta[_BLOCKED] = node.args[0]
    # Attention only adds the mask to its scores, so the mask's own strides do not matter.
    inline(node, _additive_mask, context, checks_layout=False)
    erase_if_unused(operands)
    return Outcome.DONE


def _additive_mask(blocked: Tensor, dtype: torch.dtype) -> Tensor:
    """Return -inf where a boolean mask is set, and 0 elsewhere."""
    return torch.zeros_like(blocked, dtype=dtype).masked_fill(blocked, -math.inf)
