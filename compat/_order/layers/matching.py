"""Find the call of each inlined layer. The walk proposes arguments, and a proof accepts them."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from ..._base import static
from ..._dynamo.constants import constant_nodes
from ..._dynamo.examples import example_of
from ..._dynamo.frame import Frame
from ..._dynamo.graphs import attribute_of
from ..._dynamo.inputs import GraphInput
from ..._dynamo.layer_copies import tensors_of
from ..._dynamo.modules import caches_parametrizations, has_global_hooks, has_hooks
from .proof import Arguments, Proof, Prover, Weights
from .regions import Region

# The most argument lists that are tried for a layer whose call the walk did not see.
MAX_GUESSES = 64
_NEVER_CALLED = ("__init__", "__dict__", "__weakref__", "reset_parameters", "extra_repr")


class Unfoldable(Exception):
    """The layer stays inlined. The message says why."""


@dataclass(frozen=True)
class Operand:
    """A tensor or symbolic argument of a layer. `node` is None if the walk could not tell it."""

    node: fx.Node | None = None
    # The number of the call that passed it on, for a layer such as Identity.
    via: int | None = None


@dataclass(frozen=True, eq=False)
class LayerCall:
    """A call that 2.3 made one node of, as the walk saw it."""

    region: Region
    # Constants and `Operand`s, perhaps in tuples, lists and dicts.
    arguments: Arguments
    # The code called `forward` itself.
    is_method: bool = False
    # For a call that left no node: its number, and the node that came last before it.
    number: int | None = None
    after: fx.Node | None = None


class Match(NamedTuple):
    arguments: Arguments
    example: object
    # For each node that is used outside, the indices that lead to its value in the result.
    results: dict[fx.Node, tuple[int, ...]]


class Matcher:
    """Matches the layers of one graph. It keeps nothing but the proofs that it has made."""

    def __init__(self, frame: Frame, graph: fx.Graph, inputs: list[GraphInput]) -> None:
        self._frame = frame
        self._graph = graph
        self._counterparts: dict[tuple[int, object], fx.Node] = {}
        if graph is not frame.graph:
            for node in graph.nodes:
                target = None if node.op == "placeholder" else node.target
                self._counterparts[id(example_of(node)), target] = node
        floats = {
            graph_input.node.name: graph_input.value
            for graph_input in inputs
            if graph_input.role == "float"
        }
        self._prover = Prover(constant_nodes(graph, floats, {}))
        self._tensor_nodes = {
            id(graph_input.value): graph_input.node
            for graph_input in inputs
            if graph_input.role == "tensor"
        }
        for node in graph.nodes:
            if node.op == "get_attr":  # Under freezing, Dynamo itself holds the weights.
                self._tensor_nodes[id(attribute_of(graph.owning_module, node.target))] = node

    def counterpart(self, node: fx.Node | None) -> fx.Node | None:
        """Map a node of Dynamo's whole graph to this graph, which under DDP is only a part."""
        if node is None or node.graph is self._graph:
            return node
        example = id(example_of(node))
        return self._counterparts.get((example, node.target)) or self._counterparts.get(
            (example, None)
        )

    def weight_nodes(self, layer: nn.Module) -> dict[int, fx.Node]:
        """Return the node of each of the layer's tensors, by the tensor's id."""
        keys = (id(tensor) for _, tensor in tensors_of(layer))
        return {key: self._tensor_nodes[key] for key in keys if key in self._tensor_nodes}

    def result_of(self, call: LayerCall) -> object:
        """Return the call's result with a node for each part that has one, or None."""
        try:
            _, proof = self._search(call.region, call)
        # The walk goes on. The pass for layers gets the same error later, and reports it.
        except Exception:
            return None
        nodes = {indices: call.region.nodes[position] for position, indices in proof.parts.items()}
        return _with_values(proof.result, nodes)

    def match(self, region: Region, call: LayerCall | None) -> Match:
        """Return a call of the layer that does what its nodes do, or raise Unfoldable."""
        arguments, proof = self._search(region, call)
        inside = set(region.nodes)
        used = [
            position
            for position, node in enumerate(region.nodes)
            if not inside.issuperset(node.users)
        ]
        if not proof.parts.keys() >= set(used):
            raise Unfoldable("the graph uses a value from inside it")
        examples = {
            indices: example_of(region.nodes[position]) for position, indices in proof.parts.items()
        }
        results = {region.nodes[position]: proof.parts[position] for position in used}
        return Match(arguments, _with_values(proof.result, examples), results)

    def _search(self, region: Region, call: LayerCall | None) -> tuple[Arguments, Proof]:
        self._check_is_foldable(region.layer, runs_hooks=not (call and call.is_method))
        weights = self.weight_nodes(region.layer)
        for candidate in itertools.islice(self._candidates(region, call, weights), MAX_GUESSES):
            with_nodes = map_operands(candidate, lambda operand: operand.node)
            if proof := self._prover.prove(region, with_nodes, weights):
                return candidate, proof
        raise Unfoldable("no call of it was found to do what its nodes do")

    def _check_is_foldable(self, layer: nn.Module, runs_hooks: bool) -> None:
        """Raise Unfoldable if calling the layer would repeat or miss a side effect.

        Dynamo has traced the Python code in the layer, and repeats its side effects itself.
        """
        modules = list(layer.modules())
        if has_global_hooks() or any(map(has_hooks, modules if runs_hooks else modules[1:])):
            raise Unfoldable("its hooks would run twice")
        # Dynamo assigns after the graph has run, so the layer would still have its old state.
        stores = [vars(module)[name] for module in modules for name in static.MODULE_STORES]
        if any(map(self._frame.assigns_to, [*modules, *stores])):
            raise Unfoldable("the compiled code assigns to it")
        if any(map(caches_parametrizations, modules)):
            raise Unfoldable("tracing it would fill the cache of parametrize.cached()")
        if any("forward" in vars(module) for module in modules):
            raise Unfoldable("a part of it has its own forward, which is bound to the model")
        if has_user_code(layer) and self._frame.has_side_effects:
            raise Unfoldable("it holds code of yours, whose side effects could run twice")

    def _candidates(
        self, region: Region, call: LayerCall | None, weights: Weights
    ) -> Iterator[Arguments]:
        """Yield the walk's call, then calls with tensors picked from the region's inputs."""
        patterns = []
        if call:
            seen = map_operands(call.arguments, lambda o: Operand(self.counterpart(o.node), o.via))
            patterns = [seen, map_operands(seen, lambda _: Operand())]
            if not _count_unknown(seen):
                yield patterns.pop(0)
        parameters = inspect.signature(region.layer.forward).parameters.values()
        patterns.append((tuple(Operand() for p in parameters if p.default is p.empty), {}))
        excluded = {*region.nodes, *weights.values()}
        inputs = dict.fromkeys(
            operand
            for node in region.nodes
            for operand in node.all_input_nodes
            if operand not in excluded and isinstance(example_of(operand), torch.Tensor)
        )
        for pattern in patterns:
            for filling in itertools.product(inputs, repeat=_count_unknown(pattern)):
                yield _fill_unknown(pattern, iter(filling))


def has_user_code(layer: nn.Module) -> bool:
    """Tell whether a call of the layer could run a function or a method that is not torch's."""
    modules = list(layer.modules())
    functions = [value for module in modules for value in vars(module).values() if callable(value)]
    return any(map(_has_user_methods, modules)) or not all(map(static.from_torch, functions))


def _has_user_methods(module: nn.Module) -> bool:
    """Tell whether a class of the user's defines something that a call could run."""
    return any(
        hasattr(type(value), "__get__") and name not in _NEVER_CALLED
        for cls in type(module).__mro__[:-1]
        if not static.from_torch(cls)
        for name, value in vars(cls).items()
    )


def map_operands(arguments: Any, convert: Callable[[Operand], object]) -> Arguments:
    """Return the arguments with `convert` applied to each `Operand` in them."""
    mapped: Arguments = fx.node.map_aggregate(
        arguments, lambda leaf: convert(leaf) if isinstance(leaf, Operand) else leaf
    )
    return mapped


def _count_unknown(pattern: Arguments) -> int:
    operands: list[Operand] = []
    map_operands(pattern, operands.append)
    return sum(operand.node is None for operand in operands)


def _fill_unknown(pattern: Arguments, nodes: Iterator[fx.Node]) -> Arguments:
    return map_operands(pattern, lambda operand: operand if operand.node else Operand(next(nodes)))


def _with_values(
    result: object, known: Mapping[tuple[int, ...], object], indices: tuple[int, ...] = ()
) -> object:
    """Return the result, with the known values in the place of its tensors."""
    if not isinstance(result, tuple):
        return known.get(indices, result)
    items = [_with_values(item, known, (*indices, index)) for index, item in enumerate(result)]
    return result._make(items) if hasattr(result, "_make") else tuple(items)
