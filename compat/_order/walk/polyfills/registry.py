"""The decorators that say which live function a polyfill stands for."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable
from typing import TypeVar

from .. import rules
from ..state import Walk
from ..values import Value

PolyfillFunction = Callable[..., Value]
Decorated = TypeVar("Decorated", bound=PolyfillFunction)
_POLYFILLS: dict[Hashable, PolyfillFunction] = {}


def polyfill_for(live: object) -> PolyfillFunction | None:
    """Return the walk's version of a live function, or None."""
    return _POLYFILLS.get(_key(live))


def _key(live: object) -> Hashable:
    # The class methods of built-ins are new objects at each lookup.
    if type(live) is types.BuiltinMethodType and type(live.__self__) is type:
        return id(live.__self__), live.__name__
    return id(live)


def polyfill(*originals: object) -> Callable[[Decorated], Decorated]:
    """Register a function that takes the walk, and then the call's lazy arguments."""

    def register(function: Decorated) -> Decorated:
        _POLYFILLS.update(dict.fromkeys(map(_key, originals), function))
        return function

    return register


def builtin(
    *originals: object, pass_original: bool = False, computes: bool = False
) -> Callable[[Decorated], Decorated]:
    """Register a function that takes the walk, and then the call's realised arguments.

    With `pass_original`, it gets the live function ahead of the walk. `computes` is for a function
    of which torch 2.3 made a node if it was given a dynamic integer.
    """

    def register(function: Decorated) -> Decorated:
        for original in originals:
            chosen = functools.partial(function, original) if pass_original else function
            _POLYFILLS[_key(original)] = functools.partial(_after_realising, chosen, computes)
        return function

    return register


def _after_realising(
    function: PolyfillFunction, computes: bool, walk: Walk, /, *args: Value, **kwargs: Value
) -> Value:
    if computes:
        rules.compute_with(walk, *args)
    values = rules.operands(walk, *args, *kwargs.values())
    named = dict(zip(kwargs, values[len(args) :], strict=True))
    return function(walk, *values[: len(args)], **named)
