"""The Python frame that Dynamo has just traced."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import torch
from torch import fx

from .._base.static import from_torch
from .release import since

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

_WRAPPERS = "torch._dynamo.external_utils"
# The name of the function that Dynamo compiles for a further model, in the traced one's place.
STUB_NAME = "further_model"
# A frame's local or global variables, by name.
Variables = dict[str, Any]
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Frame:
    code: CodeType
    locals: dict[str, object]
    globals: Variables
    # All that Dynamo traced. A backend behind a graph splitter sees only a part of it.
    graph: fx.Graph
    # The line of the graph break that ended the trace.
    break_line: int | None = None
    # Dynamo's OutputGraph, for this package only. None once guards can no longer be added.
    output: Any = None
    # Dynamo's record of each tensor and integer that it has looked at, if any has a symbol.
    symbolic_fakes: Sequence[Any] = ()

    @functools.cached_property
    def break_offsets(self) -> tuple[int, ...]:
        """Return where the instruction that broke the graph is. A `finally` block has copies."""
        instruction = self.output.root_tx.current_instruction
        if sys.version_info < (3, 11):
            return () if instruction.offset is None else (instruction.offset,)
        # From then on, Dynamo edits the instructions and numbers them again.
        return tuple(
            original.offset
            for original in dis.get_instructions(self.code)
            if (original.opname, original.positions) == (instruction.opname, instruction.positions)
        )

    @functools.cached_property
    def live_names(self) -> frozenset[str]:
        """Return the variables that the code after the graph break can still read."""
        translator = self.output.root_tx
        read = torch._dynamo.bytecode_analysis.livevars_analysis(
            translator.instructions, translator.current_instruction
        )
        return frozenset({*read, *self.code.co_cellvars, *self.code.co_freevars})

    @property
    def names(self) -> list[str]:
        """Return the local variables' names, in the order of the function as the user wrote it."""
        ranks = {name: rank for rank, name in enumerate(self.written_code.co_varnames)}
        return sorted(self.locals, key=lambda name: ranks.get(name, len(ranks)))

    @property
    def written_code(self) -> CodeType:
        """Return the function as the user wrote it, which `code` is not after a graph break."""
        from torch._dynamo.resume_execution import ContinueExecutionCache

        resumed = ContinueExecutionCache.generated_code_metadata.get(self.code)
        return resumed.code if resumed else self.code

    @property
    def forwards_to(self) -> object:
        """Return the compiled callable, if this frame is only Dynamo's wrapper around it."""
        target = self.locals.get("fn") if self.globals.get("__name__") == _WRAPPERS else None
        while type(target) is FunctionType and target.__globals__.get("__name__") == _WRAPPERS:
            if target.__code__.co_freevars != ("fn",):
                break
            target = inspect.getclosurevars(target).nonlocals["fn"]  # As `wrap_top_frame` adds.
        return target

    def wraps_needlessly(self, code: CodeType) -> bool:
        """Tell whether this frame is a wrapper that Dynamo adds today, and did not add on 2.3."""
        target = self.forwards_to
        if type(target) is not FunctionType or target.__code__ is not code:
            return False
        return has_source_file(target) and not from_torch(target)

    def outer_arguments(self) -> tuple[object, ...] | None:
        """Return the positional arguments, if 2.3 would have traced from a wrapper.

        It did so for a compiled function without a source file, unless the graph broke in it.
        """
        if self.break_line is not None:
            return None
        for function, args in _compiled_calls():
            if type(function) is FunctionType and function.__code__ is self.code:
                return None if has_source_file(function) else args
        return None

    def compiled_callables(self) -> list[object]:
        """Return what `torch.compile` was given, for each compiled call under way."""
        return [function for function, _ in _compiled_calls()]

    @property
    def has_side_effects(self) -> bool:
        """Tell whether Dynamo will repeat changes to objects after the graph has run."""
        effects = self.output.side_effects
        return any(v.source and effects.is_modified(v) for v in effects.id_to_variable.values())

    @property
    def changes_objects(self) -> bool:
        """Tell whether the frame has side effects other than stores into its own closure."""
        effects = self.output.side_effects
        changed = (
            v for v in effects.id_to_variable.values() if v.source and effects.is_modified(v)
        )
        return any(type(variable.source).__name__ != "LocalCellSource" for variable in changed)

    @property
    def assigns_to_closure(self) -> bool:
        """Tell whether the function has a store into a variable of an enclosing function."""
        if self.output is None or not self.code.co_freevars:
            return False
        return any(
            instruction.opname == "STORE_DEREF" and instruction.argval in self.code.co_freevars
            for instruction in dis.get_instructions(self.code)
        )

    def assigns_to(self, value: object) -> bool:
        """Tell whether the traced code changes this object's attributes or items."""
        effects = self.output.side_effects
        return id(value) in effects.id_to_variable and effects.is_modified(effects[value])


def current_frame(gm: fx.GraphModule) -> Frame | None:
    """Return the frame that Dynamo has traced for this backend call, or None."""
    current_tx = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx
    try:
        tx: Any = current_tx()
    except AttributeError:  # This thread has never traced.
        tx = None
    if tx is None:
        return _ahead_of_time_frame(gm)
    if tx.f_code.co_name == STUB_NAME and "<marker>" in tx.f_code.co_varnames:
        return None
    output = tx.output
    line = tx.lineno if output.compile_subgraph_reason.graph_break else None
    fakes = _symbolic_fakes(output.shape_env)
    return Frame(tx.f_code, tx.f_locals, tx.f_globals, output.graph, line, output, fakes)


def _ahead_of_time_frame(gm: fx.GraphModule) -> Frame | None:
    """Return the frame under `aot_compile`, which calls the backend after tracing."""
    caller = ahead_of_time_caller()
    if caller is None:
        return None
    variables = caller.f_locals
    captured = (
        variables.get("graph_capture_output") or variables["dynamo_output"].tracer_output
    ).output_graph
    code = variables["fn"].__code__
    fakes = _symbolic_fakes(captured.shape_env)
    return Frame(code, captured.local_scope, captured.global_scope, gm.graph, None, None, fakes)


def _symbolic_fakes(shape_env: ShapeEnv) -> Sequence[object]:
    return list(shape_env.tracked_fakes or ()) if shape_env.var_to_range else ()


def has_source_file(function: FunctionType) -> bool:
    """Tell whether torch 2.3.1 found a source file for the function. It did under `python -c`."""
    return inspect.getsourcefile(function) is not None


class FrameFinder:
    """Finds the innermost caller that runs Dynamo's replacement for a function's code.

    It remembers how far up that was, so each place that asks needs its own finder.
    """

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._depth = 0
        self._originals = torch._dynamo.utils.orig_code_map
        # A reference would keep the replacement alive, and with it this object.
        self._replacement_id = 0

    def call_with_variables(self, function: Callable[[Variables, Variables], Result]) -> Result:
        """Call `function` with the frame's locals and globals. Raise LookupError without one."""
        try:
            frame = sys._getframe(self._depth)
        except ValueError:
            frame = sys._getframe()
        if id(frame.f_code) != self._replacement_id:
            frame = self._search()
        variables = frame.f_locals
        result = function(variables, frame.f_globals)
        if type(variables) is dict:  # Before Python 3.13, a snapshot that the frame would keep.
            variables.clear()
        return result

    def _search(self) -> FrameType:
        for depth, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1))):
            if self._originals.get(frame.f_code) is self._code:
                self._depth = depth
                self._replacement_id = id(frame.f_code)
                return frame
        raise LookupError(self._code)


def dynamos_backend(gm: fx.GraphModule) -> object:
    """Return the backend that Dynamo itself has given this graph to, or None."""
    frame = current_frame(gm)
    if frame is None or frame.output is None or frame.graph is not gm.graph:
        return None
    backend = frame.output.compiler_fn
    for name in ("_torchdynamo_orig_backend", "compiler_fn"):
        backend = getattr(backend, name, backend)
    return backend


def is_read_again(gm: fx.GraphModule) -> bool:
    """Tell whether Dynamo will pass the compiled code the inputs that this graph has by then."""
    frame = current_frame(gm)
    return frame is not None and frame.graph is gm.graph


def filters_guards() -> bool:
    """Tell whether the compilation under way has a `guard_filter_fn`."""
    dynamos_frames = (
        frame
        for frame in _callers()
        if frame.f_globals.get("__name__") == "torch._dynamo.convert_frame"
    )
    hooks = (frame.f_locals.get("hooks") for frame in dynamos_frames)
    return since(8) and any(found.guard_filter_fn for found in hooks if found is not None)


def ahead_of_time_caller() -> FrameType | None:
    """Return the frame of `aot_compile` if that is among the callers."""
    return next((f for f in _callers() if f.f_code.co_name == "aot_compile_fullgraph"), None)


def _compiled_calls() -> Iterator[tuple[object, tuple[object, ...]]]:
    """Yield the callable and the arguments of each compiled call under way."""
    for caller in _callers():
        if caller.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            yield caller.f_locals.get("fn"), caller.f_locals.get("args", ())


def _callers() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))


def skip_frame(reason: str) -> NoReturn:
    """Have Dynamo run the traced frame in eager mode. Under `fullgraph=True` it raises instead."""
    raise torch._dynamo.exc.SkipFrame(reason)
