"""Handle Dynamo's call of a wrapped backend: restore everything, the order alone, or nothing."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from .._base.boundary import attempt, is_restart
from .._base.code import Code
from .._base.function import TracedFunction
from .._base.problem import Problem, Reason, as_problem, problem_for
from .._base.reporter import Reporter
from .._dynamo import floats, graphs, guards, tracing
from .._dynamo.frame import dynamos_backend, skip_frame
from .._dynamo.inputs import placeholders
from .._dynamo.release import RELEASE
from .._dynamo.stub import function as stub
from .._options import Options
from .._order.analyse import analyse
from .._order.result import Analysis
from .._records import Input
from .._reports import watching
from .._reports.describing import output_makers
from .._rewrite.layout import Layout
from .._rewrite.passes.numbers import restart_if_worth_it
from .._rewrite.plan.plan import Plan, lost_rewrite, make_plan, with_pinned_outputs
from .._rewrite.rebuild import INPUT, Rebuilt, RewriteFailed, rebuild
from .backend_call import BackendCall, Experience
from .known_backends import Vendor, vendor_of
from .marks import mark_with_own_weights
from .routes import Route, choose_route

_COMPILED_AUTOGRAD = Problem(
    Reason.COMPILED_AUTOGRAD,
    "compiled autograd fixes the order of its inputs, so its graph cannot be given torch 2.3's",
    "turn compiled autograd off",
)

_REPEATED_OPERAND = problem_for(Reason.REPEATED_OPERAND)
_WRAPPED_COMPILER = Problem(
    Reason.WRAPPED_COMPILER,
    "wrap was given one of AOTAutograd's graphs, in which it restores nothing",
    "wrap the backend, not its fw_compiler: wrap(compat.aot.aot_autograd(fw_compiler=...))",
)
Examples = Sequence[object]


class Compiler:
    """Stands between Dynamo and one backend. `wrapt` calls it in the backend's place."""

    def __init__(self, backend: object, options: Options) -> None:
        self._vendor = vendor = _vendor_or_none(backend)
        self._experience = Experience()
        # On torch 2.3 every vendor's backend works as it is, so the defaults change nothing there.
        isolate = vendor.isolate and not RELEASE.is_reference
        defaults = Options(isolate=isolate, reads_graph=vendor.reads_graph or None)
        self._options = options.over(defaults)
        self._reporter = Reporter(options.accept, options.strict, bool(self._options.reads_graph))
        # Dynamo may pass a graph again when its frame is gone.
        self._routes = weakref.WeakKeyDictionary[fx.GraphModule, Route]()

    def __call__(
        self, backend: Code, instance: object, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        # An unbound method has its `self` or `cls` first, and a caller may use keywords.
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        graph_key = next((key for key in given if isinstance(given[key], fx.GraphModule)), None)
        examples_key: int | str = "example_inputs"
        if type(graph_key) is int and graph_key + 1 in given:
            examples_key = graph_key + 1
        if graph_key is None or examples_key not in given:
            return backend(*args, **kwargs)
        gm = given.pop(graph_key)
        examples = given.pop(examples_key)
        call = BackendCall(
            backend=backend,
            other_arguments=given,
            graph_key=graph_key,
            examples_key=examples_key,
            options=self._options,
            vendor=self._vendor,
            reporter=self._reporter,
            experience=self._experience,
            function=TracedFunction.guessed(gm.graph),
            tally=watching.new_tally(),
        )
        if self._needs_bare_graph(given.get("options")):
            call.report_unseen(_bare_backend(self._vendor.bare_option))
            mark_with_own_weights(gm)
            return watching.counting(call.call_as_is(gm, examples), call.tally)

        def restore_less(fault: Exception) -> Code:
            self._routes.pop(gm, None)
            return attempt(
                lambda: self._restore_order(call, gm, examples, fault),
                lambda _: self._restore_nothing(call, gm, examples, fault),
            )

        return attempt(lambda: self._restore_everything(call, gm, examples), restore_less)

    def _needs_bare_graph(self, backends_options: object) -> bool:
        """Tell whether the vendor's backend has an option on with which 2.3's graph goes wrong."""
        if RELEASE.is_reference or not isinstance(backends_options, Mapping):
            return False
        value = backends_options.get(self._vendor.bare_option)
        return bool(value) and str(value).lower() not in ("false", "0")

    def _restore_everything(
        self, call: BackendCall, gm: fx.GraphModule, examples: Examples
    ) -> Code:
        if not graphs.is_from_dynamo(gm):
            if tracing.has_used_aot_autograd():
                call.report([_WRAPPED_COMPILER])
            return call.call_as_is(gm, examples)
        if stub.is_stub_graph(gm):
            return stub.compile_stub(gm, examples)
        if graphs.is_empty(gm.graph):  # torch 2.3 gave a backend no such graph (pytorch#160437).
            return gm.forward
        if gm in self._routes:
            return self._routes[gm].compile_again(call, gm, examples)
        try:
            code = self._compile_new_graph(call, gm, examples)
        except Exception as error:
            if not is_restart(error):
                floats.withdraw_requests()
            raise
        floats.withdraw_requests()
        return code

    def _compile_new_graph(self, call: BackendCall, gm: fx.GraphModule, examples: Examples) -> Code:
        analysis, is_autograd = self._analyse(gm, examples)
        is_called_by_dynamo = self._is_called_by_dynamo(gm)
        # Another backend in between might catch the exception that asks for the restart.
        if is_called_by_dynamo and not is_autograd:
            restart_if_worth_it(analysis, call.options)
        plan, rebuilt = _plan_and_build(analysis, call.options, is_autograd)
        route = self._routes[gm] = choose_route(analysis, plan, self._reporter, may_share=True)
        if plan.guards and analysis.guardable and self._reporter.allows_backend(plan.problems):
            guards.install(analysis.guardable.frame, plan.guards)
        code = route.compile(call, analysis, plan, rebuilt, examples, is_called_by_dynamo)
        if is_called_by_dynamo:
            tracing.free_tensors(call.backend)
        return code

    def _restore_order(
        self, call: BackendCall, gm: fx.GraphModule, examples: Examples, fault: Exception
    ) -> Code:
        """Leave the weights and floats as inputs, which needs neither guards nor the cache."""
        options = dataclasses.replace(call.options, weights="inputs", floats="inputs")
        analysis, is_autograd = self._analyse(gm, examples)
        plan, rebuilt = _plan_and_build(analysis, options, is_autograd)
        problem = lost_rewrite("weights", fault, analysis, call.options)
        plan = dataclasses.replace(plan, problems=(*plan.problems, problem))
        route = choose_route(analysis, plan, self._reporter, may_share=False)
        call = dataclasses.replace(call, options=options)
        return route.compile(call, analysis, plan, rebuilt, examples, is_called_by_dynamo=False)

    def _restore_nothing(
        self, call: BackendCall, gm: fx.GraphModule, examples: Examples, fault: Exception
    ) -> Code:
        """Pass Dynamo's own graph on if its order can do no harm, and else run that graph."""
        nodes = list(gm.graph.nodes)
        options = call.options
        input_count = sum(node.op == "placeholder" for node in nodes)
        has_one_order = input_count < 2 and len(nodes[-1].all_input_nodes) < 2
        is_native = options.order == "native" and options.weights == options.floats == "inputs"
        is_harmless = has_one_order or is_native or RELEASE.is_reference
        reason = Reason.INTERNAL_FAULT if is_harmless else Reason.UNCERTAIN_ORDER
        outcome = "Its inputs, outputs and layers stay as this torch gives them"
        problem = as_problem(fault, "restore torch 2.3's graph", outcome, reason)
        call.report_unseen(problem)
        if self._reporter.bars_backend(problem):
            return watching.without_backend(gm.forward, call.tally, problem)
        return watching.counting(call.call_as_is(gm, examples), call.tally)

    def _analyse(self, gm: fx.GraphModule, examples: Examples) -> tuple[Analysis, bool]:
        """Return the graph's analysis, and whether it is compiled autograd's."""
        is_autograd = graphs.is_compiled_autograd(examples)
        analysis = analyse(gm, self._options.order != "native" and not is_autograd)
        walk = analysis.walked.walk if analysis.walked else None
        if RELEASE.drops_repeated_gradients and walk and walk.repeats_function_operand:
            self._reporter.report(analysis.function, [_REPEATED_OPERAND])
            skip_frame(_REPEATED_OPERAND.text)
        return analysis, is_autograd

    def _is_called_by_dynamo(self, gm: fx.GraphModule) -> bool:
        """Tell whether Dynamo has called this wrapper itself, with no other backend in between."""
        return getattr(dynamos_backend(gm), "_compiler", None) is self


def _bare_backend(option: str) -> Problem:
    text = (
        f"the backend gets this torch's own graph, because with its option {option!r} it would "
        "run 2.3's graph with other inputs or weights"
    )
    remedy = f"to get 2.3's graph, turn {option!r} off. Otherwise pass accept=['bare-backend']"
    return Problem(Reason.BARE_BACKEND, text, remedy)


def _vendor_or_none(backend: object) -> Vendor:
    """Return what is known of the backend. If looking fails, it gets the careful defaults."""
    try:
        return vendor_of(backend)
    except Exception as error:
        problem = as_problem(error, "recognise the backend", "It gets the ordinary defaults")
        Reporter().report(TracedFunction(None, "?", 0, "wrap"), [problem])
        return Vendor()


def _plan_and_build(
    analysis: Analysis, options: Options, is_compiled_autograd: bool
) -> tuple[Plan, Rebuilt]:
    """Return the plan for a graph, and the graph that the backend gets for the traced model."""
    gm = analysis.gm
    if is_compiled_autograd:
        keeps_order = RELEASE.is_reference or options.order == "native"
        problems = () if keeps_order else (_COMPILED_AUTOGRAD,)
        return Plan(_layout_as_given(gm), problems=problems), Rebuilt(gm)
    if analysis.walked is None and options.order == "2.3" and _is_restored(gm):
        return Plan(_layout_as_given(gm)), Rebuilt(gm)
    faults: dict[str, Problem] = {}
    while True:
        try:
            plan, rebuilt = _build(analysis, make_plan(analysis, options, faults))
        except RewriteFailed as failed:  # Plan again without that rewrite.
            if failed.name in faults:
                raise failed.error from None
            faults[failed.name] = lost_rewrite(failed.name, failed.error, analysis, options)
        else:
            return dataclasses.replace(plan, problems=(*faults.values(), *plan.problems)), rebuilt


def _build(analysis: Analysis, plan: Plan) -> tuple[Plan, Rebuilt]:
    rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
    if plan.pins:  # A pin names the outputs by the nodes of the finished graph.
        derived = plan.layout.output_positions
        plan = with_pinned_outputs(plan, output_makers(rebuilt.gm))
        if plan.layout.output_positions != derived:
            rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
    return plan, rebuilt


def _is_restored(gm: fx.GraphModule) -> bool:
    """Tell whether another wrapper has built this graph."""
    return all(INPUT in node.meta for node in placeholders(gm.graph))


def _layout_as_given(gm: fx.GraphModule) -> Layout:
    """Return the layout that changes nothing."""
    nodes = placeholders(gm.graph)
    inputs = {n.name: n.meta.get(INPUT) or Input("other", str(n.target)) for n in nodes}
    return Layout(inputs, tuple(inputs), "native")
