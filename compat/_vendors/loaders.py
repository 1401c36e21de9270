"""Make the loader that another finder has chosen rewrite a module, through its public methods."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import importlib.machinery
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import TYPE_CHECKING, Any, NoReturn

from . import sources

if TYPE_CHECKING:
    from importlib.abc import Loader

# Python lets source text nest three times as deep as a tree.
_DEEPER_FOR_TEXT = 3
# Rewrites a tree in place.
Rewrite = Callable[[ast.Module], object]


def innermost(loader: Loader) -> Loader:
    """Return the loader that does the work, inside those that only watch it."""
    inner = _inner_loaders(loader)
    return innermost(next(iter(inner.values()))) if inner else loader


def _inner_loaders(loader: Loader) -> dict[str, Any]:
    attributes = getattr(loader, "__dict__", {})
    return {n: v for n, v in attributes.items() if v is not loader and hasattr(v, "exec_module")}


def is_pytests(finder_or_loader: object) -> bool:
    """Tell whether it is the hook with which pytest rewords assertions."""
    return type(finder_or_loader).__module__.startswith("_pytest.")


def with_source(spec: ModuleSpec) -> Any:
    """Return the module's loader. That of pytest, which only rewords assertions, has no source."""
    if is_pytests(spec.loader) and spec.origin:
        return importlib.machinery.SourceFileLoader(spec.name, spec.origin)
    return spec.loader


def is_rewriting(loader: Loader) -> bool:
    return "rewrites_for_compat" in getattr(innermost(loader), "__dict__", {})


def rewriting(loader: Any, rewrite: Rewrite) -> Any:
    """Return a copy of the loader that rewrites. It neither reads nor writes `__pycache__`."""
    if inner := _inner_loaders(loader):
        outer = object.__new__(type(loader))  # `copy` trips over a `__getattr__` that delegates.
        vars(outer).update(vars(loader), **{n: rewriting(v, rewrite) for n, v in inner.items()})
        return outer
    result = copy.copy(loader)
    result.rewrites_for_compat = True
    if hasattr(loader, "source_to_code"):
        result.source_to_code = functools.partial(_source_to_code, loader, rewrite)
        result.path_stats = _no_stats
    else:
        result.get_code = functools.partial(_get_code, loader, rewrite)
    return result


def _no_stats(path: str) -> NoReturn:
    raise OSError  # A loader then does without cached bytecode.


def _source_to_code(
    loader: Any,
    rewrite: Rewrite,
    data: bytes | str,
    path: str = "<string>",
    *more: object,
    **named: object,
) -> Any:
    rewrite(tree := sources.parse(data, path))
    with _compiling_quietly():
        try:
            return loader.source_to_code(tree, path, *more, **named)
        except (TypeError, AttributeError):  # Unlike Python's own loaders, it takes no tree.
            return loader.source_to_code(ast.unparse(tree).encode(), path, *more, **named)


def _get_code(loader: Any, rewrite: Rewrite, name: str) -> CodeType:
    path = loader.get_code(name).co_filename
    rewrite(tree := sources.parse(loader.get_source(name), path))
    return compile_tree(tree, path)


def compile_tree(tree: ast.Module, path: str) -> CodeType:
    """Compile a rewritten module."""
    with _compiling_quietly():
        return compile(tree, path, "exec", dont_inherit=True)


@contextlib.contextmanager
def _compiling_quietly() -> Iterator[None]:
    """Compile as if from cached bytecode: without warnings, and as deep as source text may nest."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit * _DEEPER_FOR_TEXT)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.setrecursionlimit(limit)
