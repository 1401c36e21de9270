"""The one description of a rewrite, from which both the graph and the closure are derived.

It names nodes and holds none, so it does not keep Dynamo's graph or the user's model alive.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from .._paths import Path
from .._records import Input


@dataclass(frozen=True)
class Use:
    """An argument that is the value of the named node."""

    name: str


@dataclass
class Weight:
    tensor: Any
    source: Any
    path: Path


@dataclass
class Fold:
    """One call of a layer, and the nodes that it stands for."""

    layer: nn.Module
    # The id of the user's own layer.
    identity: int
    source: Any
    path: Path
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any
    nodes: list[str] = field(default_factory=list)
    # For each of those nodes that is used outside, the indices that lead to it in the result.
    results: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # A layer that left no node is known by `name`, stands `after` a node and feeds `users`.
    name: str = ""
    after: str | None = None
    users: list[str] = field(default_factory=list)


@dataclass
class Layout:
    # Dynamo's placeholders, by node name and in Dynamo's order.
    inputs: dict[str, Input]
    # The placeholders that the backend gets, in its order.
    order: list[str]
    # How that order was found: "derived", "signature", "native", "pinned" or "fallback".
    basis: str
    renamed: dict[str, str] = field(default_factory=dict)
    # Placeholders whose tensor the graph holds. Such a one may also stay in `order`.
    weights: dict[str, Weight] = field(default_factory=dict)
    # Nodes that become a number, or a `Use` of an equal placeholder.
    constants: dict[str, Any] = field(default_factory=dict)
    # The value of each float placeholder that became a constant.
    floats: dict[str, float] = field(default_factory=dict)
    folds: list[Fold] = field(default_factory=list)
    # `call_method` nodes that become a call of the layer with this target.
    forwards: dict[str, str] = field(default_factory=dict)
    # The paths of modules by id, for `nn_module_stack`.
    modules: dict[int, Path] = field(default_factory=dict)

    def pick(self, arguments: Sequence[Any]) -> list[Any]:
        """The backend's arguments, from Dynamo's."""
        by_name = dict(zip(self.inputs, arguments, strict=True))
        return [by_name[name] for name in self.order]

    @property
    def keeps_arguments(self) -> bool:
        return self.order == list(self.inputs) and not self.weights

    @property
    def keeps_graph(self) -> bool:
        return self.keeps_arguments and not (
            self.renamed or self.constants or self.folds or self.forwards
        )
