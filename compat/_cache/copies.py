"""Keep results right for a backend that copies the weights, as OpenVINO and onnxruntime do.

Such code misses updates, its gradients go to the copies, and so do its writes. compat finds out in
the first two calls whether the code reads the model's own tensors. If so, nothing here runs again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from .._base.code import Call
from ..errors import CompatError
from . import gradients
from .facts import GraphFacts
from .snapshot import Snapshot
from .trial import Trial, tensors_in

_CANNOT_REPEAT = (
    "The backend has copied the model's weights, and this call's result is wrong. compat cannot "
    "repeat the call, because it has side effects. Use wrap(..., weights='inputs')."
)


class CopyWatch:
    """Knows which weights one specialisation's code may have copied, and whether they changed."""

    def __init__(
        self, facts: GraphFacts, weights: Sequence[torch.Tensor], held: Sequence[torch.Tensor]
    ) -> None:
        """Watch these weights. `held` has every tensor of the backend's graph."""
        self._facts, self._weights, self._held = facts, weights, held
        self._snapshot: Snapshot | None = Snapshot(weights)
        self._calls, self._is_decided = 0, facts.bars_trial
        # The code's gradients, or its writes, do not reach the model's tensors.
        self.loses_gradients = self.loses_writes = False

    @property
    def is_settled(self) -> bool:
        """Tell whether further calls need no more than `has_changed`."""
        return bool(self._calls) and self._is_decided and not self.loses_gradients

    @property
    def has_changed(self) -> Callable[[], bool] | None:
        """Return the check that each call needs, or None if the code reads live weights."""
        return self._snapshot.has_changed if self._snapshot else None

    def is_stale(self) -> bool:
        """Tell whether the code is known to need compiling again."""
        return self._is_decided and self._snapshot is not None and self._snapshot.has_changed()

    def checking(self, run: Call, args: Sequence[object], again: Call) -> Call:
        """Return a call of `run` that checks what it does. `again` repeats it with new code."""
        facts, is_first = self._facts, not self._calls
        args = (*args, *facts.kept_weights)
        # A backend may compile in its first call, which a trial must not disturb. But a call with
        # effects cannot be repeated, so its code must be known before the weights can change.
        has_effects = facts.has_other_effects or bool(facts.written_weights)
        trial = None
        if not self._is_decided and (has_effects or not is_first):
            trial = Trial([*args, *self._held])
            run = trial.watching(run)
        is_updated = (
            trial is not None and self._snapshot is not None and self._snapshot.has_changed()
        )
        written = list(tensors_in([args[position] for position in facts.written_weights]))
        before_writes = Snapshot(written) if is_first and written else None
        generators = gradients.random_generators(args)
        rewinds = [functools.partial(g.set_state, g.get_state()) for g in generators]
        surroundings = gradients.save_surroundings(args)

        def repeat(call: Call, is_possible: bool) -> object:
            if not is_possible:
                raise CompatError(_CANNOT_REPEAT)
            for rewind in rewinds:
                rewind()
            return call()

        def run_checked() -> object:
            results = run()
            self._calls += 1
            copied = self._decide(trial, is_first, is_updated) if trial else []
            if copied and before_writes and not before_writes.has_changed():
                self.loses_writes = True
                return repeat(again, is_possible=not facts.has_other_effects)
            if copied and is_updated:
                return repeat(again, is_possible=not has_effects)
            if is_first:
                self.loses_gradients = self._misses_gradients(results, args)
            if not self.loses_gradients:
                return results
            forward = None if has_effects else facts.run_graph
            return gradients.with_gradients_of(forward, args, results, surroundings)

        return run_checked

    def _decide(self, trial: Trial, is_first: bool, is_updated: bool) -> list[torch.Tensor]:
        """Return the weights that the trial did not see being read, and watch only those."""
        copied = trial.unread(self._weights)
        # In its first call, the code may have read the weights only to copy them.
        if copied or not is_first:
            self._is_decided = True
            if not copied:
                self._snapshot = None
            elif not is_updated and not is_first:
                self._snapshot = Snapshot(copied)
        return copied

    def _misses_gradients(self, results: object, args: Sequence[object]) -> bool:
        """Tell whether the results have gradients, but not for every weight that should get one."""
        if not any(result.requires_grad for result in tensors_in(results)):
            return False
        reached = gradients.leaves_behind(results, args)
        if any(id(args[n]) not in reached for n in self._facts.differentiated_weights):
            return True
        # A layer's weight may need no gradient, so only one for an unknown tensor shows a copy.
        has_unknown_leaf = not reached <= set(map(id, args))
        layer_weights = tensors_in([args[n] for n in self._facts.layer_weights])
        return has_unknown_leaf and any(
            weight.requires_grad and id(weight) not in reached for weight in layer_weights
        )
