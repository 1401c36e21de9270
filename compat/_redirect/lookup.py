"""Give a redirected package the value of a name. Its rewritten code calls these functions."""

from __future__ import annotations

import abc
import functools
import importlib
import logging
import pkgutil
import sys
from typing import NoReturn

from .._reports import report
from ..errors import CompatError
from .names import ROWS, row_for


def value_of(name: str, package: str, expected: type[Exception] | None = None) -> object:
    """Return what stands for the dotted name.

    A name that is gone gives a stand-in, unless the package catches the `expected` exception.
    """
    row = row_for(name)
    assert row is not None
    if not row.is_compats:
        try:
            return pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            pass
    advice = row.advice
    if row.target:
        try:
            value = pkgutil.resolve_name(row.target)
        except (ImportError, AttributeError):
            advice = f"it moved to {row.target}, which this torch lacks too"
        else:
            _note(f"{package} gets {row.target} for {name}")
            return value
    if expected is not None:
        raise expected(f"this torch has no {name}: {advice}")
    if row.also_imports:
        importlib.import_module(row.also_imports)
    _note(f"{package} gets a stand-in for {name}, which fails when it is used: {advice}")
    return _stand_in(name, advice)


def read(
    root: object, root_name: str, path: str, package: str, expected: type[Exception] | None
) -> object:
    """Return the value of `root.path`, where an import has bound `root` to this dotted name."""
    if root is sys.modules.get(root_name) or isinstance(root, _Gone):
        return value_of(f"{root_name}.{path}", package, expected)
    return functools.reduce(getattr, path.split("."), root)  # A variable hides the import.


def replace_starred(module: str, package: str, namespace: dict[str, object]) -> None:
    """Replace the names that `from module import *` has just put into the namespace."""
    for dotted_name, row in ROWS.items():
        parent, _, name = dotted_name.rpartition(".")
        if parent == module and row.is_compats and name in namespace:
            is_torchs = namespace[name] is getattr(sys.modules[module], name, None)
            namespace[name] = value_of(dotted_name, package) if is_torchs else namespace[name]


def _note(text: str) -> None:
    if report.add_standing_note(text):
        logging.getLogger("compat").info("%s", text)


class _Gone(abc.ABCMeta):
    """The class of stand-ins. One can be imported, subclassed and named in an annotation."""

    _message: str

    def __call__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise CompatError(cls._message)

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):  # typing, abc and dataclasses look for their own marks.
            raise AttributeError(name)
        raise CompatError(cls._message)

    def __getitem__(cls, parameters: object) -> _Gone:
        return cls


@functools.cache
def _stand_in(name: str, advice: str) -> object:
    message = f"{name} is gone from this torch: {advice}. Or go back to a torch that has it."
    return _Gone(name.rpartition(".")[2], (), {"_message": message})
