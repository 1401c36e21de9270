"""Decide which of a function's weights, layers, sizes, integers and floats keep changing.

A graph of torch 2.3's has all these as constants, so each new value costs a compilation.
"""

from __future__ import annotations

import enum
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from torch.utils.weak import WeakIdKeyDictionary

# A value that has lasted for so many calls was worth its compilation, and has settled.
STEADY_CALLS = 16
# Each value that a guard fixes costs a whole trace, so a size or an integer gets only so many.
MAX_GUARDED_VALUES = 3


class Change(enum.Enum):
    """A way in which what a graph holds can differ from one call to the next."""

    REPLACED = enum.auto()
    UPDATED = enum.auto()
    INTEGER = enum.auto()
    FLOAT = enum.auto()
    # The sizes of the inputs, for a backend that takes them for constants.
    SIZES = enum.auto()
    # The module that has the weights: one that only holds data, such as a cache, or a model.
    NEW_CONTAINER = enum.auto()
    NEW_MODEL = enum.auto()


# After so many changes, each before the value had settled, it counts as one that keeps changing.
LIMITS = {
    Change.REPLACED: 3,
    Change.UPDATED: 3,
    Change.INTEGER: 2,
    Change.FLOAT: 32,
    Change.SIZES: 64,
    Change.NEW_CONTAINER: 3,
    Change.NEW_MODEL: 16,
}


@dataclass
class _Run:
    """The changes of one value since it last settled."""

    value: object
    # The owner's number of calls when it got this value.
    since: int
    changes: int = 0


@dataclass(eq=False)
class Usage:
    """How one module or other owner of weights has been used by the function."""

    calls: int = 0
    # Why it is taken for one of an endless row of owners, if it is.
    arrival: Change | None = None
    runs: dict[tuple[Change, str], _Run] = field(default_factory=dict)


@dataclass
class _Row:
    """The owners that the function has met at one path."""

    latest: weakref.ref[object]
    latest_usage: Usage
    changes: int = 0


class ChangeHistory:
    """The values that one function has had, in all its traces."""

    def __init__(self) -> None:
        # By path, what compat has had Dynamo guard: numbers, shapes of weights, and hooks.
        self._guarded: dict[str, set[Hashable]] = {}
        # An earlier trace was exempted from the recompile limit, or counts for one instance only.
        self.has_hidden_trace = False
        # By path, the values that each integer has had in a trace.
        self._integers: dict[str, set[int]] = {}
        self._usages = WeakIdKeyDictionary()
        self._rows: dict[str, _Row] = {}

    def note_guarded(self, path: str, value: Hashable) -> None:
        self._guarded.setdefault(path, set()).add(value)

    def was_guarded(self, path: str) -> bool:
        return path in self._guarded

    def count_other_guarded(self, path: str, value: Hashable) -> int:
        """Return how many other values have been guarded at this path."""
        return len(self._guarded.get(path, set()) - {value})

    def may_guard(self, path: str, value: Hashable) -> bool:
        """Tell whether this value of a size or an integer is worth a trace of its own."""
        return self.count_other_guarded(path, value) < MAX_GUARDED_VALUES

    def note_integer(self, path: str, value: int) -> None:
        self._integers.setdefault(path, set()).add(value)

    def is_first_past_one(self, path: str, value: int) -> bool:
        """Tell whether an integer has had other values before, and those were only 0 and 1."""
        earlier = self._integers.get(path, set()) - {value}
        return bool(earlier) and earlier <= {0, 1}

    def usage_of(self, owner: object, path: str, is_container: bool) -> Usage:
        """Return the record of the owner that the running call has at this path."""
        if owner in self._usages:
            known: Usage = self._usages[owner]
            return known
        usage = self._usages[owner] = Usage()
        row = self._rows.setdefault(path, _Row(weakref.ref(owner), usage))
        if row.latest_usage is not usage:
            if is_container:
                row.changes += 1
            elif row.latest_usage.calls >= STEADY_CALLS:
                row.changes = 0
            elif row.latest() is None:  # A model that is still alive is a further model.
                row.changes += 1
            row.latest, row.latest_usage = weakref.ref(owner), usage
        arrival = Change.NEW_CONTAINER if is_container else Change.NEW_MODEL
        if row.changes >= LIMITS[arrival]:
            usage.arrival = arrival
        return usage

    def is_passing(self, usage: Usage) -> bool:
        """Tell whether an owner is one of an endless row, and has not come to stay."""
        if usage.arrival is Change.NEW_MODEL and usage.calls >= STEADY_CALLS:
            usage.arrival = None
        return usage.arrival is not None

    def keeps_changing(self, usage: Usage, change: Change, path: str, value: object) -> bool:
        """Note the running call's value at this path, and tell whether that keeps changing."""
        # The contents of a weight are noted only from their first update on.
        first_value = None if change is Change.UPDATED else value
        run = usage.runs.setdefault((change, path), _Run(first_value, usage.calls))
        has_lasted = usage.calls - run.since >= STEADY_CALLS
        if run.value != value:
            # What keeps changing is looked at only now and then, so its age is not known.
            is_in_a_run = not has_lasted or run.changes >= LIMITS[change]
            run.changes = run.changes + 1 if is_in_a_run else 1
            run.value, run.since = value, usage.calls
        elif has_lasted:
            run.changes = 0
        return run.changes >= LIMITS[change]

    def was_changing(self, usage: Usage, change: Change, path: str) -> bool:
        """Tell whether the value at this path kept changing when it was last noted."""
        run = usage.runs.get((change, path))
        return run is not None and run.changes >= LIMITS[change]

    def has_too_many_sizes(self, count: int) -> bool:
        """Tell whether a backend that has been called for so many sets of sizes has had enough."""
        return count >= LIMITS[Change.SIZES]
