"""Departures from what was asked for."""

from __future__ import annotations

from types import CodeType
from typing import Literal, NamedTuple

# What `accept=` takes. Users write these down, so none may change. docs/differences.md lists them.
ProblemName = Literal[
    "uncertain-order",
    "uncertain-outputs",
    "missing-input",
    "unusable-pin",
    "inlined-layer",
    "missing-identity",
    "replaced-layer",
    "replaced-weight",
    "resized-weight",
    "foreign-weights",
    "changing-integer",
    "changing-float",
    "no-backend",
    "no-guards",
    "compiled-autograd",
    "wrapped-compiler",
    "internal-fault",
]


class Problem(NamedTuple):
    """One departure, which becomes a warning, or an error under `strict=True`."""

    name: ProblemName
    text: str
    # The place in the user's code, if it is known.
    code: CodeType | None = None
    line: int = 0
    # False where 1.0.0 let such a program pass under `strict=True`. It then only warns.
    is_strict: bool = True


def how_to_accept(name: ProblemName) -> str:
    """Return the end of a message, which gives the problem's name."""
    return f"[{name}] To let this pass, use wrap(..., accept=[{name!r}])."


def our_fault(what: str, error: BaseException | None, is_strict: bool = True) -> Problem:
    """Return the problem for an exception in compat's own code."""
    cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
    return Problem(
        "internal-fault",
        f"compat failed to restore {what} ({cause}). Results are still right. This is a fault in "
        "dynamo-compat: please report it with this message, the output of `python -m compat`, "
        "and the traceback that the `compat` logger gives at level DEBUG",
        is_strict=is_strict,
    )
