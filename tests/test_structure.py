"""Imports point one way, and torch's private API stays in one package."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import compat

PACKAGE = Path(compat.__file__).parent
# Each part may import only those after it. docs/contributing.md has the same list.
PARTS = [
    "__main__",
    "_commands",
    "__init__",
    "_diagnosis",
    "_vendors",
    "testing",
    "aot",
    "backend",
    "_pytest",
    "_wrapper",
    "_aten",
    "_runtime",
    "_reports",
    "_rewrite",
    "_order",
    "_options",
    "_dynamo",
    "_base",
    "_records",
    "errors",
]
FILES = {
    ".".join(["compat", *path.relative_to(PACKAGE).with_suffix("").parts]): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The files of this package that a file imports, also inside functions."""
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            relative = "." * node.level + (node.module or "")
            base = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for alias in node.names:
                options = f"{base}.{alias.name}", base, f"{base}.__init__"
                found.add(next(name for name in options if name in FILES))
    return found


def rank(module):
    return PARTS.index(module.split(".")[1])


def test_imports_point_down():
    pairs = [(module, other) for module in FILES for other in imports(module)]
    assert len(pairs) > 200
    assert [(module, other) for module, other in pairs if rank(other) < rank(module)] == []


def test_there_is_no_circle():
    order = graphlib.TopologicalSorter({module: imports(module) for module in FILES})
    assert set(order.static_order()) == set(FILES)


def test_only_one_package_names_torchs_private_modules():
    private = re.compile(r"^[^#\"`]*(\btorch(\.\w+)*\._(?!_)|\._erased|\._codegen)", re.MULTILINE)
    users = {name.split(".")[1] for name, path in FILES.items() if private.search(path.read_text())}
    assert users == {"_dynamo"}
