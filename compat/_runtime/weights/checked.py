"""Run code that may hold copies of the weights, and return only results that are right.

compat cannot see what a backend does with a weight. So before each call, it compares the weight
with the one that the code was compiled with. If they are equal, any copy is right too. If not, the
code is dropped, and the backend is called again.

A weight is not compared if a fact shows that the code uses the model's own. `held.py` finds two
such facts after compiling, and those weights never come here. The calls show two more:

- The autograd history of the results reaches the weight. That is checked after each call, and a
  weight that it no longer reaches is compared then, before the results are returned.
- The graph writes the weight, and the write has arrived in the model.

Equal copies still cannot pass on a write, a view or a gradient. Views and gradients are made again
from Dynamo's graph. Where that is not possible, the code is given up for good.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..._base.boundary import attempt, call_outside
from ..._base.changes import STEADY_CALLS
from ..._base.code import Call
from ..._base.problem import Reason
from ..._dynamo.examples import storages
from ..._dynamo.execution.dispatch import may_be_checkpointed, version_of
from ..._dynamo.execution.fakes import is_being_traced, is_capturing_cuda_graph
from ..._rewrite.adapter import Adapter
from ...errors import CompatError
from . import gradients
from .backup import Backup
from .cost import TIMED_CALLS, Timing
from .digest import Snapshot
from .facts import GraphFacts
from .store import WeightStore

_CANNOT_REPEAT = (
    "The backend's code has used its own copies of the model's weights, and {}. compat cannot "
    "repeat the call, because it has side effects or is checkpointed. Pass weights='inputs' to "
    "wrap, or watch_weights=False if the code does read the model's own tensors."
)
Arguments = Sequence[object]


class Unproven(NamedTuple):
    """The weights of which a backend's code may have copies."""

    # As they were when the backend returned.
    snapshot: Snapshot
    used_several_times: frozenset[str]
    stores: Sequence[WeightStore]


@dataclass(frozen=True)
class Callbacks:
    """What the cache does for checked code."""

    # Drops this code, because the weights with these names have been updated.
    retire: Callable[[frozenset[str]], None]
    # Drops this code, because no code of this backend's can hold these weights.
    give_up: Callable[[Reason, frozenset[str]], None]
    # Makes the call again, with whatever code the cache then has.
    call_again: Adapter
    # Reports a failure of compat's own, and returns a call that needs no backend.
    after_fault: Callable[[Exception, Arguments], Call]
    # Hears how long the code's first calls have taken.
    note_timings: Callable[[list[Timing]], None]


class _Coverage(NamedTuple):
    """The weights that the last call's history has reached, and those that need comparing."""

    reached: frozenset[str]
    compared: Snapshot


@dataclass(slots=True)
class _Call:
    """One call, and what was so before it."""

    args: Arguments
    has_hidden_effects: bool
    coverage: _Coverage
    # The graph may leave another mode.
    is_grad_enabled: bool
    history_ends: gradients.Ends | None = None
    # Of the weights that the graph writes.
    versions: Mapping[str, int | None] | None = None
    backup: Backup | None = None


class CheckedCode:
    """The backend's code for one graph. Like an adapter, it takes Dynamo's arguments as a tuple."""

    def __init__(
        self,
        code: Adapter,
        unproven: Unproven,
        weights: Mapping[str, torch.Tensor],
        facts: GraphFacts,
        callbacks: Callbacks,
    ) -> None:
        """Take the code, and all the `weights` that its graph holds."""
        self.unchecked = code
        self._unproven = unproven
        self._weights = weights
        self._facts = facts
        self._callbacks = callbacks
        self._names = frozenset(unproven.snapshot.weights)
        self._written = facts.written_weights & self._names
        self._viewed = facts.views.names & self._names
        self._differentiated = facts.differentiated_weights & self._names
        self._frozen_when_compiled = self._names - self._requiring_grad(self._names)
        self._memories = {name: storages(weights[name]) for name in self._names - self._written}
        self._all_memories = set().union(*self._memories.values())
        self._coverage = _Coverage(frozenset(), unproven.snapshot.of(self._names - self._written))
        self._weight_ends = gradients.ends_at(weights.values())
        self._calls = 0
        self._timings: list[Timing] = []
        # The written weights whose writes have arrived, and those whose version counters show it.
        self._arrived: set[str] = set()
        self._versioned: list[str] = []

    def __call__(self, args: Arguments, has_hooks: bool = False) -> object:
        """Run one call. With `has_hooks`, it runs hooks of the user's, which must run only once."""
        started = time.perf_counter()
        has_hidden_effects = has_hooks or self._facts.has_hidden_effects
        call = attempt(
            lambda: self._begin(args, has_hidden_effects),
            lambda fault: self._callbacks.after_fault(fault, args),
        )
        if not isinstance(call, _Call):
            return call()
        compared = time.perf_counter()
        results = self.unchecked(args)
        self._calls += 1
        if self._calls <= TIMED_CALLS:
            self._note_timing(compared - started, time.perf_counter() - started)
        if not self._needs_finishing(call):
            return results
        return attempt(
            lambda: self._finish(call, results), lambda fault: self._recover(call, fault)
        )

    def _needs_finishing(self, call: _Call) -> bool:
        """Tell whether the call may have gradients, writes or views that concern the weights."""
        return call.history_ends is not None or bool(self._written or self._viewed)

    def _note_timing(self, comparing: float, whole: float) -> None:
        self._timings.append((comparing, whole))
        if len(self._timings) == TIMED_CALLS:
            self._callbacks.note_timings(self._timings)

    # Before the call

    def _begin(self, args: Arguments, has_hidden_effects: bool) -> _Call | Call:
        """Compare the weights and prepare a call. If this code is dropped, return another call."""
        facts = self._facts
        call = _Call(args, has_hidden_effects, self._coverage, torch.is_grad_enabled())
        if is_capturing_cuda_graph():  # Nothing may wait for the device then.
            return call
        # Until its first call, the code has not written the weights that the graph writes.
        compared = call.coverage.compared if self._calls else self._unproven.snapshot
        if updated := compared.updated() or self._unfrozen_before(call):
            self._callbacks.retire(updated)
            return functools.partial(self._callbacks.call_again, args)
        if lost := self._look_for_loss(call):
            self._callbacks.give_up(*lost)
            return functools.partial(self._callbacks.call_again, args)
        if facts.may_differentiate(call.is_grad_enabled):
            call.history_ends = {**self._weight_ends, **gradients.ends_at(args)}
        if self._written:
            call.versions = {name: version_of(self._weights[name]) for name in self._versioned}
        # A backend may make its copies only after a few calls.
        is_on_trial = self._calls < STEADY_CALLS or self._arrived != self._written
        if (
            is_on_trial
            and facts.has_writes
            and self._needs_finishing(call)
            and not is_being_traced()
        ):
            call.backup = Backup(facts.written_tensors(self._weights, args))
        return call

    def _unfrozen_before(self, call: _Call) -> frozenset[str]:
        """Return the weights whose copies may be frozen, if `_finish` would learn that too late."""
        if not self._facts.may_differentiate(call.is_grad_enabled):
            return frozenset()
        unfrozen = self._requiring_grad(self._frozen_when_compiled)
        return unfrozen if unfrozen and not self._can_repeat(call) else frozenset()

    def _look_for_loss(self, call: _Call) -> tuple[Reason, frozenset[str]] | None:
        """Return what this call would lose, and for which weights, if that is known beforehand."""
        facts = self._facts
        if facts.written_inputs:
            # A copy would not see a write through an argument that shares the weight's memory.
            written = storages([call.args[position] for position in facts.written_inputs])
            if not written.isdisjoint(self._all_memories):
                aliased = (name for name, memory in self._memories.items() if memory & written)
                return Reason.LOST_WRITES, frozenset(aliased)
        if self._calls or not any(store.was_copied for store in self._unproven.stores):
            return None
        # A loss shows only after the call. If a second call would not be the same as the first,
        # that is too late, and a deep copy is reason enough.
        may_lose_writes = self._written or (self._viewed and not facts.views.can_be_made)
        trained = self._trained() if facts.may_differentiate(call.is_grad_enabled) else frozenset()
        if not may_lose_writes and not trained:
            return None
        happens_once = call.has_hidden_effects or may_be_checkpointed()
        if not happens_once and not facts.draws_numbers(self._weights, call.args):
            return None
        if may_lose_writes:
            return Reason.LOST_WRITES, self._written | self._viewed
        if not self._can_rerun(call):
            return Reason.LOST_GRADIENTS, trained
        return None

    def _trained(self) -> frozenset[str]:
        """Return the weights that may get a gradient. The trace does not show that for all."""
        unknown = (self._facts.layer_weights | self._facts.frozen_weights) & self._names
        return self._differentiated | self._requiring_grad(unknown)

    def _requiring_grad(self, names: frozenset[str]) -> frozenset[str]:
        return frozenset(name for name in names if self._weights[name].requires_grad)

    def _can_rerun(self, call: _Call) -> bool:
        """Tell whether the backward pass can get the model's gradients from Dynamo's graph."""
        if self._requiring_grad(self._facts.frozen_weights & self._names):
            return False
        return self._facts.rerun.try_out(self._weights, call.args)

    # After the call

    def _finish(self, call: _Call, results: Any) -> object:
        """Return the results with the model's views and gradients, or else repeat the call."""
        if is_being_traced() or is_capturing_cuda_graph():
            return results
        if call.backup and (unwritten := self._note_writes(call, call.backup)):
            return self._settle_writes(call, call.backup, unwritten)
        has_lost_views = self._has_lost_views(call, results)
        if self._has_stopped_writing(call) or (
            has_lost_views and not self._facts.views.can_be_made
        ):
            self._callbacks.give_up(Reason.LOST_WRITES, self._written | self._viewed)
            return self._repeat(call, "this call has updated those in the model's place")
        if call.history_ends is not None:
            reached, misses_gradients = self._read_history(call, call.history_ends, results)
            if unfrozen := self._requiring_grad(self._frozen_when_compiled - reached):
                self._callbacks.retire(unfrozen)  # Their copies would still be frozen.
                return self._repeat(call, "those are still frozen")
            if reached != call.coverage.reached:
                if updated := self._unproven.snapshot.of(call.coverage.reached - reached).updated():
                    self._callbacks.retire(updated)
                    return self._repeat(call, "this call's result is wrong")
                compared = self._unproven.snapshot.of(self._names - self._written - reached)
                self._coverage = _Coverage(reached, compared)
            if misses_gradients:
                results = self._with_gradients(call, results)
        if has_lost_views:
            return self._facts.views.put_into(results, call.args, self._weights)
        return results

    def _note_writes(self, call: _Call, backup: Backup) -> frozenset[str]:
        """Note which writes have arrived, and return the weights that have shown none yet."""
        unwritten = backup.unwritten()
        for name in self._written - self._arrived:
            if id(self._weights[name]) not in unwritten:
                self._arrived.add(name)
                if backup.has_moved_version(self._weights[name]):
                    self._versioned.append(name)
        return self._written - self._arrived

    def _settle_writes(self, call: _Call, backup: Backup, unwritten: frozenset[str]) -> object:
        """Run Dynamo's graph in the call's place, to learn whether these writes change anything."""
        if not self._can_repeat(call):
            self._callbacks.give_up(Reason.LOST_WRITES, self._written)
            raise CompatError(_CANNOT_REPEAT.format("its writes have not reached the model"))
        self._take_back(call)
        results = call_outside(self._facts.rerun.run, self._weights, call.args)
        still_unwritten = backup.unwritten()
        is_lost = any(id(self._weights[name]) not in still_unwritten for name in unwritten)
        if is_lost or self._calls >= STEADY_CALLS:
            self._callbacks.give_up(Reason.LOST_WRITES, self._written)
            return self._repeat(call, "its writes have not reached the model")
        return results

    def _has_stopped_writing(self, call: _Call) -> bool:
        """Tell whether a version counter that the code used to move has stayed as it was."""
        versions = (call.versions or {}).items()
        return any(version_of(self._weights[name]) == version for name, version in versions)

    def _has_lost_views(self, call: _Call, results: Arguments) -> bool:
        """Tell whether a result that should be a view of the model's weight is none."""
        if not self._viewed:
            return False
        return not self._facts.views.are_among(results, [*call.args, *self._weights.values()])

    def _read_history(
        self, call: _Call, ends: gradients.Ends, results: Arguments
    ) -> tuple[frozenset[str], bool]:
        """Return the weights that the history covers, and whether a gradient goes to a copy."""
        written = [call.args[position] for position in self._facts.written_inputs]
        leaves = gradients.leaves_behind([*results, *written], ends)
        if not leaves:  # The backend computes no gradients at all, with or without compat.
            return frozenset(), False
        weights = self._weights
        reached = frozenset(name for name in self._names if id(weights[name]) in leaves)
        has_foreign_leaf = bool(leaves.difference(map(id, call.args), map(id, weights.values())))
        if not has_foreign_leaf:
            return reached, bool(self._requiring_grad(self._differentiated - reached))
        reached -= self._unproven.used_several_times  # One of the uses may have a copy.
        return reached, not self._trained() <= reached

    def _with_gradients(self, call: _Call, results: Arguments) -> object:
        """Return results whose gradients reach the model, though the code's reach its copies."""
        facts = self._facts
        if not call.has_hidden_effects and self._can_rerun(call):
            compared = self._coverage.compared
            return facts.rerun.with_history(
                results, self._weights, call.args, call.is_grad_enabled, compared
            )
        self._callbacks.give_up(Reason.LOST_GRADIENTS, self._trained() | facts.layer_weights)
        if self._can_repeat(call):
            return self._repeat(call, "")
        message = _CANNOT_REPEAT.format("this call's gradients would go to those")
        return gradients.refused(message, [*call.args, *self._weights.values()], results)

    def _recover(self, call: _Call, fault: Exception) -> object:
        """Make the call again without the backend, after a failure of compat's own."""
        if not self._can_repeat(call):
            raise fault
        self._take_back(call)
        return self._callbacks.after_fault(fault, call.args)()

    def _can_repeat(self, call: _Call) -> bool:
        """Tell whether all that the call has done can be undone."""
        if call.has_hidden_effects or may_be_checkpointed():
            return False
        return call.backup.can_restore() if call.backup else not self._facts.has_writes

    def _take_back(self, call: _Call) -> None:
        torch.set_grad_enabled(call.is_grad_enabled)
        if call.backup:
            call.backup.restore()

    def _repeat(self, call: _Call, fault: str) -> object:
        if not self._can_repeat(call):
            raise CompatError(_CANNOT_REPEAT.format(fault))
        self._take_back(call)
        return call_outside(self._callbacks.call_again, call.args)
