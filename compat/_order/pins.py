"""Find a graph's pin among recorded graphs."""

from __future__ import annotations

from collections.abc import Sequence

from .._records import Input, Received, tensor_paths


class NoUsablePin(Exception):
    """There are pins for this function, and none can be chosen. The message says why."""


def find(pins: Sequence[Received], graph: Received, derived: list[Input]) -> list[str] | None:
    """The recorded paths in order, or None. `derived` is the order that 2.3's rules give."""
    found = [pin for pin in pins if pin.identity == graph.identity]
    if not found:
        near = [pin for pin in pins if (pin.function, pin.module) == (graph.function, graph.module)]
        if near:
            raise NoUsablePin(
                f"its pin is stale: the inputs were ({', '.join(_paths(near[0]))}) and are now "
                f"({', '.join(_paths(graph))})"
            )
        return None
    tensors = tensor_paths(derived)
    expected = [item.path for item in derived if item.path in tensors]
    for fits in (
        lambda pin: pin.module == graph.module,
        lambda pin: pin.first_use == graph.first_use,
        lambda pin: set(_paths(pin)) == set(_paths(graph)),
        lambda pin: [path for path in _paths(pin) if path in tensors] == expected,
    ):
        found = list(filter(fits, found)) or found
    if len({tuple(path for path in _paths(pin) if path in tensors) for pin in found}) > 1:
        raise NoUsablePin("several functions of this name were recorded, with different orders")
    return _paths(found[0])


def _paths(graph: Received) -> list[str]:
    return [item.path for _, item in graph.inputs]
