"""Built-ins that ask about an object, or compute with constants."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
import os
import struct
import sys
from collections.abc import Callable

import torch

from ...._base import static
from ...._base.static import MISSING, inherits
from .. import attributes, protocols, rules, tensors
from ..state import Walk
from ..values import UNKNOWN, Bound, Function, Object, Raised, Super, Tensor, Value, run_builtin
from .registry import builtin

builtin(bool)(protocols.truth)
builtin(len)(protocols.length)
builtin(operator.truth)(protocols.truth)
builtin(operator.setitem)(protocols.store_item)
builtin(operator.contains)(protocols.contains)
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


@builtin(operator.not_)
def _not(walk: Walk, value: Value) -> Value:
    return run_builtin(operator.not_, protocols.truth(walk, value))


@builtin(operator.is_, operator.is_not, pass_original=True)
def _is(function: Callable[..., object], walk: Walk, left: Value, right: Value) -> Value:
    return run_builtin(operator.eq, protocols.is_same(left, right), function is operator.is_)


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
_OPERATORS += ["and_", "or_", "eq", "ne", "lt", "le", "gt", "ge", "pos", "invert"]
_OPERATORS += ["lshift", "rshift", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"]
_OPERATORS += ["imatmul", "iand", "ior", "ixor", "ilshift", "irshift"]


@builtin(*(getattr(operator, name) for name in _OPERATORS), pass_original=True, computes=True)
@builtin(operator.getitem, operator.delitem, operator.concat, operator.iconcat, pass_original=True)
def _operator(function: Callable[..., object], walk: Walk, *values: Value) -> Value:
    return protocols.operate(walk, function, *values)


@builtin(math.sqrt, math.floor, math.ceil, pass_original=True, computes=True)
@builtin(abs, operator.abs, divmod, float, int, pow, round, pass_original=True, computes=True)
@builtin(bin, bytes, chr, complex, format, hex, oct, ord, range, repr, pass_original=True)
@builtin(slice, str, operator.index, operator.countOf, operator.indexOf, pass_original=True)
@builtin(itertools.count, bisect.bisect_left, bisect.bisect_right, sys.intern, pass_original=True)
@builtin(os.fspath, struct.pack, struct.unpack, pass_original=True)
@builtin(*(f for f in vars(math).values() if type(f) is type(len)), pass_original=True)
@builtin(torch.Size, torch.device, torch.finfo, torch.iinfo, pass_original=True)
@builtin(torch.promote_types, torch.get_default_dtype, pass_original=True)
def _compute(
    function: Callable[..., object], walk: Walk, /, *args: Value, **kwargs: Value
) -> Value:
    """Call a function that computes with constants alone."""
    args, kwargs = rules.as_constant(walk, (args, kwargs))
    if function in (abs, operator.abs) and isinstance(args[0], Tensor):
        return tensors.apply(walk, "abs", rules.graph_operation(walk, args, kwargs))
    if function in (str, repr) and args and _is_plain_class(args[0]):
        return type.__repr__(args[0].live)
    args = tuple(_as_number(walk, arg) for arg in args)
    if any(isinstance(arg, (Object, Tensor, Function, Bound)) for arg in args):
        rules.graph_operation(walk, args, kwargs)
        return UNKNOWN
    return run_builtin(function, *args, **kwargs)


def _is_plain_class(value: Value) -> bool:
    """Tell whether the value is a class whose metaclass leaves it the usual text."""
    if not isinstance(value, Object) or not inherits(value.cls, type):
        return False
    names = ("__repr__", "__str__")
    return all(
        static.class_attribute(value.cls, n) is static.class_attribute(type, n) for n in names
    )


def _as_number(walk: Walk, value: Value) -> Value:
    """Return the number that a NumPy scalar or a tensor is known to be, or else the value."""
    number = tensors.method(walk, "item", value) if isinstance(value, Tensor) else UNKNOWN
    return value if number is UNKNOWN else number
