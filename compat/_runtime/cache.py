"""Look up the code for a call's weights and numbers, compile it on a miss, run it, and drop it.

Dynamo runs one trace for every instance of a class, and passes the weights in. A graph that holds
them serves one model, so each other model gets its own specialisation of the trace.
"""

from __future__ import annotations

import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Sequence

from .._base.changes import STEADY_CALLS
from .._base.code import Call, Code
from .._base.faults import as_problem
from .._base.problem import Problem
from .._dynamo import tracing
from .._dynamo.exceptions import is_ours, is_restart
from .._dynamo.execution.fakes import any_fake, is_being_traced
from .._dynamo.modules import has_global_hooks
from .._dynamo.release import RELEASE
from .._dynamo.stub import function as stub
from .._dynamo.stub.shared_state import compile_lock
from .._rewrite import adapter
from .._rewrite.adapter import Adapter
from .._rewrite.layout import PROBE
from .._rewrite.rebuild import Rebuilt, rebuild
from ..errors import CompatError
from . import collecting, hooks, uncompiled
from .backend_call import BackendCall, Compiled
from .lookups import lookup_check
from .model import UNKNOWN_WEIGHTS, Model, identities
from .obstacles import Obstacle, is_capturing_cuda_graph, problem_for
from .policy import Policy, Verdict
from .specialisation import Key, Specialisation, Store
from .trace import SharedTrace
from .weights.checked import Callbacks, CheckedCode, Findings
from .weights.facts import GraphFacts

# Dynamo's arguments for one call.
Arguments = Sequence[object]


class SpecialisationCache:
    def __init__(self, trace: SharedTrace, backend: BackendCall) -> None:
        self._trace = trace
        self._layout = trace.layout
        self._backend = backend
        self._store = Store(self._run)
        self._findings = Findings()
        self._policy = Policy(trace, backend, self._findings)
        self._first: Callable[[], Specialisation | None] = lambda: None
        # The layers that the backend's code has been seen to call. None before its first run.
        self._called_layers: set[int] | None = None if trace.layout.layers else set()

    def add_traced_model(
        self, model: Model, rebuilt: Rebuilt, compiled: Compiled, values: Arguments
    ) -> None:
        """Keep the backend's code for the traced call, in which the symbols have these values."""
        self._policy.judge(model)  # The history counts these values too.
        first = self._add(model, Verdict())
        code = self._adopt(first, model, rebuilt, compiled)
        first.codes[tuple(values) if compiled.has_baked_sizes else ()] = code
        self._first = weakref.ref(first)

    def entry_point(self) -> Code:
        """Return the function that Dynamo calls."""
        store, fast_path = self._store, self._store.fast_paths.get
        if not self._layout.weights:
            return lambda *args: store.other_calls(args)
        position = self._layout.given_positions[next(iter(self._layout.weights))]
        return lambda *args: (fast_path(id(args[position])) or store.other_calls)(args)

    @functools.cached_property
    def _facts(self) -> GraphFacts:
        return GraphFacts.of(self._trace.gm, self._layout)

    # Look up

    def _specialisation_for(self, model: Model, args: Arguments) -> Specialisation:
        """Return the specialisation that may run this model, which is new if there is none."""
        found = self._store.by_key.get(self._key(model, self._policy.unavoidable(model)))
        if found and found.is_usable and not self._has_too_many_sizes(found, args):
            return found
        with compile_lock():
            has_many_sizes = bool(found and found.is_usable)
            del found
            updated = self._store.drop_retired()
            if any(entry.is_fetched_in_backward for entry in list(self._store.kept)):
                self._findings.fetches = False
            verdict = self._policy.judge(model, updated, has_many_sizes)
            found = self._store.by_key.get(self._key(model, verdict))
            if verdict.obstacle and verdict.obstacle.name == "changing-float":
                found = self._with_these_floats(model) or found
            if found and found.baked_symbols and self._has_too_many_sizes(found, args):
                verdict = self._policy.judge(model, has_many_sizes=True)
                found = self._store.by_key.get(self._key(model, verdict))
            if found is None:
                collecting.collect_if_any()
                found = self._add(model, verdict)
            return found

    def _with_these_floats(self, model: Model) -> Specialisation | None:
        """Return code that was compiled for this model's floats before there were too many."""
        for entry in list(self._store.kept):
            verdict = Verdict(set(entry.key.changing), set(entry.key.per_call))
            if entry.key == self._key(model, verdict):
                return entry
        return None

    def _has_too_many_sizes(self, specialisation: Specialisation, args: Arguments) -> bool:
        if not specialisation.baked_symbols or specialisation.remembered_code(args):
            return False
        return self._trace.history.has_too_many_sizes(len(specialisation.codes))

    def _key(self, model: Model, verdict: Verdict) -> Key:
        changing = frozenset(verdict.inputs | verdict.per_call)
        parts = identities(model.state, self._layout)
        constants = tuple(value for part, value in parts.items() if part not in changing)
        return Key(changing, frozenset(verdict.per_call), verdict.obstacle is None, constants)

    # Build

    def _add(self, model: Model, verdict: Verdict) -> Specialisation:
        key = self._key(model, verdict)
        inputs = frozenset(verdict.inputs)
        layout = self._layout.with_changing(inputs, key.per_call, verdict.number_dtypes)
        has_user_code = any(layer.has_user_code for layer in layout.layers.values())
        hook_monitor = hooks.HookMonitor(
            self._trace.finder.identifying_ids,
            has_user_code or bool(key.changing or layout.unguarded),
        )
        specialisation = Specialisation(self._store, key, layout, model, verdict, hook_monitor)
        if layout.numbers:
            self._store.limit(specialisation, self._policy.usages(model)[None])
        return specialisation

    def _code(
        self, specialisation: Specialisation, model: Model, args: Arguments
    ) -> Adapter | Problem:
        """Return the backend's code for this call, compiled now if need be, or its obstacle."""
        if specialisation.obstacle:
            return specialisation.obstacle
        called_layers = specialisation.layout.layers.keys() & (self._called_layers or ())
        if not model.hooked_layers.keys() <= called_layers:
            return problem_for(Obstacle.HOOK)
        if (code := specialisation.remembered_code(args)) is not None:
            return code
        obstacle = _obstacle_to_compiling(specialisation)
        if obstacle is Obstacle.BEING_TRACED:
            return problem_for(obstacle)
        compile_ = functools.partial(self._compile, specialisation, model, args)
        with compile_lock():
            # No guard keeps a stub from selecting code in which other sizes are constants.
            if specialisation.stub is None or specialisation.baked_symbols:
                specialisation.stub = stub.Stub(self._trace.settings, self._trace.inputs)
            variables = model.locate.variables
            code = specialisation.stub.select(args, variables, None if obstacle else compile_)
        if code is not None:
            specialisation.remember(args, code)
            return code
        if error := specialisation.stub.error:
            return problem_for(Obstacle.BACKEND_ERROR, error)
        return problem_for(
            Obstacle.STANCE if stub.follows_a_stance() else obstacle or Obstacle.DECLINED
        )

    def _compile(
        self, specialisation: Specialisation, model: Model, args: Arguments, renew: stub.Renew
    ) -> Adapter | None:
        """Call the backend on a new graph. Dynamo calls this, while it compiles the stub."""
        self._backend.report(specialisation.problems)
        layout = specialisation.layout
        rebuilt = rebuild(self._trace.gm, layout, model.state)
        examples = renew(rebuilt.gm, layout.positions)
        try:
            compiled = self._backend(rebuilt, examples, layout, layout.held_part_of(model.state))
        except Exception as error:
            # Neither torch 2.3 nor this torch gives a backend such attributes, so it may refuse.
            if layout.per_call <= layout.weights.keys() or is_restart(error):
                raise
            logging.getLogger("compat").debug("the backend refused an attribute", exc_info=error)
            compiled = None
        if compiled is None or (layout.per_call and compiled.watch is None):
            self._findings.fetches = False
            self._findings.uses_aot_autograd |= tracing.has_used_aot_autograd()
            specialisation.retire(frozenset())
            return None
        code = self._adopt(specialisation, model, rebuilt, compiled)
        if isinstance(code, CheckedCode):
            code.first_arguments = args
        return code

    def _adopt(
        self, specialisation: Specialisation, model: Model, rebuilt: Rebuilt, compiled: Compiled
    ) -> Adapter:
        """Store what is known of the compiled code, and return it with its adapter and checks."""
        layout = specialisation.layout
        specialisation.layer_copies += rebuilt.layer_copies
        self._findings.uses_aot_autograd |= compiled.uses_aot_autograd
        is_probed = PROBE in layout.per_call
        if compiled.has_baked_sizes and not specialisation.baked_symbols and not is_probed:
            specialisation.baked_symbols = list(self._trace.inputs.symbols.values())
            specialisation.close_fast_path()
        code = adapter.tuple_adapter(compiled.code, compiled.positions, layout)
        if compiled.watch is None:
            return code
        compiled.watch.excuse(self._facts.unread_weights)
        specialisation.watches.append(compiled.watch)
        callbacks = Callbacks(
            specialisation.retire, self._run, self._call_after_fault, self._backend.report
        )
        weights = layout.held_part_of(model.state).weights
        return CheckedCode(
            code, compiled.watch, weights, layout, self._facts, self._findings, callbacks
        )

    # Run

    def _run(self, args: Arguments) -> object:
        """Run a call that no fast path has taken. The graph runs once, whatever fails before."""
        try:
            call = self._prepare_call(args)
        except Exception as error:
            if not is_ours(error):
                raise
            call = self._call_after_fault(error, args)
        return call()

    def _call_after_fault(self, error: Exception, args: Arguments) -> Call:
        """Report a failure of compat's own, and return a call of Dynamo's graph."""
        if self._layout.unguarded and not RELEASE.keeps_weights:
            raise CompatError(UNKNOWN_WEIGHTS) from error
        problem = as_problem(error, "run the code for a model", "It runs without the backend")
        self._backend.report_unseen(problem)
        self._count_without_backend(problem)
        return functools.partial(self._trace.gm.forward, *self._layout.without_restored(args))

    def _prepare_call(self, args: Arguments) -> Call:
        if tracing.is_compiling() and (first := self._first()):
            # DDP makes the first call, with fake tensors, and AOTAutograd counts on getting it.
            if any_fake(args):
                return functools.partial(first.first_code(), args)
            if tracing.is_verifying():
                return functools.partial(first.run_trial_call, args)
        model = self._trace.finder.model(args)
        specialisation = self._specialisation_for(model, args)
        specialisation.hook_monitor.note_hooks(model.hooked_layers.values())
        code = self._code(specialisation, model, args)
        if isinstance(code, Problem) and not specialisation.is_usable:
            return self._prepare_call(args)
        specialisation.usages[:] = dict.fromkeys(self._policy.usages(model).values())
        for usage in specialisation.usages:
            usage.calls += 1
        if not isinstance(code, Problem):
            return self._call_of_code(code, specialisation, model, args)
        if code.cause != Obstacle.STANCE.value:  # The user has asked for that.
            self._backend.report([code])
        self._count_without_backend(code)
        return uncompiled.call_of_graph(self._trace, specialisation, model, args)

    def _count_without_backend(self, problem: Problem) -> None:
        if self._backend.tally:
            self._backend.tally.add_call_without_backend(problem.cause or problem.name)

    def _call_of_code(
        self, code: Adapter, specialisation: Specialisation, model: Model, args: Arguments
    ) -> Call:
        call: Call = functools.partial(code, args)
        if model.hooked_layers:
            if isinstance(code, CheckedCode):
                call = functools.partial(code, args, model.hooked_layers.keys())
            return hooks.with_layers(call, specialisation.layer_copies, model.hooked_layers)
        if self._called_layers is None:
            self._called_layers = set()
            return hooks.noting_calls(call, specialisation.layer_copies, self._called_layers)
        self._open_fast_path(specialisation, model)
        return call

    def _open_fast_path(self, specialisation: Specialisation, model: Model) -> None:
        """Send the next calls that have the same first weight straight to this specialisation."""
        layers = [
            layer for key, layer in model.state.layers.items() if self._layout.layers[key].is_called
        ]
        specialisation.hook_monitor.renew(model.identifying_ids, layers)
        # A held attribute is reached through modules that may have been replaced, so check again.
        if specialisation.fast_path is None or self._layout.unguarded:
            checks = self._checks(specialisation, model)
            if checks is None:
                return
            specialisation.fast_path = adapter.checking_adapter(
                specialisation.layout,
                model.state,
                checks,
                specialisation.usages,
                specialisation.codes.get(()),
                specialisation.remembered_code,
                self._run,
            )
        self._store.open_fast_path(specialisation, next(iter(self._layout.weights), None))

    def _checks(
        self, specialisation: Specialisation, model: Model
    ) -> list[Callable[[], bool]] | None:
        """Return the functions that send a call down the slow path, or None if all must go."""
        layout, checks = self._layout, []
        if layout.unguarded:
            ways = [model.locate.steps(source) for source in layout.unguarded.values()]
            if None in ways:
                return None
            checks.append(lookup_check([step for way in ways for step in way or ()]))
        if layout.layers or specialisation.key.changing or layout.unguarded:
            checks.append(specialisation.hook_monitor.has_changed)
        if specialisation.key.changing:  # Now and then, look whether the values have settled.
            checks.append(itertools.cycle([False] * (STEADY_CALLS - 1) + [True]).__next__)
        return checks


def _obstacle_to_compiling(specialisation: Specialisation) -> Obstacle | None:
    """Return why the backend cannot be called now, or None if it can."""
    if is_being_traced():
        return Obstacle.BEING_TRACED
    if is_capturing_cuda_graph():
        return Obstacle.CUDA_GRAPH
    if specialisation.layout.layers and has_global_hooks():
        return Obstacle.GLOBAL_HOOK
    return None
