"""Dynamo's list of the floats that it should trace as constants, which AOTAutograd also writes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import fx

from .examples import example_of, float_symbol
from .frame import filters_guards
from .inputs import placeholders
from .operators import OUT_OF_PLACE
from .release import RELEASE, since

# The names of the symbols that compat has put on the list.
_requested: set[str] = set()


def _listed() -> set[str]:
    return (
        torch._dynamo.symbolic_convert.TensorifyState.force_specializations if since(6) else set()
    )


def can_specialise(node: fx.Node) -> bool:
    """Tell whether Dynamo could trace again with this float input as a constant."""
    symbol = float_symbol(example_of(node))
    # FX would generate wrong code for a constant on the left: `-2.0 ** x`, or `2.0 += x`.
    is_unwritable = any(
        (user.target is operator.pow or user.target in OUT_OF_PLACE) and user.args[0] is item
        for item in node.users
        for user in item.users
    )
    is_only_read = all(user.target == "item" for user in node.users)
    return (
        symbol is not None and is_only_read and not is_unwritable and str(symbol) not in _listed()
    )


def is_static_by_default() -> bool:
    """Tell whether a number is a constant until it changes, as it is without `dynamic=True`."""
    return bool(torch._dynamo.config.assume_static_by_default)


def may_restart() -> bool:
    """Tell whether tracing again with constants is safe and makes calls cheaper.

    Without `dynamic=True`, a float is an input only once it has changed. A filter could drop the
    guard on a constant.
    """
    is_useful = RELEASE.specialises_floats and not is_static_by_default()
    return is_useful and not filters_guards()


def restart_with_constants(nodes: Iterable[fx.Node]) -> NoReturn:
    """Have Dynamo trace the frame again, with constants for these float inputs."""
    _requested.update(str(float_symbol(example_of(node))) for node in nodes)
    _listed().update(_requested)
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis(
        restart_reason="compat makes floats constants"
    )


def asks_for_constants(error: Exception) -> bool:
    """Tell whether the exception asks Dynamo to trace again with a float as a constant."""
    return since(6) and isinstance(error, torch._dynamo.exc.TensorifyScalarRestartAnalysis)


def listed_floats() -> frozenset[str]:
    """Return the floats that are on the list now."""
    return frozenset(_listed())


def cancel_restart(earlier: frozenset[str]) -> None:
    """Take off the list what a backend has added to these earlier entries."""
    _listed().intersection_update(earlier)


def withdraw_requests() -> None:
    """Take compat's floats off the list, or they would apply to every later compilation."""
    while _requested:
        _listed().discard(_requested.pop())


@contextlib.contextmanager
def hiding_constants(gm: fx.GraphModule) -> Iterator[None]:
    """Keep AOTAutograd from asking for a new trace for each float that is no input of `gm`.

    It asks for that unless the float is on the list already. Dynamo would then guard the value,
    and give up at the ninth.
    """
    inputs = {float_symbol(example_of(node)) for node in placeholders(gm.graph)}
    context: Any = torch._guards.TracingContext.try_get()
    symbols = context.fake_mode.shape_env.var_to_range if context else ()
    constants = [symbol for symbol in symbols if not symbol.is_integer and symbol not in inputs]
    if RELEASE.lists_float_sources:
        sources = context.fake_mode.shape_env.var_to_sources if context else {}
        hidden = {source for symbol in constants for source in sources.get(symbol, ())}
    else:
        hidden = set(map(str, constants))
    hidden -= _listed()
    _listed().update(hidden)
    try:
        yield
    finally:
        _listed().difference_update(hidden)
