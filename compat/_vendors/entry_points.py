"""Give Dynamo a wrapped backend when it loads a redirected package's entry point.

Dynamo reads the backend as an attribute of the package's module. That module gets a subclass of its
class, which answers that one read with the wrapped backend. Anyone else gets the package's own.
"""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import wrapt

from .calls import wrapped
from .packages import package_of
from .sources import is_inside


def wrap_entry_points(packages: Sequence[str]) -> None:
    """Have Dynamo get wrapped backends from these packages' entry points."""
    entry_points = importlib.metadata.entry_points(group="torch_dynamo_backends")
    for module in {entry_point.module for entry_point in entry_points}:
        if any(is_inside(module, package) for package in packages):
            wrapt.register_post_import_hook(_serve_dynamo, module)


def _serve_dynamo(module: ModuleType) -> None:
    own_class: Any = type(module)

    def read_attribute(self: ModuleType, name: str) -> object:
        entry_point = _being_loaded_by_dynamo(sys._getframe(1))
        if entry_point is None:
            return own_class.__getattribute__(self, name)
        return _answer_for(entry_point, self)

    members = {"__getattribute__": read_attribute, "__module__": own_class.__module__}
    module.__class__ = type(own_class.__name__, (own_class,), members)


def _being_loaded_by_dynamo(reader: FrameType) -> importlib.metadata.EntryPoint | None:
    """Return the entry point that this frame loads, if it does so for Dynamo's registry."""
    if reader.f_code is not importlib.metadata.EntryPoint.load.__code__ or reader.f_back is None:
        return None
    from .._dynamo import registry

    if not registry.is_registry_frame(reader.f_back):
        return None
    entry_point: importlib.metadata.EntryPoint = reader.f_locals["self"]
    return entry_point


def _answer_for(entry_point: importlib.metadata.EntryPoint, module: ModuleType) -> object:
    """Return the value of the first attribute in the entry point's dotted name."""
    from .._dynamo import registry

    first, *others = entry_point.attr.split(".")
    # A package that has just registered the name itself keeps that entry, and its tags. Dynamo
    # would refuse a second backend as a duplicate, and it registers nothing for None.
    answer: object = None
    if not registry.is_loaded(entry_point.name):
        answer = functools.reduce(getattr, [first, *others], module)
        if package := package_of(entry_point.module):
            answer = wrapped(package, answer)
    for name in reversed(others):
        answer = SimpleNamespace(**{name: answer})
    return answer
