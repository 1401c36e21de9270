"""Call the user's backend on one graph, and warn of what it does not get."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from ._analysis.function import TracedFunction
from ._dynamo import backends, floats
from ._dynamo.backends import Code
from ._dynamo.inputs import placeholders
from ._options import Options
from ._problems import Problem
from ._recording import watching
from ._records import Input
from ._rewrite.editor import ModelState
from ._rewrite.layout import Layout
from .errors import BackendError, CompatError, CompatWarning

# What the placeholders are, for each of Dynamo's graphs that a backend has been given as it was.
UNCHANGED_GRAPHS = weakref.WeakKeyDictionary[fx.GraphModule, list[Input]]()


@dataclass(frozen=True)
class BackendCall:
    """A backend with all its arguments but the graph and the example inputs."""

    backend: Code
    # By position or keyword: the other arguments, and where those two go.
    other_arguments: Mapping[int | str, Any]
    graph_key: int | str
    examples_key: int | str
    options: Options
    # The messages that this wrapper has already warned with.
    warned: set[str]
    function: TracedFunction

    def __call__(
        self, gm: fx.GraphModule, examples: Sequence[object], layout: Layout, state: ModelState
    ) -> Code:
        """Return the backend's code for a graph that has this layout and holds this state."""
        watching.announce(self.function, gm, layout, state)
        if layout.keeps_graph:
            UNCHANGED_GRAPHS[gm] = list(layout.inputs.values())
        named: Any = {**self.other_arguments, self.graph_key: gm, self.examples_key: examples}
        positional = [named.pop(key) for key in sorted(k for k in named if type(k) is int)]
        with contextlib.ExitStack() as stack:
            if not layout.keeps_graph:
                stack.enter_context(floats.hiding_constants(gm))
            if self.options.isolate:
                stack.enter_context(backends.outside_tracing())
            code: Code = self.backend(*positional, **named)
        # As Dynamo does with its own graph, since these refer to the tensors of one call.
        for node in () if layout.keeps_graph else placeholders(gm.graph):
            node.meta.pop("grapharg", None)
        if not callable(code):
            raise BackendError(
                f"The backend returned {code!r} for {self.function.name}. It must return a "
                "callable, such as gm.forward."
            )
        return code

    def report(self, problem: Problem, cause: Exception | None = None) -> None:
        """Warn of a problem once, or raise CompatError for it under `strict=True`."""
        file, line, inside = self.function.file, self.function.line, ""
        if problem.code:
            file, line = problem.code.co_filename, problem.line
            inside = f"in {problem.code.co_name}, "
        message = f"{self.function.name} ({inside}{file}, line {line}): {problem.text}."
        if self.options.strict and problem.is_strict:
            raise CompatError(message) from cause
        if message not in self.warned:
            self.warned.add(message)
            warnings.warn_explicit(message, CompatWarning, file, line)
