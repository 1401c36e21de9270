"""Plain data about what a backend receives. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["argument", "global", "weight", "size", "scalar", "other"]


@dataclass(frozen=True)
class Input:
    """One placeholder: what it is, and the expression that gives its value, such as `xs[0]`."""

    kind: Kind
    path: str


@dataclass(frozen=True)
class Received:
    """What a backend got for one graph."""

    function: str
    # Each placeholder's name and what it is, in the backend's order.
    inputs: tuple[tuple[str, Input], ...]
    # The target and the class of each `call_module` node, in the graph's order.
    layers: tuple[tuple[str, str], ...]
    attributes: tuple[str, ...]
    # These two only tell apart functions of one name: the module, and the inputs by first use.
    module: str
    first_use: tuple[str, ...]

    @property
    def identity(self) -> tuple[str, frozenset[str]]:
        """The same for every order, release and specialisation of a graph."""
        return self.function, tensor_paths(item for _, item in self.inputs)


def tensor_paths(inputs: Iterable[Input]) -> frozenset[str]:
    """The paths of the inputs that are there whatever the options and sizes."""
    return frozenset(item.path for item in inputs if item.kind not in ("size", "scalar", "weight"))
