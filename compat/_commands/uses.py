"""Find each use of torch in a file, and tell whether the file is ready for it to fail."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from .._vendors.fallbacks import Fallback, fallbacks_in, last_name
from .._vendors.names import is_torchs
from .._vendors.reading import Imports, imported_name, statements_in

_LEAVES = (ast.Constant, ast.Load, ast.Store)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# In a condition, such a name shows that the code asks what this torch has.
_ASKS = re.compile(r"^(hasattr|getattr|find_spec|signature|TYPE_CHECKING)$|version|torch_?\d", re.I)


class Use(NamedTuple):
    name: str
    line: int
    # What Python raises here if torch lacks the name.
    error: type[Exception]
    # The keywords with which it is called.
    keywords: tuple[str, ...] = ()
    # The name that an import has bound, if this use starts from one.
    imported: str = ""


def uses_in(tree: ast.Module) -> Iterator[Use]:
    """Yield each import and each dotted read of a name in torch."""
    imports = Imports(tree)
    is_deferred = any(
        isinstance(node, ast.ImportFrom) and imported_name(node, alias) == "__future__.annotations"
        for node in tree.body
        for alias in getattr(node, "names", ())
    )
    waiting: list[tuple[ast.AST, frozenset[str]]] = [(tree, frozenset())]
    while waiting:
        node, hidden = waiting.pop()
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            yield from _imported_by(node)
            continue
        if isinstance(node, _FUNCTIONS):
            hidden |= {name for name in _variables_of(node) if imports.binds(name)}
        children = [c for c in ast.iter_child_nodes(node) if type(c) not in _LEAVES]
        if is_deferred:
            annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
            children = [child for child in children if child not in annotations]
        read = node.func if isinstance(node, ast.Call) else node
        if isinstance(read, (ast.Attribute, ast.Name)) and isinstance(read.ctx, ast.Load):
            keywords = tuple(k.arg for k in getattr(node, "keywords", ()) if k.arg)
            for dotted in imports.readings_of(read):
                children = [] if read is node else [c for c in children if c is not read]
                if dotted.variable not in hidden:
                    yield Use(dotted.name, read.lineno, AttributeError, keywords, dotted.imported)
        waiting += [(child, hidden) for child in children]


def _imported_by(node: ast.Import | ast.ImportFrom) -> Iterator[Use]:
    for alias in node.names:
        if is_torchs(name := imported_name(node, alias).removesuffix(".*")):
            error = ModuleNotFoundError if isinstance(node, ast.Import) else ImportError
            yield Use(name, alias.lineno, error)


def _variables_of(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    """Return the function's parameters and variables, which hide an import of their name."""
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    statements = () if isinstance(function, ast.Lambda) else list(statements_in(function))
    imported = set()
    for statement in statements:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            imported |= {alias.asname or alias.name for alias in statement.names}
        targets = [*getattr(statement, "targets", ()), getattr(statement, "target", None)]
        for target in filter(None, targets):
            parts = ast.walk(target)
            names |= {p.id for p in parts if isinstance(p, ast.Name) and type(p.ctx) is ast.Store}
    return names - imported


def assigned_in(tree: ast.Module) -> Iterator[str]:
    """Yield the names that the file itself adds to torch, as a device's package does."""
    imports = Imports(tree)
    for statement in statements_in(tree):
        for target in getattr(statement, "targets", ()):
            if isinstance(target, ast.Attribute):
                yield from imports.names_of(target)


class Guards:
    """The lines of a file that run only if torch has what they use, or whose failure is caught."""

    def __init__(self, tree: ast.Module) -> None:
        self._tree = tree

    def cover(self, line: int, error: type[Exception]) -> bool:
        is_caught = any(block.catches(line, error) for block in self._fallbacks)
        return is_caught or any(line in lines for lines in self._conditional)

    @functools.cached_property
    def _fallbacks(self) -> list[Fallback]:
        return fallbacks_in(self._tree)

    @functools.cached_property
    def _conditional(self) -> list[range]:
        found = []
        for parent in ast.walk(self._tree):
            for node in ast.iter_child_nodes(parent):
                if not isinstance(node, (ast.If, ast.IfExp, ast.BoolOp)):
                    continue
                if self._asks(node.values[0] if isinstance(node, ast.BoolOp) else node.test):
                    leaves = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Return)
                    last = getattr(parent if leaves else node, "end_lineno", node.lineno)
                    found.append(range(node.lineno, last + 1))
        return found

    def _asks(self, condition: ast.AST) -> bool:
        names = map(last_name, ast.walk(condition))
        return any(_ASKS.search(name) or name in self._flags for name in names)

    @functools.cached_property
    def _flags(self) -> set[str]:
        """Return the variables that hold the answer to such a question, or a `try` block's luck."""
        flags = set()
        for node in statements_in(self._tree):
            if isinstance(node, ast.Assign):
                asks = any(_ASKS.search(last_name(part)) for part in ast.walk(node.value))
                is_luck = isinstance(node.value, ast.Constant) and any(
                    node.lineno in block.lines for block in self._fallbacks
                )
                if asks or is_luck:
                    flags |= set(map(last_name, node.targets)) - {""}
        return flags
