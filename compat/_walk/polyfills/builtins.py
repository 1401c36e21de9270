"""Built-ins that ask about an object, or compute with constants."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable

import torch

from ..._base import static
from ..._base.static import MISSING, inherits
from .. import attributes, protocols, rules, tensors
from ..state import Walk
from ..values import UNKNOWN, Bound, Function, Object, Raised, Super, Tensor, Value, run_builtin
from .registry import builtin

builtin(bool)(protocols.truth)
builtin(len)(protocols.length)
builtin(setattr)(attributes.assign)
builtin(vars)(functools.partial(attributes.get, name="__dict__"))


@builtin(isinstance)
def is_instance(walk: Walk, value: Value, classes: Value) -> Value:
    cls = protocols.type_of(value)
    return UNKNOWN if cls is UNKNOWN else _is_subclass(walk, walk.heap.load_realised(cls), classes)


@builtin(issubclass)
def _is_subclass(walk: Walk, cls: Value, classes: Value) -> Value:
    if isinstance(classes, tuple):
        return run_builtin(
            any, [_is_subclass(walk, cls, c) for c in rules.operands(walk, *classes)]
        )
    if not isinstance(cls, Object) or not isinstance(classes, Object):
        return UNKNOWN
    if static.module_name(classes.live) in ("collections.abc", "numbers", "typing", "types"):
        return run_builtin(issubclass, cls.live, classes.live)
    return inherits(cls.live, classes.live) if inherits(classes.cls, type) else UNKNOWN


@builtin(torch.is_tensor)
def _is_tensor(walk: Walk, value: Value) -> Value:
    return is_instance(walk, value, walk.heap.load_realised(torch.Tensor))


@builtin(getattr)
def _getattr(walk: Walk, target: Value, name: Value, default: Value = MISSING) -> Value:
    try:
        return attributes.get(walk, target, name) if isinstance(name, str) else UNKNOWN
    except Raised as raised:
        if default is MISSING or not inherits(raised.args[0], AttributeError):
            raise
        return default


@builtin(hasattr)
def _hasattr(walk: Walk, target: Value, name: Value) -> Value:
    if not isinstance(name, str):
        return UNKNOWN
    if isinstance(target, Object) and static.stored(target.live, name) is not MISSING:
        return True  # This does not realise the value.
    absent = Object(object)
    attribute = _getattr(walk, target, name, absent)
    return UNKNOWN if attribute is UNKNOWN else attribute is not absent


@builtin(callable)
def _callable(walk: Walk, value: Value) -> Value:
    cls = protocols.type_of(value)
    return UNKNOWN if cls is UNKNOWN else static.class_attribute(cls, "__call__") is not MISSING


@builtin(type)
def _type(walk: Walk, value: Value) -> Value:
    cls = protocols.type_of(value)
    return UNKNOWN if cls is UNKNOWN else walk.heap.load_realised(cls)


@builtin(super)
def _super(walk: Walk, *args: Value) -> Super:
    if not args:
        frame = walk.frames[-1]
        args = frame.cells["__class__"].value, frame.cells[frame.code.co_varnames[0]].value
    cls, receiver = rules.operands(walk, *args)
    return Super(cls.live, receiver)


_OPERATORS = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "neg", "xor"]
_OPERATORS += ["and_", "or_", "iadd", "imul", "getitem", "eq", "ne", "lt", "le", "gt", "ge"]


@builtin(*(getattr(operator, name) for name in _OPERATORS), pass_original=True)
def _operator(function: Callable[..., object], walk: Walk, *values: Value) -> Value:
    return protocols.operate(walk, function, *values)


@builtin(abs, chr, complex, divmod, float, format, int, ord, pow, pass_original=True)
@builtin(range, repr, round, slice, str, operator.index, itertools.count, pass_original=True)
@builtin(*(f for f in vars(math).values() if type(f) is type(len)), pass_original=True)
@builtin(torch.Size, torch.device, torch.finfo, torch.iinfo, pass_original=True)
@builtin(torch.promote_types, torch.get_default_dtype, pass_original=True)
def _compute(
    function: Callable[..., object], walk: Walk, /, *args: Value, **kwargs: Value
) -> Value:
    """Call a function that computes with constants alone."""
    args, kwargs = rules.as_constant(walk, (args, kwargs))
    if any(isinstance(arg, (Object, Tensor, Function, Bound)) for arg in args):
        operands = rules.graph_operation(walk, args, kwargs)
        return tensors.apply(walk, "abs", operands) if function is abs else UNKNOWN
    return run_builtin(function, *args, **kwargs)
