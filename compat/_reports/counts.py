"""Count compilations and calls, for each graph of a report and for the whole process."""

from __future__ import annotations

import collections
import threading
from dataclasses import dataclass


class Tally:
    """The compilations and calls of one of Dynamo's graphs, or of all. Any thread may add to it."""

    def __init__(self) -> None:
        # A report's counts end with its block.
        self.is_open = True
        self.compilations = 0
        self.calls = 0
        self.calls_without_backend = collections.Counter[str]()

    def add_call(self) -> None:
        """Count a call, on the backend or not."""
        with _lock:
            if self.is_open:
                self.calls += 1


@dataclass(frozen=True)
class Stats:
    """What all wrapped backends of this process have done until one moment."""

    # How often a backend has been called.
    compilations: int
    # By cause, how many calls of a graph have run without its backend.
    calls_without_backend: dict[str, int]

    def __str__(self) -> str:
        without = self.calls_without_backend
        return (
            f"{counted(self.compilations, 'compilation')}, "
            f"{counted(sum(without.values()), 'call')} without the backend{causes_text(without)}"
        )


# A finaliser or a signal handler may ask for the statistics while this thread adds to them.
_lock = threading.RLock()
_process = Tally()


def count_compilation(tally: Tally | None) -> None:
    """Count a call of a backend, for the process and for this graph."""
    with _lock:
        _process.compilations += 1
        if tally and tally.is_open:
            tally.compilations += 1


def count_call_without_backend(tally: Tally | None, cause: str) -> None:
    """Count a call of a graph that has run without the backend."""
    with _lock:
        _process.calls_without_backend[cause] += 1
        if tally and tally.is_open:
            tally.calls_without_backend[cause] += 1


def snapshot() -> Stats:
    """Return the process's counts."""
    with _lock:
        return Stats(_process.compilations, dict(_process.calls_without_backend))


def counted(count: int, noun: str) -> str:
    """Return a number with its noun, such as "2 calls"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def causes_text(calls: dict[str, int]) -> str:
    """Return the causes and their counts in brackets, or nothing if there are none."""
    causes = ", ".join(f"{cause} {count}" for cause, count in calls.items())
    return f" ({causes})" if causes else ""
