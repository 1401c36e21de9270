"""What a recording holds of a graph. Writing, reading and comparing all follow this one table."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, get_args

from ..._records import Input, Kind
from . import differences
from .differences import Compare


class Field(NamedTuple):
    # An attribute of `Received`, and a key of the file.
    name: str
    # The first format that has it.
    since: int
    # To and from JSON. Reading raises ValueError.
    write: Callable[[Any], object]
    read: Callable[[object], object]
    # None for a field that only helps to tell graphs and causes apart.
    compare: Compare | None = None


def brief(value: object) -> str:
    """Return the start of a value from a file, for a message."""
    return value[:80] if isinstance(value, str) else reprlib.repr(value)[:80]


def entry(document: object, key: str, kind: type) -> Any:
    """Return a value of this kind from a JSON object, or raise ValueError."""
    if not isinstance(document, dict) or type(document.get(key)) is not kind:
        wanted = {str: "a string", list: "a list", int: "a number"}[kind]
        raise ValueError(f"{brief(document)} lacks {key!r}, {wanted}")
    return document[key]


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{brief(value)} is not a string")
    return value


def _items(value: object) -> list[object]:
    if not isinstance(value, list):
        raise ValueError(f"{brief(value)} is not a list")
    return value


def _texts(value: object) -> tuple[str, ...]:
    return tuple(map(_text, _items(value)))


def _pairs(name: str, since: int, key: str, kind: type, compare: Compare | None = None) -> Field:
    """Return a field whose items each have a name and one more value."""
    return Field(
        name,
        since,
        lambda pairs: [{"name": first, key: second} for first, second in pairs],
        lambda value: tuple((entry(x, "name", str), entry(x, key, kind)) for x in _items(value)),
        compare,
    )


def _write_inputs(inputs: Iterable[tuple[str, Input]]) -> object:
    return [{"name": name, "kind": item.kind, "path": item.path} for name, item in inputs]


def _read_inputs(value: object) -> tuple[tuple[str, Input], ...]:
    inputs = {}
    for item in _items(value):
        name = entry(item, "name", str)
        kind = entry(item, "kind", str)
        if kind not in get_args(Kind):
            raise ValueError(f"{brief(kind)!r} in {brief(name)} is not a kind of input")
        if name in inputs:
            raise ValueError(f"it lists an input twice: {brief(name)}")
        inputs[name] = Input(kind, entry(item, "path", str))
    return tuple(inputs.items())


def _write_weights(weights: Iterable[str]) -> object:
    """Return one line for each layer: `fc.weight` and `fc.bias` give `fc: weight, bias`."""
    lines = []
    for member, group in itertools.groupby(weights, lambda name: name.partition(".")[0]):
        inner = ", ".join(name.partition(".")[2] for name in group)
        lines.append(f"{member}: {inner}" if inner else member)
    return lines


def _read_weights(value: object) -> tuple[str, ...]:
    lines = (line.partition(":") for line in _texts(value))
    return tuple(
        f"{member}.{name.strip()}" if inner else member
        for member, _, inner in lines
        for name in inner.split(",")
    )


FIELDS = (
    Field("function", 1, str, _text),
    Field("module", 1, str, _text),
    Field("stage", 3, str, _text),
    Field("inputs", 1, _write_inputs, _read_inputs, differences.of_inputs),
    _pairs("layers", 1, "class", str, differences.of_layers),
    Field("attributes", 1, list, _texts, differences.of_attributes),
    Field("weights", 2, _write_weights, _read_weights, differences.of_weights),
    _pairs("operators", 2, "uses", int, differences.of_operators),
    Field("operator_order", 2, str, _text, differences.of_operator_order),
    Field("size_operators", 2, list, _texts, differences.of_size_operators),
    Field("outputs", 2, list, _texts, differences.of_outputs),
    Field("first_use", 1, list, _texts),
    _pairs("code", 2, "digest", str),
)
