"""Find a graph's pin: the recorded graph whose order of inputs it is to follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .._analysis.function import TracedFunction
from .._records import Input, Received, comparable_path, tensor_paths


class NoUsablePin(Exception):
    """There are pins for this function, and none can be chosen. The message says why."""


def find(
    pins: Sequence[Received], function: TracedFunction, derived: list[Input]
) -> tuple[Received, ...]:
    """Return this graph's pins, which agree on its inputs. `derived` has those in 2.3's order."""
    name = function.name if pins else ""
    tensors = frozenset(map(comparable_path, tensor_paths(derived)))
    candidates = [pin for pin in pins if pin.identity == (name, tensors)]
    if not candidates:
        namesakes = [pin for pin in pins if (pin.function, pin.module) == (name, function.module)]
        if namesakes and sum(item.kind not in ("size", "weight") for item in derived) > 1:
            was, now = (
                ", ".join(i.path for i in side) for side in (_inputs(namesakes[0]), derived)
            )
            raise NoUsablePin(f"its pin is stale: the inputs were ({was}) and are now ({now})")
        return ()

    def order(inputs: Sequence[Input]) -> tuple[str, ...]:
        return tuple(path for item in inputs if (path := comparable_path(item.path)) in tensors)

    preferences: list[Callable[[Received], bool]] = [
        lambda pin: pin.module == function.module,
        lambda pin: pin.first_use == function.first_use,
        lambda pin: set(_inputs(pin)) == set(derived),
        lambda pin: order(_inputs(pin)) == order(derived),
    ]
    for fits in preferences:
        candidates = list(filter(fits, candidates)) or candidates
    if len({order(_inputs(pin)) for pin in candidates}) > 1:
        raise NoUsablePin("several functions of this name were recorded, with different orders")
    return tuple(candidates)


def _inputs(pin: Received) -> list[Input]:
    return [item for _, item in pin.inputs]
