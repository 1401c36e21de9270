"""The finder on `sys.meta_path` that loads the redirected packages' files, and no others."""

from __future__ import annotations

import ast
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType

from .._dynamo.release import RELEASE
from ..errors import OptionError
from . import rewriter

_NEVER_REDIRECTED = ("torch", "functorch", "compat", *sys.stdlib_module_names)


class _Loader(importlib.machinery.SourceFileLoader):
    """Compiles a file anew with its names redirected. It neither reads nor writes `__pycache__`."""

    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path), self.path)
        rewritten = rewriter.rewrite(tree, fullname.partition(".")[0])
        return compile(rewritten, self.path, "exec", dont_inherit=True)


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.packages: set[str] = set()

    def covers(self, module: str) -> bool:
        return any(_is_inside(module, package) for package in self.packages)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = _find_with_others(name, path) if self.covers(name) else None
        file = Path(spec.origin or "") if spec else Path()
        is_source = file.suffix == ".py" and file.is_file()
        if spec and is_source and rewriter.may_use_names(file.read_bytes()):
            spec.loader = _Loader(name, str(file))
        return spec


_finder = _Finder()


def redirect(packages: Sequence[object]) -> None:
    """Redirect the imports of these packages. If one of them is refused, none is redirected."""
    if not packages:
        raise OptionError("redirect_imports needs the name of a package, such as 'openvino'.")
    names = [_checked(package) for package in packages]
    _finder.packages.update(names)
    if not RELEASE.is_reference and _finder not in sys.meta_path[:1]:
        sys.meta_path[:] = [_finder, *(other for other in sys.meta_path if other is not _finder)]


def _checked(package: object) -> str:
    """Return the package's name, or raise OptionError if its imports cannot be redirected."""
    if not isinstance(package, str) or not all(map(str.isidentifier, package.split("."))):
        raise OptionError(
            f"redirect_imports got {package!r}. Pass each package's import name as a string, such "
            "as 'shark_turbine' for the distribution iree-turbine."
        )
    if package.partition(".")[0] in _NEVER_REDIRECTED:
        raise OptionError(f"{package!r} cannot be redirected. Name the package of your backend.")
    if _finder.covers(package):
        return package
    imported = [name for name in list(sys.modules) if _is_inside(name, package)]
    if not all(map(_finder.covers, imported)):
        raise OptionError(
            f"{package!r} is already imported, so its imports cannot be redirected. Call "
            f"compat.redirect_imports({package!r}) before anything imports it. Looking its backend "
            "up by name imports it too."
        )
    if not _is_installed(package):
        raise OptionError(
            f"{package!r} is not installed. Install it, or check that this is the name by which it "
            "is imported, which may differ from the name that pip knows."
        )
    return package


def _is_inside(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def _is_installed(package: str) -> bool:
    """Tell whether the package can be found, without importing it or its parents."""
    parts, path = package.split("."), None
    for count in range(1, len(parts) + 1):
        # By its last part alone, since a namespace package would look for its imported parent.
        spec = _find_with_others(parts[count - 1], path)
        if spec is None:
            return False
        path = list(spec.submodule_search_locations or ())
    return True


def _find_with_others(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """Return what the other finders make of the module, pytest's among them."""
    others = (other for other in sys.meta_path if other is not _finder)
    specs = (other.find_spec(name, path) for other in others if hasattr(other, "find_spec"))
    return next(filter(None, specs), None)
