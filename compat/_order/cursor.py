"""Keep the walk in step with the graph, which knows the shape of every intermediate tensor."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable
from typing import Any

from torch import fx

from .._dynamo.describe import is_scalar
from .._dynamo.regions import Region, called_module, layer_key
from .values import Tensor


def name_of(target: Any) -> str:
    return target if type(target) is str else getattr(target, "__name__", "")


class Cursor:
    """Hands out each node once, to the operation of the walk that must have made it."""

    def __init__(self, graph: fx.Graph, regions: Iterable[Region] = ()) -> None:
        self.graph = graph
        self.regions = {region.nodes[-1]: region for region in regions}
        inner = {node for region in self.regions.values() for node in region.nodes[:-1]}
        # Nodes in the graph's order: by name, and by name and one input.
        self._waiting: dict[Hashable, deque[fx.Node]] = defaultdict(deque)
        self._open: dict[fx.Node, int] = {}
        self._targets: set[int] = set()
        self._final: fx.Node | None = None
        self._reached = -1
        self.latest: fx.Node | None = None
        self.misses = 0
        for position, node in enumerate(graph.nodes):
            if node.op.startswith("call") and node not in inner:
                self._offer(node, position)

    def _offer(self, node: fx.Node, position: int) -> None:
        name: Hashable = name_of(node.target)
        if node in self.regions:
            name = layer_key(self.regions[node].layer)
        elif target := called_module(node):
            name = layer_key(self.graph.owning_module.get_submodule(target))  # type: ignore[union-attr]
        elif is_scalar(node) or "example_value" not in node.meta or _is_unpacking(node):
            return
        else:
            self._targets.add(id(node.target))
            for operand in node.all_input_nodes:
                self._waiting[name, operand].append(node)
        self._waiting[name].append(node)
        self._open[node] = position
        self._final = node

    @property
    def finished(self) -> bool:
        return self._final not in self._open

    @property
    def mismatch(self) -> int:
        """Nodes that no operation made, and operations with no node or with operands swapped."""
        return len(self._open) + self.misses

    def calls(self, function: Any) -> bool:
        """Dynamo put this function into the graph rather than trace through it."""
        return id(function) in self._targets

    def claim(self, name: Hashable, operands: Iterable[Tensor] = (), index: Any = None) -> Any:
        """The next node with this name, or layer's key, that takes the operands. Else None."""
        known = {t.node: None for t in operands if t.node and t.node.graph is self.graph}
        queue = self._waiting.get((name, next(iter(known))) if known else name, ())
        while queue and queue[0] not in self._open:
            queue.popleft()
        for node in queue:
            taken = [operand for operand in node.all_input_nodes if operand in known]
            if (
                node in self._open
                and len(taken) == len(known)
                # Dynamo drops indexing whose result is unused.
                and (
                    type(index) is not int or type(node.args[1]) is not int or node.args[1] == index
                )
            ):
                self.misses += taken != list(known)
                if (position := self._open.pop(node)) > self._reached:
                    self._reached, self.latest = position, node
                return node
        return None


def _is_unpacking(node: fx.Node) -> bool:
    """The node picks one of several results, which the walk does with a tuple of its own."""
    whole = node.args[0] if node.target is operator.getitem else None
    return isinstance(whole, fx.Node) and isinstance(whole.meta.get("example_value"), (tuple, list))
