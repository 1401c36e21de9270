"""Operators, tests and iteration on the walk's values, which callers have already touched."""

from __future__ import annotations

import collections
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from .._static import MISSING, class_attribute, inherits
from . import attributes, calls, rules, tensors
from .state import CONSTANTS, Walk
from .values import UNKNOWN, Bound, Function, Lost, Model, Object, Raised, Tensor, natively

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def type_of(value: Any) -> Any:
    if type(value) is Tensor:
        return type(value.origin.live) if value.origin else torch.Tensor
    if type(value) is Object:
        return value.cls
    if type(value) in (Function, Bound, Model):
        return types.MethodType if type(value) is Bound else types.FunctionType
    return UNKNOWN if value is UNKNOWN else type(value)


def special(walk: Walk, target: Any, name: str, *args: Any) -> Any:
    """The result of a special method written in Python, or MISSING if there is none."""
    method = attributes.python_method(walk, target, name) if type(target) is Object else None
    return walk.touch(calls.call(walk, method, list(args), {})) if method else MISSING


def content(value: Any) -> Any:
    return value.content if type(value) is Object and value.content is not MISSING else value


def operate(walk: Walk, function: Any, *values: Any) -> Any:
    name = function.__name__.strip("_")
    plain = name[1:] if name[0] == "i" and name != "invert" else name
    attempts = [(values[0], f"__{name}__", *values[1:]), (values[0], f"__{plain}__", *values[1:])]
    if not name.endswith("item"):
        attempts.append((values[-1], f"__r{plain}__", values[0]))
    if any(type(value) is Object for value in values):
        for attempt in attempts:
            if (result := special(walk, *attempt)) is not MISSING and result is not NotImplemented:
                return result
        if (
            name == "ne"
            and (result := special(walk, values[0], "__eq__", values[1])) is not MISSING
        ):
            return natively(operator.not_, result)
    first = content(values[0])
    if name.endswith("item") and type(first) is not Tensor and first is not UNKNOWN:
        return _item(walk, function, values[0], walk.settle(values[1]))
    if any(type(value) is Tensor or value is UNKNOWN for value in values):
        return tensors.operate(walk, function.__name__, values)
    if name in ("eq", "ne") and type(first) in (list, tuple):
        other = content(values[1])
        if other is None:
            return name == "ne"
        if type(other) is type(first) and len(other) != len(first):
            walk.is_constant(values)  # 2.3 looked that far before it compared the lengths.
            return name == "ne"
    prepare = walk.settle if name in (*_COMPARISONS, "mod") else content
    return natively(function, *map(prepare, values))


def _item(walk: Walk, function: Any, container: Any, key: Any) -> Any:
    try:
        return natively(function, content(container), key)
    except Raised:
        if type(container) is not Object or not inherits(container.cls, collections.defaultdict):
            raise
    factory = attributes.get(walk, container, "default_factory")
    return container.content.setdefault(key, calls.call(walk, factory, [], {}))


def store_item(walk: Walk, container: Any, key: Any, value: Any) -> None:
    if type(container) is Tensor or container is UNKNOWN:
        tensors.operate(walk, "setitem", [container, key, value])
    elif special(walk, container, "__setitem__", key, value) is MISSING:
        container, key = content(container), walk.settle(key)
        if type(container) is list or natively(operator.contains, container, key) is True:
            attributes.replaces(walk, natively(operator.getitem, container, key), value)
        natively(operator.setitem, container, key, value)


def truth(walk: Walk, value: Any) -> Any:
    """True, False or UNKNOWN."""
    if type(value) is Tensor:
        return UNKNOWN
    for name in ("__bool__", "__len__") if type(value) is Object else ():
        if (result := special(walk, value, name)) is not MISSING:
            return truth(walk, result)
    return natively(bool, content(value))


def same(left: Any, right: Any) -> Any:
    if left is UNKNOWN or right is UNKNOWN:
        return UNKNOWN
    if type(left) is type(right) is Tensor:
        unknown = left.example is None or right.example is None
        return left is right or (UNKNOWN if unknown else left.example is right.example)
    return left is right or (type(left) is type(right) in CONSTANTS and left == right)


def contains(walk: Walk, container: Any, item: Any) -> Any:
    if (result := special(walk, container, "__contains__", item)) is not MISSING:
        return truth(walk, result)
    container = content(container)
    if type(container) in (list, tuple):
        container = walk.settle(container)
    return natively(operator.contains, container, walk.settle(item))


def length(walk: Walk, value: Any) -> Any:
    if type(value) is Tensor:
        return natively(operator.getitem, tensors.attribute(walk, value, "shape"), 0)
    result = special(walk, value, "__len__")
    return natively(len, content(value)) if result is MISSING else result


def iterate(walk: Walk, value: Any, count: Any = UNKNOWN) -> Iterator[Any]:
    """An iterator over the items, untouched. `count` serves where their number is unknown."""
    if type(value) is Tensor or value is UNKNOWN:
        known = length(walk, value)
        if known is UNKNOWN and count is UNKNOWN:
            raise Lost("it loops over a value that depends on code outside Python")
        indices = range(count if known is UNKNOWN else known)
        return iter([tensors.operate(walk, "getitem", [value, index]) for index in indices])
    if type(value) is Object and value.content is MISSING:
        if class_attribute(value.cls, "__next__") is not MISSING:
            return _until(walk, StopIteration, value, "__next__")
        if class_attribute(value.cls, "__iter__") is MISSING:
            return _until(walk, IndexError, value, "__getitem__")
    if (result := special(walk, value, "__iter__")) is not MISSING:
        return iterate(walk, result)
    if (result := natively(iter, content(value))) is UNKNOWN:
        raise Lost(f"it loops over a {type_of(value).__name__}")
    return result  # type: ignore[no-any-return]


def _until(walk: Walk, stop: type, value: Object, name: str) -> Iterator[Any]:
    index = 0
    while True:
        try:
            item = special(walk, value, name, *[index] * (name == "__getitem__"))
        except Raised as raised:
            if inherits(raised.args[0], stop):
                return
            raise
        if item is MISSING:
            raise Lost(f"it loops over a {value.cls.__name__}, which must not be consumed")
        yield item
        index += 1


def unpack(walk: Walk, value: Any, count: Any = UNKNOWN) -> list[Any]:
    items = []
    for item in iterate(walk, walk.touch(value), count):
        walk.tick()
        items.append(item)
    return items


def mapping(walk: Walk, value: Any) -> dict[Any, Any]:
    """What `dict(value)` holds."""
    value = walk.touch(value)
    if type(content(value)) is dict:
        return dict(content(value))
    if type(value) is Object and class_attribute(value.cls, "keys") is not MISSING:
        keys = unpack(walk, calls.call(walk, attributes.get(walk, value, "keys"), [], {}))
        return {
            key: operate(walk, operator.getitem, value, key) for key in rules.operands(walk, *keys)
        }
    pairs = (unpack(walk, pair, 2) for pair in unpack(walk, value))
    return {walk.settle(key): item for key, item in pairs}
