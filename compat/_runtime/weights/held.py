"""Tell, once a backend has returned, which of the model's own tensors its code is sure to use.

There are two such facts: AOTAutograd passes a tensor at each call, or the code is a graph module
that still holds the tensor and uses it as often.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import fx, nn

from ..._base import static
from ..._base.code import Code
from ..._dynamo import graphs, modules, tracing
from ..._dynamo.inputs import placeholders
from ..._dynamo.layer_copies import tensors_of

# Reading one of these from a weight is no use of its values.
_DESCRIPTIONS = ("dtype", "device", "shape", "size", "dim", "numel", "stride")


class HeldWeights:
    """What a graph module holds and does, before the backend gets it."""

    def __init__(self, gm: fx.GraphModule, weights: Mapping[str, torch.Tensor]) -> None:
        self._gm = gm
        # Their ids serve as keys, so they are kept alive.
        self._tensors = [tensor for _, tensor in tensors_of(gm)]
        self._registered = [*gm.parameters(), *gm.buffers()]
        self._layers = {id(layer): (layer, _parts_of(layer)) for layer in _layers_in(gm)}
        self._nodes = _nodes_of(gm)
        self._uses = self._count_uses(gm)
        present = set(map(id, self._tensors))
        self.weights = {name: weight for name, weight in weights.items() if id(weight) in present}

    def used_several_times(self) -> frozenset[str]:
        """Return the weights that the graph uses more than once."""
        return frozenset(n for n, weight in self.weights.items() if self._uses[id(weight)] > 1)

    def unproven_in(self, code: Code) -> frozenset[str]:
        """Return the weights of which this code may use a copy."""
        if self._are_passed_by_aot_autograd():
            return frozenset()
        returned = _graph_module_behind(code)
        if returned is None:
            return frozenset(self.weights)
        lost_uses = self._uses - self._count_uses(returned)
        return frozenset(name for name, weight in self.weights.items() if id(weight) in lost_uses)

    def is_unedited(self, code: Code) -> bool:
        """Tell whether the code is the graph module as the backend got it."""
        if _graph_module_behind(code) is not self._gm or _nodes_of(self._gm) != self._nodes:
            return False
        return all(map(self._is_unchanged, _layers_in(self._gm))) and not self.unproven_in(code)

    def _are_passed_by_aot_autograd(self) -> bool:
        """Tell whether AOTAutograd's code reads these very tensors, and no other, at each call."""
        passed = set(map(id, tracing.tensors_passed_by_aot_autograd()))
        registered = set(map(id, self._registered))
        return bool(passed) and registered <= passed <= set(map(id, self._tensors))

    def _count_uses(self, gm: fx.GraphModule) -> collections.Counter[int]:
        """Count by its id how often running the graph module uses each tensor."""
        uses: collections.Counter[int] = collections.Counter()
        for node in gm.graph.nodes:
            if node.op not in ("get_attr", "call_module"):
                continue
            member = graphs.attribute_of(gm, node.target)
            count = 1 if node.op == "call_module" else _count_readers(node, gm)
            if isinstance(member, torch.Tensor):
                uses[id(member)] += count
            elif isinstance(member, fx.GraphModule) and _graph_module_behind(member) is member:
                for key, inner_count in self._count_uses(member).items():
                    uses[key] += count * inner_count
            elif self._is_unchanged(member):
                for _, tensor in tensors_of(member):
                    uses[id(tensor)] += count
        return uses

    def _is_unchanged(self, layer: object) -> bool:
        """Tell whether the graph had this layer, with the same classes, methods and hooks."""
        if id(layer) not in self._layers:
            return False
        original, parts = self._layers[id(layer)]
        return _parts_of(original) == parts


def _graph_module_behind(code: object) -> fx.GraphModule | None:
    """Return the graph module whose graph is all that this code runs, or None."""
    gm = getattr(code, "__self__", code)
    if not isinstance(gm, fx.GraphModule) or modules.has_hooks(gm) or "forward" in vars(gm):
        return None
    if gm is not code and getattr(code, "__name__", "") not in ("forward", "_lazy_forward"):
        return None
    return gm if graphs.runs_its_graph(gm) else None


def _layers_in(gm: fx.GraphModule) -> Iterator[nn.Module]:
    """Yield the modules that the graph and its subgraphs call, other than subgraphs."""
    for node in gm.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            member = graphs.attribute_of(gm, node.target)
            if isinstance(member, fx.GraphModule):
                yield from _layers_in(member)
            elif isinstance(member, nn.Module):
                yield member


def _parts_of(layer: nn.Module) -> list[object]:
    """Return what decides which code a layer runs."""
    parts: list[object] = []
    for part in layer.modules():
        methods = [(name, id(value)) for name, value in vars(part).items() if callable(value)]
        parts.append((id(part), type(part), methods, modules.hook_ids(part)))
    return parts


def _nodes_of(gm: fx.GraphModule) -> list[object]:
    """Return a description of the graph that any edit changes."""
    # FX makes a new tuple and a new dictionary whenever a node's arguments are set.
    return [(node, id(node.target), id(node.args), id(node.kwargs)) for node in gm.graph.nodes]


def _count_readers(node: fx.Node, gm: fx.GraphModule) -> int:
    """Count the nodes that compute with this one's value, also in a partition that gets it."""
    count = 0
    for user in node.users:
        part = graphs.attribute_of(gm, user.target) if user.op == "call_module" else None
        if isinstance(part, fx.GraphModule):
            count += sum(_count_readers(inner, part) for inner in _receivers(node, user, part))
        elif not _only_describes(user):
            count += 1
    return count


def _receivers(node: fx.Node, call: fx.Node, part: fx.GraphModule) -> Iterable[fx.Node]:
    """Return the placeholders of a partition to which its call passes this node."""
    pairs = zip(call.args, placeholders(part.graph), strict=False)
    return [placeholder for argument, placeholder in pairs if argument is node]


def _only_describes(user: fx.Node) -> bool:
    name = user.args[1] if user.target is getattr else user.target
    return static.is_a(name, str) and name in _DESCRIPTIONS
