"""The one description of the backend's graph, from which the adapter is derived too.

A layout names nodes and holds none, and it holds nothing of the user's. So it serves every model
that Dynamo runs on the same trace, and keeps none of them alive.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import fx

from .._dynamo.graphs import PlaceholderName
from .._dynamo.inputs import placeholders
from .._dynamo.sources import Source
from .._records import Basis, Input
from .editor import ModelState, Rewrite

Item = TypeVar("Item")
# What a graph holds of a model: a weight or a number by its placeholder's name, or a layer's key.
Part = str | int


@dataclass(frozen=True)
class HeldLayer:
    source: Source
    # The placeholders of the weights and floats that are the layer's own.
    inputs: frozenset[str]
    # It is a `call_module` node, which runs its hooks, and no call of its method `forward`.
    is_called: bool
    # It holds a function or a class of the user's, which its copy shares with it.
    has_user_code: bool


@dataclass(frozen=True)
class Layout:
    # Dynamo's placeholders, by node name and in Dynamo's order, and then the `restored` ones.
    inputs: Mapping[str, Input]
    # The placeholders that the backend gets, in its order, and how that order was found.
    order: tuple[str, ...]
    basis: Basis
    # A new target and a new node name, for the placeholders that get one.
    renamed: Mapping[str, PlaceholderName] = field(default_factory=dict)
    rewrites: tuple[Rewrite, ...] = ()
    # The placeholders that torch 2.3 had and Dynamo's graph lacks.
    restored: tuple[fx.Node, ...] = ()
    # What the graph holds itself, and so differs from one model to the next. A weight may also
    # be in `order`. Layers are known by the id of the one that was traced.
    weights: Mapping[str, Source] = field(default_factory=dict)
    numbers: tuple[str, ...] = ()
    layers: Mapping[int, HeldLayer] = field(default_factory=dict)
    # The weights whose sizes no guard fixes.
    resized_weights: frozenset[str] = frozenset()
    # For reports: what has become of each placeholder that is not in `order`.
    removed_inputs: Mapping[str, str] = field(default_factory=dict)
    # Where among Dynamo's outputs each of the backend's is. Empty if they stay as they are.
    output_positions: tuple[int, ...] = ()
    # The backend must not get Dynamo's own graph, even if nothing changes.
    needs_copy: bool = False
    # The weights that Dynamo's own graph holds, by their `get_attr` nodes' names or dotted names.
    attributes: Mapping[str, Source] = field(default_factory=dict)
    # Those of them that no guard fixes, as on torch 2.4 and under `install_free_tensors`.
    unguarded: Mapping[str, Source] = field(default_factory=dict)
    # The numbers that the graph computes with as tensors, with their types.
    number_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)

    def all_placeholders(self, gm: fx.GraphModule) -> list[fx.Node]:
        """Return the node of each of the `inputs`, given Dynamo's graph."""
        return [*placeholders(gm.graph), *self.restored]

    def without_restored(self, arguments: Sequence[Item]) -> Sequence[Item]:
        """Return those of the arguments that Dynamo's own graph takes."""
        return arguments[: len(self.inputs) - len(self.restored)]

    @functools.cached_property
    def given_positions(self) -> Mapping[str, int]:
        """Return the position of each of Dynamo's placeholders."""
        return {name: position for position, name in enumerate(self.inputs)}

    @functools.cached_property
    def positions(self) -> list[int]:
        """Return where among Dynamo's arguments each of the backend's is."""
        return [self.given_positions[name] for name in self.order]

    def pick(self, arguments: Sequence[Item]) -> list[Item]:
        """Return the backend's arguments, picked from Dynamo's."""
        return [arguments[position] for position in self.positions]

    @property
    def held_weights(self) -> Mapping[str, Source]:
        """Return the source of each weight that the graph holds."""
        return {**self.weights, **self.attributes}

    @property
    def varying_weights(self) -> Mapping[str, Source]:
        """Return the held weights that may be other tensors in another call of the trace."""
        return {**self.weights, **self.unguarded}

    @property
    def holds_model(self) -> bool:
        return bool(self.weights or self.numbers or self.layers or self.attributes)

    @property
    def is_dynamic(self) -> bool:
        """Tell whether Dynamo passes a size, or an integer that may be one."""
        numbers = (name for name, item in self.inputs.items() if item.kind in ("size", "scalar"))
        return any(name not in self.numbers and name not in self.number_dtypes for name in numbers)

    @property
    def keeps_arguments(self) -> bool:
        return self.order == tuple(self.inputs)

    @property
    def keeps_graph(self) -> bool:
        is_edited = (
            self.needs_copy
            or self.attributes
            or self.restored
            or self.renamed
            or self.rewrites
            or self.output_positions
        )
        return self.keeps_arguments and not is_edited

    @property
    def result_positions(self) -> list[int]:
        """Return where among the backend's results each of Dynamo's outputs is."""
        return sorted(range(len(self.output_positions)), key=self.output_positions.__getitem__)

    def with_inputs(
        self, inputs: frozenset[Part], number_dtypes: Mapping[str, torch.dtype]
    ) -> Layout:
        """Return this layout with these parts as inputs again.

        A layer is inlined if it is among the inputs, or if one of its own weights or numbers is.
        """
        added = [n for n in (*self.weights, *self.numbers) if n in inputs and n not in self.order]
        return dataclasses.replace(
            self,
            order=(*self.order, *added),
            weights={name: source for name, source in self.weights.items() if name not in inputs},
            numbers=tuple(name for name in self.numbers if name not in inputs),
            layers={
                key: layer
                for key, layer in self.layers.items()
                if inputs.isdisjoint([key, *layer.inputs])
            },
            number_dtypes=number_dtypes,
        )

    def held_part_of(self, state: ModelState) -> ModelState:
        """Return as much of a model's state as the graph holds."""
        return ModelState(
            {name: state.weights[name] for name in self.held_weights},
            {name: state.numbers[name] for name in self.numbers},
            {key: layer for key, layer in state.layers.items() if key in self.layers},
        )
