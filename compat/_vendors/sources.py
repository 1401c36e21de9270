"""Find a package's modules and read their source, without importing any."""

from __future__ import annotations

import ast
import importlib.machinery
import pkgutil
import sys
import warnings
import zipfile
import zipimport
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import NamedTuple

# The finders of these packages ask all others again, and import the parents for that.
_ASK_AGAIN = (__name__.partition(".")[0], "wrapt")
File = Path | zipfile.Path
# What reading and parsing a file may raise. The last two are for code that is nested too deeply.
UNREADABLE = (OSError, SyntaxError, ValueError, RecursionError, MemoryError)


class Source(NamedTuple):
    """A Python file, and the name under which it is imported."""

    module: str
    file: File

    @property
    def package(self) -> str:
        """Return the package from which the file's relative imports start."""
        return self.module if self.file.name == "__init__.py" else self.module.rpartition(".")[0]


def parse(source: bytes | str, filename: str) -> ast.Module:
    """Parse a file, without the warnings that compiling it gives."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source, filename)


def is_inside(module: str, package: str) -> bool:
    return module == package or module.startswith(f"{package}.")


def find_spec(
    name: str, path: Sequence[str] | None, finders: Sequence[object]
) -> ModuleSpec | None:
    """Return what the first of these finders that knows the module makes of it."""
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def locate(package: str) -> ModuleSpec | None:
    """Find a package or module, without importing it or its parents."""
    name, *parts = package.split(".")
    spec = find_spec(name, None, sys.meta_path)
    # An editable install has a finder of its own, which knows a namespace's part by its full name.
    own_finders = [
        f for f in sys.meta_path if type(f).__module__.partition(".")[0] not in _ASK_AGAIN
    ]
    own_finders = [f for f in own_finders if f is not importlib.machinery.PathFinder]
    for part in parts:
        name = f"{name}.{part}"
        folders = list(spec.submodule_search_locations or ()) if spec else []
        # By its last part alone, since a namespace package would look for its imported parent.
        spec = importlib.machinery.PathFinder.find_spec(part, folders)
        spec = spec or find_spec(name, folders, own_finders)
    return spec


def of_package(package: str, spec: ModuleSpec) -> Iterator[Source]:
    """Yield the Python files of a package, or the one file of a module."""
    for folder in spec.submodule_search_locations or ():
        yield from in_folder(package, _as_file(folder))
    if spec.submodule_search_locations is None and spec.origin:
        origin = Path(spec.origin)
        file = _as_file(str(origin.parent)) / origin.name
        if origin.suffix == ".py" and file.is_file():
            yield Source(package, file)


def in_folder(package: str, folder: File) -> Iterator[Source]:
    """Yield the Python files below a folder, but none in hidden folders or environments."""
    entries: list[File] = list(folder.iterdir()) if folder.is_dir() else []
    for entry in sorted(entries, key=lambda entry: entry.name):
        name = f"{package}.{entry.name}".removeprefix(".")
        if entry.name.startswith("."):
            continue
        if entry.name.endswith(".py") and entry.is_file():
            yield Source(name.removesuffix(".py").removesuffix(".__init__"), entry)
        elif entry.is_dir() and not _leads_back(entry) and not (entry / "pyvenv.cfg").exists():
            yield from in_folder(name, entry)


def _leads_back(folder: File) -> bool:
    """Tell whether the folder is a link to one that contains it."""
    if not isinstance(folder, Path) or not folder.is_symlink():
        return False
    return any(parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents)


def _as_file(folder: str) -> File:
    """Return a folder of the import path, which may lie in a zip file."""
    importer = pkgutil.get_importer(folder)
    if isinstance(importer, zipimport.zipimporter):
        return zipfile.Path(importer.archive, importer.prefix.replace("\\", "/"))
    return Path(folder)
