"""Read live objects without running their code: no property, `__getattr__` or `__class__`."""

from __future__ import annotations

import collections
import types
from collections.abc import Mapping
from typing import Any

MISSING: Any = object()
TENSOR_STORES = ("_parameters", "_buffers")
MODULE_STORES = (*TENSOR_STORES, "_modules")
SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)

_mro = type.__dict__["__mro__"].__get__
_namespace = type.__dict__["__dict__"].__get__


def is_a(value: object, *classes: type) -> bool:
    """Tell whether the value is an instance of one of these classes, by its real type."""
    return issubclass(type(value), classes)


def inherits(cls: type, *classes: type) -> bool:
    """Tell whether `cls` is a subclass of one of these, without asking a metaclass."""
    return any(type.__subclasscheck__(base, cls) for base in classes)


def class_attribute(cls: type, name: str, after: type | None = None) -> Any:
    """Return the raw entry for `name` in the class or its bases, behind `after` if given."""
    for base in _mro(cls):
        if after is not None:
            after = None if base is after else after
        elif name in (namespace := _namespace(base)):
            return namespace[name]
    return MISSING


def instance_dict(value: object) -> Mapping[str, Any]:
    slot = class_attribute(type(value), "__dict__")
    return slot.__get__(value) if type(slot) in SLOTS else {}


def stored(value: object, name: str) -> Any:
    """Return what the object has under `name` in its dict, a slot or a module's stores."""
    attributes = instance_dict(value)
    if name in attributes:
        return attributes[name]
    for store in MODULE_STORES:
        members: Any = attributes.get(store)
        if is_a(members, dict) and dict.__contains__(members, name):
            return dict.__getitem__(members, name)
    slot = class_attribute(type(value), name)
    if type(slot) in SLOTS:
        try:
            return slot.__get__(value)
        except (AttributeError, ValueError):
            pass
    return MISSING


def entries(value: Any) -> list[tuple[object, object]]:
    """Return the keys or indices of a built-in container, or a subclass of one, with its items."""
    if is_a(value, collections.OrderedDict):
        return list(collections.OrderedDict.items(value))
    if is_a(value, dict):
        return list(dict.items(value))
    for base in (list, tuple, collections.deque):
        if is_a(value, base):
            return list(enumerate(base.__iter__(value)))
    return []


def field_names(cls: type) -> tuple[str, ...]:
    """Return the fields of a named tuple or of one of torch's return types."""
    names = class_attribute(cls, "__match_args__") if inherits(cls, tuple) else ()
    return names if type(names) is tuple else ()


def output_fields(value: object) -> list[str]:
    """Return the fields of a dataclass that is also a dict, as transformers' outputs are."""
    if not is_a(value, dict):
        return []
    fields = class_attribute(type(value), "__dataclass_fields__")
    return [] if fields is MISSING else list(fields)


def module_name(value: object) -> str:
    """Return the Python module that defines a class or function, or an object's class."""
    if type(value) in (types.FunctionType, types.BuiltinFunctionType):
        name = value.__module__
    else:
        name = type.__dict__["__module__"].__get__(value if is_a(value, type) else type(value))
    return name if type(name) is str else ""


def from_torch(value: object) -> bool:
    return module_name(value).partition(".")[0] == "torch"
