"""Read which of torch's names a file uses. The import hook and `check` share this."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from .fallbacks import last_name
from .names import is_torchs, last_part

_SETS_BY_NAME = re.compile(r"setattr|patch(?<!dispatch)|^wrap_(function|object)|^vars$|^__dict__$")


class Dotted(NamedTuple):
    """An expression `variable.path`, where an import has bound the variable to `imported`."""

    variable: str
    imported: str
    path: tuple[str, ...]

    @property
    def name(self) -> str:
        return ".".join([self.imported, *self.path])


class Imports:
    """The names of torch's for which a file's variables may stand."""

    def __init__(self, tree: ast.Module) -> None:
        self._bound: dict[str, set[str]] = {}
        # The variables that an assignment such as `compile = torch.compile` makes.
        self._aliases: dict[str, set[str]] = {}
        assignments = []
        for node in statements_in(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                self._add_import(node)
            elif isinstance(node, ast.Assign):
                assignments.append(node)
        for node in assignments:
            for target in node.targets:
                if isinstance(target, ast.Name) and (names := self.names_of(node.value)):
                    self._aliases.setdefault(target.id, set()).update(names)

    def _add_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            variable = alias.asname or alias.name.partition(".")[0]
            name = imported_name(node, alias)
            if isinstance(node, ast.Import) and not alias.asname:
                name = variable
            if is_torchs(name) and variable != "*":
                self._bound.setdefault(variable, set()).add(name)

    def binds(self, variable: str) -> bool:
        return variable in self._bound or variable in self._aliases

    def readings_of(self, node: ast.AST) -> list[Dotted]:
        """Return each of torch's names for which an expression such as `a.b.c` may stand."""
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path.append(node.attr)
            node = node.value
        if not isinstance(node, ast.Name):
            return []
        names = {*self._bound.get(node.id, ()), *self._aliases.get(node.id, ())}
        return [Dotted(node.id, name, tuple(reversed(path))) for name in sorted(names)]

    def names_of(self, node: ast.AST) -> list[str]:
        return [dotted.name for dotted in self.readings_of(node)]


def imported_name(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    """Return the dotted name that a part of an import asks for. A relative one starts with dots."""
    if isinstance(node, ast.Import):
        return alias.name
    return "." * node.level + ".".join(filter(None, [node.module, alias.name]))


def statements_in(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements at any depth, in order. This is much faster than visiting every node."""
    waiting = [node]
    while waiting:
        statement = waiting.pop()
        if statement is not node:
            yield statement
        for field in ("cases", "finalbody", "orelse", "handlers", "body"):
            waiting += reversed(getattr(statement, field, ()))


def patched_names(tree: ast.Module) -> tuple[set[str], set[str]]:
    """Return the attributes that the file assigns, and the names that it may set by their text.

    The latter are all names in quotes, if the file calls something like `setattr` or `mock.patch`.
    """
    assigned = set()
    quoted = set()
    sets_by_name = False
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if last_name(node.value) not in ("self", "cls"):
                assigned.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            quoted.add(last_part(node.value))
        elif isinstance(node, ast.Call) and last_name(node.func) in ("multiple", "update"):
            quoted.update(keyword.arg or "" for keyword in node.keywords)
        sets_by_name |= _SETS_BY_NAME.search(last_name(node)) is not None
    return assigned, quoted if sets_by_name else set()
