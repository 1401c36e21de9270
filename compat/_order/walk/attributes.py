"""Python's attribute lookup on the walk's values. Properties and hooks are walked, not run."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import nn

from ..._base import static
from ..._base.paths import attribute_path
from ..._base.static import MISSING, class_attribute, inherits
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
    Polyfill,
    Raised,
    Super,
    Tensor,
    Value,
    run_builtin,
)

METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


def get(walk: Walk, target: Value, name: str) -> Value:
    """Return `target.name`, walking any property or `__getattr__` on the way."""
    if isinstance(target, Tensor):
        return tensors.attribute(walk, target, name)
    if isinstance(target, Super):
        receiver = target.receiver
        cls = receiver.live if inherits(receiver.cls, type) else receiver.cls
        return _bind(walk, class_attribute(cls, name, target.after), receiver, name)
    if target is UNKNOWN and name in ("__enter__", "__exit__"):  # Such as `torch.no_grad()`.
        return Polyfill(_enter_or_exit_mode)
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


def _enter_or_exit_mode(walk: Walk, *_: Value) -> Value:
    walk.cursor.pass_mode_switch()
    return UNKNOWN


def _has_torch_forward(walk: Walk, target: Object) -> bool:
    is_module = static.is_a(target.live, nn.Module) and id(target.live) not in walk.trace.assigned
    return is_module and not walk.in_subgraph and walk.trace.modules.has_torch_forward(target.live)


def python_method(walk: Walk, target: Object, name: str) -> Bound | None:
    """Return the special method, if the class defines it in Python and is not nn.Module."""
    function = class_attribute(target.cls, name)
    if type(function) is not types.FunctionType or function is vars(nn.Module).get(name):
        return None
    return Bound(walk.heap.load_realised(function, attribute_path(target.path, name)), (target,))


def lookup(walk: Walk, target: Object, name: str) -> Value:
    """Do what `object.__getattribute__` does, and also find a module's weights and children."""
    if name == "__class__":
        return walk.heap.load_realised(target.cls, attribute_path(target.path, name))
    on_class = class_attribute(target.cls, name)
    if type(on_class) is not property:
        if name in target.fields:
            return rules.load_global_or_attribute(walk, target.fields[name])
        if name == "__dict__" and target.live is MISSING:
            return target.fields
        if name in (fields := static.field_names(target.cls)):
            return run_builtin(operator.getitem, target.content, fields.index(name))
        if inherits(target.cls, type) and type(on_class) not in static.SLOTS:
            members = class_attribute(target.live, "_member_map_")  # Those of an Enum.
            if members is not MISSING and name in members:
                return _read(walk, target, name, members[name])
            if (entry := class_attribute(target.live, name)) is not MISSING:
                return _bind(walk, entry, target, name, on_class=True)
        elif (
            target.live is not MISSING
            and (stored := static.stored(target.live, name)) is not MISSING
        ):
            return _read(
                walk,
                target,
                name,
                dict(stored) if type(stored) is types.MappingProxyType else stored,
            )
    return _bind(walk, on_class, target, name)


def _read(walk: Walk, target: Object, name: str, live: object) -> Value:
    """Return the walk's value for an attribute's live value."""
    is_owned = rules.owns_attributes(walk, target)
    return rules.load_global_or_attribute(
        walk, walk.heap.load(live, attribute_path(target.path, name), is_owned)
    )


def _bind(walk: Walk, entry: Any, target: Object, name: str, on_class: bool = False) -> Value:
    """Apply the descriptor protocol to an entry of the target's class, or `on_class` its own."""
    kind = type(entry)
    path = attribute_path(target.path, name)
    if entry is MISSING or kind in static.SLOTS:
        raise Raised(AttributeError)
    cls: Any = target if inherits(target.cls, type) else walk.heap.load_realised(target.cls)
    if kind is staticmethod:
        return walk.heap.load_realised(entry.__func__, path)
    if kind is types.ClassMethodDescriptorType or (
        kind is classmethod and static.from_torch(entry.__func__)
    ):
        return walk.heap.load_realised(entry.__get__(None, cls.live), path)
    if kind is classmethod:
        return Bound(walk.heap.load_realised(entry.__func__, path), (cls,))
    if not on_class:
        if kind in METHODS:
            return Bound(walk.heap.load_realised(entry, path), (target,))
        if kind is property:
            return walk.call(walk.heap.load_realised(entry.fget, path), [target])
        if kind.__name__ == "cached_property":
            return walk.call(walk.heap.load_realised(entry.func, path), [target])
        if kind.__name__ == "_lru_cache_wrapper":
            return Bound(walk.heap.load_realised(entry, path), (target,))
        if type(getter := class_attribute(kind, "__get__")) is types.FunctionType:
            return walk.call(
                walk.heap.load_realised(getter), [walk.heap.load_realised(entry, path), target, cls]
            )
    return _read(walk, target, name, entry)


def _of_builtin(walk: Walk, target: Value, name: str) -> Value:
    """Return an attribute of a constant or of a built-in container."""
    if type(target) is tuple and name == "numel":  # A slice of a shape that was an input.
        return Bound(walk.heap.load_realised(torch.Size.numel), (target,))
    if not hasattr(target, name):
        raise Raised(AttributeError)
    if name == "__class__":
        return walk.heap.load_realised(type(target))
    if callable(value := getattr(target, name)):
        return Bound(NativeMethod(name), (target,))
    return value if type(value) in CONSTANTS or type(target) is slice else UNKNOWN


def assign(walk: Walk, target: Value, name: str, value: Value) -> None:
    """Do `target.name = value`, walking any property or `__setattr__` on the way."""
    if isinstance(target, Tensor) and target.origin and name != "data":
        walk.heap.tensor_attributes[id(target.origin.live)][name] = value
    elif isinstance(target, Tensor) and name not in ("data", "requires_grad"):
        if target.fields is None:
            target.fields = walk.heap.track({})
        target.fields[name] = value
    if not isinstance(target, Object):
        return
    entry = class_attribute(target.cls, name)
    if hook := python_method(walk, target, "__setattr__"):
        walk.call(hook, [name, value])
    elif type(entry) is property:
        walk.call(walk.heap.load_realised(entry.fset), [target, value])
    else:
        overwrite(walk, target, name, value)


def overwrite(walk: Walk, target: Object, name: str, value: Value) -> None:
    """Do what `object.__setattr__` does, to the walk's view of the object only."""
    target.fields[name] = value
    if target.live is not MISSING:
        before = static.stored(target.live, name)
        if replaces(walk, Loaded(before, None, False), value) and inherits(target.cls, nn.Module):
            walk.findings.changed.add(id(target.live))


def replaces(walk: Walk, old: Value, new: Value) -> bool:
    """Note that `new` takes the place of `old`. False if it is only `old`, changed in place."""
    old, new = (value.origin if isinstance(value, Tensor) else value for value in (old, new))
    if not isinstance(old, Loaded):
        return True
    if isinstance(new, Loaded) and new.live is old.live:
        return False
    walk.findings.changed.update(
        map(id, [old.live, *(item for _, item in static.entries(old.live))])
    )
    return True
