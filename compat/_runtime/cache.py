"""Look up the code for a call's weights and numbers, compile it on a miss, run it, and drop it.

Dynamo runs one trace for every instance of a class, and passes the weights in. A graph that holds
them serves one model, so each other model gets its own specialisation of the trace.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

from .._base.boundary import attempt, is_ours, is_restart
from .._base.changes import LIMITS, STEADY_CALLS, Change
from .._base.code import Call, Code
from .._base.problem import Problem, Reason, as_problem, problem_for, summary_of
from .._dynamo import tracing
from .._dynamo.execution.fakes import any_fake, is_being_traced, is_capturing_cuda_graph
from .._dynamo.modules import has_global_hooks
from .._dynamo.release import RELEASE
from .._dynamo.stub import function as stub
from .._dynamo.stub.shared_state import compile_lock
from .._reports.counts import count_call_without_backend
from .._rewrite import adapter
from .._rewrite.adapter import Adapter
from .._rewrite.rebuild import Rebuilt, rebuild
from ..errors import CompatError, CompatWarning
from . import hooks
from .backend_call import BackendCall, Compiled
from .changing import Recorder
from .lookups import lookup_check
from .model import UNKNOWN_WEIGHTS, Model, identities
from .policy import Findings, Policy, Verdict
from .specialisation import Key, Specialisation, Store, collect_if_large
from .trace import SharedTrace
from .weights.checked import Callbacks, CheckedCode

# Dynamo's arguments for one call.
Arguments = Sequence[object]
_OWN_ERRORS = (CompatError, CompatWarning)
# These will keep the model's next calls from the backend too, whatever their sizes and floats are.
_LASTING_OBSTACLES = {
    Reason.CHANGING_WEIGHTS,
    Reason.REPLACED_WEIGHT,
    Reason.RESIZED_WEIGHT,
    Reason.LOST_WRITES,
    Reason.LOST_GRADIENTS,
}


class SpecialisationCache:
    def __init__(self, trace: SharedTrace, backend: BackendCall) -> None:
        self._trace = trace
        self._layout = trace.layout
        self._backend = backend
        self._store = Store(self._run)
        self._findings = Findings()
        self._recorder = Recorder(trace)
        self._policy = Policy(trace, backend, self._findings)
        self._first: Callable[[], Specialisation | None] = lambda: None
        # The layers that the backend's code has been seen to call. None before its first run.
        self._called_layers: set[int] | None = None if trace.layout.layers else set()

    def add_traced_model(
        self, model: Model, rebuilt: Rebuilt, compiled: Compiled, values: Arguments
    ) -> None:
        """Keep the backend's code for the traced call, in which the symbols have these values."""
        self._recorder.record(model, frozenset(), backs_off=False)
        first = self._add(model, Verdict())
        code = self._adopt(first, model, rebuilt, compiled)
        first.codes[tuple(values) if compiled.has_baked_sizes else ()] = code
        self._first = weakref.ref(first)

    def entry_point(self) -> Code:
        """Return the function that Dynamo calls."""
        store = self._store
        fast_path = self._store.fast_paths.get
        if not self._layout.weights:
            return lambda *args: store.other_calls(args)
        position = self._layout.given_positions[next(iter(self._layout.weights))]
        return lambda *args: (fast_path(id(args[position])) or store.other_calls)(args)

    # Look up

    def _specialisation_for(self, model: Model, args: Arguments) -> Specialisation:
        """Return the specialisation that may run this model, which is new if there is none."""
        found = self._store.by_key.get(self._key(model, self._policy.unavoidable(model)))
        if found and found.is_usable and not found.obstacle and not _has_many_sizes(found, args):
            return found
        del found  # It may have to be freed.
        with compile_lock():
            updated = self._store.drop_retired()
            # Vendors keep what they compile, with its copies. So where inputs are possible, going
            # back to constants must become rare.
            backs_off = bool(self._backend.options.reads_graph and self._findings.may_copy_weights)
            changing = self._recorder.record(model, updated, backs_off)
            verdict = self._policy.decide(model, changing, has_many_sizes=False)
            found = self._store.by_key.get(self._key(model, verdict))
            if verdict.obstacle and verdict.obstacle.reason is Reason.CHANGING_FLOAT:
                found = self._with_these_floats(model) or found
            if found and _has_many_sizes(found, args):
                verdict = self._policy.decide(model, changing, has_many_sizes=True)
                found = self._store.by_key.get(self._key(model, verdict))
            if found is None:
                collect_if_large()
                found = self._add(model, verdict)
            return found

    def _with_these_floats(self, model: Model) -> Specialisation | None:
        """Return code that was compiled for this model's floats before there were too many."""
        for entry in list(self._store.kept):
            if entry.key == self._key(model, Verdict(set(entry.key.changing))):
                return entry
        return None

    def _key(self, model: Model, verdict: Verdict) -> Key:
        parts = identities(model.state, self._layout)
        constants = tuple(value for part, value in parts.items() if part not in verdict.inputs)
        obstacle = verdict.obstacle.reason if verdict.obstacle else None
        return Key(frozenset(verdict.inputs), obstacle, constants)

    # Build

    def _add(self, model: Model, verdict: Verdict) -> Specialisation:
        key = self._key(model, verdict)
        layout = self._layout.with_inputs(key.changing, verdict.number_dtypes)
        has_user_code = any(layer.has_user_code for layer in layout.layers.values())
        hook_monitor = hooks.HookMonitor(
            self._trace.finder.identifying_ids,
            has_user_code or bool(key.changing or layout.unguarded),
        )
        specialisation = Specialisation(self._store, key, layout, model, verdict, hook_monitor)
        if layout.numbers:
            self._store.limit(specialisation, self._recorder.usages(model)[None])
        return specialisation

    def _code(
        self, specialisation: Specialisation, model: Model, args: Arguments
    ) -> Adapter | Problem:
        """Return the backend's code for this call, compiled now if need be, or its obstacle."""
        if specialisation.obstacle:
            return specialisation.obstacle
        called_layers = specialisation.layout.layers.keys() & (self._called_layers or ())
        if not model.hooked_layers.keys() <= called_layers:
            return problem_for(Reason.HOOK)
        if (code := specialisation.remembered_code(args)) is not None:
            return code
        obstacle = _obstacle_to_compiling(specialisation)
        if obstacle is Reason.BEING_TRACED:
            return problem_for(obstacle)
        compile_ = functools.partial(self._compile, specialisation, model, args)
        with compile_lock():
            # No guard keeps a stub from selecting code in which other sizes are constants.
            own_stub = specialisation.stub
            if own_stub is None or specialisation.baked_symbols:
                own_stub = specialisation.stub = stub.Stub(self._trace.settings, self._trace.inputs)
            variables = model.locate.variables
            code = own_stub.select(args, variables, None if obstacle else compile_)
        if code is not None:
            specialisation.remember(args, code)
            return code
        if error := own_stub.error:
            return problem_for(Reason.BACKEND_ERROR, error)
        return problem_for(
            Reason.STANCE if stub.follows_a_stance() else obstacle or Reason.DECLINED
        )

    def _compile(
        self, specialisation: Specialisation, model: Model, args: Arguments, renew: stub.Renew
    ) -> Adapter | None:
        """Call the backend on a new graph. Dynamo calls this, while it compiles the stub."""
        layout = specialisation.layout
        rebuilt = rebuild(self._trace.gm, layout, model.state)
        examples = renew(rebuilt.gm, layout.positions)
        state = layout.held_part_of(model.state)

        def written_tensors() -> list[object]:
            return self._trace.facts.written_tensors(model.state.weights, args)

        try:
            compiled = self._backend(rebuilt, examples, layout, state, written_tensors)
        except Exception as error:
            # The problems say how the graph differs from 2.3's, so the backend may refuse it.
            if not specialisation.problems or not _is_refusal(error):
                raise
            self._note_refusal(specialisation, error)
            return None
        self._backend.report(specialisation.problems)
        return self._adopt(specialisation, model, rebuilt, compiled)

    def _note_refusal(self, specialisation: Specialisation, error: Exception) -> None:
        """Note that the backend cannot take further inputs, so that such calls run eagerly."""
        self._findings.refusal = summary_of(error)
        specialisation.retire()

    def _adopt(
        self, specialisation: Specialisation, model: Model, rebuilt: Rebuilt, compiled: Compiled
    ) -> Adapter:
        """Store what is known of the compiled code, and return it with its adapter and checks."""
        layout = specialisation.layout
        specialisation.layer_copies += rebuilt.layer_copies
        if rebuilt.gm is not self._trace.gm:
            specialisation.graph_modules.add(rebuilt.gm)
        self._findings.uses_aot_autograd |= compiled.uses_aot_autograd
        self._findings.returns_graph_unedited |= compiled.is_unedited
        if compiled.has_baked_sizes and not specialisation.baked_symbols:
            # A float that the graph takes as a tensor is no constant to any tracer.
            as_tensors = {layout.given_positions[name] for name in layout.number_dtypes}
            readers = self._trace.inputs.symbols.values()
            specialisation.baked_symbols = [r for r in readers if r.position not in as_tensors]
            specialisation.close_fast_path()
        code = adapter.tuple_adapter(compiled.code, compiled.positions, layout)
        if compiled.unproven is None:
            return code
        self._findings.may_copy_weights = True
        weights = layout.held_part_of(model.state).weights
        callbacks = self._callbacks_for(specialisation)
        return CheckedCode(code, compiled.unproven, weights, self._trace.facts, callbacks)

    def _callbacks_for(self, specialisation: Specialisation) -> Callbacks:
        cost = self._backend.experience.cost

        def retire(updated: frozenset[str]) -> None:
            cost.note_update()
            specialisation.retire(updated)

        def give_up(obstacle: Reason, names: frozenset[str]) -> None:
            self._findings.lost.update(dict.fromkeys(sorted(names), obstacle))
            specialisation.retire()

        return Callbacks(
            retire=retire,
            give_up=give_up,
            call_again=self._run,
            after_fault=self._call_after_fault,
            note_timings=lambda timings: self._backend.report(cost.take_advice(timings)),
        )

    # Run

    def _run(self, args: Arguments) -> object:
        """Run a call that no fast path has taken. The graph runs once, whatever fails before."""
        call = attempt(
            lambda: self._prepare_call(args), lambda fault: self._call_after_fault(fault, args)
        )
        return call()

    def _call_after_fault(self, error: Exception, args: Arguments) -> Call:
        """Report a failure of compat's own, and return a call of Dynamo's graph."""
        if self._layout.unguarded and not RELEASE.keeps_weights:
            raise CompatError(UNKNOWN_WEIGHTS) from error
        problem = as_problem(error, "run the code for a model", "It runs without the backend")
        self._backend.report_unseen(problem)
        count_call_without_backend(self._backend.tally, problem.cause)
        return functools.partial(self._run_dynamos_graph, args)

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
        specialisation.usages[:] = dict.fromkeys(self._recorder.usages(model).values())
        for usage in specialisation.usages:
            usage.calls += 1
        if not isinstance(code, Problem):
            return self._call_of_code(code, specialisation, model, args)
        if code.reason is not Reason.STANCE:  # The user has asked for that.
            self._backend.report([code])
        return self._call_of_graph(code, specialisation, model, args)

    def _call_of_graph(
        self, problem: Problem, specialisation: Specialisation, model: Model, args: Arguments
    ) -> Call:
        """Return a call without the backend. It runs the hooks that the model's layers have now."""
        layout = self._layout
        tally = self._backend.tally
        if model.hooked_layers or layout.unguarded:
            rebuilt = specialisation.uncompiled or rebuild(self._trace.gm, layout, model.state)
            if not specialisation.key.changing:
                specialisation.uncompiled = rebuilt
            graph = adapter.tuple_adapter(rebuilt.gm.forward, layout.positions, layout)
        else:
            rebuilt = Rebuilt(self._trace.gm)
            graph = self._run_dynamos_graph

        def run(args: Arguments) -> object:
            count_call_without_backend(tally, problem.cause)
            return graph(args)

        call = functools.partial(run, args)
        if model.hooked_layers:
            return hooks.with_layers(call, rebuilt.layer_copies, model.hooked_layers)
        serves_next_calls = not (layout.unguarded and specialisation.key.changing)
        if problem.reason in _LASTING_OBSTACLES and serves_next_calls:
            self._open_fast_path(specialisation, model, run)
        return call

    def _run_dynamos_graph(self, args: Arguments) -> object:
        return self._trace.gm.forward(*self._layout.without_restored(args))

    def _call_of_code(
        self, code: Adapter, specialisation: Specialisation, model: Model, args: Arguments
    ) -> Call:
        call: Call = functools.partial(code, args)
        if model.hooked_layers:
            if isinstance(code, CheckedCode):
                call = functools.partial(code, args, has_hooks=True)
            return hooks.with_layers(call, specialisation.layer_copies, model.hooked_layers)
        if specialisation.problems and not specialisation.has_run:
            return functools.partial(self._run_with_further_inputs, call, specialisation, args)
        if self._called_layers is None:
            self._called_layers = set()
            return hooks.noting_calls(call, specialisation.layer_copies, self._called_layers)
        self._open_fast_path(specialisation, model, specialisation.codes.get(()))
        return call

    def _run_with_further_inputs(
        self, call: Call, specialisation: Specialisation, args: Arguments
    ) -> object:
        """Make the first call of code with further inputs. An interpreter refuses them only now."""
        try:
            results = call()
        except Exception as error:
            facts = self._trace.facts
            if facts.has_writes or facts.has_hidden_effects or isinstance(error, _OWN_ERRORS):
                raise
            # If Dynamo's graph raises too, the arguments are at fault and not the backend.
            self._run_dynamos_graph(args)
            self._note_refusal(specialisation, error)
            return self._run(args)
        specialisation.has_run = True
        return results

    def _open_fast_path(
        self, specialisation: Specialisation, model: Model, code: Adapter | None
    ) -> None:
        """Send the next calls that have the same first weight straight to this specialisation.

        The `code` serves all sizes. Without one, each call looks up the code for its sizes.
        """
        layers = [
            layer for key, layer in model.state.layers.items() if self._layout.layers[key].is_called
        ]
        specialisation.hook_monitor.renew(model.identifying_ids, layers)
        specialisation.fast_calls.left = STEADY_CALLS - 1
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
                code,
                specialisation.remembered_code,
                self._run,
            )
        self._store.open_fast_path(specialisation, next(iter(self._layout.weights), None))

    def _checks(
        self, specialisation: Specialisation, model: Model
    ) -> list[Callable[[], bool]] | None:
        """Return the functions that send a call down the slow path, or None if all must go."""
        layout = self._layout
        checks = []
        if layout.unguarded:
            ways = [model.locate.steps(source) for source in layout.unguarded.values()]
            if None in ways:
                return None
            checks.append(lookup_check([step for way in ways for step in way or ()]))
        if layout.layers or specialisation.key.changing or layout.unguarded:
            checks.append(specialisation.hook_monitor.detect_change)
        if specialisation.key.changing or specialisation.obstacle:
            # Now and then, look whether the values have settled.
            checks.append(specialisation.fast_calls.count_down)
        return checks


def _obstacle_to_compiling(specialisation: Specialisation) -> Reason | None:
    """Return why the backend cannot be called now, or None if it can."""
    if is_being_traced():
        return Reason.BEING_TRACED
    if is_capturing_cuda_graph():
        return Reason.CUDA_GRAPH
    if specialisation.layout.layers and has_global_hooks():
        return Reason.GLOBAL_HOOK
    return None


def _is_refusal(error: Exception) -> bool:
    """Tell whether the backend has raised this, and not in order to have Dynamo trace again."""
    return not is_ours(error) and not is_restart(error) and not isinstance(error, _OWN_ERRORS)


def _has_many_sizes(specialisation: Specialisation, args: Arguments) -> bool:
    """Tell whether these sizes are new to code that has been compiled for enough sets of them."""
    if not specialisation.baked_symbols or specialisation.remembered_code(args):
        return False
    return len(specialisation.codes) >= LIMITS[Change.SIZES]
