"""Python's attribute lookup on the walk's values. Properties and hooks are walked, not run."""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import nn

from .. import _static
from .._paths import Path
from .._static import MISSING, class_attribute, inherits
from . import calls, library, rules, tensors
from .state import CONSTANTS, Walk
from .values import UNKNOWN, Bound, Function, Lazy, Model, Object, Raised, Super, Tensor

METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def get(walk: Walk, target: Any, name: str) -> Any:
    if type(target) is Tensor:
        return tensors.attribute(walk, target, name)
    if type(target) is Super:
        receiver = target.receiver
        cls = receiver.live if inherits(receiver.cls, type) else receiver.cls
        return _bind(walk, class_attribute(cls, name, target.after), receiver, name)
    if target is UNKNOWN or type(target) in (Function, Bound, Model):
        return UNKNOWN
    if type(target) is not Object:
        return _of_builtin(walk, target, name)
    try:
        if hook := python_method(walk, target, "__getattribute__"):
            return calls.call(walk, hook, [name], {})
        return lookup(walk, target, name)
    except Raised as raised:
        hook = python_method(walk, target, "__getattr__")
        if not hook and inherits(target.cls, types.ModuleType) and name != "__getattr__":
            hook = lookup(walk, target, "__getattr__")
        if not hook or not inherits(raised.args[0], AttributeError):
            raise
    return calls.call(walk, hook, [name], {})


def python_method(walk: Walk, target: Object, name: str) -> Bound | None:
    """The special method, if the class defines it in Python. nn.Module's own are built in here."""
    found = class_attribute(target.cls, name)
    if type(found) is not types.FunctionType or found is vars(nn.Module).get(name):
        return None
    return Bound(walk.adopt(found, _step(target, name)), (target,))


def lookup(walk: Walk, target: Object, name: str) -> Any:
    """`object.__getattribute__`, which here also finds a module's weights and submodules."""
    if name == "__class__":
        return walk.adopt(target.cls, _step(target, name))
    on_class = class_attribute(target.cls, name)
    if type(on_class) is not property:
        if name in target.fields:
            return walk.touch(target.fields[name])
        if name == "__dict__" and target.live is MISSING:
            return target.fields
        if name in (fields := _static.field_names(target.cls)):
            return target.content[fields.index(name)]
        if inherits(target.cls, type) and type(on_class) not in _static.SLOTS:
            members = class_attribute(target.live, "_member_map_")  # Those of an Enum.
            if members is not MISSING and name in members:
                return _read(walk, target, name, members[name])
            if (found := class_attribute(target.live, name)) is not MISSING:
                return _bind(walk, found, target, name, on_class=True)
        elif (
            target.live is not MISSING and (own := _static.stored(target.live, name)) is not MISSING
        ):
            return _read(
                walk, target, name, dict(own) if type(own) is types.MappingProxyType else own
            )
    return _bind(walk, on_class, target, name)


def _step(target: Object, name: str) -> Path | None:
    return target.path and Path(target.path, "attr", name)


def _read(walk: Walk, target: Object, name: str, live: Any) -> Any:
    owned = target.owned and not (
        # A module that is assigned to was an ordinary object to 2.3, unless another module held it.
        id(target.live) in walk.task.assigned and not walk.touched[id(target.live)].owned
    )
    return rules.load_global_or_attribute(walk, walk.load(live, _step(target, name), owned))


def _bind(walk: Walk, found: Any, target: Object, name: str, on_class: bool = False) -> Any:
    """The descriptor protocol, for an entry of the target's class or, `on_class`, of the target."""
    kind, path = type(found), _step(target, name)
    if found is MISSING or kind in _static.SLOTS:
        raise Raised(AttributeError)
    cls = target if inherits(target.cls, type) else walk.adopt(target.cls)
    if kind is staticmethod:
        return walk.adopt(found.__func__, path)
    if kind is types.ClassMethodDescriptorType or (
        kind is classmethod and _static.from_torch(found.__func__)
    ):
        return walk.adopt(found.__get__(None, cls.live), path)
    if kind is classmethod:
        return Bound(walk.adopt(found.__func__, path), (cls,))
    if not on_class:
        if kind in METHODS:
            return Bound(walk.adopt(found, path), (target,))
        if kind is property:
            return calls.call(walk, walk.adopt(found.fget, path), [target], {})
        if kind.__name__ == "cached_property":
            return calls.call(walk, walk.adopt(found.func, path), [target], {})
        if kind.__name__ == "_lru_cache_wrapper":
            return Bound(walk.adopt(found, path), (target,))
        if type(getter := class_attribute(kind, "__get__")) is types.FunctionType:
            return calls.call(walk, walk.adopt(getter), [walk.adopt(found, path), target, cls], {})
    return _read(walk, target, name, found)


def _of_builtin(walk: Walk, target: Any, name: str) -> Any:
    if type(target) is tuple and name == "numel":  # A slice of a shape that was an input.
        return Bound(walk.adopt(torch.Size.numel), (target,))
    if not hasattr(target, name):
        raise Raised(AttributeError)
    if name == "__class__":
        return walk.adopt(type(target))
    if callable(value := getattr(target, name)):
        return Bound(Model(library.method), (name, target))
    return value if type(value) in CONSTANTS or type(target) is slice else UNKNOWN


def assign(walk: Walk, target: Any, name: str, value: Any) -> None:
    if type(target) is not Object:
        return
    found = class_attribute(target.cls, name)
    if hook := python_method(walk, target, "__setattr__"):
        calls.call(walk, hook, [name, value], {})
    elif type(found) is property:
        calls.call(walk, walk.adopt(found.fset), [target, value], {})
    else:
        overwrite(walk, target, name, value)


def overwrite(walk: Walk, target: Object, name: str, value: Any) -> None:
    """`object.__setattr__`."""
    target.fields[name] = value
    if target.live is not MISSING:
        before = _static.stored(target.live, name)
        if replaces(walk, Lazy(before, None, False), value) and inherits(target.cls, nn.Module):
            walk.changed.add(id(target.live))


def replaces(walk: Walk, old: Any, new: Any) -> bool:
    """Note that `new` takes the place of `old`, unless it is `old` changed in place."""
    old, new = (value.origin if type(value) is Tensor else value for value in (old, new))
    if type(old) is not Lazy:
        return True
    if type(new) is Lazy and new.live is old.live:
        return False
    walk.changed.update(map(id, [old.live, *(item for _, item in _static.entries(old.live))]))
    return True
