"""Give a redirected package the value of a name. Its rewritten code calls `replacements`."""

from __future__ import annotations

import abc
import contextlib
import functools
import importlib
import pkgutil
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any, NoReturn

from ..errors import CompatError
from . import calls
from .fallbacks import is_caught_by_a_caller
from .names import ROWS, Row, last_part, row_for
from .packages import Package, package_of
from .rewriter import GLOBAL, How

_ABSENT = (ImportError, AttributeError)


def replacements(module: str, uses: Mapping[str, tuple[str, How]]) -> ModuleType:
    """Return the object through which a rewritten module reaches compat."""
    # A module may be unpickled in a process that has not redirected its package.
    package = package_of(module) or Package(module, ROWS, {})
    result = ModuleType(GLOBAL)
    vars(result).update(
        __getattr__=functools.partial(_attribute, package, uses),
        adapted=functools.partial(calls.adapted, package),
        with_old_keywords=calls.with_old_keywords,
        replace_starred=functools.partial(_replace_starred, package),
    )
    return result


def _attribute(package: Package, uses: Mapping[str, tuple[str, How]], attribute: str) -> object:
    if attribute not in uses:
        raise AttributeError(attribute)
    return value_of(package, *uses[attribute])


def value_of(package: Package, name: str, how: How) -> object:
    """Return what stands for the dotted name."""
    row = row_for(name, package.rows)
    if row is None:
        return _part_of_a_replacement(package, name, how)
    try:
        original = _as_without_compat(name, how)
    except _ABSENT as error:
        return _for_absent(package, name, row, error, how)
    if not row.always:
        return original
    if name in package.patched:
        package.note(f"keeps torch's {name}, since it patches that name")
        return original
    with contextlib.suppress(*_ABSENT):
        return _target(package, name, row)
    package.note(f"keeps torch's {name}, since {row.target} does not exist")
    return original


def _part_of_a_replacement(package: Package, name: str, how: How) -> object:
    """Return a name that has no row, though its module may have one."""
    parent, _, last = name.rpartition(".")
    if parent in package.rows:
        return _import_from(value_of(package, parent, "import"), last)
    with contextlib.suppress(*_ABSENT):
        return pkgutil.resolve_name(name)
    return None  # No variable is this module.


def _as_without_compat(name: str, how: How) -> object:
    """Return the name's value, or raise, as the statement that was rewritten would have."""
    parent, _, last = name.rpartition(".")
    if how == "import":
        return importlib.import_module(name)
    if how == "from":
        return _import_from(importlib.import_module(parent), last)
    try:
        return getattr(pkgutil.resolve_name(parent), last)
    except ImportError as error:
        raise AttributeError(str(error)) from None


def _import_from(module: Any, name: str) -> object:
    if isinstance(module, ModuleType):
        __import__(module.__name__, fromlist=[name])
    try:
        return getattr(module, name)
    except AttributeError:
        text = f"cannot import name {name!r} from {module.__name__!r}"
        raise ImportError(text, name=module.__name__) from None


def _target(package: Package, name: str, row: Row) -> object:
    value = pkgutil.resolve_name(row.target)
    package.note(f"gets {row.target} for {name}")
    return value


def _for_absent(package: Package, name: str, row: Row, error: Exception, how: How) -> object:
    """Return the replacement or a stand-in. Raise the error if the package is ready for it."""
    advice = row.advice
    if row.target:
        with contextlib.suppress(*_ABSENT):
            return _target(package, name, row)
        advice = f"it is redirected to {row.target}, which does not exist either"
    if how != "module":
        if is_caught_by_a_caller(type(error), lambda module: package_of(module) is not None):
            raise error
        if row.also_imports:
            importlib.import_module(row.also_imports)
        package.note(f"gets a stand-in for {name}, which fails when it is used: {advice}")
    return _stand_in(name, advice, is_read=how == "read")


def _replace_starred(package: Package, module: str, namespace: dict[str, object]) -> None:
    """Replace the names that `from module import *` has just put into the namespace."""
    for dotted_name, row in package.rows.items():
        parent, _, name = dotted_name.rpartition(".")
        if parent != module:
            continue
        original = getattr(sys.modules[module], name, None)
        is_imported = original is not None and namespace.get(name) is original
        is_lost = original is None and row.target and name not in namespace
        if is_imported or is_lost:
            namespace[name] = value_of(package, dotted_name, "from")


class GoneImportError(CompatError, ModuleNotFoundError):
    """A package has used a name that it imported, and that this torch lacks."""


class GoneAttributeError(CompatError, AttributeError):
    """A package has used an attribute that this torch lacks."""


class _Gone(abc.ABCMeta):
    """The class of stand-ins. One can be imported, subclassed and named in an annotation."""

    _message: str
    _error: type[CompatError]

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise cls._error(cls._message)

    def __getattr__(cls, name: str) -> NoReturn:
        raise GoneAttributeError(cls._message)

    def __getitem__(cls, parameters: object) -> _Gone:
        return cls


@functools.cache
def _stand_in(name: str, advice: str, is_read: bool) -> object:
    message = f"{name} is gone from this torch: {advice}. Or go back to a torch that has it."
    error = GoneAttributeError if is_read else GoneImportError
    return _Gone(last_part(name), (), {"_message": message, "_error": error})
