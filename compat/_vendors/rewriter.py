"""Rewrite a module's uses of redirected names. Line numbers stay.

The new code reads each replacement as an attribute of one global, `__compat__`. Dynamo can trace
such a read, and a class pattern of `match` can hold one.
"""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple, TypeVar

from .fallbacks import last_name
from .names import DROPPED_KEYWORDS, ROOT, Rows, is_torchs, last_part, row_for
from .reading import Imports, imported_name

GLOBAL = "__compat__"
# The last part of each function whose calls `calls.adapted` may change.
ADAPTED_CALLS = frozenset(
    {
        *("compile", "optimize", "optimize_assert", "core_aten_decompositions"),
        *("register_backend", "register_debug_backend", "register_experimental_backend"),
    }
)
# By `import a.b`, by `from a import b`, by reading `a.b`, or as the module that `a` stands for.
How = Literal["import", "from", "read", "module"]
Node = TypeVar("Node", bound=ast.AST)


class RedirectedName(NamedTuple):
    """A name that a file uses, and how it gets it."""

    name: str
    how: How


def rewrite(tree: ast.Module, module: str, rows: Rows) -> bool:
    """Rewrite the tree in place, and return whether it has changed."""
    rewriter = _Rewriter(rows, Imports(tree))
    rewriter.visit_all(tree)
    if rewriter.is_changed:
        uses = {attribute: tuple(use) for use, attribute in rewriter.attributes.items()}
        lookup = f"__import__('{ROOT}._vendors.lookup', fromlist=['*'])"
        # A docstring and imports from `__future__` must stay first.
        position = next(i for i, node in enumerate(tree.body) if not _is_preamble(node))
        header = f"{GLOBAL} = {lookup}.replacements({module!r}, {uses!r})"
        tree.body.insert(position, _statement(header, tree.body[position]))
    return rewriter.is_changed


def _is_preamble(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or (isinstance(node, ast.ImportFrom) and node.module == "__future__")


class _Rewriter(ast.NodeTransformer):
    def __init__(self, rows: Rows, imports: Imports) -> None:
        self._rows = rows
        self._imports = imports
        self.attributes: dict[RedirectedName, str] = {}
        self.is_changed = False
        self._unvisited: list[ast.AST] = []

    def visit_all(self, tree: ast.Module) -> None:
        """Visit every node without recursion, which a long chain of `elif` would exhaust."""
        self._unvisited.append(tree)
        while self._unvisited:
            super().generic_visit(self._unvisited.pop())

    def generic_visit(self, node: ast.AST) -> ast.AST:
        """Leave the node's children for later."""
        self._unvisited.append(node)
        return node

    def _replacement(self, name: str, how: How) -> str:
        """Return the source of the expression that gives the name's replacement."""
        self.is_changed = True
        new = f"{last_part(name).strip('_')}_{len(self.attributes)}"
        return f"{GLOBAL}.{self.attributes.setdefault(RedirectedName(name, how), new)}"

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        lines = []
        for alias in node.names:
            if row_for(alias.name, self._rows) is None:
                lines.append(ast.unparse(ast.Import([alias])))
            elif alias.asname:
                lines.append(f"{alias.asname} = {self._replacement(alias.name, 'import')}")
            else:
                lines.append(f"import {alias.name.partition('.')[0]}")
                lines.append(self._replacement(alias.name, "import"))
        return [_statement(line, node) for line in lines]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.level or not is_torchs(node.module or ""):
            return [node]
        lines = []
        for alias in node.names:
            line = ast.unparse(ast.ImportFrom(node.module, [alias], 0))
            name = imported_name(node, alias)
            is_moved = row_for(name, self._rows) or node.module in self._rows
            if alias.name != "*" and is_moved:
                line = f"{alias.asname or alias.name} = {self._replacement(name, 'from')}"
            elif alias.name == "*" and any(
                row.rpartition(".")[0] == node.module for row in self._rows
            ):
                self.is_changed = True
                lines.append(line)
                line = f"{GLOBAL}.replace_starred({node.module!r}, globals())"
            lines.append(line)
        return [_statement(line, node) for line in lines]

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return self.generic_visit(node)
        for dotted in self._imports.readings_of(node):
            if row_for(dotted.name, self._rows):
                # Another variable of that name may hide the import.
                is_import = f"{dotted.variable} is {self._replacement(dotted.imported, 'module')}"
                new = self._replacement(dotted.name, "read")
                return _expression(f"{new} if {is_import} else {ast.unparse(node)}", node)
        return self.generic_visit(node)

    def visit_MatchClass(self, node: ast.MatchClass) -> ast.AST:
        node.cls = self._in_pattern(node.cls)
        node.patterns = list(map(self.visit, node.patterns))
        node.kwd_patterns = list(map(self.visit, node.kwd_patterns))
        return node

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        node.value = self._in_pattern(node.value)
        return node

    def visit_MatchMapping(self, node: ast.MatchMapping) -> ast.AST:
        node.keys = list(map(self._in_pattern, node.keys))
        node.patterns = list(map(self.visit, node.patterns))
        return node

    def _in_pattern(self, node: ast.expr) -> ast.expr:
        """Redirect a name in a pattern, where only dotted names may stand."""
        if not isinstance(node, ast.Attribute):
            return node
        for name in self._imports.names_of(node):
            if row_for(name, self._rows):
                return _expression(self._replacement(name, "read"), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        keywords = {keyword.arg for keyword in node.keywords}
        is_adapted = self._is_adapted(node.func)
        is_adapted |= last_name(node.func) == "compile" and "backend" in keywords  # A module's.
        rows = (self._rows.get(name) for name in self._imports.names_of(node.func))
        is_adapted |= bool(keywords) and any(row and row.always for row in rows)
        is_partial = last_name(node.func) == "partial" and any(map(self._is_adapted, node.args[:1]))
        constructs = last_name(node.func) == "__init__" or last_name(node.func)[:1].isupper()
        self.generic_visit(node)
        if constructs and not keywords.isdisjoint(DROPPED_KEYWORDS):
            node.func = self._adapted(node.func, "with_old_keywords")
        elif is_partial:
            node.args[0] = self._adapted(node.args[0])
        elif is_adapted:
            node.func = self._adapted(node.func)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.ClassDef) -> ast.AST:
        chosen = list(map(self._is_adapted, node.decorator_list))
        self.generic_visit(node)
        for position, decorator in enumerate(node.decorator_list):
            if chosen[position]:
                node.decorator_list[position] = self._adapted(decorator)
        return node

    visit_ClassDef = visit_FunctionDef

    def _is_adapted(self, callee: ast.expr) -> bool:
        names = set(map(last_part, self._imports.names_of(callee)))
        # Another of the package's modules may have imported it. These two names are too common.
        if last_name(callee) not in ("compile", "optimize"):
            names.add(last_name(callee))
        return not names.isdisjoint(ADAPTED_CALLS)

    def _adapted(self, callee: ast.expr, by: str = "adapted") -> ast.expr:
        self.is_changed = True
        adapter = _expression(f"{GLOBAL}.{by}", callee)
        return ast.copy_location(ast.Call(adapter, [callee], []), callee)


def _statement(source: str, original: ast.AST) -> ast.stmt:
    return _placed_at(ast.parse(source).body[0], original)


def _expression(source: str, original: ast.AST) -> ast.expr:
    return _placed_at(ast.parse(source, mode="eval").body, original)


def _placed_at(new: Node, original: ast.AST) -> Node:
    for node in ast.walk(new):
        ast.copy_location(node, original)
    return new
