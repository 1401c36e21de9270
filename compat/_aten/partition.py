"""Choose the tensors that the forward graph saves for the backward one, as torch 2.3 did.

The two algorithms are those of PyTorch's `default_partition` and
`min_cut_rematerialization_partition`, with the costs of torch 2.3.1.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection

import torch
from torch import fx

from .._dynamo.aten import aot_autograd
from .._dynamo.aten import graphs as aten
from .._dynamo.aten.aot_autograd import Partitioned
from .._dynamo.examples import SYMBOLIC, hint
from .._dynamo.graphs import attribute_of
from . import checks, reference
from .joint import Sides, is_view, memory_of

ops = torch.ops.aten


def _packets(names: str) -> set[object]:
    return {getattr(ops, name) for name in names.split() if hasattr(ops, name)}


# What 2.3's min-cut took to be cheap, beside every pointwise operator: for any compiler, and for
# inductor. Views count as free.
_CHEAP = _packets(
    "__and__ __or__ softplus threshold sum mean amax _grad_sum_to_size sum_to_size to type_as "
    "_to_copy zeros_like"
) | {operator.getitem}
_CHEAP_FOR_INDUCTOR = _packets(
    "clone full_like var std select _unsafe_view reshape broadcast_tensors scalar_tensor ones "
    "new_zeros lift_fresh_copy arange triu var_mean any full zeros argmax index"
) | {getattr(torch.ops.prims, name) for name in ("div", "convert_element_type", "var", "sum")}
_VIEWS = _packets("squeeze unsqueeze alias")
_VIEWS_FOR_INDUCTOR = _packets("view slice permute t expand as_strided")
_VIEWS_FOR_INDUCTOR.add(torch.ops.prims.broadcast_in_dim)
_RANDOM = _packets("native_dropout rand_like randn_like")
# What was never computed again, also under `aggressive_recomputation`.
_COSTLY = _packets("mm bmm addmm convolution convolution_backward upsample_bilinear2d")
# Under inductor, nothing was computed again that is further than this from its use in the backward.
_MAX_DISTANCE = 3
# The number of elements to assume for a tensor whose size depends on data.
_UNKNOWN_SIZE = 4098


def is_plain(joint: fx.GraphModule, num_fwd_outputs: int) -> bool:
    """Tell whether every node is of a kind that 2.3's partitioners are known to place rightly."""
    sides = Sides(joint.graph, num_fwd_outputs)
    is_checkpointed = aot_autograd.has_checkpoints(joint)
    return not is_checkpointed and all(_is_plain_node(node, sides) for node in sides.nodes)


def _is_plain_node(node: fx.Node, sides: Sides) -> bool:
    value = aten.value_of(node)
    if node.op == "placeholder":
        is_known = aot_autograd.is_forward_input(node) or aot_autograd.is_gradient_input(node)
        return is_known and isinstance(value, (torch.Tensor, int, float, type(None), *SYMBOLIC))
    if node.op == "get_attr":
        return isinstance(attribute_of(node.graph.owning_module, node.target), torch.Tensor)
    if aten.is_pure(node) or aot_autograd.is_forward_write(node):
        return True
    if checks.is_check(node) or aten.name_of(node.target) == "auto_functionalized":
        return True
    # A draw in the backward pass must not move ahead of those that the caller makes in between.
    if aten.is_random(node):
        return node in sides.traced_in_forward or node in sides.backward
    return _is_vendors_function(node)


def _is_vendors_function(node: fx.Node) -> bool:
    """Tell whether the node calls a custom operator that returns tensors and writes nothing."""
    if not aten.is_operator(node.target) or aten.is_torchs_namespace(node.target):
        return False
    return bool(memory_of(node)) and not aten.schema_of(node.target).is_mutable


def split(joint: fx.GraphModule, saved: list[fx.Node], num_fwd_outputs: int) -> Partitioned:
    """Return the forward and the backward graph, with these values passed between them."""
    forward, backward = aot_autograd.split_joint(joint, saved, num_fwd_outputs)
    # torch keeps a check or a random draw in each graph that has its operands, needed or not.
    in_forward = {node.name for node in forward.graph.nodes}
    for node in reversed(backward.graph.nodes):
        if node.op == "call_function" and not node.users and node.name in in_forward:
            backward.graph.erase_node(node)
    backward.recompile()
    return forward, backward


def saved_by_default(graph: fx.Graph, num_fwd_outputs: int) -> list[fx.Node]:
    """Return each forward value that a backward node may use, so that nothing is computed twice."""
    sides = Sides(graph, num_fwd_outputs)
    saved = []
    if sides.is_tagged:
        # The forward pass may make a value only to save it, such as the copy of an input that
        # changes afterwards. Computing that later would give another value.
        tensors = (node for node in sides.traced_in_forward - sides.forward if memory_of(node))
        sides.add_to_forward([node for node in tensors if not is_view(node)])
    for node in filter(sides.forward.__contains__, sides.nodes):
        backward_users = [user for user in node.users if user not in sides.forward]
        if aten.is_symbolic(node):
            saved.append(node)
        elif isinstance(node.meta.get("val"), (tuple, list)):
            saved += node.users  # A tuple is saved item by item.
        elif backward_users and all(map(aten.is_symbolic, backward_users)):
            saved += backward_users  # Only its sizes are needed.
        elif backward_users:
            saved.append(node)
    return list(dict.fromkeys(saved))


def saved_by_min_cut(
    graph: fx.Graph, num_fwd_outputs: int, compiler: str, recomputable: Collection[object] | None
) -> list[fx.Node]:
    """Return the values that cost least to save, if cheap operators may be computed again."""
    import networkx

    sides = Sides(graph, num_fwd_outputs)
    if not sides.backward:
        return saved_by_default(graph, num_fwd_outputs)
    costs = _Costs(sides, compiler == "inductor", recomputable)
    overwritten = frozenset().union(*map(memory_of, aot_autograd.written_inputs(graph)))
    # Each node is an edge from its entry to its exit. Cutting that edge means saving the node.
    network = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])
    for node in sides.nodes:
        entry = (node.name, "entry")
        exit_ = (node.name, "exit")
        if node in sides.backward:
            network.add_edge(entry, "backward")
            continue
        if node in sides.gradients:
            network.add_edge(exit_, "backward")
        if node in sides.inputs or (node in sides.forward and not costs.may_recompute(node)):
            network.add_edge("forward", entry)
        is_lost = memory_of(node) & overwritten and not _is_saved_in_eager(node, sides)
        network.add_edge(entry, exit_, capacity=math.inf if is_lost else costs.of_saving(node))
        network.add_edges_from((exit_, (user.name, "entry")) for user in node.users)
    try:
        _, (before, behind) = networkx.minimum_cut(network, "forward", "backward")
    except networkx.NetworkXUnbounded:
        return saved_by_default(graph, num_fwd_outputs)
    return [n for n in sides.nodes if (n.name, "entry") in before and (n.name, "exit") in behind]


def _is_saved_in_eager(node: fx.Node, sides: Sides) -> bool:
    """Tell whether the backward pass reads this value, as it does a batch norm's statistics."""
    readers = [u for u in node.users if u.op != "output" and not aot_autograd.is_forward_write(u)]
    return not sides.traced_in_forward.issuperset(readers)


class _Costs:
    """torch 2.3's estimate of what a fusing compiler pays to save or to recompute a value."""

    def __init__(self, sides: Sides, is_inductor: bool, cheap: Collection[object] | None) -> None:
        self._forward = sides.forward
        self._is_inductor = is_inductor
        self._is_aggressive = aot_autograd.recomputes_aggressively()
        self._views = _VIEWS | _VIEWS_FOR_INDUCTOR if is_inductor else _VIEWS
        self._cheap = set(cheap or ())
        if cheap is None:
            self._cheap = _CHEAP | self._views | (_CHEAP_FOR_INDUCTOR if is_inductor else set())
            self._cheap |= {aten.packet_of(n.target) for n in sides.nodes if _is_pointwise(n)}
        # For a forward node, the fewest steps to a node that the forward graph does not need.
        self._distances: dict[fx.Node, float] = {}
        for node in filter(sides.forward.__contains__, reversed(sides.nodes)):
            steps = [self._distances.get(user, 0) + 1 for user in node.users]
            self._distances[node] = min(steps, default=math.inf)

    def may_recompute(self, node: fx.Node) -> bool:
        packet = aten.packet_of(node.target)
        if self._is_aggressive:
            return node.op != "call_function" or (aten.is_pure(node) and packet not in _COSTLY)
        if node.op != "call_function" or packet not in self._cheap or not aten.is_pure(node):
            return node.op != "call_function"
        if packet in (operator.getitem, ops.lift_fresh_copy):
            return True
        if self._is_inductor and self._distances[node] > _MAX_DISTANCE:
            return False
        operand_bytes = sum(_bytes(arg) for arg in node.args if isinstance(arg, fx.Node))
        is_reduction = _bytes(node) * 4 < operand_bytes
        return not is_reduction and not self._is_written_in_backward(node)

    def _is_written_in_backward(self, node: fx.Node) -> bool:
        """Tell whether the backward graph needs it, or a view of it, in memory anyway."""
        for user in node.users:
            is_free = aten.packet_of(user.target) in self._views
            if user not in self._forward and (
                not self._fuse(node, user) or (is_free and self._is_written_in_backward(user))
            ):
                return True
        return False

    def _fuse(self, node: fx.Node, user: fx.Node) -> bool:
        packets = aten.packet_of(node.target), aten.packet_of(user.target)
        return packets[1] is ops.cat or all(p in self._cheap or p in _RANDOM for p in packets)

    def of_saving(self, node: fx.Node) -> float:
        value = node.meta.get("val")
        if aten.is_symbolic(node):
            return 4 if isinstance(value, torch.SymFloat) else 1
        if not isinstance(value, torch.Tensor):
            return math.inf
        # A value that is nearer the backward graph wins a tie.
        cost = int(_bytes(node) * 1.1 ** min(max(self._distances.get(node, 0), 1), 100))
        is_in_memory = node.op == "placeholder" or not all(self._fuse(node, u) for u in node.users)
        return cost if is_in_memory else 2 * cost


def _is_pointwise(node: fx.Node) -> bool:
    if aten.is_aten_operator(node.target):
        return aten.packet_of(node.target).__name__ in reference.POINTWISE
    return node.op == "call_function" and aten.is_symbolic(node)


def _bytes(node: fx.Node) -> int:
    value = node.meta.get("val")
    if aten.is_symbolic(node):
        return 1 if isinstance(value, torch.SymInt) else 999_999
    tensors = filter(torch.is_tensor, value if isinstance(value, (tuple, list)) else [value])
    sizes = ((hint(tensor.numel()), tensor.element_size()) for tensor in tensors)
    return sum((_UNKNOWN_SIZE if count is None else count) * size for count, size in sizes)
