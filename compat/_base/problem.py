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
    "lifted-inputs",
    "changing-weights",
    "changing-integer",
    "changing-float",
    "costly-check",
    "no-backend",
    "no-guards",
    "compiled-autograd",
    "wrapped-compiler",
    "internal-fault",
]
# With these, a backend that takes its inputs or outputs by position could compute wrong numbers.
_CHANGE_POSITIONS: tuple[ProblemName, ...] = (
    "uncertain-order",
    "uncertain-outputs",
    "missing-input",
    "replaced-weight",
    "resized-weight",
    "foreign-weights",
    "lifted-inputs",
    "changing-integer",
    "compiled-autograd",
)


class Problem(NamedTuple):
    """One difference from torch 2.3, which becomes a warning, or an error under `strict=True`."""

    name: ProblemName
    # What has happened, and the one thing to do about it. Neither ends in a full stop.
    text: str
    remedy: str
    # The place in the user's code, if it is known.
    code: CodeType | None = None
    line: int = 0
    # If compat itself has failed: the exception's type and message.
    fault: str = ""
    # For "no-backend": which of its causes it is.
    cause: str = ""

    @property
    def is_advice(self) -> bool:
        """Tell whether it only says how to save time, and so is no error under `strict=True`."""
        return self.name == "costly-check"

    @property
    def changes_positions(self) -> bool:
        """Tell whether the graph's inputs or outputs may be elsewhere than on torch 2.3."""
        return self.name in _CHANGE_POSITIONS
