"""Tell on which lines a file is ready for a name to be absent."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from .sources import parse


class Fallback(NamedTuple):
    """The lines of a `try` or `suppress` block, and the names of the exceptions that end in it."""

    lines: range
    caught: frozenset[str]
    # The functions that the block defines. They run later, outside it.
    deferred: tuple[range, ...]

    def catches(self, line: int, error: type[Exception]) -> bool:
        is_inside = line in self.lines and not any(line in lines for lines in self.deferred)
        return is_inside and any(cls.__name__ in self.caught for cls in error.__mro__)


def fallbacks_in(tree: ast.Module) -> list[Fallback]:
    """Return the blocks after whose failure the file goes on."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.Try, ast.With)) and (caught := frozenset(_caught_by(node))):
            parts = (part for statement in node.body for part in ast.walk(statement))
            functions = [p for p in parts if isinstance(p, (ast.FunctionDef, ast.AsyncFunctionDef))]
            deferred = tuple(lines_of(function.body) for function in functions)
            found.append(Fallback(lines_of(node.body), caught, deferred))
    return found


def lines_of(block: Sequence[ast.stmt | ast.expr]) -> range:
    return range(block[0].lineno, (block[-1].end_lineno or block[-1].lineno) + 1)


def last_name(node: ast.AST) -> str:
    """Return the name that an expression such as `a.b.c` ends in, or ""."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _caught_by(node: ast.Try | ast.With) -> Iterator[str]:
    classes: list[ast.expr] = []
    if isinstance(node, ast.Try):
        handlers = (h for h in node.handlers if not isinstance(h.body[-1], ast.Raise))
        classes += [handler.type or ast.Name("BaseException") for handler in handlers]
    else:
        for item in node.items:
            call = item.context_expr
            if isinstance(call, ast.Call) and last_name(call.func) == "suppress":
                classes += call.args
    return (last_name(part) for expression in classes for part in ast.walk(expression))


def is_caught_by_a_caller(error: type[Exception], is_vendors: Callable[[str], bool]) -> bool:
    """Tell whether a running module of the vendor's would catch this error, and go on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        spec = frame.f_globals.get("__spec__")
        if spec is not None and is_vendors(spec.name):
            source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
            if any(block.catches(frame.f_lineno, error) for block in _fallbacks_of(source)):
                return True
        frame = frame.f_back
    return False


@functools.lru_cache(maxsize=32)
def _fallbacks_of(source: str) -> list[Fallback]:
    return fallbacks_in(parse(source, "<source>"))
