"""Write RMS norms and grouped-query attention, which torch 2.3 lacked, in its operators."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import fx, nn

from ..._dynamo.examples import example_of
from ..._dynamo.execution.fakes import default_rms_epsilon, inferring
from ..._dynamo.modules import has_hooks
from ..._dynamo.operators import can_be_spelled_out, qualified_name
from ..._options import Options
from ..._order.result import Analysis
from ..editor import GraphEditor, ModelState
from .decisions import Decisions


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    if options.spell_out and _has_work(analysis.gm):
        decisions.rewrites.append(SpellOut())


def _has_work(gm: fx.GraphModule) -> bool:
    """Tell whether the graph or a subgraph has such an operator, or a layer that is one."""
    graphs = (part.graph for part in gm.modules() if isinstance(part, fx.GraphModule))
    has_operator = any(can_be_spelled_out(node) for graph in graphs for node in graph.nodes)
    return has_operator or any(map(_is_rms_norm, gm.modules()))


def _is_rms_norm(layer: object) -> bool:
    return type(layer) is getattr(nn, "RMSNorm", None)


@dataclass(frozen=True)
class SpellOut:
    name: ClassVar[str] = "spelled-out operators"

    def apply(self, editor: GraphEditor) -> None:
        for node in list(editor.graph.nodes):
            with editor.graph.inserting_before(node):
                if name := _spell_out(node, editor):
                    editor.note_translation(name, "older operators")
            for reader, subgraph in editor.subgraphs(node):
                if _has_work(subgraph):
                    editor.rewrite_subgraph(reader, subgraph, self, ModelState())


def _spell_out(node: fx.Node, editor: GraphEditor) -> str | None:
    """Spell out the node if it is one of those operators, and then return its name."""
    args: Any = node.args
    kwargs: Any = node.kwargs
    layer: Any = editor.member(str(node.target)) if node.op == "call_module" else None
    if "enable_gqa" in kwargs and can_be_spelled_out(node):
        _repeat_heads(node)
        return f"{qualified_name(node)}(enable_gqa=)"
    if not _is_real(node):
        return None
    if can_be_spelled_out(node):
        name = qualified_name(node)
        result = _rms_norm(node, *args, **kwargs)
    elif _is_rms_norm(layer) and not has_hooks(layer):
        given = node.all_input_nodes[0]
        weight = None
        if layer.weight is not None:
            weight = editor.graph.create_node("get_attr", f"{node.target}.weight")
            with inferring(example_of(node)):
                example = example_of(node).new_empty(layer.weight.shape, dtype=layer.weight.dtype)
            weight.meta["example_value"] = example.requires_grad_(layer.weight.requires_grad)
        name = "torch.nn.RMSNorm"
        result = _rms_norm(node, given, layer.normalized_shape, weight, layer.eps)
    else:
        return None
    node.replace_all_uses_with(result)
    editor.graph.erase_node(node)
    return name


def _is_real(node: fx.Node) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and not (example.is_complex() or example.is_nested)


def _rms_norm(
    node: fx.Node,
    input: fx.Node,
    normalized_shape: Sequence[object] | fx.Node,
    weight: fx.Node | None = None,
    eps: object = None,
) -> fx.Node:
    """Add the nodes that compute an RMS norm, in single precision at least. Return the last."""
    example = example_of(input)
    shape = example_of(normalized_shape) if type(normalized_shape) is fx.Node else normalized_shape
    axes = tuple(range(-len(shape), 0)) if isinstance(shape, Sequence) else (-1,)
    if eps is None:
        eps = default_rms_epsilon(example.dtype, example.device)
    values = _as_type(node, input, torch.promote_types(example.dtype, torch.float32))
    mean_square = _add(node, "mean", _add(node, "pow", values, 2), axes, True)
    scale = _add(node, torch.rsqrt, _add(node, operator.add, mean_square, eps))
    result = _add(node, operator.mul, values, scale)
    if weight is not None:
        result = _add(node, operator.mul, result, weight)
    return _as_type(node, result, example_of(node).dtype)


def _repeat_heads(attention: fx.Node) -> None:
    """Drop the keyword `enable_gqa`, and give each query's head a key and a value of its own."""
    names = ("query", "key", "value")
    operands: dict[str, Any] = dict(zip(names, attention.args, strict=False)) | attention.kwargs
    kwargs = dict(attention.kwargs)
    is_grouped = kwargs.pop("enable_gqa")
    args = list(attention.args)
    for position, name in enumerate(names[1:] if is_grouped else (), start=1):
        grouped = operands[name]
        heads = [_heads(attention, tensor) for tensor in (operands["query"], grouped)]
        if all(type(count) is int for count in heads):
            repeats = heads[0] // heads[1]
        else:
            repeats = _add(attention, operator.floordiv, *heads)
        if repeats != 1:
            sizes = [-1] * (example_of(grouped).dim() - 2) + [repeats, -1, -1]
            expanded = _add(attention, "expand", _add(attention, "unsqueeze", grouped, -3), sizes)
            repeated = _add(attention, "flatten", expanded, -4, -3)
            if name in kwargs:
                kwargs[name] = repeated
            else:
                args[position] = repeated
    attention.args = tuple(args)
    attention.kwargs = kwargs


def _heads(attention: fx.Node, tensor: fx.Node) -> Any:
    """Return the tensor's number of heads, as a node if that is dynamic."""
    count = example_of(tensor).shape[-3]
    return count if type(count) is int else _add(attention, "size", tensor, -3)


def _as_type(replaced: fx.Node, tensor: fx.Node, dtype: torch.dtype) -> fx.Node:
    return tensor if example_of(tensor).dtype == dtype else _add(replaced, "to", tensor, dtype)


def _add(replaced: fx.Node, target: Any, *args: Any) -> fx.Node:
    """Add a call of a function, or of the method with this name, on behalf of a node."""
    is_method = isinstance(target, str)
    node = replaced.graph.create_node("call_method" if is_method else "call_function", target, args)
    examples: Any = fx.map_arg(args, example_of)
    with inferring(example_of(replaced)):
        function = getattr(torch.Tensor, target) if is_method else target
        example = function(*examples)
    node.meta = replaced.meta | {"example_value": example, "source_fn_stack": [(node.name, target)]}
    return node
