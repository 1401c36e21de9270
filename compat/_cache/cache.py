"""Look up the code for a call's weights and floats, compile it on a miss, run it, and drop it.

Dynamo runs one trace for every instance of a class, and passes the weights in. A graph that holds
them serves one model, so each other model gets its own specialisation of the trace.
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from .._backend_call import BackendCall
from .._dynamo import backends, stub
from .._dynamo.backends import Code
from .._dynamo.fakes import any_fake, is_being_traced
from .._dynamo.modules import has_global_hooks
from .._dynamo.saved_inputs import SavedInputs
from .._problems import Problem, our_fault
from .._rewrite import adapter
from .._rewrite.layout import Layout, Part
from .._rewrite.rebuild import Rebuilt, rebuild
from . import hooks
from .limits import Limits
from .model import Model, ModelFinder, identities, is_temporary
from .specialisation import Key, Specialisation, Store

_HOOKED = (
    "a layer has a hook that the trace did not see, and the backend's code does not call that "
    "layer. Set torch._dynamo.config.skip_nnmodule_hook_guards = False to have hooks traced"
)
_GLOBAL_HOOK = "the backend would trace a global hook. Make one call without the hook"
_CAPTURING = "a CUDA graph is being captured. Make one call before capturing"
_BEING_TRACED = "the compiled code is itself being traced. Make one ordinary call first"
_DECLINED = "Dynamo has not compiled it, as at its recompile limit. See TORCH_LOGS=recompiles"


class SharedTrace(NamedTuple):
    """What all specialisations of a trace have in common. It holds nothing of a model."""

    gm: fx.GraphModule
    layout: Layout
    finder: ModelFinder
    settings: stub.TraceSettings
    inputs: SavedInputs
    # The backend uses AOTAutograd. Any other may take a float input for a constant.
    takes_floats: bool


class SpecialisationCache:
    def __init__(self, trace: SharedTrace, backend: BackendCall) -> None:
        self._trace, self._layout, self._backend = trace, trace.layout, backend
        self._store, self._limits = Store(), Limits(trace.layout, trace.takes_floats)
        # Each set of weights, layers and floats that a graph has stopped holding, smallest first.
        self._releases: list[frozenset[Part]] = [frozenset()]
        # The layers that the backend's code has been seen to call. None before its first run.
        self._called_layers: set[int] | None = None if trace.layout.layers else set()

    def start(self, model: Model, rebuilt: Rebuilt, code: Code) -> Code:
        """Keep the backend's code for the traced model. Return the function that Dynamo calls."""
        first = self._add(model)
        first.codes[()] = adapter.with_dynamos_outputs(code, self._layout)
        first.layer_copies = rebuilt.layer_copies
        self._first = weakref.ref(first)
        fast_path, run = self._store.fast_paths.get, self._run
        if not self._layout.weights:
            return lambda *args: fast_path(0, run)(args)
        position = self._layout.given_positions[next(iter(self._layout.weights))]
        return lambda *args: fast_path(id(args[position]), run)(args)

    # Look up

    def _find(self, model: Model) -> Specialisation | None:
        keys = (self._key(model, released) for released in self._releases)
        return next(filter(None, map(self._store.by_key.get, keys)), None)

    def _key(self, model: Model, released: frozenset[Part]) -> Key:
        parts = identities(model.state, self._layout)
        for part in released:
            owner = model.owners.get(part)
            parts[part] = None if is_temporary(owner) else id(owner)
        return Key(released, tuple(parts.values()))

    # Build

    def _add(self, model: Model) -> Specialisation:
        released, problems = self._limits.count(model)
        self._releases = sorted({*self._releases, released}, key=len)
        key, layout = self._key(model, released), self._layout.releasing(released)
        has_user_code = any(layer.has_user_code for layer in layout.layers.values())
        hook_monitor = hooks.HookMonitor(
            self._trace.finder.identifying_ids, has_user_code or bool(released)
        )
        return Specialisation(self._store, key, layout, model, problems, hook_monitor)

    def _code(
        self, specialisation: Specialisation, model: Model, args: Sequence[Any]
    ) -> Code | None:
        """Return the backend's code for this call, which Dynamo compiles if need be. Or None."""
        if (code := specialisation.codes.get(specialisation.guarded_values(args))) is not None:
            return code
        if specialisation.layout.floats != self._layout.floats and not self._trace.takes_floats:
            self._report(specialisation.problems)
            return None
        if is_being_traced():
            self._report_no_backend(_BEING_TRACED)
            return None
        obstacle = None
        if backends.is_capturing_cuda_graph():
            obstacle = _CAPTURING
        elif specialisation.layout.layers and has_global_hooks():
            obstacle = _GLOBAL_HOOK
        compile_ = None if obstacle else functools.partial(self._compile, specialisation, model)
        with stub.COMPILE_LOCK:
            specialisation.stub = specialisation.stub or stub.Stub(
                self._trace.settings, self._trace.inputs
            )
            code = specialisation.stub.select(args, model.locate.variables, compile_)
        if code is not None:
            specialisation.remember(args, code)
        elif specialisation.stub.error:
            self._report_no_backend(
                f"the backend raised {specialisation.stub.error} for this model"
            )
        elif not stub.follows_a_stance():
            self._report_no_backend(obstacle or _DECLINED)
        return code

    def _compile(
        self, specialisation: Specialisation, model: Model, renew: stub.Renew
    ) -> Code | None:
        """Call the backend on a new graph. Dynamo calls this, while it compiles the stub."""
        self._report(specialisation.problems)
        state = specialisation.layout.held_part_of(model.state)
        try:
            graph, layer_copies = rebuild(self._trace.gm, specialisation.layout, state)
            examples = renew(graph, specialisation.layout.positions)
        except Exception as error:
            logging.getLogger("compat").debug("a further graph cannot be built", exc_info=True)
            self._report([our_fault("the graph for this model", error, is_strict=False)])
            return None
        specialisation.layer_copies += layer_copies
        code = self._backend(graph, examples, specialisation.layout, state)
        return adapter.with_dynamos_outputs(code, specialisation.layout)

    def _report(self, problems: Sequence[Problem]) -> None:
        for problem in problems:
            self._backend.report(problem)

    def _report_no_backend(self, reason: str) -> None:
        text = f"a call runs without the backend, because {reason}"
        self._report([Problem("no-backend", text, is_strict=False)])

    # Run

    def _run(self, args: Sequence[Any]) -> object:
        """Run a call that no fast path has taken."""
        if backends.is_compiling() and (first := self._first()):
            # DDP makes the first call, with fake tensors, and AOTAutograd counts on getting it.
            if any_fake(args):
                return first.codes[()](*first.layout.pick(args))
            if backends.is_verifying():
                return first.run_trial_call(args)
        model = self._trace.finder.model(args)
        specialisation = self._find(model)
        if specialisation is None:
            with stub.COMPILE_LOCK:
                specialisation = self._find(model) or self._add(model)
        specialisation.hook_monitor.note_hooks(model.hooked_layers.values())
        if not model.hooked_layers.keys() <= specialisation.layout.layers.keys() & (
            self._called_layers or ()
        ):
            self._report_no_backend(_HOOKED)
            return self._run_without_backend(model, args)
        code = self._code(specialisation, model, args)
        if code is None:
            return self._run_without_backend(model, args)
        run = functools.partial(code, *specialisation.layout.pick(args))
        if model.hooked_layers:
            return hooks.run_with_layers(run, specialisation.layer_copies, model.hooked_layers)
        if self._called_layers is None:
            self._called_layers = set()
            return hooks.run_noting_calls(run, specialisation.layer_copies, self._called_layers)
        self._open_fast_path(specialisation, model)
        return run()

    def _run_without_backend(self, model: Model, args: Sequence[Any]) -> object:
        if not model.hooked_layers:
            return self._trace.gm.forward(*args)
        specialisation = self._find(model)
        holds_all_parts = specialisation is not None and not specialisation.key.released
        uncompiled = (specialisation and specialisation.uncompiled) or rebuild(
            self._trace.gm, self._layout, model.state
        )
        if specialisation and holds_all_parts:
            specialisation.uncompiled = uncompiled
        code = adapter.with_dynamos_outputs(uncompiled.gm.forward, self._layout)
        run = functools.partial(code, *self._layout.pick(args))
        return hooks.run_with_layers(run, uncompiled.layer_copies, model.hooked_layers)

    def _open_fast_path(self, specialisation: Specialisation, model: Model) -> None:
        """Send the next calls that have the same first weight straight to this specialisation."""
        if next(iter(self._layout.weights), None) in specialisation.key.released:
            return
        layers = [
            layer for key, layer in model.state.layers.items() if self._layout.layers[key].is_called
        ]
        specialisation.hook_monitor.renew(model.identifying_ids, layers)
        if specialisation.fast_path is None:
            specialisation.fast_path = adapter.checking_adapter(
                specialisation.layout,
                specialisation.layout.held_part_of(model.state),
                specialisation.hook_monitor.has_changed
                if self._layout.layers or specialisation.key.released
                else None,
                specialisation.codes.get(()),
                specialisation.remembered_code,
                self._run,
            )
        self._store.fast_paths[specialisation.first_weight_id] = specialisation.fast_path
