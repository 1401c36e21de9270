"""Handle Dynamo's call of a wrapped backend: analyse, plan, rewrite, compile and adapt."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from ._analysis.analyse import analyse
from ._analysis.function import TracedFunction
from ._analysis.result import Analysis
from ._backend_call import BackendCall
from ._base.code import Code
from ._cache.cache import SpecialisationCache
from ._cache.model import UNKNOWN_WEIGHTS, Model, ModelFinder
from ._cache.trace import SharedTrace
from ._dynamo import floats, graphs, guards, stub, tracing
from ._dynamo.examples import hint
from ._dynamo.frame import dynamos_backend, skip_frame
from ._dynamo.inputs import placeholders
from ._dynamo.release import RELEASE
from ._dynamo.saved_inputs import SavedInputs
from ._faults import as_problem, is_ours, is_restart
from ._options import Options
from ._passes.numbers import restart_if_worth_it
from ._plan.plan import Plan, lost_rewrite, make_plan, with_pinned_outputs
from ._problems import Problem, ProblemName
from ._records import Input
from ._reporter import Reporter
from ._reports import watching
from ._reports.describing import output_makers
from ._rewrite.adapter import plain_adapter
from ._rewrite.editor import ModelState
from ._rewrite.layout import Layout
from ._rewrite.rebuild import INPUT, Rebuilt, RewriteFailed, rebuild
from .errors import CompatError

_COMPILED_AUTOGRAD = Problem(
    "compiled-autograd",
    "compiled autograd fixes the order of its inputs, so its graph cannot be given torch 2.3's. "
    "Pass order='native' if the backend can take this torch's",
)
_REPEATED_OPERAND = Problem(
    "no-backend",
    "the function runs without the backend, because an autograd.Function gets one tensor twice, "
    "and this torch's graph would lose one of its two gradients. Pass x.view_as(x) for one of "
    "them, or use torch 2.13 or later",
)
_WRAPPED_COMPILER = Problem(
    "wrapped-compiler",
    "wrap was given one of AOTAutograd's graphs, in which it restores nothing. Wrap the backend, "
    "not its fw_compiler: wrap(compat.aot.aot_autograd(fw_compiler=...))",
)


class _Prepared(NamedTuple):
    """What is kept of a graph, which Dynamo may pass again when its frame is gone."""

    function: TracedFunction
    layout: Layout
    may_use_backend: bool = True
    # Both are None unless the graph may have to be compiled again: for other weights or sizes.
    finder: ModelFinder | None = None
    settings: stub.TraceSettings | None = None
    # None unless compat has had Dynamo fix a size or an integer, and so must count the calls.
    history: guards.GuardHistory | None = None


class Compiler:
    """Stands between Dynamo and one backend. `wrapt` calls it in the backend's place."""

    def __init__(self, backend: object, options: Options) -> None:
        self._options, self._reporter = options, Reporter(options, backend)
        self._prepared = weakref.WeakKeyDictionary[fx.GraphModule, _Prepared]()

    def __call__(
        self, backend: Code, instance: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        # An unbound method has its `self` or `cls` first, and a caller may use keywords.
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        graph_key = next((key for key in given if isinstance(given[key], fx.GraphModule)), None)
        is_positional = type(graph_key) is int and graph_key + 1 in given
        examples_key = (
            graph_key + 1 if graph_key is not None and is_positional else "example_inputs"
        )
        if graph_key is None or examples_key not in given:
            return backend(*args, **kwargs)
        gm, examples = given.pop(graph_key), given.pop(examples_key)
        function = TracedFunction.guessed(gm.graph)
        call = BackendCall(
            backend, given, graph_key, examples_key, self._options, self._reporter, function
        )
        return self._compile_or_fall_back(call, gm, examples)

    def _compile_or_fall_back(
        self, call: BackendCall, gm: fx.GraphModule, examples: Sequence[object]
    ) -> object:
        """Restore all that compat can: everything, or else the order, or else nothing."""
        try:
            return self._handle(call, gm, examples)
        except Exception as error:
            if not is_ours(error):
                raise
            fault = error
        self._prepared.pop(gm, None)
        try:
            options = dataclasses.replace(self._options, weights="inputs", floats="inputs")
            return self._compile(dataclasses.replace(call, options=options), gm, examples, fault)
        except Exception as error:
            if not is_ours(error):
                raise
        self._prepared.pop(gm, None)
        problem = _lost_order(fault, gm, self._options)
        call.report_unseen(problem)
        is_allowed = self._reporter.allows_backend([problem])
        return call.call_as_is(gm, examples) if is_allowed else gm.forward

    def _handle(self, call: BackendCall, gm: fx.GraphModule, examples: Sequence[object]) -> object:
        if not graphs.is_from_dynamo(gm):
            if tracing.has_used_aot_autograd():
                call.report([_WRAPPED_COMPILER])
            return call.call_as_is(gm, examples)
        if stub.is_stub_graph(gm):
            return stub.compile_stub(gm, examples)
        try:
            code = self._compile(call, gm, examples)
        except Exception as error:
            if not is_restart(error):
                floats.withdraw_requests()
            raise
        floats.withdraw_requests()
        return code

    def _compile(
        self,
        call: BackendCall,
        gm: fx.GraphModule,
        examples: Sequence[object],
        fault: Exception | None = None,
    ) -> Code:
        """Return the code for Dynamo to call. If `fault` is given, the weights stay inputs."""
        problems: Sequence[Problem]
        if gm in self._prepared:
            prepared = self._prepared[gm]
            model = prepared.finder.model(examples) if prepared.finder else Model(ModelState())
            rebuilt, problems = rebuild(gm, prepared.layout, model.state), ()
        else:
            prepared, rebuilt, model, problems = self._prepare(call, gm, examples, fault)
            self._prepared[gm] = prepared
        call, layout = dataclasses.replace(call, function=prepared.function), prepared.layout
        if not prepared.may_use_backend:
            code = graphs.without_lazy_forward(gm.forward)
            watching.announce_unseen(call.function, *problems)
            call.report(problems)
            return code
        inputs = SavedInputs(gm, examples) if prepared.finder else None
        picked = examples if layout.keeps_arguments else layout.pick(examples)
        is_called_by_dynamo = self._is_called_by_dynamo(gm)
        call.report(problems)
        compiled = call(rebuilt.gm, picked, layout, model.state)
        if is_called_by_dynamo:
            tracing.free_tensors(call.backend)
        needs_cache = layout.holds_model or compiled.has_baked_sizes or compiled.may_copy
        if needs_cache and prepared.finder and prepared.settings and inputs:
            takes_floats = tracing.has_used_aot_autograd()
            trace = SharedTrace(
                gm, layout, prepared.finder, prepared.settings, inputs, takes_floats
            )
            values = map(hint, inputs.symbol_values(examples).values())
            code = SpecialisationCache(trace, call).start(model, rebuilt, compiled, tuple(values))
        else:
            code = plain_adapter(compiled.code, layout)
        return prepared.history.counting(code) if prepared.history else code

    def _prepare(
        self,
        call: BackendCall,
        gm: fx.GraphModule,
        examples: Sequence[object],
        fault: Exception | None,
    ) -> tuple[_Prepared, Rebuilt, Model, tuple[Problem, ...]]:
        """Plan and build the backend's graph, and install its guards."""
        options, analysis = call.options, analyse(gm)
        walk = analysis.walked.walk if analysis.walked else None
        if RELEASE.drops_repeated_gradients and walk and walk.repeats_function_operand:
            self._reporter.report(analysis.function, [_REPEATED_OPERAND])
            skip_frame(_REPEATED_OPERAND.text)
        plan, rebuilt = Plan(_layout_as_given(gm)), Rebuilt(gm)
        if graphs.is_compiled_autograd(examples):
            keeps_order = RELEASE.is_reference or options.order == "native"
            plan = Plan(plan.layout, problems=() if keeps_order else (_COMPILED_AUTOGRAD,))
        elif analysis.walked or options.order != "2.3" or not _is_restored(gm):
            plan, rebuilt = self._rewrite(analysis, options)
        problems = plan.problems
        if fault:
            problems += (lost_rewrite("weights", fault, analysis, self._options),)
        prepared = _Prepared(
            analysis.function, plan.layout, self._reporter.allows_backend(problems)
        )
        model = Model(plan.state)
        frame = analysis.guardable.frame if analysis.guardable else None
        if frame is None or fault or not prepared.may_use_backend:
            if frame and graphs.unguarded_tensors(gm):
                raise CompatError(UNKNOWN_WEIGHTS)
            return prepared, rebuilt, model, problems
        has_model = plan.layout.holds_model or plan.layout.keeps_weights
        if has_model or (plan.layout.is_dynamic and not plan.layout.keeps_graph):
            finder = ModelFinder(plan.layout, analysis.locate, frame.code)
            prepared = prepared._replace(finder=finder, settings=stub.TraceSettings(frame))
            model = finder.traced_model(plan.state, analysis.locate)
        if plan.guards:
            guards.install(frame, plan.guards)
            if plan.guards.integers:
                prepared = prepared._replace(history=guards.history_of(frame))
        return prepared, rebuilt, model, problems

    def _rewrite(self, analysis: Analysis, options: Options) -> tuple[Plan, Rebuilt]:
        """Plan and build the graph. If a rewrite fails, plan again without it."""
        # Another backend in between might catch the exception that asks for the restart.
        if self._is_called_by_dynamo(analysis.gm):
            restart_if_worth_it(analysis, options)
        faults: dict[str, Problem] = {}
        while True:
            try:
                plan = make_plan(analysis, options, faults)
                rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
                if plan.pins:  # A pin names the outputs by the nodes of the finished graph.
                    derived = plan.layout.output_positions
                    plan = with_pinned_outputs(plan, output_makers(rebuilt.gm))
                    if plan.layout.output_positions != derived:
                        rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
            except RewriteFailed as failed:
                if failed.name in faults:
                    raise failed.error from None
                faults[failed.name] = lost_rewrite(failed.name, failed.error, analysis, options)
            else:
                problems = (*faults.values(), *plan.problems)
                return dataclasses.replace(plan, problems=problems), rebuilt

    def _is_called_by_dynamo(self, gm: fx.GraphModule) -> bool:
        """Tell whether Dynamo has called this wrapper itself, with no other backend in between."""
        return getattr(dynamos_backend(gm), "_compiler", None) is self


def _lost_order(fault: Exception, gm: fx.GraphModule, options: Options) -> Problem:
    """Return the problem for a graph in which compat could restore nothing."""
    nodes = list(gm.graph.nodes)
    input_count = sum(node.op == "placeholder" for node in nodes)
    has_one_order = input_count < 2 and len(nodes[-1].all_input_nodes) < 2
    is_native = options.order == "native" and options.weights == options.floats == "inputs"
    is_harmless = has_one_order or is_native or RELEASE.is_reference
    outcome = "Its inputs, outputs and layers stay as this torch gives them"
    name: ProblemName = "internal-fault" if is_harmless else "uncertain-order"
    return as_problem(fault, "restore torch 2.3's graph", outcome, name)


def _is_restored(gm: fx.GraphModule) -> bool:
    """Tell whether another wrapper has built this graph."""
    return all(INPUT in node.meta for node in placeholders(gm.graph))


def _layout_as_given(gm: fx.GraphModule) -> Layout:
    """Return the layout that changes nothing."""
    nodes = placeholders(gm.graph)
    inputs = {n.name: n.meta.get(INPUT) or Input("other", str(n.target)) for n in nodes}
    return Layout(inputs, tuple(inputs), "native")
