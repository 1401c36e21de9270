"""Look up the code for a call's weights and floats, compile it on a miss, run it, and drop it.

Dynamo runs one trace for every instance of a class, and passes the weights in. A graph that holds
them serves one model, so each other model gets its own specialisation of the trace.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence

from .._backend_call import BackendCall, Compiled
from .._base.code import Call, Code
from .._dynamo import stub, tracing
from .._dynamo.fakes import any_fake, is_being_traced
from .._dynamo.shared_state import compile_lock
from .._faults import as_problem, is_ours
from .._rewrite import adapter
from .._rewrite.layout import Part
from .._rewrite.rebuild import Rebuilt, rebuild
from ..errors import CompatError
from . import collecting, hooks, uncompiled
from .copies import CopyWatch
from .facts import GraphFacts
from .limits import Limits
from .lookups import lookup_check
from .model import UNKNOWN_WEIGHTS, Model, identities, is_temporary
from .specialisation import Key, Specialisation, Store
from .trace import SharedTrace

# Dynamo's arguments for one call.
Arguments = Sequence[object]


class SpecialisationCache:
    def __init__(self, trace: SharedTrace, backend: BackendCall) -> None:
        self._trace, self._layout, self._backend = trace, trace.layout, backend
        self._store, self._limits = Store(), Limits(trace.layout, trace.takes_floats)
        # Each set of weights, layers and floats that has been demoted to inputs, smallest first.
        self._demotions: list[frozenset[Part]] = [frozenset()]
        # The layers that the backend's code has been seen to call. None before its first run.
        self._called_layers: set[int] | None = None if trace.layout.layers else set()

    def start(self, model: Model, rebuilt: Rebuilt, compiled: Compiled, values: Arguments) -> Code:
        """Keep the backend's code for the traced model. Return the function that Dynamo calls.

        `values` are those of the trace's symbols in the traced call.
        """
        first = self._add(model)
        code = self._adopt(first, model, rebuilt, compiled)
        first.codes[tuple(values) if compiled.has_baked_sizes else ()] = code
        self._first = weakref.ref(first)
        fast_path, run = self._store.fast_paths.get, self._run
        if not self._layout.weights:
            return lambda *args: fast_path(0, run)(args)
        position = self._layout.given_positions[next(iter(self._layout.weights))]
        return lambda *args: fast_path(id(args[position]), run)(args)

    # Look up

    def _specialisation_for(self, model: Model) -> Specialisation:
        """Return the specialisation that may run this model, which is new if none is up to date."""
        found = self._find(model)
        if found is None or _is_stale(found):
            with compile_lock():
                found = self._find(model)  # Another thread may have added it.
                if found is None:
                    collecting.collect_if_any()
                    found = self._add(model)
                elif _is_stale(found):
                    found.let_go(for_good=True)
                    collecting.note_dropped(found.weights)  # The old code has copies of them.
                    del found
                    collecting.collect_if_any()
                    found = self._add(model, is_update=True)
        return found

    def _find(self, model: Model) -> Specialisation | None:
        keys = (self._key(model, demoted) for demoted in self._demotions)
        return next(filter(None, map(self._store.by_key.get, keys)), None)

    def _key(self, model: Model, demoted: frozenset[Part]) -> Key:
        parts = identities(model.state, self._layout)
        for part in demoted:
            owner = model.owners.get(part)
            parts[part] = None if is_temporary(owner) else id(owner)
        return Key(demoted, tuple(parts.values()))

    # Build

    def _add(self, model: Model, is_update: bool = False) -> Specialisation:
        verdict = self._limits.count(model, is_update)
        self._demotions = sorted({*self._demotions, verdict.demoted}, key=len)
        key, layout = self._key(model, verdict.demoted), self._layout.with_inputs(verdict.demoted)
        has_user_code = any(layer.has_user_code for layer in layout.layers.values())
        hook_monitor = hooks.HookMonitor(
            self._trace.finder.identifying_ids,
            has_user_code or bool(verdict.demoted or layout.attributes),
        )
        return Specialisation(self._store, key, layout, model, verdict, hook_monitor)

    def _code(self, specialisation: Specialisation, model: Model, args: Arguments) -> Code | None:
        """Return the backend's code for this call, compiled now if need be, or None."""
        if (code := specialisation.remembered_code(args)) is not None:
            return code
        has_float_inputs = specialisation.layout.floats != self._layout.floats
        is_allowed = self._backend.reporter.allows_backend(specialisation.problems)
        if not is_allowed or (has_float_inputs and not self._trace.takes_floats):
            self._backend.report(specialisation.problems)
            return None
        obstacle = uncompiled.obstacle_to_compiling(specialisation)
        if obstacle is uncompiled.BEING_TRACED:
            self._backend.report([uncompiled.problem(obstacle)])
            return None
        compile_ = None if obstacle else functools.partial(self._compile, specialisation, model)
        with compile_lock():
            # No guard keeps a stub from selecting code in which other sizes are constants.
            if specialisation.stub is None or specialisation.baked_symbols:
                specialisation.stub = stub.Stub(self._trace.settings, self._trace.inputs)
            code = specialisation.stub.select(args, model.locate.variables, compile_)
        if code is not None:
            specialisation.remember(args, code)
        elif error := specialisation.stub.error:
            self._backend.report([uncompiled.problem(f"the backend raised {error} for this model")])
        elif not stub.follows_a_stance():
            self._backend.report([uncompiled.problem(obstacle or uncompiled.DECLINED)])
        return code

    def _compile(self, specialisation: Specialisation, model: Model, renew: stub.Renew) -> Code:
        """Call the backend on a new graph. Dynamo calls this, while it compiles the stub."""
        self._backend.report(specialisation.problems)
        layout = specialisation.layout
        state = layout.held_part_of(model.state)
        rebuilt = rebuild(self._trace.gm, layout, state)
        compiled = self._backend(rebuilt.gm, renew(rebuilt.gm, layout.positions), layout, state)
        return self._adopt(specialisation, model, rebuilt, compiled)

    def _adopt(
        self, specialisation: Specialisation, model: Model, rebuilt: Rebuilt, compiled: Compiled
    ) -> Code:
        """Store what is known of the compiled code, and return it with its outputs reordered."""
        specialisation.layer_copies += rebuilt.layer_copies
        if compiled.has_baked_sizes and not specialisation.baked_symbols:
            specialisation.baked_symbols = list(self._trace.inputs.symbols.values())
            specialisation.fast_path = None
        if compiled.may_copy and specialisation.copy_watch is None:
            held = set(map(id, compiled.may_copy))
            facts = GraphFacts.of(self._trace.gm, self._layout, model.state.weights)
            weights = facts.kept_weights if self._layout.keeps_weights else specialisation.weights
            weights = [weight for weight in weights if id(weight) in held]
            specialisation.copy_watch = CopyWatch(facts, weights, compiled.may_copy)
        return adapter.with_dynamos_outputs(compiled.code, specialisation.layout)

    # Run

    def _run(self, args: Arguments) -> object:
        """Run a call that no fast path has taken. The graph runs once, whatever fails before."""
        try:
            call = self._prepare_call(args)
        except Exception as error:
            if not is_ours(error):
                raise
            if self._layout.attributes:
                raise CompatError(UNKNOWN_WEIGHTS) from error
            outcome = "The call runs without the backend"
            self._backend.report_unseen(as_problem(error, "find the code for a model", outcome))
            call = functools.partial(self._trace.gm.forward, *args)
        return call()

    def _prepare_call(self, args: Arguments) -> Call:
        if tracing.is_compiling() and (first := self._first()):
            # DDP makes the first call, with fake tensors, and AOTAutograd counts on getting it.
            if any_fake(args):
                return functools.partial(first.first_code(), *first.layout.pick(args))
            if tracing.is_verifying():
                return functools.partial(first.run_trial_call, args)
        model = self._trace.finder.model(args)
        specialisation = self._specialisation_for(model)
        for history in specialisation.histories:
            history.calls += 1
        specialisation.hook_monitor.note_hooks(model.hooked_layers.values())
        code = None
        if reason := self._reason_to_skip_backend(specialisation, model):
            self._backend.report([uncompiled.problem(reason)])
        else:
            code = self._code(specialisation, model, args)
        if code is None:
            return uncompiled.call_of_graph(self._trace, specialisation, model, args)
        return self._call_of_code(code, specialisation, model, args)

    def _reason_to_skip_backend(self, specialisation: Specialisation, model: Model) -> str | None:
        """Return why the backend's code would give this call a wrong result, or None."""
        called_layers = specialisation.layout.layers.keys() & (self._called_layers or ())
        if not model.hooked_layers.keys() <= called_layers:
            return uncompiled.HOOKED
        if specialisation.copy_watch and specialisation.copy_watch.loses_writes:
            return uncompiled.LOSES_WRITES
        return None

    def _call_of_code(
        self, code: Code, specialisation: Specialisation, model: Model, args: Arguments
    ) -> Call:
        call: Call = functools.partial(code, *specialisation.layout.pick(args))
        watch = specialisation.copy_watch
        if model.hooked_layers:
            call = hooks.with_layers(call, specialisation.layer_copies, model.hooked_layers)
        elif self._called_layers is None:
            self._called_layers = set()
            call = hooks.noting_calls(call, specialisation.layer_copies, self._called_layers)
        elif watch is None or watch.is_settled:
            self._open_fast_path(specialisation, model)
        if watch is None or watch.is_settled or is_being_traced():
            return call
        return watch.checking(call, args, functools.partial(self._run, args))

    def _open_fast_path(self, specialisation: Specialisation, model: Model) -> None:
        """Send the next calls that have the same first weight straight to this specialisation."""
        is_counted = any(history.needs_counting for history in specialisation.histories)
        if is_counted or next(iter(self._layout.weights), None) in specialisation.key.demoted:
            return
        layers = [
            layer for key, layer in model.state.layers.items() if self._layout.layers[key].is_called
        ]
        specialisation.hook_monitor.renew(model.identifying_ids, layers)
        # A held attribute is reached through modules that may have been replaced, so check again.
        if specialisation.fast_path is None or self._layout.attributes:
            checks = []
            if self._layout.attributes:
                ways = [model.locate.steps(source) for source in self._layout.attributes.values()]
                if None in ways:
                    return
                checks.append(lookup_check([step for way in ways for step in way or ()]))
            if self._layout.layers or specialisation.key.demoted or self._layout.attributes:
                checks.append(specialisation.hook_monitor.has_changed)
            if specialisation.copy_watch and specialisation.copy_watch.has_changed:
                checks.append(specialisation.copy_watch.has_changed)
            specialisation.fast_path = adapter.checking_adapter(
                specialisation.layout,
                specialisation.layout.held_part_of(model.state),
                checks,
                specialisation.codes.get(()),
                specialisation.remembered_code,
                self._run,
            )
        self._store.fast_paths[specialisation.first_weight_id] = specialisation.fast_path


def _is_stale(specialisation: Specialisation) -> bool:
    watch = specialisation.copy_watch
    return watch is not None and not watch.loses_writes and watch.is_stale()
