"""Find the call of each inlined layer. The walk proposes arguments, and a proof accepts them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn

from .. import _static
from .._dynamo.describe import Slot, example_of
from .._dynamo.frame import Frame
from .._dynamo.graphs import attribute_of
from .._dynamo.regions import Region, has_global_hooks, has_hooks
from .._graph import floats
from .._graph.equivalence import Proof, Prover, tensors_of
from .._graph.layout import Fold, Use
from .._order.state import CONSTANTS, LayerCall
from .._order.values import Tensor
from .._paths import Path

# How many ways of passing a region's inputs are tried where the walk has no answer.
MAX_GUESSES = 64
_HOLE: Any = object()


class Unfoldable(Exception):
    """The layer stays inlined. The message says why."""


class Folder:
    """Folds the layers of one graph."""

    def __init__(self, frame: Frame, graph: fx.Graph, slots: list[Slot]) -> None:
        self._frame = frame
        self._graph = graph
        self._counterparts = {
            (id(example_of(node)), None if node.op == "placeholder" else node.target): node
            for node in graph.nodes
        }
        numbers = {slot.node.name: slot.value for slot in slots if slot.role == "float"}
        self._prover = Prover(floats.evaluate(graph, numbers, {}))
        # The names given to calls of layers without nodes, whose results may be arguments.
        self._silent: dict[LayerCall, str] = {}
        self._holding = {id(slot.value): slot.node for slot in slots if slot.role == "tensor"}
        for node in graph.nodes:
            if node.op == "get_attr":  # Under freezing, Dynamo itself holds the weights.
                self._holding[id(attribute_of(graph.owning_module, node.target))] = node  # type: ignore[arg-type]

    def counterpart(self, node: fx.Node | None) -> fx.Node | None:
        """This graph's node for one of the walk's. A splitter's parts share only the examples."""
        if node is None or node.graph is self._graph:
            return node
        example = id(example_of(node))
        return self._counterparts.get((example, node.target)) or self._counterparts.get(
            (example, None)
        )

    def weights(self, layer: nn.Module) -> dict[int, fx.Node]:
        return {key: self._holding[key] for key in tensors_of(layer) if key in self._holding}

    def result_of(self, call: LayerCall) -> Any:
        """The call's result for the walk, with a node for each part that has one."""
        assert call.region is not None
        try:
            _, proof = self._search(call.region, call)
        except Unfoldable:
            return None
        nodes = {indices: call.region.nodes[at] for at, indices in proof.parts.items()}
        return _rebuilt(proof.result, nodes)

    def fold(self, region: Region, call: LayerCall | None, path: Path) -> Fold:
        """Raises Unfoldable. A region without nodes is a layer that returned its one tensor."""
        found, proof = self._search(region, call)
        inside = set(region.nodes)
        used = [at for at, node in enumerate(region.nodes) if not inside.issuperset(node.users)]
        if not proof.parts.keys() >= set(used):
            raise Unfoldable("the graph uses a value from inside it")
        tensors = [
            v for v in _leaves((call.args, call.kwargs) if call else ()) if type(v) is Tensor
        ]
        through = {self.counterpart(t.node): self._silent.get(t.via) for t in tensors}
        args, kwargs = _mapped(
            found, lambda v: Use(through.get(v) or v.name) if type(v) is fx.Node else v
        )
        examples = {indices: example_of(region.nodes[at]) for at, indices in proof.parts.items()}
        example = _rebuilt(proof.result, examples)
        fold = Fold(
            _twin(region.layer), id(region.layer), region.source, path, args, kwargs, example
        )
        fold.nodes = [node.name for node in region.nodes]
        fold.results = {region.nodes[at].name: proof.parts[at] for at in used}
        if call and not region.nodes:
            fold.name = self._silent[call] = f"silent {len(self._silent)}"
            after = self.counterpart(call.after)
            fold.after = after.name if after and after.op != "placeholder" else None
            fold.users = [node.name for node in map(self.counterpart, call.users) if node]
        return fold

    def holds(self, call: LayerCall) -> bool:
        """A call without nodes belongs here. Behind a splitter, it may be another part's."""
        users: list[Any] = [node for node in call.users if node.op != "output"]
        own = [self.counterpart(node) for node in users or [call.after] if node]
        return not own or any(node and node.op.startswith("call") for node in own)

    def _search(self, region: Region, call: LayerCall | None) -> tuple[Any, Proof]:
        self._check_code(region.layer)
        weights = self.weights(region.layer)
        for candidate in itertools.islice(self._candidates(region, call, weights), MAX_GUESSES):
            if proof := self._prover.prove(region, candidate, weights):
                return candidate, proof
        raise Unfoldable("no call of it was found to do what its nodes do")

    def _check_code(self, layer: nn.Module) -> None:
        """Dynamo has traced the Python code in a layer, and repeats its side effects itself."""
        modules = list(layer.modules())
        if has_global_hooks() or any(map(has_hooks, modules)):
            raise Unfoldable("its hooks would run twice")
        # Dynamo assigns after the graph has run, so the layer would still have its old state.
        stores = [vars(module)[name] for module in modules for name in _static.MODULE_STORES]
        if any(map(self._frame.assigns_to, [*modules, *stores])):
            raise Unfoldable("the compiled code assigns to it")
        functions = [
            value for module in modules for value in vars(module).values() if callable(value)
        ]
        if (
            not all(map(_static.from_torch, [*modules, *functions]))
            and self._frame.has_side_effects
        ):
            raise Unfoldable("it holds code of yours, whose side effects could run twice")

    def _proposal(self, call: LayerCall) -> Any:
        def convert(value: Any) -> Any:
            if type(value) is Tensor:
                return self.counterpart(value.node) or _HOLE
            return value if type(value) in CONSTANTS else _HOLE

        return _mapped((tuple(call.args), call.kwargs), convert)

    def _candidates(
        self, region: Region, call: LayerCall | None, weights: dict[int, fx.Node]
    ) -> Iterator[Any]:
        """The walk's call, then calls whose tensors are picked from the region's inputs."""
        shapes = []
        if call:
            proposal = self._proposal(call)
            shapes = [proposal, fx.map_arg(proposal, lambda _: _HOLE)]
            if not _holes(proposal):
                yield shapes.pop(0)
        parameters = inspect.signature(region.layer.forward).parameters.values()
        shapes.append((tuple(_HOLE for p in parameters if p.default is p.empty), {}))
        excluded = {*region.nodes, *weights.values()}
        inputs = dict.fromkeys(
            operand
            for node in region.nodes
            for operand in node.all_input_nodes
            if operand not in excluded and isinstance(example_of(operand), torch.Tensor)
        )
        for shape in shapes:
            for filling in map(iter, itertools.product(inputs, repeat=_holes(shape))):
                yield _filled(shape, filling)


def _twin(layer: Any) -> Any:
    """Another object with the layer's weights and hooks, so that the graph lets the layer die.

    2.3's shared the whole `__dict__`, which loses attributes on Python 3.13.
    Dynamo guards the settings that are copied here.
    """
    twin = object.__new__(type(layer))
    children = {
        name: None if child is None else _twin(child) for name, child in layer._modules.items()
    }
    vars(twin).update(vars(layer), _modules=children)
    return twin


def _mapped(structure: Any, convert: Callable[[Any], Any]) -> Any:
    return fx.node.map_aggregate(structure, convert)


def _leaves(structure: Any) -> list[Any]:
    leaves: list[Any] = []
    _mapped(structure, leaves.append)
    return leaves


def _holes(shape: Any) -> int:
    return sum(leaf is _HOLE for leaf in _leaves(shape))


def _filled(shape: Any, filling: Iterator[fx.Node]) -> Any:
    return _mapped(shape, lambda leaf: next(filling) if leaf is _HOLE else leaf)


def _rebuilt(result: Any, known: dict[tuple[int, ...], Any], indices: tuple[int, ...] = ()) -> Any:
    """The result, with the known values in the place of its tensors."""
    if not isinstance(result, tuple):
        return known.get(indices, result)
    items = [_rebuilt(item, known, (*indices, index)) for index, item in enumerate(result)]
    return result._make(items) if hasattr(result, "_make") else tuple(items)
