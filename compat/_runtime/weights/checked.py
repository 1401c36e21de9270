"""Run code that may hold copies of the weights, and return only results that are proven right.

A result is returned if the call has fetched each weight from the graph module, or if the weights
are bit for bit those that the code was compiled with. The first is free, and is known only after
the call. Code that has once failed to give that evidence pays for the second before each call.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._base.boundary import call_outside
from ..._base.changes import STEADY_CALLS
from ..._base.code import Call
from ..._base.problem import Problem
from ..._dynamo.examples import storages
from ..._dynamo.exceptions import is_ours
from ..._dynamo.execution.dispatch import saves_through_hooks
from ..._dynamo.execution.fakes import is_being_traced
from ..._rewrite.adapter import Adapter
from ..._rewrite.changing_numbers import as_tensor
from ..._rewrite.layout import PROBE, Layout
from ...errors import CompatError
from ..obstacles import Obstacle, is_capturing_cuda_graph
from . import gradients
from .backup import Backup, RandomState
from .digest import digests
from .facts import GraphFacts
from .fetches import Fetches, FetchWatch
from .store import Slot
from .timing import ComparingCost

_CANNOT_REPEAT = (
    "The backend's code has used its own copies of the model's weights, and {}. compat cannot "
    "repeat the call, because it has side effects. Use wrap(..., weights='inputs')."
)
Arguments = Sequence[object]


@dataclass
class Findings:
    """What the calls of one trace have shown about the backend's code."""

    # Each call so far has fetched its weights from the graph module.
    fetches: bool = True
    uses_aot_autograd: bool = False
    # The code cannot hold these weights, for the reason given.
    lost: dict[str, Obstacle] = field(default_factory=dict)
    # Whether running the graph again gives the same values. None until that matters.
    is_repeatable: bool | None = None


@dataclass(frozen=True)
class Callbacks:
    # Drops this code, because the weights with these names have been updated or it is of no use.
    retire: Callable[[frozenset[str]], None]
    # Makes the call again, with whatever code the cache then has.
    call_again: Adapter
    # Reports a failure of compat's own, and returns a call that needs no backend.
    after_fault: Callable[[Exception, Arguments], Call]
    report: Callable[[Sequence[Problem]], None]


@dataclass(slots=True)
class _Call:
    """One call, and what is needed to take it back."""

    args: Arguments
    hooked_layers: Collection[int]
    # The weights are known to be those that the code was compiled with.
    is_current: bool
    # An earlier call may have had other weights, of which the code may have made a copy.
    follows_unproven_call: bool
    tensors: Mapping[str, torch.Tensor]
    # The mode in which the call began. The graph may leave another.
    is_grad_enabled: bool
    # The weights that it changes through an argument that shares their memory.
    aliased: frozenset[str] = frozenset()
    random_state: RandomState | None = None
    backup: Backup | None = None
    # When the comparing of the weights began and ended, if they were compared.
    compared: tuple[float, float] | None = None

    def take_back(self) -> None:
        torch.set_grad_enabled(self.is_grad_enabled)
        if self.backup:
            self.backup.restore()
        if self.random_state:
            self.random_state.restore()


class CheckedCode:
    """The backend's code for one graph. Like an adapter, it takes Dynamo's arguments as a tuple."""

    def __init__(
        self,
        code: Adapter,
        watch: FetchWatch,
        weights: Mapping[str, torch.Tensor],
        layout: Layout,
        facts: GraphFacts,
        findings: Findings,
        callbacks: Callbacks,
    ) -> None:
        """Take the digests of the `weights` that the code has just been compiled with."""
        self.unchecked = code
        self._watch = watch
        self._layout = layout
        self._facts = facts
        self._findings = findings
        self._callbacks = callbacks
        self._weights = {n: w for n, w in weights.items() if n not in layout.per_call}
        self._watched = {n: w for n, w in self._weights.items() if n in watch.names}
        self._written = facts.written_weights & watch.names
        self._viewed = facts.views.names & watch.names
        self._differentiated = facts.differentiated_weights & watch.names
        as_inputs = [layout.given_positions[n] for n in layout.order if n in facts.written_weights]
        self._written_inputs = sorted({*facts.written_inputs, *as_inputs})
        self._digests = digests(self._watched)
        # The arguments of the call for which it was compiled, until that call runs.
        self.first_arguments: Arguments | None = None
        self._is_trusted = findings.fetches
        self._has_run = False
        self._has_run_unproven = False
        # The fetches of the latest call, and how many calls in a row have made just those.
        self._fetched: list[Slot] = []
        self._streak = 0
        self._runs_the_graph = False
        self._draws_numbers = False
        self._cost = ComparingCost()

    def __call__(self, args: Arguments, hooked_layers: Collection[int] = ()) -> object:
        has_hidden_effects = self._facts.has_hidden_effects or bool(hooked_layers)
        try:
            call = self._begin(args, hooked_layers, has_hidden_effects)
        except Exception as error:
            if not is_ours(error):
                raise
            return self._callbacks.after_fault(error, args)()
        if call is None:
            return self._callbacks.call_again(args)
        is_on_trial = self._streak < (STEADY_CALLS if has_hidden_effects else 2)
        finds_callers = is_on_trial and self._is_trusted
        results, fetches = self._watch.run(self.unchecked, args, call.tensors, finds_callers)
        advice = self._cost.note_call(*call.compared) if call.compared else None
        if advice and not self._is_trusted:
            self._callbacks.report([advice])
        if not is_on_trial and fetches.fetched == self._fetched and self._watch.has_all_uses():
            self._streak += 1
            return results
        try:
            return self._judge(call, results, fetches)
        except Exception as error:
            if not is_ours(error) or not self._can_repeat(call, fetches):
                raise
            call.take_back()
            return self._callbacks.after_fault(error, args)()

    # Before the call

    def _begin(
        self, args: Arguments, hooked_layers: Collection[int], has_hidden_effects: bool
    ) -> _Call | None:
        """Prepare a call, or return None if this code has been retired instead."""
        if self._is_bound_to_fail(args, has_hidden_effects):
            return None
        if args is self.first_arguments:
            self.first_arguments = None
            return self._prepare(args, hooked_layers, is_current=True)
        if self._may_run_unproven(has_hidden_effects):
            return self._prepare(args, hooked_layers, is_current=False)
        started = time.perf_counter()
        if not self._is_up_to_date():
            return None
        compared = started, time.perf_counter()
        call = self._prepare(args, hooked_layers, is_current=True)
        call.compared = compared
        return call

    def _may_run_unproven(self, has_hidden_effects: bool) -> bool:
        """Tell whether to run first and judge afterwards. A hidden effect cannot be taken back."""
        is_proven = self._runs_the_graph or self._streak >= STEADY_CALLS
        # An outer backend may put off the first call, and the code may make its copies then.
        has_started = self._has_run or bool(self._layout.per_call)
        return has_started and self._is_trusted and (is_proven or not has_hidden_effects)

    def _is_bound_to_fail(self, args: Arguments, has_hidden_effects: bool) -> bool:
        """Give up code that has deep copies of weights, if this call would need repeating for them.

        A call with hidden effects cannot be repeated. Nor can one under checkpointing, which counts
        the tensors that it saves.
        """
        if self._streak or self._watch.is_the_graph:
            return False
        if not (has_hidden_effects or saves_through_hooks()) or not self._watch.was_copied:
            return False
        if self._written or (self._viewed and not self._facts.views.can_be_made):
            self._give_up(Obstacle.LOST_WRITES)
        elif self._differentiated and not self._is_repeatable(self._operands(args)):
            self._give_up(Obstacle.LOST_GRADIENTS)
        else:
            return False
        return True

    def _is_up_to_date(self) -> bool:
        """Tell whether the code has only ever had the present weights. If not, retire it."""
        if self._layout.per_call:
            self._findings.fetches = False
        if self._layout.per_call or self._has_run_unproven:
            self._callbacks.retire(frozenset())
            return False
        if is_capturing_cuda_graph():  # Nothing may wait for the device then.
            return True
        if updated := self._updated_weights():
            self._callbacks.retire(updated)
        return not updated

    def _updated_weights(self) -> frozenset[str]:
        now = digests(self._watched)
        if now == self._digests:
            return frozenset()
        return frozenset(name for name in now if now[name] != self._digests[name])

    def _prepare(self, args: Arguments, hooked_layers: Collection[int], is_current: bool) -> _Call:
        tensors = self._brought_by(args) if self._layout.per_call else {}
        mode = torch.is_grad_enabled()
        call = _Call(args, hooked_layers, is_current, self._has_run_unproven, tensors, mode)
        self._has_run = True
        self._has_run_unproven |= not is_current
        if self._streak >= STEADY_CALLS and not self._draws_numbers:
            return call
        call.aliased = self._aliased_by(args) if self._written_inputs else frozenset()
        writes_weights = bool(self._written or call.aliased)
        may_repeat = not is_current or writes_weights or self._facts.may_differentiate(mode)
        if may_repeat and not is_being_traced() and not is_capturing_cuda_graph():
            if self._streak < 2 or self._draws_numbers:
                call.random_state = RandomState(args)
            if self._streak < STEADY_CALLS and (self._written or self._written_inputs):
                inputs = (args[position] for position in self._written_inputs)
                call.backup = Backup(self._written_in(call), inputs)
        return call

    def _aliased_by(self, args: Arguments) -> frozenset[str]:
        written = storages([args[position] for position in self._written_inputs])
        return frozenset(name for name, w in self._watched.items() if storages(w) & written)

    def _brought_by(self, args: Arguments) -> dict[str, torch.Tensor]:
        """Return the value of each attribute that differs from call to call."""
        layout, tensors = self._layout, {}
        for name in layout.per_call - {PROBE}:
            value = args[layout.given_positions[name]]
            is_weight = name in layout.weights and isinstance(value, torch.Tensor)
            tensors[name] = value if is_weight else as_tensor(value, layout.dtype_of(name, value))
        return tensors  # type: ignore[return-value]

    def _written_in(self, call: _Call) -> dict[str, torch.Tensor]:
        weights = {**self._weights, **call.tensors}
        return {name: weights[name] for name in self._written}

    # After the call

    def _judge(self, call: _Call, results: Any, fetches: Fetches) -> object:
        """Return the results if values, writes and gradients are right, or else repeat the call."""
        has_fetched = self._watch.is_complete(fetches.fetched, call.hooked_layers)
        self._note_evidence(call, fetches, has_fetched)
        if not has_fetched and not self._has_right_values(call, fetches):
            self._callbacks.retire(self._updated_weights() - self._written)
            return self._repeat(call, fetches, "this call's result is wrong")
        if is_being_traced():
            return results
        weights = {**self._weights, **call.tensors}
        views = self._facts.views
        has_lost_views = not has_fetched and self._has_lost_views(call, results)
        if self._has_lost_writes(call, has_fetched) or (has_lost_views and not views.can_be_made):
            self._give_up(Obstacle.LOST_WRITES, call.aliased)
            return self._repeat(call, fetches, "this call has updated those in the model's place")
        if self._written and call.is_current:
            self._digests |= digests({n: w for n, w in self._watched.items() if n in self._written})
        if self._facts.may_differentiate(call.is_grad_enabled):
            written = [call.args[position] for position in self._written_inputs]
            if self._facts.misses_gradients([results, written], call.args, weights):
                self._distrust()
                results = self._with_gradients(call, results, fetches)
        return views.put_into(results, call.args, weights) if has_lost_views else results

    def _note_evidence(self, call: _Call, fetches: Fetches, has_fetched: bool) -> None:
        if call.random_state and not self._draws_numbers:
            self._draws_numbers = call.random_state.has_changed()
        self._runs_the_graph = has_fetched and fetches.are_by_graph
        if not has_fetched or not self._is_trusted:
            self._distrust()
            return
        self._streak = self._streak + 1 if fetches.fetched == self._fetched else 1
        self._fetched = fetches.fetched
        if self._layout.per_call:
            self._watch.release(self._layout.per_call)

    def _distrust(self) -> None:
        self._is_trusted = self._findings.fetches = False
        self._streak = 0

    def _has_right_values(self, call: _Call, fetches: Fetches) -> bool:
        """Tell whether a call that has not fetched every weight has used their present values."""
        if call.is_current or (fetches.copied and self._watch.is_copied_whole(fetches)):
            return True
        if self._layout.per_call or (
            call.follows_unproven_call and self._can_repeat(call, fetches)
        ):
            return False
        if self._updated_weights() - self._written:
            return False
        call.is_current, self._has_run_unproven = True, call.follows_unproven_call
        return True

    def _has_lost_writes(self, call: _Call, has_fetched: bool) -> bool:
        if call.aliased and not has_fetched:  # The copies have not seen the write.
            return True
        if not self._written or self._runs_the_graph:
            return False
        return call.backup.has_unwritten_weight() if call.backup else not has_fetched

    def _has_lost_views(self, call: _Call, results: Arguments) -> bool:
        """Tell whether a result that should be a view of the model's weight is none."""
        if not self._viewed:
            return False
        return not self._facts.views.are_among(results, [*call.args, *self._weights.values()])

    def _with_gradients(self, call: _Call, results: Arguments, fetches: Fetches) -> object:
        """Return results whose gradients reach the model, though the code's reach its copies."""
        facts, operands = self._facts, self._operands(call.args)
        if not call.hooked_layers and self._is_repeatable(operands):
            may_wait = facts.has_one_end and not saves_through_hooks()
            attach = gradients.recomputed if may_wait else gradients.with_eager_history
            return attach(facts.run_graph, operands, results, call.is_grad_enabled)
        if not call.hooked_layers:
            self._give_up(Obstacle.LOST_GRADIENTS)
            if self._can_repeat(call, fetches):
                return self._repeat(call, fetches, "")
        message = _CANNOT_REPEAT.format("this call's gradients would go to those")
        return gradients.refused(message, operands, results)

    def _operands(self, args: Arguments) -> Arguments:
        """Return what `GraphFacts.run_graph` takes."""
        return (*args, *(self._weights[name] for name in self._layout.attributes))

    def _is_repeatable(self, operands: Arguments) -> bool:
        """Tell whether the graph has no effect and draws no random number, by running it once."""
        if self._facts.has_effects:
            return False
        if self._findings.is_repeatable is None:
            state = RandomState(operands)
            with torch.no_grad():
                self._facts.run_graph(*operands)
            self._findings.is_repeatable = not state.has_changed()
            state.restore()
        return self._findings.is_repeatable

    def _give_up(self, obstacle: Obstacle, aliased: frozenset[str] = frozenset()) -> None:
        """Note that no code of this backend's can hold the weights that this obstacle concerns."""
        facts = self._facts
        differentiated = facts.differentiated_weights | facts.layer_weights
        names = (
            self._written | self._viewed | aliased
            if obstacle is Obstacle.LOST_WRITES
            else differentiated
        )
        self._findings.lost.update(dict.fromkeys(names, obstacle))
        self._distrust()
        self._callbacks.retire(frozenset())

    def _can_repeat(self, call: _Call, fetches: Fetches) -> bool:
        if self._facts.has_hidden_effects or call.hooked_layers:
            return False
        if call.backup:
            return call.backup.can_restore()
        has_written = any(slot.name in self._written for slot in fetches.fetched)
        return not has_written and not self._written_inputs

    def _repeat(self, call: _Call, fetches: Fetches, fault: str) -> object:
        if not self._can_repeat(call, fetches):
            raise CompatError(_CANNOT_REPEAT.format(fault))
        call.take_back()
        return call_outside(self._callbacks.call_again, call.args)
