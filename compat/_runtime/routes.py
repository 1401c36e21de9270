"""The ways from a planned graph to the function that Dynamo calls.

A route outlives Dynamo's frame, and holds nothing of the user's model.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import fx

from .._base.code import Code
from .._base.function import TracedFunction
from .._base.problem import Problem
from .._base.reporter import Reporter
from .._dynamo import graphs, guards
from .._dynamo.examples import hint
from .._dynamo.frame import ahead_of_time_caller, is_read_again
from .._dynamo.release import RELEASE
from .._dynamo.stub.function import TraceSettings
from .._order.result import Analysis
from .._reports import watching
from .._rewrite.adapter import plain_adapter
from .._rewrite.editor import ModelState
from .._rewrite.layout import Layout
from .._rewrite.plan.plan import Plan
from .._rewrite.rebuild import Rebuilt, rebuild
from .._rewrite.restored_inputs import RestoredInputs
from ..errors import CompatError
from .backend_call import BackendCall, Compiled
from .cache import SpecialisationCache
from .model import UNKNOWN_WEIGHTS, Model, ModelFinder
from .trace import SharedTrace

Examples = Sequence[object]


@dataclass(frozen=True)
class EagerRoute:
    """Runs Dynamo's graph without the backend, because of this problem."""

    problem: Problem

    def compile(
        self,
        call: BackendCall,
        analysis: Analysis,
        plan: Plan,
        rebuilt: Rebuilt,
        examples: Examples,
        is_called_by_dynamo: bool,
    ) -> Code:
        code = self.compile_again(call, analysis.gm, examples)
        watching.announce_unseen(analysis.function, plan.problems, call.tally)
        call.reporter.report(analysis.function, plan.problems)
        return code

    def compile_again(self, call: BackendCall, gm: fx.GraphModule, examples: Examples) -> Code:
        forward = graphs.without_lazy_forward(gm.forward)
        return watching.without_backend(forward, call.tally, self.problem)


@dataclass(frozen=True)
class BackendRoute:
    """Gives the backend the graph that the layout describes."""

    function: TracedFunction
    layout: Layout
    follows_edits: bool
    restored: RestoredInputs | None
    # Makes a `SharedTrace` of Dynamo's graph and its examples. None if the cache is not used.
    share: Callable[[fx.GraphModule, Layout, Examples], SharedTrace] | None

    def compile(
        self,
        call: BackendCall,
        analysis: Analysis,
        plan: Plan,
        rebuilt: Rebuilt,
        examples: Examples,
        is_called_by_dynamo: bool,
    ) -> Code:
        """Return the function for Dynamo to call, while Dynamo still has the traced frame."""
        if self.restored:
            examples = [*examples, *self.restored.examples(analysis.restored, examples)]
        call = self._completed(call)
        trace = self._trace(analysis.gm, examples)
        model = Model(plan.state)
        if trace:
            model = trace.finder.traced_model(plan.state, analysis.locate)
        call.report(plan.problems)
        # A guard that the backend added for a size or an integer of this model's would end up in
        # Dynamo's trace, which then could serve no other. So the first call compiles it.
        has_integers = any(type(number) is int for number in plan.state.numbers.values())
        if trace and is_called_by_dynamo and (has_integers or self.layout.resized_weights):
            return self._finished(SpecialisationCache(trace, call).entry_point(), call)
        return self._call_backend(call, trace, model, rebuilt, examples)

    def compile_again(self, call: BackendCall, gm: fx.GraphModule, examples: Examples) -> Code:
        """Return the function for a graph that Dynamo passes once more, with a call's arguments."""
        if self.restored:
            examples = [*examples, *self.restored.values(examples)]
        trace = self._trace(gm, examples)
        model = trace.finder.model(examples) if trace else Model(ModelState())
        rebuilt = rebuild(gm, self.layout, model.state)
        return self._call_backend(self._completed(call), trace, model, rebuilt, examples)

    def _completed(self, call: BackendCall) -> BackendCall:
        return dataclasses.replace(call, function=self.function, follows_edits=self.follows_edits)

    def _trace(self, gm: fx.GraphModule, examples: Examples) -> SharedTrace | None:
        return self.share(gm, self.layout, examples) if self.share else None

    def _call_backend(
        self,
        call: BackendCall,
        trace: SharedTrace | None,
        model: Model,
        rebuilt: Rebuilt,
        examples: Examples,
    ) -> Code:
        layout = self.layout
        picked = examples if layout.keeps_arguments else layout.pick(examples)
        # The backend may edit the list that it is given.
        values = tuple(map(hint, trace.inputs.symbol_values(examples).values())) if trace else ()

        def written_tensors() -> list[object]:
            return trace.facts.written_tensors(model.state.weights, examples) if trace else []

        compiled = call(rebuilt, picked, layout, model.state, written_tensors)
        if trace and (layout.holds_model or compiled.has_baked_sizes):
            cache = SpecialisationCache(trace, call)
            cache.add_traced_model(model, rebuilt, compiled, values)
            return self._finished(cache.entry_point(), call)
        if _will_be_saved(compiled.code):
            return self._serializable(compiled)
        return self._finished(plain_adapter(compiled.code, compiled.positions, layout), call)

    def _serializable(self, compiled: Compiled) -> Code:
        """Return code that reorders as the adapter does, and that `aot_compile` can save."""
        from .._dynamo.saving import Reordered

        stand_ins = self.restored.stand_ins if self.restored else []
        order = list(compiled.positions)
        return Reordered(compiled.code, order, self.layout.result_positions, stand_ins)

    def _finished(self, code: Code, call: BackendCall) -> Code:
        return watching.counting(
            self.restored.added_to(code) if self.restored else code, call.tally
        )


Route = EagerRoute | BackendRoute


def choose_route(analysis: Analysis, plan: Plan, reporter: Reporter, may_share: bool) -> Route:
    """Return the route for a planned graph. Without `may_share`, it does not use the cache."""
    layout = plan.layout
    frame = analysis.guardable.frame if analysis.guardable else None
    barring = next(filter(reporter.bars_backend, plan.problems), None)
    is_shared_unchecked = layout.unguarded and not RELEASE.keeps_weights
    if is_shared_unchecked and (barring or not may_share):
        raise CompatError(UNKNOWN_WEIGHTS)
    if barring:
        return EagerRoute(barring)
    restored = share = None
    if analysis.restored and analysis.walked:
        restored = RestoredInputs(analysis.gm.graph, analysis.restored, analysis.walked.frame.code)
    may_vary = layout.holds_model or (layout.is_dynamic and not layout.keeps_graph)
    if frame and may_share and may_vary:
        finder = ModelFinder(layout, analysis.locate, frame.code, plan.state)
        share = functools.partial(
            SharedTrace,
            finder=finder,
            settings=TraceSettings(frame),
            history=guards.history_of(frame),
        )
    follows_edits = not layout.keeps_graph and is_read_again(analysis.gm)
    return BackendRoute(analysis.function, layout, follows_edits, restored, share)


def _will_be_saved(code: Code) -> bool:
    """Tell whether `aot_compile` is the caller, and could save this code by itself."""
    is_serializable = hasattr(code, "serialize") or hasattr(code, "serialize_compile_artifacts")
    return is_serializable and ahead_of_time_caller() is not None
