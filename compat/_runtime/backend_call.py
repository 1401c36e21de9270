"""Call the user's backend on one graph, and find out what it has made of that."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import fx, nn

from .._base.boundary import call_outside
from .._base.code import Code
from .._base.function import TracedFunction
from .._base.problem import Problem
from .._base.reporter import Reporter
from .._dynamo import floats, tracing
from .._dynamo.baking import SizeWatch
from .._dynamo.graphs import InputWatch, forget_arguments, forget_random_id
from .._dynamo.layer_copies import tensors_of
from .._options import Options
from .._records import Input
from .._reports import watching
from .._reports.report import Tally
from .._rewrite.editor import ModelState
from .._rewrite.layout import Layout
from .._rewrite.rebuild import Rebuilt
from ..errors import BackendError
from .weights.fetches import FetchWatch
from .weights.store import memory_of

# The `Input` records of each graph that was passed to a backend unchanged.
UNCHANGED_GRAPHS = weakref.WeakKeyDictionary[fx.GraphModule, list[Input]]()
_ATEN_LEVEL_IS_TORCHS = (
    "the backend uses torch's own AOTAutograd, whose ATen graphs are neither restored nor checked. "
    "Import it from compat.aot for that"
)


class Compiled(NamedTuple):
    """What a backend has returned for a graph."""

    code: Code
    # Where among Dynamo's arguments each of the code's is.
    positions: Sequence[int]
    # None if the code is known to read the model's tensors at each call, or nobody asks.
    watch: FetchWatch | None = None
    # The graph has dynamic sizes, and the code is right only for those of the example inputs.
    has_baked_sizes: bool = False
    uses_aot_autograd: bool = False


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
    # None outside `watch`.
    tally: Tally | None = None
    # The bare backend would have got the graph whose placeholders Dynamo reads again afterwards.
    follows_edits: bool = False
    # The path of each weight of the graph, by its name there. Filled for `compat.aot` alone.
    weight_paths: dict[str, str] = field(default_factory=dict)

    def __call__(
        self, rebuilt: Rebuilt, examples: Sequence[object], layout: Layout, state: ModelState
    ) -> Compiled:
        """Compile a graph that has this layout and holds this state."""
        gm = rebuilt.gm
        forget_random_id(gm)
        report = watching.announce(self.function, gm, layout, state, self.tally)
        if layout.keeps_graph:
            UNCHANGED_GRAPHS[gm] = list(layout.inputs.values())
        held = _HeldTensors.of(gm) if rebuilt.tensors else None
        watched = rebuilt.tensors.keys() if self.options.watch_weights else layout.per_call
        watch = FetchWatch(rebuilt, watched) if rebuilt.tensors else None
        sizes = SizeWatch() if layout.is_dynamic and tracing.is_compiling() else None
        inputs = InputWatch(gm.graph)
        running = Running(self, tracing.current_context() if self.options.isolate else None)
        with contextlib.ExitStack() as stack:
            stack.enter_context(_keeping_intact(rebuilt))
            if not layout.keeps_graph:
                stack.enter_context(floats.hiding_constants(gm))
            if self.options.isolate:
                stack.enter_context(tracing.using_context(None))
            stack.callback(RUNNING.reset, RUNNING.set(running))
            code = self.call_as_is(gm, examples)
        uses_aot_autograd = tracing.has_used_aot_autograd()
        if report and uses_aot_autograd and not running.is_lowered_by_compat:
            watching.add_note(report, _ATEN_LEVEL_IS_TORCHS)
        positions = layout.positions
        if not layout.keeps_graph:  # Dynamo sees to its own graph.
            if self.follows_edits:
                positions = [positions[index] for index in inputs.remaining()]
            forget_arguments(gm.graph)
        if watch and (not watch.names or (held and held.are_passed_by_aot_autograd())):
            watch.end()
            watch = None
        elif watch:
            watch.follow(code)
        is_the_graph = getattr(code, "__self__", code) is gm
        has_baked_sizes = sizes is not None and not is_the_graph and sizes.were_baked_in()
        return Compiled(code, positions, watch, has_baked_sizes, uses_aot_autograd)

    def call_as_is(self, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        """Call the backend, and nothing that depends on torch's private state."""
        given = {**self.other_arguments, self.graph_key: gm, self.examples_key: examples}
        positional = [given[key] for key in sorted(key for key in given if isinstance(key, int))]
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        if self.tally:
            self.tally.add_compilation()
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
        watching.announce_unseen(self.function, [problem], self.tally)
        self.report([problem])


@dataclass
class Running:
    """The call of a wrapped backend that is under way."""

    call: BackendCall
    # Dynamo's tracing context, if `isolate=True` hides it from the backend.
    hidden_context: object
    is_lowered_by_compat: bool = False


RUNNING = contextvars.ContextVar[Running]("compat backend call")


class _HeldTensors(NamedTuple):
    """The tensors of a graph module, before a backend gets it."""

    everything: list[torch.Tensor]
    # The parameters and the buffers.
    registered: list[torch.Tensor]

    @classmethod
    def of(cls, gm: fx.GraphModule) -> _HeldTensors:
        return cls([tensor for _, tensor in tensors_of(gm)], [*gm.parameters(), *gm.buffers()])

    def are_passed_by_aot_autograd(self) -> bool:
        """Tell whether AOTAutograd's code reads these very tensors at each call."""
        passed = set(map(id, tracing.tensors_passed_by_aot_autograd()))
        registered, everything = set(map(id, self.registered)), set(map(id, self.everything))
        return bool(passed) and registered <= passed <= everything


@contextlib.contextmanager
def _keeping_intact(rebuilt: Rebuilt) -> Iterator[None]:
    """Undo a backend's `weight.data = ...` and `requires_grad_`. Its graph keeps the new data."""
    weights = [weight for weight in rebuilt.tensors.values() if isinstance(weight, nn.Parameter)]
    saved = [(weight, weight.data, weight.requires_grad) for weight in weights]
    try:
        yield
    finally:
        for weight, data, requires_grad in saved:
            if memory_of(weight) != memory_of(data):
                _replace(rebuilt.gm, weight, nn.Parameter(weight.data, weight.requires_grad))
                weight.data = data
            if weight.requires_grad != requires_grad:
                weight.requires_grad_(requires_grad)


def _replace(gm: nn.Module, old: nn.Parameter, new: nn.Parameter) -> None:
    for name, tensor in tensors_of(gm):
        if tensor is old:
            holder, _, attribute = name.rpartition(".")
            setattr(gm.get_submodule(holder), attribute, new)
