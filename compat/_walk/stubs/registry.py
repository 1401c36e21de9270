"""The decorators that say which live function a stub stands for."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import TypeVar

from .. import rules
from ..state import Walk
from ..values import Value

StubFunction = Callable[..., Value]
Decorated = TypeVar("Decorated", bound=StubFunction)
_STUBS: dict[Hashable, StubFunction] = {}


def stub_for(live: object) -> StubFunction | None:
    return _STUBS.get(_key(live))


def _key(live: object) -> Hashable:
    # The class methods of built-ins are new objects at each lookup.
    if type(live) is types.BuiltinMethodType and type(live.__self__) is type:
        return id(live.__self__), live.__name__
    return id(live)


def stub(*originals: object) -> Callable[[Decorated], Decorated]:
    """The function gets the walk, then the call's arguments, untouched."""

    def register(function: Decorated) -> Decorated:
        _STUBS.update(dict.fromkeys(map(_key, originals), function))
        return function

    return register


def builtin(*originals: object, told_which: bool = False) -> Callable[[Decorated], Decorated]:
    """The same, after the rule for operands. `told_which` passes the original ahead of the walk."""

    def register(function: Decorated) -> Decorated:
        for original in originals:
            chosen = functools.partial(function, original) if told_which else function
            _STUBS[_key(original)] = functools.partial(_after_touching, chosen)
        return function

    return register


def _after_touching(function: StubFunction, walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    values = rules.operands(walk, *args, *kwargs.values())
    named = dict(zip(kwargs, values[len(args) :], strict=True))
    return function(walk, *values[: len(args)], **named)
