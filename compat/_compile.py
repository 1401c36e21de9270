"""One backend call: analyse, plan, rewrite, compile and adapt."""

from __future__ import annotations

import contextlib
import logging
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch import fx

from ._analysis.analyse import analyse
from ._analysis.function import TracedFunction
from ._analysis.result import Analysis
from ._dispatch import Compiled, Dispatcher, holdings_in_caller
from ._dynamo import backends, context, graphs, guards
from ._dynamo.backends import Code
from ._dynamo.inputs import placeholders
from ._dynamo.release import RELEASE
from ._dynamo.sources import Locator
from ._options import Options
from ._plan.numbers import steady_floats
from ._plan.plan import Plan, plan
from ._plan.problems import Problem, our_fault
from ._recording import watching
from ._records import Input
from ._rewrite.adapter import plain_adapter
from ._rewrite.draft import Holdings, Topic
from ._rewrite.hooks import LaterHooks
from ._rewrite.layout import Layout
from ._rewrite.rebuild import INPUT, RewriteFailed, rebuild
from .errors import BackendError, CompatError, CompatWarning

logger = logging.getLogger("compat")
# What the placeholders are, for each of Dynamo's graphs that a backend has been given as it was.
UNCHANGED: weakref.WeakKeyDictionary[fx.GraphModule, list[Input]] = weakref.WeakKeyDictionary()

_COMPILED_AUTOGRAD = (
    "compiled autograd fixes the order of its inputs, so its graph is passed on as it is. Pass "
    "order='native' for it to accept that"
)
_NOT_COMPILED = "the backend raised {!r} for these weights or floats, so they run without it"
_HOOKED = (
    "this model has a hook on a layer, which the one that was traced had not, so it runs without "
    "the backend. Set torch._dynamo.config.skip_nnmodule_hook_guards = False to have it traced"
)
# The rewrites that 1.0.0 had, whose failure has always raised under `strict=True`.
_STRICT_TOPICS = ("numbers", "identities", "layers", "weights", "metadata")


@dataclass(frozen=True)
class _Prepared:
    """What is kept of a graph. It holds nothing of the model that was traced."""

    function: TracedFunction
    layout: Layout
    # The code that Dynamo has traced, if that is known.
    code: CodeType | None


class Compiler:
    """Stands between Dynamo and one backend. `wrapt` calls it in the backend's place."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._warned: set[str] = set()
        # Dynamo may pass a graph again when its frame is gone, to specialise it.
        self._prepared: weakref.WeakKeyDictionary[fx.GraphModule, _Prepared]
        self._prepared = weakref.WeakKeyDictionary()

    def __call__(self, backend: Code, instance: object, args: Any, kwargs: Any) -> object:
        # An unbound method has its `self` or `cls` first, and a caller may use keywords.
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        at = next((key for key, value in given.items() if graphs.is_from_dynamo(value)), None)
        inputs_at = at + 1 if type(at) is int and at + 1 in given else "example_inputs"
        if at is None or inputs_at not in given:
            return backend(*args, **kwargs)
        gm, example_inputs, count = given.pop(at), given.pop(inputs_at), len(args)

        def call(graph: fx.GraphModule, examples: Sequence[object]) -> object:
            full: dict[Any, Any] = given | {at: graph, inputs_at: examples}
            positional = [full.pop(position) for position in range(count)]
            with backends.outside_tracing() if self.options.isolate else contextlib.nullcontext():
                return backend(*positional, **full)

        with guards.withdrawing_requests():
            return self._compile(backend, call, gm, example_inputs)

    def _compile(
        self, backend: Code, call: Callable[..., object], gm: fx.GraphModule, examples: list[object]
    ) -> Code:
        if prepared := self._prepared.get(gm):
            held, locate = holdings_in_caller(prepared.layout, prepared.code, examples)
            rebuilt = rebuild(gm, prepared.layout, held)
        else:
            prepared, rebuilt, held, locate = self._prepare(gm, examples)
            self._prepared[gm] = prepared
        function, layout = prepared.function, prepared.layout
        if not (layout.weights or layout.floats):
            compiled = _run_backend(call, function, gm, rebuilt, layout, held, examples)
            context.release_tensors(backend, gm)
            return plain_adapter(compiled, layout)

        saved = context.SavedContext(gm, examples)

        def compile_again(layout: Layout, held: Holdings, args: Sequence[object]) -> Compiled:
            def work(examples: list[object]) -> Compiled:
                rebuilt = rebuild(gm, layout, held)
                hooks = LaterHooks(rebuilt)
                if any(hooks.stores):  # A backend that traces them would run them only once.
                    report(Problem(_HOOKED, is_strict=False))
                    context.drop_arguments(rebuilt)
                    return Compiled(rebuilt, hooks)
                code = _run_backend(call, function, gm, rebuilt, layout, held, examples)
                return Compiled(code, hooks)

            try:
                return saved.run(gm, args, work)
            except Exception as error:
                if failure := context.failure(backend, error):
                    raise failure from error
                report(Problem(_NOT_COMPILED.format(error), is_strict=False))
            untouched = rebuild(gm, layout, held)
            return Compiled(untouched, LaterHooks(untouched))

        def report(problem: Problem) -> None:
            try:
                self._report(function, problem)
            except CompatError as error:  # Where Dynamo compiles, it wraps the error.
                raise context.failure(backend, error) or error from None

        hooks = LaterHooks(rebuilt)
        compiled = _run_backend(call, function, gm, rebuilt, layout, held, examples)
        context.release_tensors(backend, gm)
        dispatcher = Dispatcher(layout, prepared.code, compile_again, gm, report)
        return dispatcher.start(Compiled(compiled, hooks), held, locate)

    def _prepare(
        self, gm: fx.GraphModule, examples: list[object]
    ) -> tuple[_Prepared, fx.GraphModule, Holdings, Locator]:
        function, analysis = TracedFunction.guessed(gm.graph), None
        keeps_order = RELEASE.is_reference or self.options.order == "native"
        try:
            analysis = analyse(gm)
            function = analysis.function
            if graphs.is_compiled_autograd(examples):
                problems = () if keeps_order else (Problem(_COMPILED_AUTOGRAD),)
                made, rebuilt = Plan(_as_given(gm), problems=problems), gm
            elif analysis.frame is None and self.options.order == "2.3" and _is_ours(gm):
                made, rebuilt = Plan(_as_given(gm)), gm
            else:
                made, rebuilt = self._rewrite(analysis)
        except context.RESTART:
            raise
        except Exception as error:
            logger.debug("%s cannot be restored", function.name, exc_info=True)
            self._report(function, our_fault("torch 2.3's graph", error), error)
            made = Plan(_as_given(gm, by_first_use=not keeps_order))
            rebuilt = rebuild(gm, made.layout, made.held)
        for problem in made.problems:
            self._report(function, problem)
        frame = analysis.frame if analysis else None
        if frame and made.guards:
            guards.install(frame, made.guards)
        prepared = _Prepared(function, made.layout, frame.code if frame else None)
        return prepared, rebuilt, made.held, analysis.locate if analysis else Locator({}, {})

    def _rewrite(self, analysis: Analysis) -> tuple[Plan, fx.GraphModule]:
        """A rewrite that fails is left out, and the plan is made again without it."""
        if analysis.frame and (floats := steady_floats(analysis, self.options)):
            guards.restart_with_constants(analysis.frame, [(f.record.path, f.node) for f in floats])
        faults: dict[Topic, Problem] = {}
        while True:
            try:
                made = plan(analysis, self.options, faults)
                rebuilt = rebuild(analysis.gm, made.layout, made.held)
            except RewriteFailed as failed:
                if failed.topic in faults:
                    raise
                logger.debug("%s cannot be restored", failed.topic, exc_info=True)
                is_strict = failed.topic in _STRICT_TOPICS
                faults[failed.topic] = our_fault(f"the {failed.topic}", failed.__cause__, is_strict)
            else:
                problems = (*faults.values(), *made.problems)
                return Plan(made.layout, made.held, made.guards, problems), rebuilt

    def _report(
        self, function: TracedFunction, problem: Problem, cause: Exception | None = None
    ) -> None:
        file, line, inner = function.file, function.line, ""
        if problem.code:
            file, line, inner = (
                problem.code.co_filename,
                problem.line,
                f"in {problem.code.co_name}, ",
            )
        message = f"{function.name} ({inner}{file}, line {line}): {problem.text}."
        if self.options.strict and problem.is_strict:
            raise CompatError(message) from cause
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn_explicit(message, CompatWarning, file, line)


def _run_backend(
    call: Callable[..., object],
    function: TracedFunction,
    gm: fx.GraphModule,
    rebuilt: fx.GraphModule,
    layout: Layout,
    held: Holdings,
    examples: list[object],
) -> Code:
    watching.announce(function, rebuilt, layout, held)
    if rebuilt is gm:
        UNCHANGED[gm] = list(layout.inputs.values())
    compiled = call(rebuilt, examples if layout.keeps_arguments else layout.pick(examples))
    if rebuilt is not gm:
        context.drop_arguments(rebuilt)
    if not callable(compiled):
        raise BackendError(
            f"The backend returned {compiled!r} for {function.name}. It must return a callable, "
            "such as gm.forward."
        )
    return compiled


def _is_ours(gm: fx.GraphModule) -> bool:
    """Another wrapper has made this graph, for a further model."""
    return all(INPUT in node.meta for node in placeholders(gm.graph))


def _as_given(gm: fx.GraphModule, by_first_use: bool = False) -> Layout:
    """A layout that needs nothing of torch but `torch.fx`."""
    nodes = placeholders(gm.graph)
    inputs = {n.name: n.meta.get(INPUT) or Input("other", str(n.target)) for n in nodes}
    if by_first_use:
        return Layout(inputs, tuple(n.name for n in graphs.by_first_use(gm.graph)), "fallback")
    return Layout(inputs, tuple(inputs), "native")
