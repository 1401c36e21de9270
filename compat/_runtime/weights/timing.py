"""Tell the user if comparing a backend's copies of the weights takes much of each call."""

from __future__ import annotations

import time

from ..._base.problem import Problem

# Comparing is costly if in so many calls it took this share of each, and this long.
_TIMED_CALLS, _COSTLY_SHARE, _COSTLY_SECONDS = 8, 0.25, 250e-6


class ComparingCost:
    def __init__(self) -> None:
        self._timings: list[tuple[float, float]] = []

    def note_call(self, started: float, compared: float) -> Problem | None:
        """Note a call that has just ended. Return the advice after the last that is timed."""
        if len(self._timings) == _TIMED_CALLS:
            return None
        self._timings.append((compared - started, time.perf_counter() - started))
        comparing, whole = map(min, zip(*self._timings, strict=True))
        is_costly = comparing > max(whole * _COSTLY_SHARE, _COSTLY_SECONDS)
        if len(self._timings) < _TIMED_CALLS or not is_costly:
            return None
        text = (
            "the backend's code has copies of the weights, and comparing them with the model's "
            f"takes {comparing * 1e3:.1f} ms of a call's {whole * 1e3:.1f} ms"
        )
        remedy = "if the weights never change, save that with watch_weights=False"
        return Problem("costly-check", text, remedy)
