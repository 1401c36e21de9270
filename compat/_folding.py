"""Find the call of each inlined layer: the walk proposes its arguments, and a proof accepts them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from . import _static
from ._dynamo.describe import Slot, example_of
from ._dynamo.frame import Frame
from ._dynamo.graphs import attribute_of
from ._dynamo.regions import Region, has_global_hooks, has_hooks
from ._graph.equivalence import Proof, Prover, shell, tensors_of
from ._graph.layout import Fold, Use
from ._order.state import CONSTANTS, LayerCall
from ._order.values import Tensor
from ._paths import Path

# How many ways of passing a region's inputs are tried where the walk has no answer.
MAX_GUESSES = 64
_HOLE: Any = object()


class Unfoldable(Exception):
    """The layer stays inlined. The message says why."""


class Folder:
    """Folds the layers of one graph."""

    def __init__(
        self, frame: Frame, graph: fx.Graph, slots: list[Slot], constants: dict[str, Any]
    ) -> None:
        self._frame = frame
        self._nodes = {node.name: node for node in graph.nodes}
        self._prover = Prover({k: v for k, v in constants.items() if type(v) is not Use})
        self._holding = {id(slot.value): slot.node for slot in slots if slot.role == "tensor"}
        for node in graph.nodes:
            if node.op == "get_attr":  # Under freezing, Dynamo itself holds the weights.
                self._holding[id(attribute_of(graph.owning_module, node.target))] = node  # type: ignore[arg-type]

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

    def fold(
        self, region: Region, call: LayerCall | None, path: Path, silent: dict[Any, str]
    ) -> Fold:
        """`silent` names the calls of layers without nodes, whose results may be arguments."""
        (args, kwargs), proof = self._search(region, call)
        inside = set(region.nodes)
        results = {}
        for at, node in enumerate(region.nodes):
            if not inside.issuperset(node.users):
                if at not in proof.parts:
                    raise Unfoldable("the graph uses a value from inside it")
                results[node.name] = proof.parts[at]
        proposed: list[Tensor] = []
        map_aggregate((call.args, call.kwargs) if call else (), proposed.append)
        through = {
            t.node.name: silent[t.via] for t in proposed if type(t) is Tensor and t.via in silent
        }
        args, kwargs = fx.map_arg((args, kwargs), lambda n: Use(through.get(n.name, n.name)))
        examples = {indices: example_of(region.nodes[at]) for at, indices in proof.parts.items()}
        names = [node.name for node in region.nodes]
        example = _rebuilt(proof.result, examples)
        return Fold(
            self._twin(region.layer),
            id(region.layer),
            region.source,
            path,
            args,
            kwargs,
            example,
            names,
            results,
        )

    def fold_silent(self, call: LayerCall, source: Any, path: Path, silent: dict[Any, str]) -> Fold:
        """A layer that returned its one tensor and left no node."""
        args, kwargs = self._proposal(call)
        values = [*args, *kwargs.values()]
        operand = values[0] if len(values) == 1 else None
        if not isinstance(operand, fx.Node):
            raise Unfoldable("its argument is not in the graph")
        self._search(Region(call.layer, source), call)
        (tensor,) = (*call.args, *call.kwargs.values())
        use = Use(silent.get(tensor.via, operand.name))
        args, kwargs = fx.map_arg((args, kwargs), lambda _: use)
        fold = Fold(
            self._twin(call.layer), id(call.layer), source, path, args, kwargs, example_of(operand)
        )
        fold.name = silent[call] = f"silent {len(silent)}"
        fold.after = call.after.name if call.after else None
        fold.users = [node.name for node in call.users]
        return fold

    def _twin(self, layer: nn.Module) -> nn.Module:
        """As on 2.3, the graph holds another object with the layer's state, so the layer can die."""
        if self._frame.may_drop_guards:  # Another instance may come to share this graph.
            return shell(layer, lambda tensor: tensor)
        twin = object.__new__(type(layer))
        object.__setattr__(twin, "__dict__", vars(layer))
        return twin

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
                return self._nodes.get(value.node.name, _HOLE) if value.node else _HOLE
            return value if type(value) in CONSTANTS else _HOLE

        return map_aggregate((tuple(call.args), call.kwargs), convert)

    def _candidates(
        self, region: Region, call: LayerCall | None, weights: dict[int, fx.Node]
    ) -> Iterator[Any]:
        """The walk's call, then the same with its gaps and tensors filled from the region's inputs."""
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
                yield map_aggregate(shape, lambda v, rest=filling: next(rest) if v is _HOLE else v)  # type: ignore[misc]


def _holes(shape: Any) -> int:
    leaves: list[Any] = []
    map_aggregate(shape, leaves.append)
    return sum(leaf is _HOLE for leaf in leaves)


def _rebuilt(result: Any, known: dict[tuple[int, ...], Any], indices: tuple[int, ...] = ()) -> Any:
    """The result, with the known values in the place of its tensors."""
    if not isinstance(result, tuple):
        return known.get(indices, result)
    items = [_rebuilt(item, known, (*indices, index)) for index, item in enumerate(result)]
    return result._make(items) if hasattr(result, "_make") else tuple(items)
