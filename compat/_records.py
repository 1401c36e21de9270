"""Plain data about what a backend receives. Importing this does not import torch.

Pickled wrappers name these classes, so they stay here, and a new field needs a default.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["argument", "global", "weight", "size", "scalar", "other"]
# How the order of a graph's inputs was found.
Basis = Literal["derived", "pinned", "fallback", "signature", "native"]


@dataclass(frozen=True)
class Input:
    """One placeholder: what it is, and the expression that gives its value, such as `xs[0]`."""

    kind: Kind
    path: str


@dataclass(frozen=True)
class Received:
    """What a backend got for one graph. A field is None if it comes from an older recording."""

    function: str
    # Each placeholder's name and what it is, in the backend's order.
    inputs: tuple[tuple[str, Input], ...]
    # The target and the class of each `call_module` node, in the graph's order.
    layers: tuple[tuple[str, str], ...]
    attributes: tuple[str, ...]
    # These two only tell apart functions of one name: the module, and the inputs by first use.
    module: str
    first_use: tuple[str, ...]
    # The module's parameters and then its buffers, in the order in which it lists them.
    weights: tuple[str, ...] | None = None
    # Each operator's name and how often it is used, by name.
    operators: tuple[tuple[str, int], ...] | None = None
    # A digest of their names, in the graph's order.
    operator_order: str | None = None
    # What computes with sizes, beyond reading them and Python's own operators.
    size_operators: tuple[str, ...] | None = None
    # What makes each output.
    outputs: tuple[str, ...] | None = None
    # The name and a digest of each of the user's functions that made a node.
    code: tuple[tuple[str, str], ...] | None = None
    # "dynamo", or for an ATen graph of `compat.aot` "forward", "backward" or "inference".
    stage: str = "dynamo"

    @functools.cached_property
    def paths(self) -> frozenset[str]:
        """Return the comparable path of each input."""
        return frozenset(comparable_path(item.path) for _, item in self.inputs)

    @functools.cached_property
    def identity(self) -> tuple[str, frozenset[str]]:
        """Return what is the same for every order, release and specialisation of a graph."""
        paths = tensor_paths(item for _, item in self.inputs)
        return self.function, frozenset(map(comparable_path, paths))


def tensor_paths(inputs: Iterable[Input]) -> frozenset[str]:
    """Return the paths of the inputs that are there whatever the options and sizes."""
    return frozenset(item.path for item in inputs if item.kind not in ("size", "scalar", "weight"))


def comparable_path(path: str) -> str:
    """Return one spelling for a model's output, which format 1 wrote as `.x` or as `['x']`."""
    return re.sub(r"\['(\w+)'\]", r".\1", path)


def spelled_as_in(recorded: Collection[str], path: str) -> str:
    """Return the path as a recording with these comparable paths has it.

    Up to version 1.2.0, a key that is no literal went by its type, as in `d['dtype']`. In format 1
    a tuple did too. Two inputs may then have one path.
    """
    by_type = re.sub(r"\[<(\w+) [^\]]*\]", r"['\1']", re.sub(r" #\d+$", "", path))
    by_type = re.sub(r"\[torch\.\w+\]", "['dtype']", by_type)
    by_type = re.sub(r"\[\([^\]]*(torch\.|device\()[^\]]*\)\]", "['tuple']", by_type)
    spellings = path, by_type, re.sub(r"\[\(.*?\)\]", "['tuple']", by_type)
    return next((text for text in spellings if comparable_path(text) in recorded), path)
