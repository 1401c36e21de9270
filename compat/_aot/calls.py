"""Replace the calls in Dynamo's graph that torch now takes apart otherwise, above autograd."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .._dynamo import graphs
from .._dynamo.examples import example_of
from .._dynamo.release import RELEASE


def with_old_calls(module: Any) -> Any:
    """Return a copy of a graph module with such calls replaced, or the module if it has none."""
    if RELEASE.is_reference or not graphs.is_from_dynamo(module):
        return module
    replacements = {node.name: old for node in module.graph.nodes if (old := _replacement(node))}
    if not replacements:
        return module
    graph, nodes = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        nodes[node] = graphs.copy_node(graph, node, nodes.__getitem__, None)
        nodes[node].target = replacements.get(node.name, node.target)
    members = [*module._parameters, *module._buffers, *module._modules]
    return graphs.new_module(module, graph, {}, {name: rank for rank, name in enumerate(members)})


def _replacement(node: fx.Node) -> Callable[..., Any] | None:
    if node.target is functional.scaled_dot_product_attention:
        result = example_of(node)
        return _attention_by_products if result is not None and result.dim() != 4 else None
    return None


def _attention_by_products(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Compute attention without a fused kernel, which 2.3 kept for tensors of four dimensions."""
    if torch.is_autocast_enabled(query.device.type):
        return functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, **options
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        like_query: Any = {"dtype": query.dtype, "device": query.device}
        zero = torch.scalar_tensor(0.0, **like_query)
        attn_mask = torch.where(attn_mask, zero, torch.scalar_tensor(-math.inf, **like_query))
    attend = torch.ops.aten._scaled_dot_product_attention_math
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]  # type: ignore[no-any-return]
