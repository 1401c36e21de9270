"""One backend call: plan, rebuild, compile and enclose."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch import fx

from . import _observe
from ._dynamo import backends, graphs
from ._dynamo.describe import placeholders
from ._dynamo.fakes import any_fake
from ._dynamo.release import RELEASE
from ._graph.closure import enclose, rehearse
from ._graph.layout import Layout
from ._graph.rebuild import rebuild
from ._options import Options
from ._planning.plan import Planner, Problem
from ._planning.subject import Subject
from ._planning.survey import Survey
from ._records import Input
from .errors import BackendError, CompatError, CompatWarning

_COMPILED_AUTOGRAD = (
    "compiled autograd fixes the order of its inputs, so its graph is passed on as it is. Pass "
    "order='native' for it to accept that"
)
_UNEXPECTED = (
    "this torch does not work as compat expects ({!r}). Weights and floats are passed on as they "
    "are, and inputs follow their first use. Upgrade dynamo-compat"
)
_UNGUARDED = (
    "this call has other weights or floats than the compiled code, and no guard noticed, so it "
    "runs without the backend. Turn off guard filters and caching_precompile, or pass "
    "weights='inputs' and floats='inputs'"
)


class Compiler:
    """Stands between Dynamo and one backend. `wrapt` calls it in the backend's place."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._warned: set[str] = set()
        # Dynamo may pass a graph again when its frame is gone, to specialise it.
        self._layouts: Any = weakref.WeakKeyDictionary()

    def __call__(self, backend: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        # An unbound method has its `self` or `cls` first, and a caller may use keywords.
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        at = next((key for key, value in given.items() if graphs.is_from_dynamo(value)), None)
        inputs_at = at + 1 if type(at) is int and at + 1 in given else "example_inputs"
        if at is None or inputs_at not in given:
            return backend(*args, **kwargs)
        gm, example_inputs = given[at], given[inputs_at]
        rebuilt, layout, subject = self._prepare(gm, example_inputs)
        given[at] = rebuilt
        if layout.order != list(layout.inputs):
            given[inputs_at] = layout.pick(example_inputs)
        args = [given.pop(position) for position in range(len(args))]
        with backends.outside_tracing() if self.options.isolate else contextlib.nullcontext():
            compiled = backend(*args, **given)
        if not callable(compiled):
            raise BackendError(
                f"The backend returned {compiled!r} for {subject.name}. It must return a callable, "
                "such as gm.forward."
            )
        return enclose(compiled, layout, self._otherwise(gm, compiled, layout, subject))

    def _prepare(
        self, gm: fx.GraphModule, example_inputs: list[Any]
    ) -> tuple[fx.GraphModule, Layout, Subject]:
        if gm in self._layouts:
            layout, subject = self._layouts[gm]
            return rebuild(gm, layout), layout, subject
        subject = Subject.guessed(gm.graph)
        keeps_order = RELEASE.is_reference or self.options.order == "native"
        try:
            survey = Survey(gm)
            subject = survey.subject
            if graphs.is_compiled_autograd(example_inputs):
                layout = _unchanged(gm)
                problems = [] if keeps_order else [Problem(_COMPILED_AUTOGRAD)]
            else:
                planner = Planner(gm, survey, self.options)
                layout, problems = planner.plan(), planner.problems
            rebuilt = rebuild(gm, layout)
        except Exception as error:
            self._report(subject, Problem(_UNEXPECTED.format(error)), error)
            layout, problems = _unchanged(gm) if keeps_order else _by_first_use(gm), []
            rebuilt = rebuild(gm, layout)
        for problem in problems:
            self._report(subject, problem)
        _observe.announce(subject, rebuilt, layout)
        self._layouts[gm] = layout, subject
        return rebuilt, layout, subject

    def _report(self, subject: Subject, problem: Problem, cause: Exception | None = None) -> None:
        file, line = (problem.code.co_filename, problem.line) if problem.code else subject.place[:2]
        inner = f"in {problem.code.co_name}, " if problem.code else ""
        message = f"{subject.name} ({inner}{file}, line {line}): {problem.text}."
        if self.options.strict:
            raise CompatError(message) from cause
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn_explicit(message, CompatWarning, file, line)

    def _otherwise(
        self, gm: fx.GraphModule, compiled: Any, layout: Layout, subject: Subject
    ) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            # DDP makes the first call, with fake tensors, and AOTAutograd counts on getting it.
            if any_fake(args) and backends.is_compiling():
                return compiled(*layout.pick(args))
            if backends.is_verifying():
                return rehearse(compiled, layout, args)
            self._report(subject, Problem(_UNGUARDED))
            return gm(*args)

        return run


def _unchanged(gm: fx.GraphModule) -> Layout:
    inputs = {node.name: Input("other", str(node.target)) for node in placeholders(gm.graph)}
    return Layout(inputs, list(inputs), "native")


def _by_first_use(gm: fx.GraphModule) -> Layout:
    """A layout that needs nothing of torch but `torch.fx`."""
    inputs = _unchanged(gm).inputs
    used = (operand.name for node in gm.graph.nodes for operand in node.all_input_nodes)
    order = dict.fromkeys([*(name for name in used if name in inputs), *inputs])
    return Layout(inputs, list(order), "fallback")
