"""The one place that warns of a problem, raises for it, and decides whether the backend may run."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from ..errors import CompatError, CompatWarning
from .problem import Problem, Reason

if TYPE_CHECKING:  # It needs torch, which the import hook leaves to the program.
    from .function import TracedFunction


class Reporter:
    """Reports the problems of one wrapped backend, each once. It takes three options of `wrap`."""

    def __init__(
        self, accept: Collection[str] = (), strict: bool = False, reads_graph: bool = False
    ) -> None:
        self._accepted_names = accept
        self._is_strict = strict
        self._reads_graph = reads_graph
        self._warned: set[object] = set()

    def allows_backend(self, problems: Iterable[Problem]) -> bool:
        """Tell whether the backend may get a graph that has these problems."""
        return not any(map(self.bars_backend, problems))

    def bars_backend(self, problem: Problem) -> bool:
        """Tell whether a graph with this problem must run without the backend."""
        is_safe = self._reads_graph or problem.name in self._accepted_names
        return problem.may_bar_backend and not is_safe

    def report(self, function: TracedFunction, problems: Iterable[Problem]) -> None:
        """Warn of each problem that the user has not accepted, or raise under `strict=True`."""
        # One moved name can make several steps fail, and the worst outcome is the one to tell.
        for problem in sorted(problems, key=lambda problem: not self.bars_backend(problem)):
            if problem.name not in self._accepted_names:
                self._report(function, problem)

    def _report(self, function: TracedFunction, problem: Problem) -> None:
        file = function.file
        line = function.line
        inside = ""
        if problem.code:
            file = problem.code.co_filename
            line = problem.line
            inside = f"in {problem.code.co_name}, "
        message = f"{function.name} ({inside}{file}, line {line}): {self._sentences(problem)}"
        if self._is_strict and problem.reason is not Reason.COSTLY_CHECK:
            raise CompatError(message)
        subject = problem.fault or message
        is_barred = self.bars_backend(problem)
        if (subject, True) not in self._warned and (subject, is_barred) not in self._warned:
            self._warned.add((subject, is_barred))
            warnings.warn_explicit(message, CompatWarning, file, line)

    def _sentences(self, problem: Problem) -> str:
        """Return what happened and what to do, followed by the problem's name."""
        if self.bars_backend(problem):
            advice = (
                "The graph runs without the backend, which might bind by position: if it reads "
                f"its graph, pass reads_graph=True, and otherwise {problem.remedy}"
            )
        elif problem.may_bar_backend and not problem.fault:
            advice = f"If the backend can take that, pass accept=[{problem.name!r}]"
        else:
            advice = problem.remedy[:1].upper() + problem.remedy[1:]
        return f"{problem.text}. {advice}. [{problem.name}]"
