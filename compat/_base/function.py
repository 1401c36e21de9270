"""The function that a graph was traced from, for messages, recordings and pins."""

from __future__ import annotations

import dis
import functools
import gc
import itertools
import linecache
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
            # The collector does not list a function that was made before `gc.freeze()`.
            function = next(functions, None)
            name = function.__qualname__ if function else _name_in_source(self.code)
        return f"{name} (resumed)" if self.is_resumed else name


def _name_in_source(code: types.CodeType) -> str:
    """Return the qualified name that Python 3.10 gives this code, or else its bare name.

    The code around a function loads that name right after the function's own code.
    """
    try:
        source = "".join(linecache.getlines(code.co_filename))
        pending = [compile(source, code.co_filename, "exec", dont_inherit=True)]
    except SyntaxError:  # The file has been edited since.
        return code.co_name
    for outer in pending:
        constants = [i.argval for i in dis.get_instructions(outer) if i.opname == "LOAD_CONST"]
        for inner, name in itertools.pairwise(constants):
            if isinstance(inner, types.CodeType):
                if (inner.co_name, inner.co_firstlineno) == (code.co_name, code.co_firstlineno):
                    return str(name)
                pending.append(inner)
    return code.co_name
