"""Tell whether a package imports one of its modules only where it is ready for a failure."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
from collections.abc import Iterator, Sequence

from .._vendors import sources
from .._vendors.reading import imported_name, statements_in
from .._vendors.sources import UNREADABLE, Source
from .uses import Guards


class Importers:
    def __init__(self, files: Sequence[Source]) -> None:
        self._files = {source.module: source for source in files}
        self._trees: dict[Source, ast.Module] = {}
        self._answers: dict[tuple[str, type[Exception]], bool] = {}

    def all_guard(self, module: str, error: type[Exception], line: int) -> bool:
        """Tell whether this line runs on import, and each import of the module is guarded."""
        functions = (
            n for n in statements_in(self._tree(self._files[module])) if hasattr(n, "args")
        )
        if any(node.lineno < line <= node.end_lineno for node in functions):  # type: ignore[attr-defined]
            return False
        if (module, error) not in self._answers:
            self._answers[module, error] = False  # Modules may import each other.
            imports = list(self._imports_of(module))
            self._answers[module, error] = bool(imports) and all(
                Guards(self._tree(source)).cover(at, error)
                or self.all_guard(source.module, error, at)
                for source, at in imports
            )
        return self._answers[module, error]

    def _imports_of(self, module: str) -> Iterator[tuple[Source, int]]:
        """Yield each place outside the module that imports it, or something in it."""
        word = module.rpartition(".")[2].encode()
        for source in self._files.values() if "." in module else ():
            with contextlib.suppress(ImportError, *UNREADABLE):
                if sources.is_inside(source.module, module) or word not in source.file.read_bytes():
                    continue
                for node in statements_in(self._tree(source)):
                    if isinstance(node, (ast.Import, ast.ImportFrom)):
                        names = (imported_name(node, alias) for alias in node.names)
                        full = (importlib.util.resolve_name(name, source.package) for name in names)
                        if any(sources.is_inside(name, module) for name in full):
                            yield source, node.lineno

    def _tree(self, source: Source) -> ast.Module:
        if source not in self._trees:
            self._trees[source] = sources.parse(source.file.read_bytes(), str(source.file))
        return self._trees[source]
