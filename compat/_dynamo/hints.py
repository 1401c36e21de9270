"""Functions of symbolic sizes that torch has removed, with the meaning that they had on 2.3."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes


def has_hint(value: Any) -> bool:
    """Tell whether the value was known while tracing, and so does not depend on data."""
    is_symbolic = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return not is_symbolic or bool(value.node.has_hint())


def hint_int(a: Any, fallback: int | None = None) -> int:
    """Return the size seen while tracing. For one that depends on data, the fallback or raise."""
    if fallback is not None and not has_hint(a):
        return fallback
    hint: int = symbolic_shapes.guarding_hint_or_throw(a)
    return hint


def definitely_true(a: object) -> bool:
    """Tell whether a condition holds. False if it depends on data."""
    return has_hint(a) and bool(a)


def definitely_false(a: object) -> bool:
    """Tell whether a condition fails. False if it depends on data."""
    return has_hint(a) and not a


def parallel_or(*args: object) -> bool:
    """Return `any(args)`, testing last the conditions that depend on data."""
    return any(sorted(args, key=has_hint, reverse=True))


def parallel_and(*args: object) -> bool:
    """Return `all(args)`, testing last the conditions that depend on data."""
    return all(sorted(args, key=has_hint, reverse=True))
