"""The one description of the backend's graph, from which the adapter is derived too.

A layout names nodes and holds none, and it holds nothing of the user's. So it serves every model
that Dynamo runs on the same trace, and keeps none of them alive.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from .._dynamo.sources import Source
from .._records import Basis, Input
from .draft import Rewrite

Item = TypeVar("Item")


@dataclass(frozen=True)
class HeldLayer:
    source: Source
    # The placeholders of the weights and floats that are the layer's own.
    inputs: frozenset[str]


@dataclass(frozen=True)
class Layout:
    # Dynamo's placeholders, by node name and in Dynamo's order.
    inputs: Mapping[str, Input]
    # The placeholders that the backend gets, in its order, and how that order was found.
    order: tuple[str, ...]
    basis: Basis
    # A new target and a new node name, for the placeholders that get one.
    renamed: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    rewrites: tuple[Rewrite, ...] = ()
    # What the graph holds itself, and so differs from one model to the next. A weight may also
    # be in `order`. Layers are known by the id of the one that was traced.
    weights: Mapping[str, Source] = field(default_factory=dict)
    floats: tuple[str, ...] = ()
    layers: Mapping[int, HeldLayer] = field(default_factory=dict)

    def pick(self, arguments: Sequence[Item]) -> list[Item]:
        """The backend's arguments, from Dynamo's."""
        by_name = dict(zip(self.inputs, arguments, strict=True))
        return [by_name[name] for name in self.order]

    @property
    def keeps_arguments(self) -> bool:
        return self.order == tuple(self.inputs)

    @property
    def keeps_graph(self) -> bool:
        return self.keeps_arguments and not self.renamed and not self.rewrites

    def releasing(self, weights: frozenset[str]) -> Layout:
        """This layout, with some weights as inputs again. Their layers stay inlined."""
        added = [name for name in self.weights if name in weights and name not in self.order]
        return Layout(
            self.inputs,
            (*self.order, *added),
            self.basis,
            self.renamed,
            self.rewrites,
            {name: source for name, source in self.weights.items() if name not in weights},
            self.floats,
            {key: held for key, held in self.layers.items() if held.inputs.isdisjoint(weights)},
        )
