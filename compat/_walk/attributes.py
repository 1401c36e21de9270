"""Python's attribute lookup on the walk's values. Properties and hooks are walked, not run."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import nn

from .._base import static
from .._base.paths import attribute_path
from .._base.static import MISSING, class_attribute, inherits
from . import rules, tensors
from .state import Walk
from .values import (
    CALLABLES,
    CONSTANTS,
    UNKNOWN,
    Bound,
    Loaded,
    NativeMethod,
    Object,
    Raised,
    Stub,
    Super,
    Tensor,
    Value,
    natively,
)

METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def get(walk: Walk, target: Value, name: str) -> Value:
    if isinstance(target, Tensor):
        return tensors.attribute(walk, target, name)
    if isinstance(target, Super):
        receiver = target.receiver
        cls = receiver.live if inherits(receiver.cls, type) else receiver.cls
        return _bind(walk, class_attribute(cls, name, target.after), receiver, name)
    if target is UNKNOWN and name in ("__enter__", "__exit__"):  # Such as `torch.no_grad()`.
        return Stub(_switch_mode)
    if target is UNKNOWN or isinstance(target, CALLABLES):
        return UNKNOWN
    if not isinstance(target, Object):
        return _of_builtin(walk, target, name)
    if name == "forward" and _has_torch_forward(walk, target):
        return Bound(NativeMethod(name), (target,))
    hook: Value
    try:
        if hook := python_method(walk, target, "__getattribute__"):
            return walk.call(hook, [name])
        return lookup(walk, target, name)
    except Raised as raised:
        hook = python_method(walk, target, "__getattr__")
        if not hook and inherits(target.cls, types.ModuleType) and name != "__getattr__":
            hook = lookup(walk, target, "__getattr__")
        if not hook or not inherits(raised.args[0], AttributeError):
            raise
    return walk.call(hook, [name])


def _switch_mode(walk: Walk, *_: Value) -> Value:
    walk.cursor.pass_mode_switch()
    return UNKNOWN


def _has_torch_forward(walk: Walk, target: Object) -> bool:
    is_module = static.is_a(target.live, nn.Module) and id(target.live) not in walk.trace.assigned
    return is_module and not walk.in_subgraph and walk.trace.modules.has_torch_forward(target.live)


def python_method(walk: Walk, target: Object, name: str) -> Bound | None:
    """The special method, if the class defines it in Python. nn.Module's own are built in here."""
    found = class_attribute(target.cls, name)
    if type(found) is not types.FunctionType or found is vars(nn.Module).get(name):
        return None
    return Bound(walk.heap.adopt(found, attribute_path(target.path, name)), (target,))


def lookup(walk: Walk, target: Object, name: str) -> Value:
    """`object.__getattribute__`, which here also finds a module's weights and submodules."""
    if name == "__class__":
        return walk.heap.adopt(target.cls, attribute_path(target.path, name))
    on_class = class_attribute(target.cls, name)
    if type(on_class) is not property:
        if name in target.fields:
            return rules.load_global_or_attribute(walk, target.fields[name])
        if name == "__dict__" and target.live is MISSING:
            return target.fields
        if name in (fields := static.field_names(target.cls)):
            return natively(operator.getitem, target.content, fields.index(name))
        if inherits(target.cls, type) and type(on_class) not in static.SLOTS:
            members = class_attribute(target.live, "_member_map_")  # Those of an Enum.
            if members is not MISSING and name in members:
                return _read(walk, target, name, members[name])
            if (found := class_attribute(target.live, name)) is not MISSING:
                return _bind(walk, found, target, name, on_class=True)
        elif (
            target.live is not MISSING and (own := static.stored(target.live, name)) is not MISSING
        ):
            return _read(
                walk, target, name, dict(own) if type(own) is types.MappingProxyType else own
            )
    return _bind(walk, on_class, target, name)


def _read(walk: Walk, target: Object, name: str, live: Any) -> Value:
    owned = rules.owns_attributes(walk, target)
    return rules.load_global_or_attribute(
        walk, walk.heap.load(live, attribute_path(target.path, name), owned)
    )


def _bind(walk: Walk, found: Any, target: Object, name: str, on_class: bool = False) -> Value:
    """The descriptor protocol, for an entry of the target's class or, `on_class`, of the target."""
    kind, path = type(found), attribute_path(target.path, name)
    if found is MISSING or kind in static.SLOTS:
        raise Raised(AttributeError)
    cls = target if inherits(target.cls, type) else walk.heap.adopt(target.cls)
    assert isinstance(cls, Object)
    if kind is staticmethod:
        return walk.heap.adopt(found.__func__, path)
    if kind is types.ClassMethodDescriptorType or (
        kind is classmethod and static.from_torch(found.__func__)
    ):
        return walk.heap.adopt(found.__get__(None, cls.live), path)
    if kind is classmethod:
        return Bound(walk.heap.adopt(found.__func__, path), (cls,))
    if not on_class:
        if kind in METHODS:
            return Bound(walk.heap.adopt(found, path), (target,))
        if kind is property:
            return walk.call(walk.heap.adopt(found.fget, path), [target])
        if kind.__name__ == "cached_property":
            return walk.call(walk.heap.adopt(found.func, path), [target])
        if kind.__name__ == "_lru_cache_wrapper":
            return Bound(walk.heap.adopt(found, path), (target,))
        if type(getter := class_attribute(kind, "__get__")) is types.FunctionType:
            return walk.call(walk.heap.adopt(getter), [walk.heap.adopt(found, path), target, cls])
    return _read(walk, target, name, found)


def _of_builtin(walk: Walk, target: Value, name: str) -> Value:
    if type(target) is tuple and name == "numel":  # A slice of a shape that was an input.
        return Bound(walk.heap.adopt(torch.Size.numel), (target,))
    if not hasattr(target, name):
        raise Raised(AttributeError)
    if name == "__class__":
        return walk.heap.adopt(type(target))
    if callable(value := getattr(target, name)):
        return Bound(NativeMethod(name), (target,))
    return value if type(value) in CONSTANTS or type(target) is slice else UNKNOWN


def assign(walk: Walk, target: Value, name: str, value: Value) -> None:
    if not isinstance(target, Object):
        return
    found = class_attribute(target.cls, name)
    if hook := python_method(walk, target, "__setattr__"):
        walk.call(hook, [name, value])
    elif type(found) is property:
        walk.call(walk.heap.adopt(found.fset), [target, value])
    else:
        overwrite(walk, target, name, value)


def overwrite(walk: Walk, target: Object, name: str, value: Value) -> None:
    """`object.__setattr__`."""
    target.fields[name] = value
    if target.live is not MISSING:
        before = static.stored(target.live, name)
        if replaces(walk, Loaded(before, None, False), value) and inherits(target.cls, nn.Module):
            walk.found.changed.add(id(target.live))


def replaces(walk: Walk, old: Value, new: Value) -> bool:
    """Note that `new` takes the place of `old`, unless it is `old` changed in place."""
    old, new = (value.origin if isinstance(value, Tensor) else value for value in (old, new))
    if not isinstance(old, Loaded):
        return True
    if isinstance(new, Loaded) and new.live is old.live:
        return False
    walk.found.changed.update(map(id, [old.live, *(item for _, item in static.entries(old.live))]))
    return True
