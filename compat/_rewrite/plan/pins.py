"""Find a graph's pin: the recorded graph whose order of inputs it is to follow."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._base.function import TracedFunction
from ..._records import Input, Received, comparable_path, spelled_as_in, tensor_paths


class NoUsablePin(Exception):
    """There are pins for this function, and none can be chosen. The message says why."""


def find(
    pins: Sequence[Received], function: TracedFunction, derived: list[Input]
) -> tuple[Received, ...]:
    """Return this graph's pins, which agree on its inputs. `derived` has those in 2.3's order."""
    name = function.name if pins else ""
    paths = tensor_paths(derived)
    named = [pin for pin in pins if pin.function == name]
    candidates = [pin for pin in named if pin.identity[1] == {_as_in(pin, path) for path in paths}]
    # An old pin may have one path for several inputs. It then only serves as a check.
    ambiguous = [pin for pin in candidates if len(pin.identity[1]) < len(paths)]
    if ambiguous and len(ambiguous) == len(candidates):
        if any(_order(pin, _inputs(pin)) == _order(pin, derived) for pin in ambiguous):
            return ()
        raise NoUsablePin("its pin is from an earlier version, and cannot tell two inputs apart")
    candidates = [pin for pin in candidates if len(pin.identity[1]) == len(paths)]
    if not candidates:
        namesakes = [pin for pin in named if pin.module == function.module]
        if namesakes and sum(item.kind not in ("size", "weight") for item in derived) > 1:
            was, now = (
                ", ".join(i.path for i in side) for side in (_inputs(namesakes[0]), derived)
            )
            raise NoUsablePin(f"its pin is stale: the inputs were ({was}) and are now ({now})")
        return ()

    preferences: list[Callable[[Received], bool]] = [
        lambda pin: pin.module == function.module,
        lambda pin: pin.first_use == function.first_use,
        lambda pin: set(_inputs(pin)) == set(derived),
        lambda pin: _order(pin, _inputs(pin)) == _order(pin, derived),
    ]
    for fits in preferences:
        candidates = list(filter(fits, candidates)) or candidates
    if len({_order(pin, _inputs(pin)) for pin in candidates}) > 1:
        raise NoUsablePin("several functions of this name were recorded, with different orders")
    return tuple(candidates)


def _as_in(pin: Received, path: str) -> str:
    """Return the comparable path that the pin would have for an input with this path."""
    return comparable_path(spelled_as_in(pin.paths, path))


def _order(pin: Received, inputs: Sequence[Input]) -> tuple[str, ...]:
    """Return the paths of those of the inputs that are among the pin's tensors."""
    return tuple(path for item in inputs if (path := _as_in(pin, item.path)) in pin.identity[1])


def _inputs(pin: Received) -> list[Input]:
    return [item for _, item in pin.inputs]
