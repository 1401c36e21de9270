"""Respell the nodes of an ATen graph that no table of decompositions can reach."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from .._dynamo import aten
from .._dynamo.graphs import is_erased
from . import custom_operators, decompositions, reference
from .joint import Sides
from .splits import Piece, Slice

ops = torch.ops.aten
# The key of `node.meta` that marks a `view` which autograd did not take for one.
WAS_NO_VIEW = "compat_was_no_view"
_PRODUCTS = (ops.mm, ops.bmm, ops.mv)
_ABOUT_THE_VALUE = ("val", "tensor_meta", "unbacked_bindings", "desc", "eager_input_vals")
# The key of `node.meta` under which an additive mask has the node of its blocked places.
_BLOCKED = "compat_blocked"
_CLAMPS = (ops.clamp, ops.clamp_min, ops.clamp_max)
_SELECTIONS = (ops.max, ops.min, ops.topk, ops.sort, ops.kthvalue, ops.mode, ops.median)


class _Context(NamedTuple):
    # The user's decompositions.
    table: aten.Table
    # For each node of a backward pass, the operator whose gradient it helps to compute.
    differentiated: Mapping[fx.Node, object]
    pieces: Mapping[Slice, Piece]


def respell(
    gm: fx.GraphModule,
    table: aten.Table,
    num_fwd_outputs: int | None = None,
    retraces: bool = False,
    pieces: Mapping[Slice, Piece] | None = None,
) -> Counter[str]:
    """Spell the graph and its subgraphs as torch 2.3 did, in place. Return what was translated.

    `table` is the user's, and a joint graph comes with its number of forward outputs. With
    `retraces`, operators that 2.3 always took apart are taken apart now.
    """
    context = _Context(table, _differentiated(gm.graph, num_fwd_outputs), pieces or {})
    translations: Counter[str] = Counter()
    for part in gm.modules():
        if isinstance(part, fx.GraphModule):
            for node in list(part.graph.nodes):
                name = str(node.target)
                is_call = node.op == "call_function" and not is_erased(node)
                if is_call and (outcome := _respell(node, context, retraces)):
                    translations[f"{name} to {outcome}"] += 1
            part.recompile()
    return translations


def _differentiated(graph: fx.Graph, num_fwd_outputs: int | None) -> dict[fx.Node, object]:
    """Pair backward nodes with forward operators, by the number that autograd gave to both."""
    if num_fwd_outputs is None:
        return {}
    sides, operators = Sides(graph, num_fwd_outputs), dict[object, object]()
    for node in filter(sides.forward.__contains__, sides.nodes):
        operators.setdefault(
            node.meta.get("seq_nr"), aten.packet_of(node.meta.get("original_aten"))
        )
    return {n: operators.get(n.meta.get("seq_nr")) for n in sides.nodes if n not in sides.forward}


def _respell(node: fx.Node, context: _Context, retraces: bool) -> str | None:
    """Respell one node if need be, and return what it has become."""
    name = getattr(node.target, "__name__", "")
    if name in _RULES:
        return _RULES[name](node, context)
    is_composite = reference.is_new(node.target) or node.target in decompositions.ALWAYS
    if retraces and is_composite and aten.is_aten_operator(node.target):
        return _inline(node, node.target, context)  # type: ignore[arg-type]
    return None


def _caller(node: fx.Node) -> str:
    """Return the name and target of the node in Dynamo's graph that has made this one."""
    return str(node.meta.get("source_fn_stack", [""])[-1]).lower()


def _is_in_attention(node: fx.Node) -> bool:
    return any(word in _caller(node) for word in ("attention", "modules.transformer"))


def _erase_if_unused(nodes: Iterable[fx.Node]) -> None:
    """Erase those of the nodes that nothing uses, and then their operands in turn."""
    for node in nodes:
        if aten.is_pure(node) and not node.users and not is_erased(node):
            operands = node.all_input_nodes
            node.graph.erase_node(node)
            _erase_if_unused(operands)


def _unsafe_view(node: fx.Node, context: _Context) -> str | None:
    """Make a `view` of it, unless it reshapes a copy, as on 2.3, and the table lacks it."""
    if node.target not in context.table and node.all_input_nodes[0].target is ops.clone.default:
        return None
    node.target, node.meta[WAS_NO_VIEW] = ops.view.default, True
    return "aten.view.default"


def _safe_softmax(node: fx.Node, context: _Context) -> str | None:
    """Make `_softmax` of it, and set rows that are masked in full to zero if there can be any."""
    scores = node.all_input_nodes[0]
    while aten.packet_of(scores.target) in (ops.view, ops._unsafe_view):
        scores = scores.all_input_nodes[0]
    mask = scores.all_input_nodes[-1] if scores.target is ops.add.Tensor else None
    if aten.packet_of(scores.target) in _PRODUCTS or (mask and _is_causal(mask, node)):
        return _inline(node, torch.softmax, context)
    if mask and _BLOCKED in mask.meta:
        node.kwargs = {**node.kwargs, "blocked": mask.meta[_BLOCKED]}
    return _inline(node, decompositions.safe_softmax, context)


def _is_causal(mask: fx.Node, softmax: fx.Node) -> bool:
    """Tell whether attention has made the mask itself, which then leaves a place in every row."""
    pending = [mask]
    for node in pending:
        if not aten.is_symbolic(node):
            if node.op != "call_function" or _caller(node) != _caller(softmax):
                return False
            pending += node.all_input_nodes
    return _is_in_attention(softmax)


def _where(node: fx.Node, context: _Context) -> str | None:
    """Turn attention's boolean mask into an additive one with `masked_fill`."""
    condition, *choices = operands = node.all_input_nodes
    values = [choice.args[0] for choice in choices if choice.target is ops.scalar_tensor.default]
    if not _is_in_attention(node) or values not in ([0, -math.inf], [-math.inf, 0]):
        return None
    blocked = condition
    if values[0] == 0:
        with node.graph.inserting_before(node):
            blocked = node.graph.call_function(ops.logical_not.default, (condition,))
        blocked.meta = _inherited(node) | {"val": ops.logical_not(condition.meta["val"])}
    node.args, node.meta[_BLOCKED] = (blocked, node.meta["val"].dtype), blocked
    outcome = _inline(node, decompositions.additive_mask, context)
    _erase_if_unused(operands)
    return outcome


def _strict_comparison(node: fx.Node, context: _Context) -> str | None:
    """Compute the gradient of `clamp` with `>=` and `<=`, against the next float past the bound.

    2.3 passed a gradient on at the bound itself, and this torch does not.
    """
    tensor, bound = node.all_input_nodes[0], node.args[1]
    dtype = tensor.meta["val"].dtype
    if context.differentiated.get(node) not in _CLAMPS or isinstance(bound, fx.Node):
        return None
    if dtype not in (torch.float32, torch.float64) or not math.isfinite(bound):  # type: ignore[arg-type]
        return None
    is_lower_bound = node.target is ops.gt.Scalar
    node.target = ops.ge.Scalar if is_lower_bound else ops.le.Scalar
    node.args = (tensor, aten.next_float(bound, math.inf if is_lower_bound else -math.inf, dtype))
    return str(node.target)


def _new_zeros(node: fx.Node, context: _Context) -> str | None:
    """Start the gradient of `max`, `topk` and their like from `zeros`."""
    if context.differentiated.get(node) not in _SELECTIONS:
        return None
    value, size = node.meta["val"], node.args[1]
    node.target, node.args = ops.zeros.default, (size,)
    node.kwargs = {"dtype": value.dtype, "layout": value.layout, "device": value.device}
    return str(node.target)


def _clamp_by_tensor(node: fx.Node, context: _Context) -> str | None:
    """Clamp by a number, where `cosine_similarity` now makes a tensor of its `eps`."""
    tensor, *bounds = node.all_input_nodes
    is_by_number = [bound.target for bound in bounds] == [ops.scalar_tensor.default]
    if not is_by_number or "cosine" not in _caller(node):
        return None
    node.target = aten.packet_of(node.target).default
    node.args = fx.map_arg(node.args, lambda arg: arg if arg is tensor else arg.args[0])
    _erase_if_unused(bounds)
    return str(node.target)


def _alias(node: fx.Node, context: _Context) -> str | None:
    """Leave out the alias that indexing now makes where a slice takes everything."""
    if node.meta.get("original_aten") is not node.target or not all(map(aten.is_pure, node.users)):
        return None
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)
    return "nothing"


def _slice(node: fx.Node, context: _Context) -> str | None:
    """Take a piece of a split by splitting, where AOTAutograd has taken it again by slicing."""
    is_written_so = any(name in _caller(node) for name in ("getitem", "setitem", "narrow"))
    bounds: Any = node.args[1:]
    if not context.pieces or is_written_so or node in context.differentiated:
        return None
    if list(map(type, bounds)) != [int] * 3:
        return None
    shape = node.all_input_nodes[0].meta["val"].shape
    axis, start, stop = bounds
    if type(shape[axis]) is not int:
        return None
    piece = context.pieces.get(Slice(shape[axis], axis % len(shape), start, min(stop, shape[axis])))
    return _inline(node, piece.take, context) if piece else None


def _assertion(node: fx.Node, context: _Context) -> str | None:
    """Leave out the checks of values that 2.3 did not make for these functions."""
    if not any(name in _caller(node) for name in ("one_hot", "binary_cross_entropy", "bceloss")):
        return None
    operands = node.all_input_nodes
    node.graph.erase_node(node)
    _erase_if_unused(operands)
    return "nothing"


def _auto_functionalized(node: fx.Node, context: _Context) -> str | None:
    """Use the first version of the wrapper around a custom operator that writes into arguments."""
    return "auto_functionalized" if custom_operators.to_first_version(node) else None


_RULES: dict[str, Callable[[fx.Node, _Context], str | None]] = {
    "_unsafe_view.default": _unsafe_view,
    "_safe_softmax.default": _safe_softmax,
    "where.self": _where,
    "gt.Scalar": _strict_comparison,
    "lt.Scalar": _strict_comparison,
    "new_zeros.default": _new_zeros,
    "clamp.Tensor": _clamp_by_tensor,
    "clamp_min.Tensor": _clamp_by_tensor,
    "alias.default": _alias,
    "slice.Tensor": _slice,
    "_assert_async.msg": _assertion,
    "auto_functionalized_v2": _auto_functionalized,
}


def _inherited(node: fx.Node) -> dict[str, Any]:
    """Return the metadata that a new node takes over from the one that it replaces."""
    return {key: value for key, value in node.meta.items() if key not in _ABOUT_THE_VALUE}


def _inline(node: fx.Node, function: Callable[..., Any], context: _Context) -> str | None:
    """Replace the node by the operators that `function` runs on its arguments."""
    if not all("val" in operand.meta for operand in node.all_input_nodes):
        return None
    traced = aten.trace_call(node, function, decompositions.for_tracing(context.table))
    if any(new.op == "get_attr" or new.target is function for new in traced.nodes):
        return None
    traced.eliminate_dead_code()
    inputs = [new for new in traced.nodes if new.op == "placeholder"]
    copies = dict(zip(inputs, node.all_input_nodes, strict=True))
    with node.graph.inserting_before(node):
        result = node.graph.graph_copy(traced, copies)
    added = [copy for new, copy in copies.items() if new.op != "placeholder"]
    for copy in added:
        copy.meta.update(_inherited(node))
    for user in list(node.users):
        if isinstance(result, (tuple, list)):  # Its users each pick one item.
            user.replace_all_uses_with(result[user.args[1]])  # type: ignore[arg-type, index]
            node.graph.erase_node(user)
        else:
            user.replace_input_with(node, result)  # type: ignore[arg-type]
    node.graph.erase_node(node)
    for copy in added:
        _respell(copy, context, retraces=False)
    return "its decomposition" if added else "nothing"
