"""The type of compiled code, and helpers for calling it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

# A backend, or the callable that a backend returns.
Code = Callable[..., Any]
# Code with all its arguments.
Call = Callable[[], object]


def accepted_keywords(function: Code, keywords: Mapping[str, object]) -> dict[str, object]:
    """Return those of the keywords that the function declares by name."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def make_boxed_func(f: Code) -> Code:
    """Return a function that takes the arguments of `f` as one list, as AOTAutograd passes them.

    >>> make_boxed_func(max)([1, 2])
    2
    """

    def boxed(args: list[object]) -> object:
        return f(*args)

    vars(boxed)["_boxed_call"] = True
    return functools.update_wrapper(boxed, f, updated=())


def generate(source: str, scope: dict[str, object]) -> Code:
    """Return the one function that the source defines, with this scope as its globals.

    For what runs at every call, generated code is measurably faster than a generic closure.
    """
    defined: dict[str, Code] = {}
    exec(compile(source, "<compat>", "exec"), scope, defined)
    (function,) = defined.values()
    return function
