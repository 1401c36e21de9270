"""Say what each placeholder of Dynamo's graph is, and where its value comes from."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx, nn

from .._base.paths import Key, NumberKey
from .._base.static import instance_dict, is_a
from .examples import example_of, expression
from .sources import Location, Locator, Source

Role = Literal["tensor", "array", "size", "int", "float", "other"]


@dataclass(frozen=True, eq=False)
class GraphInput:
    """One placeholder of Dynamo's graph. An "array" is a NumPy value that Dynamo converts."""

    node: fx.Node
    role: Role
    # The live tensor, or the number.
    value: Any
    source: Source
    location: Location
    key: Key
    # For a size: the symbol or the integer that torch 2.3 knew it to equal.
    size: Hashable


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def describe_inputs(graph: fx.Graph, locate: Locator) -> list[GraphInput]:
    """Return what each of the graph's placeholders is."""
    return [_describe(node, locate) for node in placeholders(graph)]


def _describe(node: fx.Node, locate: Locator) -> GraphInput:
    argument = node.meta.get("grapharg")
    source = getattr(node, "_dynamo_source", None) if argument is None else argument.source
    location = locate(source)
    value = example_of(node) if argument is None else argument.example
    if argument is None and is_a(location.value, torch.Tensor) and isinstance(value, torch.Tensor):
        value = location.value  # `aot_compile` has cleared the graph's references by now.
    role: Role = "other"
    key: Key = NumberKey(str(location.path or node.name))
    if isinstance(value, torch.SymInt):
        role = "size" if type(source).__name__ == "TensorPropertySource" else "int"
    elif type(source).__name__ == "NumpyTensorSource":
        role = "array"
        key = id(location.value)
    elif isinstance(value, torch.Tensor):
        is_number = argument is not None and not argument.is_tensor
        if location.path and is_number and value.dtype is torch.float64:
            role = "float"
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                value = value.item()
        else:
            role = "tensor"
            key = id(value)
    size = expression(value) if role == "size" else None
    return GraphInput(node, role, value, source, location, key, size)


def made_parameters(inputs: Sequence[GraphInput]) -> list[torch.Tensor]:
    """Return the inputs that Dynamo makes where the code calls `nn.Parameter`."""
    made = (given for given in inputs if type(given.source).__name__ == "SyntheticLocalSource")
    return [given.value for given in made if is_a(given.value, nn.Parameter)]


def random_values(inputs: Sequence[GraphInput]) -> dict[int, torch.Tensor]:
    """Return the inputs that Dynamo draws from Python's `random`, by the number of the draw."""
    drawn = (given for given in inputs if type(given.source).__name__ == "RandomValueSource")
    return {given.source.random_call_index: given.value for given in drawn}


def is_marked_dynamic(tensor: torch.Tensor) -> bool:
    return bool(instance_dict(tensor).get("_dynamo_dynamic_indices"))


def is_marked_static(tensor: object) -> bool:
    """Tell whether the user has called `mark_static_address` on it, with a guard as on torch 2.3.

    Dynamo itself leaves the unguarded mark on each tensor that it meets in a module, for good. So
    that mark only shows what has been compiled before.
    """
    return instance_dict(tensor).get("_dynamo_static_input_type") == "guarded"
