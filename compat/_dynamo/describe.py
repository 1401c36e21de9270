"""Say what each placeholder of Dynamo's graph is, and where its value comes from."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import fx

from .._static import MISSING, instance_dict, is_a
from .frame import Frame
from .sources import Locator, Place

Role = Literal["tensor", "size", "int", "float", "other"]


@dataclass(eq=False)
class Slot:
    """One placeholder of Dynamo's graph."""

    node: fx.Node
    role: Role
    # The live tensor, or the number. A NumPy array has been converted.
    value: Any
    source: Any
    place: Place
    # How the bytecode walk knows this input: a tensor by identity and a number by its path.
    key: Hashable


class Dimension(NamedTuple):
    """A symbolic size, stride or offset."""

    what: str
    axis: int | None
    # The symbol that it was given, and what that has since been found to equal.
    created: Any
    expression: Any


def placeholders(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def describe(graph: fx.Graph, locate: Locator) -> list[Slot]:
    return [_slot(node, locate) for node in placeholders(graph)]


def _slot(node: fx.Node, locate: Locator) -> Slot:
    argument = node.meta.get("grapharg")
    source = getattr(argument, "source", None) or getattr(node, "_dynamo_source", None)
    place = locate(source)
    value = example_of(node) if argument is None else argument.example
    if argument is None and is_a(place.value, torch.Tensor) and isinstance(value, torch.Tensor):
        value = place.value  # `aot_compile` has cleared the graph's references by now.
    role: Role = "other"
    if isinstance(value, torch.SymInt):
        role = "size" if type(source).__name__ == "TensorPropertySource" else "int"
    elif isinstance(value, torch.Tensor):
        role = "tensor"
        if place.path and not getattr(argument, "is_tensor", True) and value.dtype is torch.float64:
            role = "float"
            with torch._subclasses.fake_tensor.unset_fake_temporarily():
                value = value.item()
    return Slot(node, role, value, source, place, _key(source, place, value))


def _key(source: Any, place: Place, value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return str(place.path)
    return id(place.value if type(source).__name__ == "NumpyTensorSource" else value)


def dimensions(example: Any) -> list[Dimension]:
    """The symbols of a fake tensor or integer, in the order in which Dynamo creates them."""
    found: list[tuple[str, int | None, Any]] = [("VALUE", None, example)]
    if isinstance(example, torch.Tensor):
        # The tensor that a view is taken from gets its symbols first.
        found = [("BASE", None, size) for size in getattr(example._base, "shape", ())]
        found += [("SIZE", axis, size) for axis, size in enumerate(example.shape)]
        if example.layout is torch.strided:
            found += [("STRIDE", axis, stride) for axis, stride in enumerate(example.stride())]
            found.append(("STORAGE_OFFSET", None, example.storage_offset()))
    return [
        Dimension(what, axis, value.node._expr, value.node.expr)
        for what, axis, value in found
        if isinstance(value, torch.SymInt) and is_symbol(getattr(value.node, "_expr", None))
    ]


def is_marked_dynamic(tensor: torch.Tensor) -> bool:
    return bool(instance_dict(tensor).get("_dynamo_dynamic_indices"))


def is_symbol(expression: Any) -> bool:
    return bool(getattr(expression, "is_Symbol", False))


def traced_dimensions(
    frame: Frame | None, slots: list[Slot], locate: Locator
) -> dict[Hashable, list[Dimension]]:
    """The symbols of all that Dynamo looked at, by key, inputs that it dropped included."""
    found = {s.key: dimensions(example_of(s.node)) for s in slots if s.role in ("tensor", "int")}
    for tracked in frame.output.tracked_fakes if frame and frame.output else ():
        if symbols := dimensions(tracked.fake):
            place = locate(tracked.source)
            if place.value is not MISSING:
                is_number = isinstance(tracked.fake, torch.SymInt)
                found[str(place.path) if is_number else id(place.value)] = symbols
    return found


def hint(value: Any) -> Any:
    """The value that a symbolic number has in this call, or None. Adds no guard."""
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return getattr(value.node, "hint", None)
    return value


def expression(value: Any) -> Any:
    """What a symbolic number is known to equal. Any other value is returned as it is."""
    if isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        found: Any = getattr(value.node, "expr", None)
        return int(found) if getattr(found, "is_Integer", False) else found
    return value


def is_scalar(node: fx.Node) -> bool:
    """The node computes a number or a shape."""
    numbers = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
    value = example_of(node)
    values = value if isinstance(value, tuple) else (value,)
    return all(isinstance(item, numbers) for item in values)
