"""Handle Dynamo's call of a wrapped backend: analyse, plan, rewrite, compile and adapt."""

from __future__ import annotations

import dataclasses
import logging
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from ._analysis.analyse import analyse
from ._analysis.function import TracedFunction
from ._analysis.result import Analysis
from ._backend_call import BackendCall
from ._cache.cache import SharedTrace, SpecialisationCache
from ._cache.model import Model, ModelFinder
from ._dynamo import backends, floats, graphs, guards, stub
from ._dynamo.backends import Code
from ._dynamo.frame import dynamos_backend
from ._dynamo.inputs import placeholders
from ._dynamo.release import RELEASE
from ._dynamo.saved_inputs import SavedInputs
from ._options import Options
from ._passes.numbers import restart_if_worth_it
from ._plan.plan import Plan, make_plan, with_pinned_outputs
from ._problems import Problem, how_to_accept, our_fault
from ._recording.describing import output_makers
from ._records import Input
from ._rewrite.adapter import plain_adapter
from ._rewrite.editor import ModelState
from ._rewrite.layout import Layout
from ._rewrite.rebuild import INPUT, Rebuilt, RewriteFailed, rebuild
from .errors import CompatWarning

logger = logging.getLogger("compat")

_COMPILED_AUTOGRAD = Problem(
    "compiled-autograd",
    "compiled autograd fixes the order of its inputs, so its graph is passed on as it is. Pass "
    "order='native' for it to accept that",
)
# The rewrites that 1.0.0 had, whose failure has always raised under `strict=True`.
_STRICT_REWRITES = ("numbers", "identities", "layers", "weights", "metadata")


class _Prepared(NamedTuple):
    """What is kept of a graph, which Dynamo may pass again when its frame is gone."""

    function: TracedFunction
    layout: Layout
    # Both are None unless the backend's graph holds weights, layers or floats.
    finder: ModelFinder | None = None
    settings: stub.TraceSettings | None = None


class Compiler:
    """Stands between Dynamo and one backend. `wrapt` calls it in the backend's place."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._warned: set[str] = set()
        self._prepared = weakref.WeakKeyDictionary[fx.GraphModule, _Prepared]()

    def __call__(self, backend: Code, instance: object, args: Any, kwargs: Any) -> object:
        # An unbound method has its `self` or `cls` first, and a caller may use keywords.
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        graph_key = next((key for key in given if graphs.is_from_dynamo(given[key])), None)
        is_positional = type(graph_key) is int and graph_key + 1 in given
        examples_key = (
            graph_key + 1 if graph_key is not None and is_positional else "example_inputs"
        )
        if graph_key is None and backends.has_used_aot_autograd():
            self._warn_of_wrapped_compiler(backend)
        if graph_key is None or examples_key not in given:
            return backend(*args, **kwargs)
        gm, examples = given.pop(graph_key), given.pop(examples_key)
        if stub.is_stub_graph(gm):
            return stub.compile_stub(gm, examples)
        function = TracedFunction.guessed(gm.graph)
        call = BackendCall(
            backend, given, graph_key, examples_key, self._options, self._warned, function
        )
        with floats.withdrawing_requests():
            return self._compile(call, gm, examples)

    def _warn_of_wrapped_compiler(self, compiler: Code) -> None:
        name = getattr(compiler, "__name__", compiler)
        message = (
            f"wrap({name}) was given one of AOTAutograd's graphs, in which it restores nothing. "
            "Wrap the backend, not its fw_compiler: "
            f"wrap(compat.aot.aot_autograd(fw_compiler=...)). {how_to_accept('wrapped-compiler')}"
        )
        if message not in self._warned and "wrapped-compiler" not in self._options.accept:
            self._warned.add(message)
            warnings.warn(message, CompatWarning, stacklevel=2)

    def _compile(self, call: BackendCall, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        if gm in self._prepared:
            finder = self._prepared[gm].finder
            model = finder.model(examples) if finder else Model(ModelState())
            rebuilt = rebuild(gm, self._prepared[gm].layout, model.state)
        else:
            self._prepared[gm], rebuilt, model = self._prepare(call, gm, examples)
        function, layout, finder, settings = self._prepared[gm]
        call = dataclasses.replace(call, function=function)
        inputs = SavedInputs(gm, examples) if finder else None
        picked = examples if layout.keeps_arguments else layout.pick(examples)
        code = call(rebuilt.gm, picked, layout, model.state)
        if self._is_called_by_dynamo(gm):
            backends.release_tensors(call.backend)
        if not (finder and settings and inputs):
            return plain_adapter(code, layout)
        trace = SharedTrace(gm, layout, finder, settings, inputs, backends.has_used_aot_autograd())
        return SpecialisationCache(trace, call).start(model, rebuilt, code)

    def _prepare(
        self, call: BackendCall, gm: fx.GraphModule, examples: Sequence[object]
    ) -> tuple[_Prepared, Rebuilt, Model]:
        """Plan and build the backend's graph, report its problems, and install its guards."""
        keeps_order = RELEASE.is_reference or self._options.order == "native"
        try:
            analysis = analyse(gm)
            call = dataclasses.replace(call, function=analysis.function)
            plan, rebuilt = Plan(_layout_as_given(gm)), Rebuilt(gm)
            if graphs.is_compiled_autograd(examples):
                plan = Plan(plan.layout, problems=() if keeps_order else (_COMPILED_AUTOGRAD,))
            elif analysis.walked or self._options.order != "2.3" or not _is_restored(gm):
                plan, rebuilt = self._rewrite(analysis)
            prepared, model = _Prepared(call.function, plan.layout), Model(plan.state)
            frame = analysis.walked.frame if analysis.walked else None
            if frame and plan.layout.holds_model:
                finder = ModelFinder(plan.layout, analysis.locate, frame.code)
                settings = stub.TraceSettings(frame)
                prepared = prepared._replace(finder=finder, settings=settings)
                model = finder.traced_model(plan.state, analysis.locate)
        except floats.RESTART:
            raise
        except Exception as error:
            logger.debug("%s cannot be restored", call.function.name, exc_info=True)
            call.report(our_fault("torch 2.3's graph", error), error)
            layout = _layout_as_given(gm, by_first_use=not keeps_order)
            rebuilt = rebuild(gm, layout, ModelState())
            return _Prepared(call.function, layout), rebuilt, Model(ModelState())
        for problem in plan.problems:
            call.report(problem)
        if frame and plan.guards:
            guards.install(frame, plan.guards)
        return prepared, rebuilt, model

    def _rewrite(self, analysis: Analysis) -> tuple[Plan, Rebuilt]:
        """Plan and build the graph. If a rewrite fails, plan again without it."""
        # Another backend in between might catch the exception that asks for the restart.
        if self._is_called_by_dynamo(analysis.gm):
            restart_if_worth_it(analysis, self._options)
        faults: dict[str, Problem] = {}
        while True:
            try:
                plan = make_plan(analysis, self._options, faults)
                rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
                if plan.pins:  # A pin names the outputs by the nodes of the finished graph.
                    derived = plan.layout.output_positions
                    plan = with_pinned_outputs(plan, output_makers(rebuilt.gm))
                    if plan.layout.output_positions != derived:
                        rebuilt = rebuild(analysis.gm, plan.layout, plan.state)
            except RewriteFailed as failed:
                if failed.name in faults:
                    raise
                logger.debug("%s cannot be restored", failed.name, exc_info=True)
                is_strict = failed.name in _STRICT_REWRITES
                faults[failed.name] = our_fault(f"the {failed.name}", failed.__cause__, is_strict)
            else:
                problems = (*faults.values(), *plan.problems)
                return dataclasses.replace(plan, problems=problems), rebuilt

    def _is_called_by_dynamo(self, gm: fx.GraphModule) -> bool:
        """Tell whether Dynamo has called this wrapper itself, with no other backend in between."""
        return getattr(dynamos_backend(gm), "_compiler", None) is self


def _is_restored(gm: fx.GraphModule) -> bool:
    """Tell whether another wrapper has built this graph."""
    return all(INPUT in node.meta for node in placeholders(gm.graph))


def _layout_as_given(gm: fx.GraphModule, by_first_use: bool = False) -> Layout:
    """Return a layout that at most reorders the inputs, and needs nothing of Dynamo."""
    nodes = placeholders(gm.graph)
    inputs = {n.name: n.meta.get(INPUT) or Input("other", str(n.target)) for n in nodes}
    if by_first_use:
        return Layout(inputs, tuple(n.name for n in graphs.by_first_use(gm.graph)), "fallback")
    return Layout(inputs, tuple(inputs), "native")
