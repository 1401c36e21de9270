"""Call the user's backend on one graph, and find out what it has made of that."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from .._base.boundary import call_outside, is_restart
from .._base.code import Code
from .._base.function import TracedFunction
from .._base.problem import Problem, Reason
from .._base.reporter import Reporter
from .._dynamo import floats, tracing
from .._dynamo.baking import SizeWatch
from .._dynamo.execution.fakes import any_fake
from .._dynamo.graphs import InputWatch, forget_arguments, forget_random_id
from .._dynamo.release import RELEASE
from .._options import Options
from .._records import Input
from .._reports import counts, watching
from .._reports.counts import Tally
from .._rewrite.editor import ModelState
from .._rewrite.layout import Layout
from .._rewrite.rebuild import Rebuilt
from ..errors import BackendError
from .known_backends import Vendor
from .marks import Marks, put_mark
from .weights.backup import Backup
from .weights.checked import Unproven
from .weights.cost import ComparingCost
from .weights.digest import Snapshot
from .weights.held import HeldWeights
from .weights.store import install_stores, keeping_intact

# The `Input` records of each graph that was passed to a backend unchanged.
UNCHANGED_GRAPHS = weakref.WeakKeyDictionary[fx.GraphModule, list[Input]]()
_ATEN_LEVEL_IS_TORCHS = (
    "the backend uses torch's own AOTAutograd, whose ATen graphs are neither restored nor checked. "
    "Import it from compat.aot for that"
)
# The most weights that a message names.
_MAX_NAMED = 5


class Compiled(NamedTuple):
    """What a backend has returned for a graph."""

    code: Code
    # Where among Dynamo's arguments each of the code's is.
    positions: Sequence[int]
    # None if the code is known to read the model's tensors at each call, or nobody asks.
    unproven: Unproven | None = None
    # The graph has dynamic sizes, and the code is right only for those of the example inputs.
    has_baked_sizes: bool = False
    uses_aot_autograd: bool = False
    # The code is the graph module, just as the backend got it.
    is_unedited: bool = False


@dataclass
class Experience:
    """What one wrapper remembers of all its backend's graphs."""

    marks: Marks = field(default_factory=Marks)
    cost: ComparingCost = field(default_factory=ComparingCost)
    # The backend has lowered its latest graph with AOTAutograd.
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
    vendor: Vendor
    reporter: Reporter
    experience: Experience
    function: TracedFunction
    # None outside `watch`.
    tally: Tally | None = None
    # The bare backend would have got the graph whose placeholders Dynamo reads again afterwards.
    follows_edits: bool = False
    # The path of each weight of the graph, by its name there. Filled for `compat.aot` alone.
    weight_paths: dict[str, str] = field(default_factory=dict)

    def __call__(
        self,
        rebuilt: Rebuilt,
        examples: Sequence[object],
        layout: Layout,
        state: ModelState,
        written_tensors: Callable[[], Sequence[object]] = tuple,
    ) -> Compiled:
        """Compile a graph that has this layout and holds this state.

        `written_tensors` gives what the graph changes in place. That is put back afterwards, since
        the backend may run the graph.
        """
        gm = rebuilt.gm
        forget_random_id(gm)
        report = watching.announce(self.function, gm, layout, state, self.tally)
        if layout.keeps_graph:
            UNCHANGED_GRAPHS[gm] = list(layout.inputs.values())
        sizes = SizeWatch() if layout.is_dynamic and tracing.is_compiling() else None
        inputs = InputWatch(gm.graph)
        running = Running(self, tracing.current_context() if self.options.isolate else None)

        def call_backend() -> Code:
            with contextlib.ExitStack() as stack:
                stack.enter_context(keeping_intact(gm, rebuilt.tensors.values()))
                written = () if self.vendor.is_torchs_own else written_tensors()
                if written and not any_fake(written):
                    stack.callback(Backup(written).restore)
                if not layout.keeps_graph:
                    stack.enter_context(floats.hiding_constants(gm))
                if self.options.isolate:
                    stack.enter_context(tracing.using_context(None))
                stack.callback(RUNNING.reset, RUNNING.set(running))
                return self.call_as_is(gm, examples)

        held = HeldWeights(gm, rebuilt.tensors) if layout.holds_model else None
        unproven = None
        if held and held.weights:
            code, unproven = self._call_with_weights(call_backend, rebuilt, held, layout)
        elif RELEASE.is_reference or self.vendor.is_torchs_own:
            code = call_backend()
        else:
            code = self._call_with_mark(call_backend, gm, Snapshot({}))
        uses_aot_autograd = tracing.has_used_aot_autograd()
        if report and uses_aot_autograd and not running.is_lowered_by_compat:
            watching.add_note(report, _ATEN_LEVEL_IS_TORCHS)
        positions = layout.positions
        if not layout.keeps_graph:  # Dynamo sees to its own graph.
            if self.follows_edits:
                positions = [positions[index] for index in inputs.remaining()]
            forget_arguments(gm.graph)
        is_the_graph = getattr(code, "__self__", code) is gm
        return Compiled(
            code,
            positions,
            unproven,
            has_baked_sizes=sizes is not None and not is_the_graph and sizes.were_baked_in(),
            uses_aot_autograd=uses_aot_autograd,
            is_unedited=held is not None and held.is_unedited(code),
        )

    def _call_with_weights(
        self, call_backend: Callable[[], Code], rebuilt: Rebuilt, held: HeldWeights, layout: Layout
    ) -> tuple[Code, Unproven | None]:
        """Call the backend on a graph that holds weights. Return the code, and what it may copy."""
        stores = install_stores(rebuilt.gm, [layer for _, layer in rebuilt.layer_copies])
        before = None
        if self.vendor.is_torchs_own:
            code = call_backend()
        else:
            before = Snapshot(held.weights)
            code = self._call_with_mark(call_backend, rebuilt.gm, before)
        names = held.unproven_in(code)
        if not names or not self.options.watch_weights:
            return code, None
        # A backend that has scaled a weight in place would do it again if it were called again.
        after = Snapshot({name: w for name, w in held.weights.items() if name in names})
        if before and (changed := after.differences_from(before)):
            self.report([_changed_while_compiling(changed, layout)])
        return code, Unproven(after, held.used_several_times(), stores)

    def _call_with_mark(
        self, call_backend: Callable[[], Code], gm: fx.GraphModule, snapshot: Snapshot
    ) -> Code:
        """Call the backend so that no cache by the graph's text gives it another model's code."""
        experience = self.experience
        needs_mark = experience.marks.note_graph(gm, snapshot)
        if needs_mark and experience.uses_aot_autograd:
            # AOTAutograd's own cache holds no weights, and a mark would make it miss.
            code = call_backend()
            if tracing.has_used_aot_autograd():
                return code
        if needs_mark:
            put_mark(gm, experience.marks.mark_for(gm, snapshot.weights))
        code = call_backend()
        experience.uses_aot_autograd = tracing.has_used_aot_autograd()
        return code

    def call_as_is(self, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        """Call the backend, and nothing that depends on torch's private state."""
        given = {**self.other_arguments, self.graph_key: gm, self.examples_key: examples}
        positional = [given[key] for key in sorted(key for key in given if isinstance(key, int))]
        named = {key: value for key, value in given.items() if isinstance(key, str)}
        counts.count_compilation(self.tally)
        try:
            code: Code = call_outside(self.backend, *positional, **named)
        except Exception as error:
            if not is_restart(error):  # Under `suppress_errors`, nothing else would tell of it.
                watching.announce_refusal(self.function, error, self.tally)
            raise
        if not callable(code):
            raise BackendError(
                f"The backend returned {code!r} for {self.function.name}. It must return a "
                "callable, such as gm.forward."
            )
        return code

    def report(self, problems: Iterable[Problem]) -> None:
        """Warn of these problems, or raise under `strict=True`."""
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


def _changed_while_compiling(names: Iterable[str], layout: Layout) -> Problem:
    paths = sorted(layout.inputs[name].path if name in layout.inputs else name for name in names)
    listed = ", ".join(paths[:_MAX_NAMED])
    if len(paths) > _MAX_NAMED:
        listed += f" and {len(paths) - _MAX_NAMED} more"
    text = f"{listed} changed while the backend was compiling, and its code may have the old values"
    remedy = (
        "if another thread has done that, call torch.compiler.reset(). If the backend does it on "
        "purpose, pass accept=['changing-weights']"
    )
    return Problem(Reason.CHANGING_WEIGHTS, text, remedy)
