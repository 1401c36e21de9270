"""Rewrites of single nodes of an ATen graph, which no table of decompositions can make."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import fx, nn

from .._dynamo.aten import graphs as aten
from .._dynamo.aten.graphs import value_of
from .joint import memory_of
from .rewriting import Context, Outcome, erase_if_unused, retarget

ops = torch.ops.aten
# The key of `node.meta` that marks a `view` which autograd did not take for one.
WAS_NO_VIEW = "compat_was_no_view"
_CLAMPS = (ops.clamp, ops.clamp_min, ops.clamp_max)
_SELECTIONS = (ops.max, ops.min, ops.topk, ops.sort, ops.kthvalue, ops.mode, ops.median)
_WIDE_FLOATS = (torch.float32, torch.float64)


def unsafe_view_to_view(node: fx.Node, context: Context) -> Outcome:
    """Make a `view` of an `_unsafe_view`. torch 2.3 kept it only for the reshaping of a copy."""
    is_requested = node.target in context.requested
    if node.all_input_nodes[0].target is ops.clone.default and not is_requested:
        return Outcome.UNRELATED
    sharing = [result for result in context.results if memory_of(result) & memory_of(node)]
    if node in sharing and set(sharing) != {node}:
        # The results must go on sharing a version counter, so none can be made a new tensor.
        return retarget(node, ops.view.default, context) if is_requested else Outcome.KEPT
    node.meta[WAS_NO_VIEW] = True
    return retarget(node, ops.view.default, context)


def inclusive_comparison(node: fx.Node, context: Context) -> Outcome:
    """Compute the gradient of `clamp` with `>=` or `<=`, against the next float past the bound.

    torch 2.3 passed a gradient on at the bound itself, and this torch does not.
    """
    if context.differentiated.get(node) not in _CLAMPS:
        return Outcome.UNRELATED
    tensor = node.all_input_nodes[0]
    bound = node.args[1]
    dtype = value_of(tensor).dtype
    is_lower_bound = node.target is ops.gt.Scalar
    if dtype not in _WIDE_FLOATS or not isinstance(bound, (int, float)):
        return Outcome.KEPT
    # Next to zero lies a denormal number, which a processor may be set to read as zero.
    if not torch.finfo(dtype).tiny * 2 < abs(bound) < torch.finfo(dtype).max / 2:
        return Outcome.KEPT
    node.args = (tensor, aten.next_float(bound, math.inf if is_lower_bound else -math.inf, dtype))
    return retarget(node, ops.ge.Scalar if is_lower_bound else ops.le.Scalar, context)


def new_zeros_to_zeros(node: fx.Node, context: Context) -> Outcome:
    """Start the gradient of `max`, `topk` and their like from `zeros`."""
    if context.differentiated.get(node) not in _SELECTIONS:
        return Outcome.UNRELATED
    value = value_of(node)
    node.args = (node.args[1],)
    node.kwargs = {"dtype": value.dtype, "layout": value.layout, "device": value.device}
    return retarget(node, ops.zeros.default, context)


def clamp_by_number(node: fx.Node, context: Context) -> Outcome:
    """Clamp by a number, where `cosine_similarity` now makes a tensor of its `eps`."""
    tensor, *bounds = node.all_input_nodes
    is_by_number = [bound.target for bound in bounds] == [ops.scalar_tensor.default]
    if aten.caller_of(node) not in (torch.cosine_similarity, nn.CosineSimilarity):
        return Outcome.UNRELATED
    dtypes = {value_of(operand).dtype for operand in node.all_input_nodes}
    if not is_by_number or len(dtypes) > 1 or dtypes.isdisjoint(_WIDE_FLOATS):
        return Outcome.KEPT
    number: Any = bounds[0].args[0]
    node.args = fx.map_arg(node.args, lambda arg: arg if arg is tensor else number)
    erase_if_unused(bounds)
    return retarget(node, aten.packet_of(node.target).default, context)


def drop_alias(node: fx.Node, context: Context) -> Outcome:
    """Leave out the alias that indexing now makes where a slice takes everything."""
    if node.meta.get("original_aten") is not node.target or not all(map(aten.is_pure, node.users)):
        return Outcome.UNRELATED
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)
    return Outcome.DONE
