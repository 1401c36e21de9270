"""The finder on `sys.meta_path` that has the redirected packages' files rewritten."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsIndex

import wrapt

from ..errors import CompatWarning, OptionError
from . import entry_points, loaders, program, rewriter, sources
from .names import ROWS, TORCH_PACKAGES, Rows, is_dotted_name
from .packages import Package, package_of, redirected

_NEVER_REDIRECTED = (*TORCH_PACKAGES, "compat", "wrapt", *sys.stdlib_module_names)


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = package_of(name)
        if package is None and not program.may_have(name):
            return None
        # The finders ahead of this one have been asked already, or are waiting for its answer.
        spec = sources.find_spec(name, path, sys.meta_path[sys.meta_path.index(self) + 1 :])
        # A finder such as wrapt's asks all finders again, and so may have come back here.
        if spec is None or spec.loader is None or loaders.is_rewriting(spec.loader):
            return spec
        if package is not None:
            rewrite = functools.partial(rewriter.rewrite, module=spec.name, rows=package.rows)
            _have_rewritten(spec, package.may_use_names, rewrite)
        elif spec.has_location and spec.origin and program.is_part(spec.origin, name):
            _have_rewritten(spec, program.may_give_a_backend, program.rewrite)
        return spec


class _KeepingFinderFirst(list[Any]):
    """A `sys.meta_path` in which nothing gets ahead of compat's finder, which asks all others.

    pytest puts its finder first, and would import a package that has a plugin all by itself.
    """

    def insert(self, index: SupportsIndex, finder: object) -> None:
        is_ahead = index == 0 and self[:1] == [_finder] and loaders.is_pytests(finder)
        super().insert(1 if is_ahead else index, finder)


def _have_rewritten(
    spec: ModuleSpec, may_need_it: Callable[[str], bool], rewrite: loaders.Rewrite
) -> None:
    """Give the module a loader that rewrites it, if it needs one."""
    loader = loaders.with_source(spec)
    reader = loaders.innermost(loader)
    if not hasattr(reader, "get_source"):
        if (spec.origin or "").endswith(".py"):
            text = f"{spec.name} is not redirected, since {type(reader).__name__} gives no source."
            warnings.warn(f"{text} Import it without that loader.", CompatWarning, stacklevel=1)
        return
    try:
        source = reader.get_source(spec.name) or ""
        is_needed = may_need_it(source) and rewrite(sources.parse(source, spec.name))
    except (ImportError, SyntaxError, ValueError):  # The loader will tell of it, or cope with it.
        return
    if is_needed:
        spec.loader = loaders.rewriting(loader, rewrite)


_finder = _Finder()


def redirect(packages: Sequence[object], rows: Rows, options: Mapping[str, object]) -> None:
    """Redirect the imports of these packages. If one of them is refused, none is redirected."""
    if not packages:
        raise OptionError("redirect_imports needs the name of a package, such as 'openvino'.")
    install([_checked(package, rows, options) for package in packages], rows, options)


def install(packages: Sequence[str], rows: Rows, options: Mapping[str, object]) -> None:
    """Redirect the imports of these packages from now on. This does not import torch."""
    asks_for_more = bool(options) or rows != ROWS
    for name in packages:
        if asks_for_more or package_of(name) is None:
            redirected[name] = Package(name, rows, options)
    if _is_torch_2_3() and not asks_for_more:
        return
    entry_points.wrap_entry_points(packages)
    wrapt.register_post_import_hook(program.warn_of_bare_backends, "torch._dynamo")
    sys.meta_path[:] = [_finder, *(other for other in sys.meta_path if other is not _finder)]


def include_program(folder: str) -> None:
    """Also wrap the packages' backends where a module in this folder gives them to torch."""
    if _finder in sys.meta_path:
        program.folders.add(Path(folder).resolve())
        others = (other for other in sys.meta_path if other is not _finder)
        sys.meta_path = _KeepingFinderFirst([_finder, *others])


def _is_torch_2_3() -> bool:
    """Tell what `RELEASE.is_reference` does, without importing torch."""
    installed = next(iter(importlib.metadata.distributions(name="torch")), None)
    return installed is not None and installed.version.startswith("2.3.")


def _checked(package: object, rows: Rows, options: Mapping[str, object]) -> str:
    """Return the package's name, or raise OptionError if its imports cannot be redirected."""
    if not isinstance(package, str) or not is_dotted_name(package):
        raise OptionError(
            f"redirect_imports got {package!r}. Pass each package's import name as a string, such "
            "as 'shark_turbine' for the distribution iree-turbine."
        )
    if package.partition(".")[0] in _NEVER_REDIRECTED:
        raise OptionError(f"{package!r} cannot be redirected. Name the package of your backend.")
    for module in [name for name in list(sys.modules) if sources.is_inside(name, package)]:
        known = package_of(module)
        asks_for_nothing = (rows, options) == (ROWS, {})
        if known is None or not (
            asks_for_nothing or (rows, options) == (known.rows, known.options)
        ):
            raise OptionError(
                f"{package!r} is already imported, so its imports cannot be redirected"
                f"{' with other options' if known else ''}. Call compat.redirect_imports"
                f"({package!r}) before anything imports it. Looking its backend up by name "
                "imports it too."
            )
    if package_of(package) is None and sources.locate(package) is None:
        raise OptionError(
            f"{package!r} is not installed. Install it, or check that this is the name by which it "
            "is imported, which may differ from the name that pip knows."
        )
    return package
