"""Operators, tests and iteration on the walk's values, which callers have already realised."""

from __future__ import annotations

import collections
import itertools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from ..._base.code import Code
from ..._base.static import MISSING, class_attribute, inherits
from . import attributes, rules, tensors
from .state import Walk
from .values import (
    CALLABLES,
    CONSTANTS,
    UNKNOWN,
    Bound,
    CannotFollow,
    Object,
    Raised,
    Tensor,
    Value,
    run_builtin,
)

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

# So many items of a generator or a `map` are computed at once.
MAX_ITEMS_AHEAD = 4096


def type_of(value: Value) -> Any:
    if isinstance(value, Tensor):
        return type(value.origin.live) if value.origin else torch.Tensor
    if isinstance(value, Object):
        return value.cls
    if isinstance(value, CALLABLES):
        return types.MethodType if isinstance(value, Bound) else types.FunctionType
    return UNKNOWN if value is UNKNOWN else type(value)


def call_special(walk: Walk, target: Value, name: str, *args: Value) -> Value:
    """Return the result of a special method written in Python, or MISSING if there is none."""
    method = attributes.python_method(walk, target, name) if isinstance(target, Object) else None
    return rules.operand(walk, walk.call(method, list(args))) if method else MISSING


def content(value: Value) -> Any:
    """Return the list, dict or constant that an object also is, or else the value itself."""
    return value.content if isinstance(value, Object) and value.content is not MISSING else value


def operate(walk: Walk, function: Code, *values: Value) -> Value:
    """Apply a function of the `operator` module."""
    name: str = function.__name__.strip("_")
    plain = name[1:] if name[0] == "i" and name != "invert" else name
    attempts: list[tuple[Any, ...]] = [
        (values[0], f"__{name}__", *values[1:]),
        (values[0], f"__{plain}__", *values[1:]),
    ]
    if not name.endswith("item"):
        attempts.append((values[-1], f"__r{plain}__", values[0]))
    if any(isinstance(value, Object) for value in values):
        for attempt in attempts:
            if (
                result := call_special(walk, *attempt)
            ) is not MISSING and result is not NotImplemented:
                return result
        if (
            name == "ne"
            and (result := call_special(walk, values[0], "__eq__", values[1])) is not MISSING
        ):
            return run_builtin(operator.not_, result)
    first = content(values[0])
    if name.endswith("item") and not isinstance(first, Tensor) and first is not UNKNOWN:
        return _item(walk, function, values[0], rules.as_constant(walk, values[1]))
    if any(isinstance(value, Tensor) or value is UNKNOWN for value in values):
        return tensors.operate(walk, function.__name__, values)
    if name in ("eq", "ne") and type(first) in (list, tuple):
        other = content(values[1])
        if other is None:
            return name == "ne"
        if type(other) is type(first) and len(other) != len(first):
            rules.compare_lengths(walk, *values)
            return name == "ne"
    if name in (*_COMPARISONS, "mod"):
        return run_builtin(function, *rules.as_constant(walk, values))
    return run_builtin(function, *map(content, values))


def _item(walk: Walk, function: Code, container: Value, key: Value) -> Value:
    try:
        return run_builtin(function, content(container), key)
    except Raised:
        if (result := call_special(walk, container, "__missing__", key)) is not MISSING:
            return result
        if not isinstance(container, Object) or not inherits(
            container.cls, collections.defaultdict
        ):
            raise
    factory = attributes.get(walk, container, "default_factory")
    return run_builtin(container.content.setdefault, key, walk.call(factory, []))


def store_item(walk: Walk, container: Value, key: Value, value: Value) -> None:
    if isinstance(container, Tensor) or container is UNKNOWN:
        tensors.operate(walk, "setitem", [container, key, value])
    elif call_special(walk, container, "__setitem__", key, value) is MISSING:
        container = content(container)
        key = rules.as_constant(walk, key)
        if type(container) is list or run_builtin(operator.contains, container, key) is True:
            attributes.replaces(walk, run_builtin(operator.getitem, container, key), value)
        run_builtin(operator.setitem, container, key, value)


def truth(walk: Walk, value: Value) -> Value:
    """Return `bool(value)`, or UNKNOWN."""
    if isinstance(value, Tensor):
        return UNKNOWN
    if isinstance(value, Object):
        for name in ("__bool__", "__len__"):
            if (result := call_special(walk, value, name)) is not MISSING:
                return truth(walk, result)
    return run_builtin(bool, content(value))


def is_same(left: Value, right: Value) -> Value:
    """Return `left is right`, or UNKNOWN."""
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        unknown = left.example is None or right.example is None
        return left is right or (UNKNOWN if unknown else left.example is right.example)
    return left is right or (type(left) is type(right) in CONSTANTS and left == right)


def contains(walk: Walk, container: Value, item: Value) -> Value:
    if (result := call_special(walk, container, "__contains__", item)) is not MISSING:
        return truth(walk, result)
    container = content(container)
    if type(container) in (list, tuple):
        container = rules.as_constant(walk, container)
    return run_builtin(operator.contains, container, rules.as_constant(walk, item))


def length(walk: Walk, value: Value) -> Value:
    if isinstance(value, Tensor):
        return tensors.method(walk, "size", value, 0)
    result = call_special(walk, value, "__len__")
    return run_builtin(len, content(value)) if result is MISSING else result


def iterate(walk: Walk, value: Value, count: Value = UNKNOWN) -> Iterator[Value]:
    """Return an iterator over the lazy items. `count` serves where their number is unknown."""
    if isinstance(value, Tensor) or value is UNKNOWN:
        known = length(walk, value)
        count = count if known is UNKNOWN else known
        if not isinstance(count, int):
            raise CannotFollow("it loops over a value that depends on code outside Python")
        return iter([tensors.operate(walk, "getitem", [value, index]) for index in range(count)])
    if isinstance(value, Object) and value.content is MISSING:
        if class_attribute(value.cls, "__next__") is not MISSING:
            return _items_until(walk, StopIteration, value, "__next__")
        if class_attribute(value.cls, "__iter__") is MISSING:
            return _items_until(walk, IndexError, value, "__getitem__")
    if (result := call_special(walk, value, "__iter__")) is not MISSING:
        return iterate(walk, result)
    if not isinstance(items := run_builtin(iter, content(value)), Iterator):
        raise CannotFollow(f"it loops over a {type_of(value).__name__}")
    return items


def _items_until(walk: Walk, stop: type, value: Object, name: str) -> Iterator[Value]:
    """Yield the results of `__next__` or `__getitem__`, until it raises `stop`."""
    index = 0
    while True:
        try:
            item = call_special(walk, value, name, *((index,) if name == "__getitem__" else ()))
        except Raised as raised:
            if inherits(raised.args[0], stop):
                return
            raise
        if item is MISSING:
            raise CannotFollow(f"it loops over a {value.cls.__name__}, which must not be consumed")
        yield item
        index += 1


def unpack(walk: Walk, value: Value, count: Value = UNKNOWN) -> list[Value]:
    """Return the items in a list."""
    items = []
    for item in iterate(walk, rules.operand(walk, value), count):
        walk.count_step()
        items.append(item)
    return items


def run_ahead(items: Iterator[Value]) -> Iterator[Value]:
    """Compute an iterator's items now, as 2.3 did. Past a limit the rest wait until they are used.

    Newer Dynamo also traces endless iterators, of which the code takes only the first items.
    """
    first_items = list(itertools.islice(items, MAX_ITEMS_AHEAD))
    if len(first_items) < MAX_ITEMS_AHEAD:
        return iter(first_items)
    return itertools.chain(first_items, items)


def mapping(walk: Walk, value: Value) -> dict[Any, Value]:
    """Return `dict(value)`."""
    value = rules.operand(walk, value)
    if type(content(value)) is dict:
        return dict(content(value))
    if isinstance(value, Object) and class_attribute(value.cls, "keys") is not MISSING:
        keys = unpack(walk, walk.call(attributes.get(walk, value, "keys"), []))
        return {
            key: operate(walk, operator.getitem, value, key) for key in rules.operands(walk, *keys)
        }
    pairs = (unpack(walk, pair, 2) for pair in unpack(walk, value))
    return {rules.as_constant(walk, key): item for key, item in pairs}
