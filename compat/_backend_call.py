"""Call the user's backend on one graph, and find out whether it copied weights or baked sizes."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx, nn

from ._analysis.analyse import analyse, weight_paths
from ._analysis.function import TracedFunction
from ._base.code import Code
from ._dynamo import floats, tracing
from ._dynamo.baking import SizeWatch
from ._dynamo.inputs import placeholders
from ._faults import call_outside
from ._options import Options
from ._problems import Problem
from ._records import Input
from ._reporter import Reporter
from ._reports import watching
from ._rewrite.editor import ModelState
from ._rewrite.layer_copies import tensors_of
from ._rewrite.layout import Layout
from ._rewrite.rebuild import INPUT
from .errors import BackendError

# The `Input` records of each graph that was passed to a backend unchanged.
UNCHANGED_GRAPHS = weakref.WeakKeyDictionary[fx.GraphModule, list[Input]]()
_ATEN_LEVEL_IS_TORCHS = (
    "the backend uses torch's own AOTAutograd, whose ATen graphs are neither restored nor checked. "
    "Import it from compat.aot for that"
)


class Compiled(NamedTuple):
    """What a backend has returned for a graph."""

    code: Code
    # The tensors that the backend may have copied. Empty if its code is known to read them live.
    may_copy: Sequence[torch.Tensor] = ()
    # The graph has dynamic sizes, and the code is right only for those of the example inputs.
    has_baked_sizes: bool = False


@dataclass(frozen=True)
class BackendCall:
    """A backend with all its arguments but the graph and the example inputs."""

    backend: Code
    # The other arguments, and the slots of the graph and the examples, by position or keyword.
    other_arguments: Mapping[int | str, object]
    graph_key: int | str
    examples_key: int | str
    options: Options
    reporter: Reporter
    function: TracedFunction
    # The path of each weight of the graph, by its name there. Filled for `compat.aot` alone.
    weight_paths: dict[str, str] = field(default_factory=dict)

    def __call__(
        self, gm: fx.GraphModule, examples: Sequence[object], layout: Layout, state: ModelState
    ) -> Compiled:
        """Compile a graph that has this layout and holds this state."""
        report = watching.announce(self.function, gm, layout, state)
        if layout.keeps_graph:
            UNCHANGED_GRAPHS[gm] = list(layout.inputs.values())
        has_weights = bool(state.weights) or layout.keeps_weights
        contents = _Contents.of(gm) if has_weights and self.options.watch_weights else None
        sizes = SizeWatch() if layout.is_dynamic and tracing.is_compiling() else None
        running = _Running(self, tracing.current_context() if self.options.isolate else None)
        with contextlib.ExitStack() as stack:
            if not layout.keeps_graph:
                stack.enter_context(floats.hiding_constants(gm))
            if self.options.isolate:
                stack.enter_context(tracing.using_context(None))
            stack.callback(_running.reset, _running.set(running))
            code = self.call_as_is(gm, examples)
        if report and tracing.has_used_aot_autograd() and not running.is_lowered_by_compat:
            watching.add_note(report, _ATEN_LEVEL_IS_TORCHS)
        # Dynamo clears these from its own graph too, because they refer to one call's tensors.
        for node in () if layout.keeps_graph else placeholders(gm.graph):
            node.meta.pop("grapharg", None)
        may_copy = contents.tensors if contents and not contents.are_read_by(code, gm) else ()
        return Compiled(code, may_copy, sizes is not None and sizes.were_baked_in())

    def call_as_is(self, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        """Call the backend, and nothing that depends on torch's private state."""
        given = {**self.other_arguments, self.graph_key: gm, self.examples_key: examples}
        positional = [given[key] for key in sorted(key for key in given if isinstance(key, int))]
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        code: Code = call_outside(self.backend, *positional, **named)
        if not callable(code):
            raise BackendError(
                f"The backend returned {code!r} for {self.function.name}. It must return a "
                "callable, such as gm.forward."
            )
        return code

    def report(self, problems: Iterable[Problem]) -> None:
        self.reporter.report(self.function, problems)

    def report_unseen(self, problem: Problem) -> None:
        """Report a problem for which recordings and reports cannot describe the backend's graph."""
        watching.announce_unseen(self.function, problem)
        self.report([problem])


class _Contents(NamedTuple):
    """The tensors and the nodes of a graph module, before a backend gets it."""

    tensors: list[torch.Tensor]
    # The ids of those that are parameters or buffers.
    registered: set[int]
    targets: list[object]

    @classmethod
    def of(cls, gm: fx.GraphModule) -> _Contents:
        tensors = [tensor for _, tensor in tensors_of(gm)]
        registered = {id(tensor) for tensor in (*gm.parameters(), *gm.buffers())}
        return cls(tensors, registered, [node.target for node in gm.graph.nodes])

    def are_read_by(self, code: Code, gm: fx.GraphModule) -> bool:
        """Tell whether the backend's code is known to read these very tensors at each call."""
        ids = set(map(id, self.tensors))
        if getattr(code, "__self__", code) is gm:
            now = _Contents.of(gm)
            return set(map(id, now.tensors)) == ids and now.targets == self.targets
        passed = set(map(id, tracing.tensors_passed_by_aot_autograd()))
        return bool(passed) and self.registered <= passed <= ids


@dataclass
class _Running:
    """The call of a wrapped backend that is under way."""

    call: BackendCall
    # Dynamo's tracing context, if `isolate=True` hides it from the backend.
    hidden_context: object
    is_lowered_by_compat: bool = False


_running = contextvars.ContextVar[_Running]("compat backend call")
_unwrapped_reporter = Reporter(Options())


def graph_inputs(gm: fx.GraphModule) -> list[Input]:
    """Return what each placeholder is, in a graph that Dynamo or a wrapper has made."""
    noted = [node.meta.get(INPUT) for node in gm.graph.nodes if node.op == "placeholder"]
    if all(noted):
        return [item for item in noted if item]
    if len(UNCHANGED_GRAPHS.get(gm, ())) == len(noted):
        return list(UNCHANGED_GRAPHS[gm])
    return [graph_input.record for graph_input in analyse(gm).inputs]


def hidden_context() -> object:
    """Return the tracing context that `isolate=True` hides from the running backend, or None."""
    running = _running.get(None)
    return running and running.hidden_context


def report_from_aot(problem: Problem) -> None:
    """Report a failure in `compat.aot`, under the options of the running wrapper, if any."""
    if running := _running.get(None):
        running.call.report_unseen(problem)
    else:
        function = TracedFunction(None, "?", 0, "compat.aot")
        watching.announce_unseen(function, problem)
        _unwrapped_reporter.report(function, [problem])


class GraphOrigin(NamedTuple):
    """Where a module that `compat.aot` lowers has come from."""

    function: TracedFunction
    # What AOTAutograd will pass to the forward graph: the module's weights, and then its inputs.
    weights: list[Input]
    inputs: list[Input]
    # Returns the context manager in which to call the user's compilers.
    isolation: Callable[[], contextlib.AbstractContextManager[object]]


def origin_of(module: nn.Module, argument_count: int) -> GraphOrigin:
    """Return where a module that `compat.aot` is about to lower has come from."""
    running = _running.get(None)
    paths = running.call.weight_paths if running else {}
    listings = module.named_parameters, module.named_buffers
    names = [name for listing in listings for name, _ in listing(remove_duplicate=False)]
    # A further model is compiled without a frame, so it reuses the first model's paths.
    if not paths.keys() >= set(names):
        paths.update(weight_paths(module, names))
    if isinstance(module, fx.GraphModule):
        function, inputs = TracedFunction.guessed(module.graph), graph_inputs(module)
    else:
        function = TracedFunction(None, "?", 0, type(module).__name__)
        inputs = [Input("argument", f"args[{index}]") for index in range(argument_count)]
    if running:
        function, running.is_lowered_by_compat = running.call.function, True
    isolation = _without_context if hidden_context() else contextlib.nullcontext
    return GraphOrigin(function, [Input("weight", paths[n]) for n in names], inputs, isolation)


def _without_context() -> contextlib.AbstractContextManager[object]:
    return tracing.using_context(None)
