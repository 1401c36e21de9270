"""The one place that warns of a problem, raises for it, and decides whether the backend may run."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from ._analysis.function import TracedFunction
from ._base import static
from ._options import Options
from ._problems import Problem
from .errors import CompatError, CompatWarning

_TORCHS_BACKENDS = ("torch._dynamo.backends.", "torch._inductor.", "torch._functorch.")


class Reporter:
    """Reports the problems of one wrapped backend, each once."""

    def __init__(self, options: Options, backend: object = None) -> None:
        self._options, self._reads_graph = options, reads_its_graph(backend)
        self._warned: set[object] = set()

    def allows_backend(self, problems: Iterable[Problem]) -> bool:
        """Tell whether the backend may get a graph that has these problems."""
        return not any(map(self._bars_backend, problems))

    def _bars_backend(self, problem: Problem) -> bool:
        is_safe = self._reads_graph or problem.name in self._options.accept
        return problem.changes_positions and not is_safe

    def report(self, function: TracedFunction, problems: Iterable[Problem]) -> None:
        """Warn of each problem that the user has not accepted, or raise under `strict=True`."""
        # One moved name can make several steps fail, and the worst outcome is the one to tell.
        for problem in sorted(problems, key=lambda problem: not self._bars_backend(problem)):
            if problem.name not in self._options.accept:
                self._report(function, problem)

    def _report(self, function: TracedFunction, problem: Problem) -> None:
        file, line, inside = function.file, function.line, ""
        if problem.code:
            file, line = problem.code.co_filename, problem.line
            inside = f"in {problem.code.co_name}, "
        message = f"{function.name} ({inside}{file}, line {line}): {problem.text}. "
        accept = f"wrap(..., accept=[{problem.name!r}])"
        if self._bars_backend(problem):
            message += (
                f"The graph runs without the backend, which might bind by position. "
                f"[{problem.name}] Only if the backend reads its graph, let it run with {accept}."
            )
        else:
            message += f"[{problem.name}] To let this pass, use {accept}."
        if self._options.strict:
            raise CompatError(message)
        subject = problem.fault or message
        if {(subject, True), (subject, self._bars_backend(problem))}.isdisjoint(self._warned):
            self._warned.add((subject, self._bars_backend(problem)))
            warnings.warn_explicit(message, CompatWarning, file, line)


def reads_its_graph(backend: object) -> bool:
    """Tell whether the backend is one of torch's own, which never bind inputs by position."""
    keywords = static.instance_dict(backend).get("kwargs")
    if isinstance(keywords, dict) and "fw_compiler" in keywords:  # A result of `aot_autograd`.
        compilers = keywords["fw_compiler"], keywords.get("inference_compiler")
        return all(map(reads_its_graph, filter(None, compilers)))
    is_inductor = static.class_attribute(type(backend), "compiler_name") == "inductor"
    return is_inductor or static.module_name(backend).startswith(_TORCHS_BACKENDS)
