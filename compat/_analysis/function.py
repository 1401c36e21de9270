"""The function that a graph was traced from, for messages, recordings and pins."""

from __future__ import annotations

import functools
import gc
import re
import sys
import types
from dataclasses import dataclass

from torch import fx


@dataclass(frozen=True)
class TracedFunction:
    code: types.CodeType | None
    file: str
    line: int
    bare_name: str
    module: str = ""
    is_resumed: bool = False
    # The paths of the graph's tensors, by first use.
    first_use: tuple[str, ...] = ()

    @classmethod
    def guessed(cls, graph: fx.Graph) -> TracedFunction:
        """Return what the graph alone tells, for when Dynamo's frame cannot be read."""
        trace = next((node.stack_trace for node in graph.nodes if node.stack_trace), "")
        if place := re.search(r'File "(.*)", line (\d+), in (.*)', trace):
            return cls(None, place[1], int(place[2]), place[3])
        return cls(None, "?", 0, "<unknown>")

    @functools.cached_property
    def name(self) -> str:
        """Return the qualified name, which is the same on every release and Python."""
        name = getattr(self.code, "co_qualname", self.bare_name)
        if self.code and sys.version_info < (3, 11):  # Only the function has it there.
            functions = (
                referrer
                for referrer in gc.get_referrers(self.code)
                if type(referrer) is types.FunctionType
            )
            name = next((function.__qualname__ for function in functions), name)
        return f"{name} (resumed)" if self.is_resumed else name
