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
class Run:
    """The changes of one value since it last settled."""

    value: object
    limit: int
    # The owner's number of calls when it got this value, and when that was last looked at.
    since: int
    seen_at: int = 0
    changes: int = 0
    calls_to_settle: int = STEADY_CALLS
    has_kept_changing: bool = False
    # For updates, the weights that have had one.
    paths: set[str] = field(default_factory=set)

    @property
    def keeps_changing(self) -> bool:
        return self.changes >= self.limit


@dataclass(eq=False)
class Usage:
    """How one module or other owner of weights has been used by the function."""

    calls: int = 0
    # Why it was taken for one of an endless row of owners when it came, if it was.
    arrival: Change | None = None
    runs: dict[tuple[Change, str], Run] = field(default_factory=dict)

    @property
    def passing_as(self) -> Change | None:
        """Return why it is one of an endless row of owners, unless it has come to stay."""
        has_stayed = self.arrival is Change.NEW_MODEL and self.calls >= STEADY_CALLS
        return None if has_stayed else self.arrival

    def run_of(self, change: Change, path: str, first_value: object) -> Run:
        """Return the run of the value at this path, and start one if there is none."""
        if (change, path) not in self.runs:
            self.runs[change, path] = Run(first_value, LIMITS[change], self.calls)
        return self.runs[change, path]

    def note(self, change: Change, path: str, value: object, backs_off: bool = False) -> Run:
        """Note the running call's value at this path, and return its run.

        With `backs_off`, a value that has settled needs twice as many calls to do so again.
        """
        run = self.run_of(change, path, value)
        is_new = run.value != value
        has_lasted = self.calls - run.since >= run.calls_to_settle
        # What keeps changing is looked at only now and then, so the age of a new value is unknown.
        if has_lasted and run.changes and not (is_new and run.keeps_changing):
            run.changes = 0
            if backs_off:
                run.calls_to_settle *= 2
        if is_new:
            run.changes += 1
            run.value = value
            run.since = self.calls
        run.seen_at = self.calls
        run.has_kept_changing |= run.keeps_changing
        return run

    def keeps_changing(self, change: Change, path: str) -> bool:
        """Tell whether the value at this path kept changing when it was last noted."""
        run = self.runs.get((change, path))
        return run is not None and run.keeps_changing

    def is_due(self, run: Run) -> bool:
        """Tell whether it is time to look again whether this value has settled."""
        return self.calls - run.seen_at >= STEADY_CALLS


@dataclass
class _Succession:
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
        self._successions: dict[str, _Succession] = {}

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
        succession = self._successions.setdefault(path, _Succession(weakref.ref(owner), usage))
        if succession.latest_usage is not usage:
            if is_container:
                succession.changes += 1
            elif succession.latest_usage.calls >= STEADY_CALLS:
                succession.changes = 0
            elif succession.latest() is None:  # A model that is still alive is a further model.
                succession.changes += 1
            succession.latest = weakref.ref(owner)
            succession.latest_usage = usage
        arrival = Change.NEW_CONTAINER if is_container else Change.NEW_MODEL
        if succession.changes >= LIMITS[arrival]:
            usage.arrival = arrival
        return usage
