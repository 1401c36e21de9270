"""Call the user's backend on one graph, and warn of what it does not get."""

from __future__ import annotations

import contextlib
import contextvars
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import fx, nn

from ._analysis.analyse import analyse, weight_paths
from ._analysis.function import TracedFunction
from ._dynamo import backends, floats
from ._dynamo.backends import Code
from ._dynamo.inputs import placeholders
from ._options import Options
from ._problems import Problem, how_to_accept
from ._recording import watching
from ._records import Input
from ._rewrite.editor import ModelState
from ._rewrite.layout import Layout
from ._rewrite.rebuild import INPUT
from .errors import BackendError, CompatError, CompatWarning

# What the placeholders are, for each of Dynamo's graphs that a backend has been given as it was.
UNCHANGED_GRAPHS = weakref.WeakKeyDictionary[fx.GraphModule, list[Input]]()
_ATEN_LEVEL_IS_TORCHS = (
    "the backend uses torch's own AOTAutograd, whose ATen graphs are neither restored nor checked. "
    "Import it from compat.aot for that"
)


@dataclass(frozen=True)
class BackendCall:
    """A backend with all its arguments but the graph and the example inputs."""

    backend: Code
    # By position or keyword: the other arguments, and where those two go.
    other_arguments: Mapping[int | str, Any]
    graph_key: int | str
    examples_key: int | str
    options: Options
    # The messages that this wrapper has already warned with.
    warned: set[str]
    function: TracedFunction
    # The path of each weight of the graph, by its name there. Filled for `compat.aot` alone.
    weight_paths: dict[str, str] = field(default_factory=dict)

    def __call__(
        self, gm: fx.GraphModule, examples: Sequence[object], layout: Layout, state: ModelState
    ) -> Code:
        """Return the backend's code for a graph that has this layout and holds this state."""
        report = watching.announce(self.function, gm, layout, state)
        if layout.keeps_graph:
            UNCHANGED_GRAPHS[gm] = list(layout.inputs.values())
        named: Any = {**self.other_arguments, self.graph_key: gm, self.examples_key: examples}
        positional = [named.pop(key) for key in sorted(k for k in named if type(k) is int)]
        with contextlib.ExitStack() as stack:
            if not layout.keeps_graph:
                stack.enter_context(floats.hiding_constants(gm))
            if self.options.isolate:
                stack.enter_context(backends.outside_tracing())
            running = _Running(self)
            stack.callback(_running.reset, _running.set(running))
            code: Code = self.backend(*positional, **named)
        if report and backends.has_used_aot_autograd() and not running.is_lowered_by_compat:
            watching.add_note(report, _ATEN_LEVEL_IS_TORCHS)
        # As Dynamo does with its own graph, since these refer to the tensors of one call.
        for node in () if layout.keeps_graph else placeholders(gm.graph):
            node.meta.pop("grapharg", None)
        if not callable(code):
            raise BackendError(
                f"The backend returned {code!r} for {self.function.name}. It must return a "
                "callable, such as gm.forward."
            )
        return code

    def report(self, problem: Problem, cause: Exception | None = None) -> None:
        """Warn of a problem once, or raise CompatError for it under `strict=True`."""
        if problem.name in self.options.accept:
            return
        file, line, inside = self.function.file, self.function.line, ""
        if problem.code:
            file, line = problem.code.co_filename, problem.line
            inside = f"in {problem.code.co_name}, "
        message = f"{self.function.name} ({inside}{file}, line {line}): {problem.text}."
        message += f" {how_to_accept(problem.name)}"
        if self.options.strict and problem.is_strict:
            raise CompatError(message) from cause
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn_explicit(message, CompatWarning, file, line)


@dataclass
class _Running:
    """The call of a wrapped backend that is under way."""

    call: BackendCall
    is_lowered_by_compat: bool = False


_running = contextvars.ContextVar[_Running]("compat backend call")


def graph_inputs(gm: fx.GraphModule) -> list[Input]:
    """Return what each placeholder is, in a graph that Dynamo or a wrapper has made."""
    noted = [node.meta.get(INPUT) for node in placeholders(gm.graph)]
    if all(noted):
        return [item for item in noted if item]
    if len(UNCHANGED_GRAPHS.get(gm, ())) == len(noted):
        return list(UNCHANGED_GRAPHS[gm])
    return [graph_input.record for graph_input in analyse(gm).inputs]


class Lowered(NamedTuple):
    function: TracedFunction
    # What AOTAutograd will pass to the forward graph: the module's weights, and then its inputs.
    weights: list[Input]
    inputs: list[Input]


def describe_lowering(module: nn.Module, argument_count: int) -> Lowered:
    """Return where a module that `compat.aot` is about to lower has come from."""
    running = _running.get(None)
    paths = running.call.weight_paths if running else {}
    listings = module.named_parameters, module.named_buffers
    names = [name for listing in listings for name, _ in listing(remove_duplicate=False)]
    if not paths.keys() >= set(names):  # A further model has the first one's, and no frame.
        paths.update(weight_paths(module, names))
    if isinstance(module, fx.GraphModule):
        function, inputs = TracedFunction.guessed(module.graph), graph_inputs(module)
    else:
        function = TracedFunction(None, "?", 0, type(module).__name__)
        inputs = [Input("argument", f"args[{index}]") for index in range(argument_count)]
    if running:
        function, running.is_lowered_by_compat = running.call.function, True
    return Lowered(function, [Input("weight", paths[name]) for name in names], inputs)
