"""Tell the user, once, if comparing the weights takes much of each call."""

from __future__ import annotations

from ..._base.problem import Problem, Reason

# Comparing is costly if in so many calls it took this share of each, and this long.
TIMED_CALLS = 8
_COSTLY_SHARE = 0.25
_COSTLY_SECONDS = 250e-6
# The seconds that the comparing and the whole of one call have taken.
Timing = tuple[float, float]


class ComparingCost:
    """Gives one wrapper's advice to pass `watch_weights=False`."""

    def __init__(self) -> None:
        self._may_advise = True

    def note_update(self) -> None:
        """Note that weights do change, after which the advice could lead to stale results."""
        self._may_advise = False

    def take_advice(self, timings: list[Timing]) -> list[Problem]:
        """Return the advice if these calls of one code deserve it, and it has not been given."""
        comparing, whole = map(min, zip(*timings, strict=True))
        if not self._may_advise or comparing <= max(whole * _COSTLY_SHARE, _COSTLY_SECONDS):
            return []
        self._may_advise = False
        text = (
            "the backend's code may have copies of the weights, and comparing them with the "
            f"model's takes {comparing * 1e3:.1f} ms of a call's {whole * 1e3:.1f} ms"
        )
        remedy = (
            "if the weights never change, or the code reads the model's own tensors, save that "
            "with watch_weights=False"
        )
        return [Problem(Reason.COSTLY_CHECK, text, remedy)]
