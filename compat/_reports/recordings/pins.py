"""Read the recordings that `pins=` names, and refuse two that disagree."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..._records import Received, comparable_path
from ...errors import RecordingError
from . import file


class _Order(NamedTuple):
    """One sequence that a pin replays."""

    # What is the same in two recordings of one graph, whatever their orders.
    subject: tuple[object, ...]
    noun: str
    items: tuple[str, ...]


def read_pins(pins: object) -> tuple[Received, ...]:
    """Return Dynamo's graphs from a recording, a folder of them, or a list of either."""
    is_listing = isinstance(pins, Iterable) and not isinstance(pins, (str, bytes, os.PathLike))
    given = list(pins) if is_listing else [pins]  # type: ignore[call-overload]
    graphs: list[Received] = []
    earlier: dict[object, tuple[Path, list[_Order]]] = {}
    for path in (path for item in given for path in _files(file.location(item))):
        recorded = [graph for graph in file.read(path).graphs if graph.stage == "dynamo"]
        graphs += recorded
        # One file may have several orders for a subject, if two functions have the same name.
        by_subject: dict[object, list[_Order]] = {}
        for order in (order for graph in recorded for order in _orders(graph)):
            by_subject.setdefault(order.subject, []).append(order)
        for subject, orders in by_subject.items():
            other_path, others = earlier.setdefault(subject, (path, orders))
            if set(orders).isdisjoint(others):
                raise RecordingError(_disagreement(other_path, others[0], path, orders[0]))
    return tuple(dict.fromkeys(graphs))


def _files(path: Path) -> list[Path]:
    """Return the file itself, or the recordings in a folder and below it."""
    if not path.is_dir():
        return [path]
    # Archives and editors leave hidden files, such as `._test.json`, beside the real ones.
    found = [
        candidate
        for candidate in sorted(path.rglob("*.json"))
        if not any(part.startswith(".") for part in candidate.relative_to(path).parts)
    ]
    if not found:
        raise RecordingError(
            f"Cannot read pins from {path}: the folder has no *.json file. Check the path, or "
            "record on torch 2.3.1 with compat.testing.record (in pytest: --compat-record)."
        )
    return found


def _orders(graph: Received) -> Iterator[_Order]:
    """Yield the orders of the graph's tensors, weights and outputs."""
    paths = (comparable_path(item.path) for _, item in graph.inputs)
    tensors = tuple(path for path in paths if path in graph.identity[1])
    function = graph.function, graph.module, graph.first_use
    yield _Order((*function, "inputs"), "inputs", tensors)
    # Other weights or outputs belong to another path through the function.
    for noun, items in (("weights", graph.weights), ("outputs", graph.outputs)):
        if items:
            yield _Order((*function, noun, graph.operator_order, *sorted(items)), noun, items)


def _disagreement(first_path: Path, first: _Order, second_path: Path, second: _Order) -> str:
    pairs = zip(first.items, second.items, strict=False)
    start = next((index for index, (a, b) in enumerate(pairs) if a != b), 0)
    one, other = (", ".join(order.items[start : start + 4]) for order in (first, second))
    return (
        f"The pins disagree on the order of the {first.noun} of {first.subject[0]}: from number "
        f"{start} on, {first_path} has ({one}) and {second_path} has ({other}). Record both again "
        "on the same torch and with the same options, or leave one out."
    )
