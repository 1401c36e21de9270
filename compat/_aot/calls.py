"""Replace the calls in Dynamo's graph that torch now takes apart otherwise, above autograd."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from .._dynamo import graphs
from .._dynamo.effects import Effects
from .._dynamo.examples import example_of, expression, storages
from .._dynamo.modules import has_hooks
from .._dynamo.release import RELEASE

ops = torch.ops.aten
_FUNCTION_OF_LAYER: dict[type, Callable[..., Any]] = {
    nn.AdaptiveAvgPool2d: functional.adaptive_avg_pool2d,
    nn.Dropout: functional.dropout,
}


def with_old_calls(module: Any) -> Any:
    """Return a copy of a graph module with such calls replaced, or the module if it has none."""
    if RELEASE.is_reference or not graphs.is_from_dynamo(module):
        return module
    effects = Effects(module.graph)
    calls = (node for node in module.graph.nodes if node.op.startswith("call"))
    replacements = {node: old for node in calls if (old := _replacement(node, module, effects))}
    if not replacements:
        return module
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        copies[node] = copy = graphs.copy_node(graph, node, copies.__getitem__, None)
        if node in replacements:
            copy.op, copy.target = "call_function", replacements[node]
    return graphs.new_module(module, graph, {}, graphs.member_ranks(module))


def _replacement(
    node: fx.Node, module: fx.GraphModule, effects: Effects
) -> Callable[..., Any] | None:
    """Return the function that this node should call, or None if it stays."""
    result, target = example_of(node), node.target
    if not isinstance(result, Tensor):
        return None
    if node.op == "call_module":
        layer = graphs.attribute_of(module, target)
        is_plain = not has_hooks(layer) and not getattr(layer, "inplace", False)
        target = _FUNCTION_OF_LAYER.get(type(layer), "") if is_plain else ""
    if target is functional.dropout and _may_copy(node, effects):
        return _copy
    if target is functional.scaled_dot_product_attention and result.dim() != 4:
        return _attention_by_products
    if target is functional.adaptive_avg_pool2d and node.args:
        sizes = [*example_of(node.all_input_nodes[0]).shape[-2:], *result.shape[-2:]]
        is_one_pixel = list(map(expression, sizes)) == [1] * 4
        return _mean_of_one_pixel if is_one_pixel and result.is_floating_point() else None
    if "out" not in node.kwargs and target in _UNCHECKED:
        return _UNCHECKED[target]
    return None


def _may_copy(dropout: fx.Node, effects: Effects) -> bool:
    """Tell whether the dropout passes its input on, and nothing could tell that from a copy."""
    memory = storages(example_of(dropout))
    passes_on = memory == storages(example_of(dropout.all_input_nodes[0]))
    reads_memory = any("as_strided" in str(node.target) for node in dropout.graph.nodes)
    return passes_on and not reads_memory and memory.isdisjoint(effects.written | effects.shared)


def _copy(input: Tensor, *_: object, **__: object) -> Tensor:
    """Copy the tensor, as a dropout did that drops nothing. The backward graph may get both."""
    return input.clone()


def _mean_of_one_pixel(x: Tensor, *_: object, **__: object) -> Tensor:
    """Take the mean alone. torch may now take one pixel for channels-last, and add `as_strided`."""
    return x.mean((-1, -2), keepdim=True)


def _inverse(*args: Any, **kwargs: Any) -> Any:
    return torch.linalg.inv_ex(*args, *kwargs.values())[0]


def _cholesky(*args: Any, **kwargs: Any) -> Any:
    return torch.linalg.cholesky_ex(*args, **kwargs)[0]


def _solve(*args: Any, **kwargs: Any) -> Any:
    return torch.linalg.solve_ex(*args, **kwargs)[0]


# Their check for a singular matrix is now an effect, whose token would be the graph's first input.
# 2.3 left the check out.
_UNCHECKED: dict[object, Callable[..., Any]] = {
    **dict.fromkeys(["inverse", torch.inverse, torch.linalg.inv], _inverse),
    torch.linalg.cholesky: _cholesky,
    torch.linalg.solve: _solve,
}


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
    attend = ops._scaled_dot_product_attention_math
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **options)[0]  # type: ignore[no-any-return]
