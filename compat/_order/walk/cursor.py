"""Keep the walk in step with the graph, which knows the shape of every intermediate tensor."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

from torch import fx, nn

from ..._base import static
from ..._dynamo.examples import is_scalar, is_unpacking
from ..._dynamo.graphs import attribute_of
from ..._dynamo.modules import forwarded_module, layer_key
from ..._dynamo.operators import MODE_SWITCHES, is_call_of, old_spelling, qualified_name
from ..layers.regions import Region
from .values import Tensor

# `0 < x` is `x > 0`, and from torch 2.13 Dynamo's graph says the latter.
MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def is_mirrorable(node: fx.Node) -> bool:
    """Tell whether the node compares a tensor on its left with a constant on its right."""
    is_comparison = operation_name(node.target) in MIRRORED and qualified_name(node).startswith(
        "operator."
    )
    return is_comparison and not isinstance(node.args[1], fx.Node)


def operation_name(target: object) -> str:
    """Return the bare name of a target, the same for an operator and its special method."""
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    if static.module_name(target) == "torch._dynamo.utils":  # Dynamo's wrapper of a NumPy call.
        name = "getattr" if name == "numpy_attr_wrapper" else name.removeprefix("wrapped_")
    return name[2:-2] if name.startswith("__") and name.endswith("__") else name


class Cursor:
    """Matches each operation of the walk to the graph node that Dynamo made for it."""

    def __init__(self, graph: fx.Graph, regions: Iterable[Region] = ()) -> None:
        self.graph = graph
        self.regions = {region.nodes[-1]: region for region in regions}
        inner = {node for region in self.regions.values() for node in region.nodes[:-1]}
        # Nodes in the graph's order: by name, and by name and one input.
        self._waiting: dict[Hashable, deque[fx.Node]] = defaultdict(deque)
        self._unclaimed: dict[fx.Node, int] = {}
        self._targets: set[int] = set()
        self._final: fx.Node | None = None
        self._nodes = list(graph.nodes)
        self._reached = -1
        self.latest: fx.Node | None = None
        self.claimed: list[fx.Node] = []
        self.misses = 0
        for position, node in enumerate(graph.nodes):
            if node.op.startswith("call") and node not in inner:
                self._offer(node, position)

    def _offer(self, node: fx.Node, position: int) -> None:
        """List a node under each key by which the walk may claim it."""
        name: Hashable = operation_name((old_spelling(node) or node).target)
        if node in self.regions:
            name = layer_key(self.regions[node].layer)
        elif node.op == "call_module":
            name = layer_key(attribute_of(self.graph.owning_module, node.target))
        elif (module := forwarded_module(node)) is not None:
            name = layer_key(module)
        elif is_scalar(node) or "example_value" not in node.meta or is_unpacking(node):
            return
        else:
            self._targets.add(id(node.target))
            for operand in node.all_input_nodes:
                self._waiting[name, operand].append(node)
            if is_mirrorable(node) and MIRRORED[str(name)] != name:
                self._waiting[MIRRORED[str(name)], node.all_input_nodes[0]].append(node)
        self._waiting[name].append(node)
        self._unclaimed[node] = position
        self._final = node

    @property
    def finished(self) -> bool:
        """Tell whether the graph's last operation has been claimed."""
        return self._final not in self._unclaimed

    @property
    def mismatch(self) -> int:
        """Count the unclaimed nodes, and the operations with no node or swapped operands."""
        return len(self._unclaimed) + self.misses

    def calls(self, function: object) -> bool:
        """Tell whether Dynamo put this function into the graph rather than trace through it."""
        return id(function) in self._targets

    def has_call(self, name: str, operand: fx.Node | None = None) -> bool:
        """Tell whether the graph has an operation with this name, on this operand if given."""
        return bool(self._waiting.get((name, operand) if operand else name))

    def has_forward_call(self, module: nn.Module) -> bool:
        """Tell whether this torch has itself made one node of the module's `forward`."""
        return any(node.target == "forward" for node in self._waiting[layer_key(module)])

    def pass_mode_switch(self) -> None:
        """Step over the next node if it switches a mode, as a `with` block does."""
        for position in range(self._reached + 1, len(self._nodes)):
            node = self._nodes[position]
            if is_call_of(node, *MODE_SWITCHES):
                self._reached = position
                self.latest = node
                return
            if node in self._unclaimed:
                return

    def claim(
        self, name: Hashable, operands: Iterable[Tensor] = (), index: object = None
    ) -> fx.Node | None:
        """Take and return the next node with this name, or layer's key, and these operands."""
        known = {t.node: None for t in operands if t.node and t.node.graph is self.graph}
        queue = self._waiting[(name, next(iter(known))) if known else name]
        while queue and queue[0] not in self._unclaimed:
            queue.popleft()
        for node in queue:
            taken = [operand for operand in node.all_input_nodes if operand in known]
            if (
                node in self._unclaimed
                and len(taken) == len(known)
                # Dynamo drops indexing whose result is unused.
                and (
                    type(index) is not int or type(node.args[1]) is not int or node.args[1] == index
                )
            ):
                self.misses += taken != list(known)
                if (position := self._unclaimed.pop(node)) > self._reached:
                    self._reached = position
                    self.latest = node
                self.claimed.append(node)
                return node
        return None
