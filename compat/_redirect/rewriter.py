"""Rewrite a module's imports and dotted reads of redirected names. Line numbers stay."""

from __future__ import annotations

import ast

from .names import ROWS, row_for

# An expression, so that the package's namespace gains no name.
_LOOKUP = "__import__('compat._redirect.lookup', fromlist=['*'])"
# A file can only use a name if it spells out the name's last two parts.
_SPELLINGS = {tuple(part.encode() for part in name.split(".")[-2:]) for name in ROWS}
_STARRED = {name.rpartition(".")[0].encode() + b" import *" for name in ROWS}


def may_use_names(source: bytes) -> bool:
    """Tell quickly whether a file could use a redirected name."""
    if b"torch" not in source:
        return False
    is_spelled = any(name in source and parent in source for parent, name in _SPELLINGS)
    return is_spelled or any(statement in source for statement in _STARRED)


def rewrite(tree: ast.Module, package: str) -> ast.Module:
    rewritten: ast.Module = _Rewriter(package, _imported_names(tree)).visit(tree)
    return rewritten


def _imported_names(tree: ast.Module) -> dict[str, set[str]]:
    """Return the dotted names to which the file's absolute imports bind each variable."""
    bound: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                bound.setdefault(alias.asname or name, set()).add(name)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            for alias in node.names:
                variable = alias.asname or alias.name
                bound.setdefault(variable, set()).add(f"{node.module}.{alias.name}")
    return bound


class _Rewriter(ast.NodeTransformer):
    def __init__(self, package: str, imported: dict[str, set[str]]) -> None:
        self._package, self._imported = package, imported
        # The exceptions that the `try` blocks around the present node catch, by name.
        self._caught: set[str] = set()

    def visit_Try(self, node: ast.Try) -> ast.AST:
        outer = self._caught
        types = [handler.type or ast.Name("Exception") for handler in node.handlers]
        names = {n.id for caught in types for n in ast.walk(caught) if isinstance(n, ast.Name)}
        self._caught = outer | names
        block = ast.Module(node.body, [])
        self.generic_visit(block)
        self._caught, node.body = outer, []
        self.generic_visit(node)
        node.body = block.body
        return node

    def _expected(self, *errors: str) -> str:
        """Return the exception that the package is ready for if a name is absent, or "None"."""
        caught = [error for error in errors if error in self._caught]
        return next(iter(caught), errors[0] if "Exception" in self._caught else "None")

    def _value(self, name: str) -> str:
        expected = self._expected("ImportError", "ModuleNotFoundError")
        return f"{_LOOKUP}.value_of({name!r}, {self._package!r}, {expected})"

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        statements = []
        for alias in node.names:
            row = row_for(alias.name)
            if row is None or row.target:
                statements.append(ast.unparse(ast.Import([alias])))
            elif alias.asname:
                statements.append(f"{alias.asname} = {self._value(alias.name)}")
            else:
                statements += [f"import {alias.name.partition('.')[0]}", self._value(alias.name)]
        return _parse_at(node, statements).body

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        module = node.module or ""
        if node.level or module.partition(".")[0] not in ("torch", "functorch"):
            return [node]
        statements = []
        for alias in node.names:
            statement = ast.unparse(ast.ImportFrom(module, [alias], 0))
            if alias.name == "*":
                replacing = f"{_LOOKUP}.replace_starred({module!r}, {self._package!r}, globals())"
                statement += f"\n{replacing}"
            elif row_for(name := f"{module}.{alias.name}"):
                statement = f"{alias.asname or alias.name} = {self._value(name)}"
            statements.append(statement)
        return _parse_at(node, statements).body

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        parts, root = [node.attr], node.value
        while isinstance(root, ast.Attribute):
            parts.insert(0, root.attr)
            root = root.value
        path = ".".join(parts)
        if isinstance(root, ast.Name) and isinstance(node.ctx, ast.Load):
            for root_name in sorted(self._imported.get(root.id, ())):
                if row_for(f"{root_name}.{path}"):
                    arguments = f"{root.id}, {root_name!r}, {path!r}, {self._package!r}"
                    call = f"{_LOOKUP}.read({arguments}, {self._expected('AttributeError')})"
                    (statement,) = _parse_at(node, [call]).body
                    assert isinstance(statement, ast.Expr)
                    return statement.value
        return self.generic_visit(node)


def _parse_at(original: ast.AST, statements: list[str]) -> ast.Module:
    """Parse new statements, and give all their nodes the position of the original one."""
    tree = ast.parse("\n".join(statements))
    for node in ast.walk(tree):
        ast.copy_location(node, original)
    return tree
