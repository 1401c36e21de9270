"""Find each use of torch in a file, and tell whether the file is ready for it to fail."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from .._vendors.fallbacks import fallbacks_in, last_name, lines_of
from .._vendors.names import is_torchs, last_part
from .._vendors.reading import Imports, imported_name, statements_in

_LEAVES = (ast.Constant, ast.Load, ast.Store)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_TAKE_A_BACKEND_FIRST = ("optimize", "optimize_assert", "lookup_backend")


class Use(NamedTuple):
    name: str
    line: int
    # What Python raises here if torch lacks the name.
    error: type[Exception]
    # The keywords with which it is called.
    keywords: tuple[str, ...] = ()
    # The name that an import has bound, if this use starts from one.
    imported: str = ""
    # The import hook sees neither a name in a string nor an assignment.
    can_be_redirected: bool = True
    # It is the name in `getattr`, which also has a default.
    has_default: bool = False


def uses_in(tree: ast.Module) -> Iterator[Use]:
    """Yield each import and each dotted read of a name in torch, and each change of a setting."""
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
        if isinstance(node, ast.Call):
            yield from _named_in_strings(node, imports)
        read = node.func if isinstance(node, ast.Call) else node
        if isinstance(read, (ast.Attribute, ast.Name)) and isinstance(read.ctx, ast.Load):
            keywords = tuple(k.arg for k in getattr(node, "keywords", ()) if k.arg)
            for dotted in imports.readings_of(read):
                children = [] if read is node else [c for c in children if c is not read]
                if dotted.variable not in hidden:
                    yield Use(dotted.name, read.lineno, AttributeError, keywords, dotted.imported)
        elif isinstance(read, ast.Attribute):
            for name in filter(_is_setting, imports.names_of(read)):
                yield Use(name, read.lineno, AttributeError, can_be_redirected=False)
        waiting += [(child, hidden) for child in children]


def _imported_by(node: ast.Import | ast.ImportFrom) -> Iterator[Use]:
    for alias in node.names:
        if is_torchs(name := imported_name(node, alias).removesuffix(".*")):
            error = ModuleNotFoundError if isinstance(node, ast.Import) else ImportError
            yield Use(name, alias.lineno, error)


def _named_in_strings(call: ast.Call, imports: Imports) -> Iterator[Use]:
    """Yield the names that a call of `getattr`, `import_module` or `config.patch` asks for."""
    function = last_name(call.func)
    texts = [_text_of(argument) for argument in call.args]
    names = []
    if function in ("getattr", "setattr") and len(texts) > 1 and texts[1]:
        names = [f"{owner}.{texts[1]}" for owner in imports.names_of(call.args[0])]
        names = [name for name in names if function == "getattr" or _is_setting(name)]
    elif function == "import_module" and texts and is_torchs(texts[0]):
        yield Use(texts[0], call.lineno, ModuleNotFoundError, can_be_redirected=False)
    elif function == "patch":
        keys = [*texts[:1], *(keyword.arg for keyword in call.keywords)]
        if call.args and isinstance(call.args[0], ast.Dict):
            keys += map(_text_of, call.args[0].keys)
        owners = [name.removesuffix(".patch") for name in imports.names_of(call.func)]
        names = [f"{owner}.{key}" for owner in owners for key in keys if key]
        names = list(filter(_is_setting, names))
    has_default = function == "getattr" and len(call.args) > 2
    for name in names:
        yield Use(
            name, call.lineno, AttributeError, can_be_redirected=False, has_default=has_default
        )


def backends_named_in(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Yield each name by which the file asks for a backend, with its line."""
    for node in ast.walk(tree):
        if not isinstance(node, ast.Call):
            continue
        given = [keyword.value for keyword in node.keywords if keyword.arg == "backend"]
        if last_name(node.func) in _TAKE_A_BACKEND_FIRST:
            given += node.args[:1]
        for name in filter(None, map(_text_of, given)):
            yield name, node.lineno


def _text_of(node: ast.AST | None) -> str:
    """Return the value of a string literal, or "" for any other expression."""
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def _is_setting(name: str) -> bool:
    return ".config." in name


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
                yield from (name for name in imports.names_of(target) if not _is_setting(name))


class GuardedLines:
    """The lines of a file at which a missing name can do no harm.

    These are a `try` block that catches the error, and what runs only under `TYPE_CHECKING` or a
    `hasattr` of that very name. Nothing else is inferred, not even from a test of the version.
    """

    def __init__(self, tree: ast.Module) -> None:
        self._fallbacks = fallbacks_in(tree)
        # The lines that run only if torch has this attribute. None stands for any.
        self._conditional: list[tuple[range, str | None]] = []
        for node in ast.walk(tree):
            if isinstance(node, ast.If):
                self._add(node.test, lines_of(node.body))
            elif isinstance(node, ast.IfExp):
                self._add(node.test, lines_of([node.body]))
            elif isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
                self._add(node, lines_of([node]))

    def _add(self, condition: ast.expr, lines: range) -> None:
        tests = [condition]
        if isinstance(condition, ast.BoolOp) and isinstance(condition.op, ast.And):
            tests = condition.values
        for test in tests:
            if last_name(test) == "TYPE_CHECKING":
                self._conditional.append((lines, None))
            elif isinstance(test, ast.Call) and last_name(test.func) == "hasattr" and test.args:
                self._conditional.append((lines, _text_of(test.args[-1])))

    def cover(self, line: int, missing: str, error: type[Exception]) -> bool:
        """Tell whether the line is ready for this name to be missing."""
        if any(block.catches(line, error) for block in self._fallbacks):
            return True
        asked = (name for lines, name in self._conditional if line in lines)
        return any(name in (None, last_part(missing)) for name in asked)
