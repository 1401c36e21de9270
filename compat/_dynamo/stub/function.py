"""Have Dynamo call a backend again for a graph that it has already traced.

Dynamo compiles a stub: a function of one operation, with a cache and a recompile limit of its own.
Where the stub's backend would run, the user's backend is called instead. So it finds the
surroundings of any compilation, and the guards that it adds become the stub's.
"""

from __future__ import annotations

import copy
import functools
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from ..._base.boundary import call_outside, is_ours
from ..._base.code import Code
from .. import floats
from ..examples import example_of
from ..frame import STUB_NAME, Frame
from ..inputs import placeholders
from ..release import since
from ..tracing import forget_tensors
from .saved_inputs import SavedInputs, SymbolReader
from .shared_state import SavedStreams, count_streams, leave_call_uncounted
from .symbols import guarded_symbols

if TYPE_CHECKING:
    from torch._guards import TracingContext
    from torch._subclasses.fake_tensor import FakeTensorMode

_MARKER = torch.empty(0, device="cpu")
# Its attribute `request` is the call of the stub that is running in this thread.
_running = threading.local()
# Dynamo raises these if it cannot trace a function. A stub has no code of the user's to blame.
_TRACING_ERRORS = ("TorchRuntimeError", "InternalTorchDynamoError")


def _operation(marker: torch.Tensor) -> torch.Tensor:
    return marker


# Fits a new graph, whose inputs are at these positions among Dynamo's, to the compilation under
# way. It returns the example inputs.
Renew = Callable[[fx.GraphModule, Sequence[int]], list[object]]


class TraceSettings:
    """The settings that a stub copies from the original trace. They hold nothing of the model."""

    def __init__(self, frame: Frame) -> None:
        self.backend_name = getattr(frame.output.compiler_fn, "__name__", "<unknown compiler_fn>")
        self.globals = frame.globals
        self.variable_names = tuple(frame.locals)
        self.is_fullgraph = frame.output.root_tx.one_graph
        self.allows_in_graph = since(4) and frame.output.has_user_defined_allowed_in_graph
        self.traced_code = list(frame.output.tracing_context.traced_code) if since(8) else []
        self.stream_count = count_streams(frame.output)


class Stub:
    """Keeps a backend's code for one model, under the guards that the backend has added."""

    def __init__(self, settings: TraceSettings, inputs: SavedInputs) -> None:
        torch.compiler.allow_in_graph(_operation)
        self._settings = settings
        self._inputs = inputs
        self._function = _new_function(settings.variable_names, settings.globals)
        self._codes: list[Code | None] = []
        self._guarded_symbols: set[object] = set()
        self.symbol_readers: list[SymbolReader] = []
        self.guards_only_symbols = True
        # What the backend has raised, as text.
        self.error: str | None = None
        # A failure of compat's own, which each further call would meet again.
        self._fault: Exception | None = None

    def select(
        self,
        args: Sequence[object],
        variables: Mapping[str, object],
        compile_: Callable[[Renew], Code | None] | None,
    ) -> Code | None:
        """Return the code whose guards hold for Dynamo's `args`. None if Dynamo has declined.

        If no code fits, Dynamo calls `compile_`, unless that is None. `variables` are those of the
        traced frame, to which a guard may refer.
        """
        if self._fault is not None:
            raise copy.copy(self._fault)
        settings = self._settings
        outer_request = getattr(_running, "request", None)
        if compile_ is None:
            context: Any = torch._dynamo.eval_frame.RunOnlyContext()
        else:
            backend = _named_backend(settings.backend_name)
            context = torch._dynamo.optimize(backend, nopython=settings.is_fullgraph)
        leave_call_uncounted(context)
        symbols = tuple(self._inputs.symbol_values(args).values())
        state = SavedStreams()
        _running.request = request = _Request(
            functools.partial(self._compile, args, compile_, state)
        )
        try:
            values = map(variables.get, settings.variable_names)
            call_outside(
                context(_with_full_guards(self._function)), _operation, _MARKER, symbols, *values
            )
        except Exception as error:
            if type(error).__name__ not in _TRACING_ERRORS or self.error is not None:
                raise
            request.fault = RuntimeError(f"Dynamo cannot trace compat's stub: {error}")
        finally:
            _running.request = outer_request
            state.restore()
        if request.fault is not None:
            # Keep only the text, because the traceback refers to the model.
            self._fault = copy.copy(request.fault)
            raise request.fault
        if request.selected is not None:
            return self._codes[request.selected]
        if not self._codes and self.error is None:  # Let Dynamo try again at the next call.
            torch._dynamo.eval_frame.reset_code(self._function.__code__)
        return None

    def _compile(
        self,
        args: Sequence[object],
        compile_: Any,
        state: SavedStreams,
        fake_mode: FakeTensorMode,
    ) -> int:
        """Call the backend within Dynamo's compilation of the stub. Return the code's index."""
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        context = torch._guards.TracingContext.get()
        output.has_user_defined_allowed_in_graph = self._settings.allows_in_graph
        if since(8):
            context.traced_code[:] = self._settings.traced_code
        guard_count = _count_guards(context)
        listed_floats = floats.listed_floats()
        try:
            with state.lent_to(output, self._settings.stream_count):
                self._codes.append(compile_(functools.partial(self._renew, args, fake_mode)))
        except Exception as error:
            self.error = repr(error)
            if not floats.asks_for_constants(error):
                raise
            # The backend wants a constant for a float that is an input.
            floats.cancel_restart(listed_floats)
            self._codes.append(None)
        finally:
            forget_tensors(context, fake_mode)
        self._guarded_symbols |= guarded_symbols(self._inputs.shape_env, output.shape_env)
        readers = self._inputs.symbols
        self.symbol_readers = [readers[s] for s in readers if s in self._guarded_symbols]
        if _count_guards(context) > guard_count or not self._guarded_symbols <= readers.keys():
            self.guards_only_symbols = False
        if self.guards_only_symbols and not self._guarded_symbols:
            # From torch 2.9 this spares a trial of the guards, of which the backend has added none.
            # To time that trial Dynamo flushes the CPU's caches, which is a third of a stub's cost.
            output.skip_guards_check = True
        return len(self._codes) - 1

    def _renew(
        self,
        args: Sequence[object],
        fake_mode: FakeTensorMode,
        gm: fx.GraphModule,
        positions: Sequence[int],
    ) -> list[object]:
        """Copy the trace's symbols into this compilation, with sources for its guards to read."""
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        copier = self._inputs.copy_symbols(args, fake_mode)
        for index, (symbol, value) in enumerate(self._inputs.symbol_values(args).items()):
            if type(value) in (int, float) and symbol not in output.shape_env.replacements:
                source = torch._dynamo.source.GetItemSource(
                    torch._dynamo.source.LocalSource("<symbols>"), index
                )
                number = copier.number(symbol, type(value))
                output.tracked_fakes.append(
                    torch._dynamo.variables.builder.TrackedFake(number, source, None)
                )
        return self._inputs.renew(args, copier, gm, positions)


@dataclass
class _Request:
    """One call of a stub."""

    # Takes the stub's fake mode, and returns the index of a new code.
    compile: Callable[[FakeTensorMode], int]
    # The index of the code whose guards have held.
    selected: int | None = None
    # A failure of compat's during the compilation, which Dynamo would report as the backend's.
    fault: Exception | None = None


def is_stub_graph(gm: fx.GraphModule) -> bool:
    """Tell whether this is a stub's graph, which `set_stance(force_backend=...)` may redirect."""
    return any(node.target is _operation for node in gm.graph.nodes)


def compile_stub(gm: fx.GraphModule, example_inputs: object) -> Code:
    """Compile a stub's graph to code that notes which of the backend's codes the guards chose."""
    index = _running.request.compile(example_of(placeholders(gm.graph)[0]).fake_mode)

    def note_selection(marker: torch.Tensor) -> tuple[torch.Tensor]:
        _running.request.selected = index
        return (marker,)

    return note_selection


@functools.cache
def _named_backend(name: str) -> Code:
    """Return `compile_stub` under the name that Dynamo's messages should show."""

    def backend(gm: fx.GraphModule, example_inputs: object) -> Code:
        try:
            return compile_stub(gm, example_inputs)
        except Exception as error:
            if not is_ours(error):
                raise
            _running.request.fault = error
            return gm.forward

    backend.__name__ = name
    return backend


def _new_function(variable_names: Sequence[str], globals_: dict[str, Any]) -> Code:
    """Return a new stub that has the traced frame's variables and globals, and uses none."""
    parameters = ", ".join(f"p{index}" for index in range(3 + len(variable_names)))
    scope: dict[str, Any] = {}
    exec(compile(f"def {STUB_NAME}({parameters}): return p0(p1)", __file__, "exec"), scope)
    names = ("<operation>", "<marker>", "<symbols>", *variable_names)
    return types.FunctionType(scope[STUB_NAME].__code__.replace(co_varnames=names), globals_)


def _count_guards(context: TracingContext) -> int:
    guards = context.guards_context
    return len(guards.dynamo_guards) + len(guards.aotautograd_guards)


def _with_full_guards(function: Code) -> Code:
    """Return the stub so that it can be compiled also under the stance `skip_guard_eval_unsafe`.

    That stance forbids new traces, and a further model needs none from the bare backend.
    """
    eval_frame = torch._dynamo.eval_frame
    if not since(6) or not eval_frame._stance.skip_guard_eval_unsafe:
        return function
    set_flag = eval_frame.set_skip_guard_eval_unsafe

    def call(*args: object) -> object:
        set_flag(False)  # Dynamo's wrapper around this call sets it back.
        return function(*args)

    eval_frame.skip_code(call.__code__)
    return call


def follows_a_stance() -> bool:
    """Tell whether the user has restricted compiling with `torch.compiler.set_stance`."""
    return since(6) and torch._dynamo.eval_frame._stance.stance != "default"
