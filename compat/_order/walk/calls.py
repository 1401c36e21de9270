"""Decide what a call is: code to walk into, an operation of the graph, or a built-in."""

from __future__ import annotations

import collections
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..._base import static
from ..._base.paths import AccessPath
from ..._base.static import MISSING, class_attribute, inherits
from ..._dynamo.operators import DISABLE, FUNCTION_APPLY, INLINE, qualified_name
from . import attributes, machine, rules, tensors
from .cursor import operation_name
from .polyfills import methods, modules, polyfill_for
from .result import FunctionCall
from .state import Walk
from .values import (
    UNKNOWN,
    Bound,
    Cell,
    Function,
    Keywords,
    NativeMethod,
    Object,
    OutOfBudget,
    Polyfill,
    Raised,
    ReachedBreak,
    Tensor,
    Value,
    run_builtin,
)

_MODULE_CODE = ("torch.nn.modules.module", "torch.nn.modules.container")
# Of torch's layers, only these are simple enough to be made by the walk.
_WEIGHTLESS_LAYERS = {
    f"torch.nn.modules.{name}"
    for name in ("activation", "distance", "dropout", "flatten", "loss", "padding", "pooling")
}
_SILENT = ("logging", "warnings")


def call(walk: Walk, callee: Value, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Return the result of calling one of the walk's values."""
    callee = rules.operand(walk, callee)
    if isinstance(callee, Bound):
        return call(walk, callee.function, [*callee.args, *args], callee.kwargs | kwargs)
    if isinstance(callee, Polyfill):
        return callee.function(walk, *args, **kwargs)
    if isinstance(callee, NativeMethod):
        return methods.call(walk, callee.name, *args, **kwargs)
    if isinstance(callee, Function):
        rules.call_nested_function(walk, callee)
        return _enter(walk, callee, args, kwargs)
    if not isinstance(callee, Object):
        return rules.opaque_call(walk, args, kwargs)
    live = callee.live
    cls = callee.cls
    if polyfill := polyfill_for(live):
        return polyfill(walk, *args, **kwargs)
    if _is_function_apply(live):
        owner = walk.heap.load_realised(live.__self__, callee.path and callee.path.base)
        return _apply_function(walk, owner, args, kwargs)
    if INLINE in static.instance_dict(live):  # A scripted or compiled function.
        return call(walk, attributes.get(walk, callee, INLINE), args, kwargs)
    if cls is types.FunctionType:
        return _call_python_function(walk, callee, args, kwargs)
    if (
        walk.cursor.calls(live)
        or cls is types.BuiltinFunctionType
        or static.module_name(cls) == "torch._ops"
        or (inherits(cls, type) and static.module_name(live) == "numpy")
    ):
        return _call_graph_operation(walk, live, args, kwargs)
    if inherits(cls, type):
        return _construct(walk, callee, args, kwargs)
    if cls in attributes.METHODS:
        return methods.call(walk, live.__name__, *args, **kwargs)
    if cls is types.MethodType:
        parts = [attributes.get(walk, callee, name) for name in ("__func__", "__self__")]
        return call(walk, parts[0], [parts[1], *args], kwargs)
    if inherits(cls, functools.partial):
        fields: list[Any] = [attributes.get(walk, callee, n) for n in ("func", "args", "keywords")]
        function, first, named = fields
        rules.operands(walk, *first, *named.values())
        return call(walk, function, [*first, *args], named | kwargs)
    special = class_attribute(cls, "__call__")
    if inherits(cls, nn.Module) and static.from_torch(special):
        return modules.call(walk, callee, *args, **kwargs)
    if type(special) is types.FunctionType:
        return call(walk, walk.heap.load_realised(special, callee.path), [callee, *args], kwargs)
    if cls.__name__ == "_lru_cache_wrapper":
        return call(walk, attributes.get(walk, callee, "__wrapped__"), args, kwargs)
    return _call_graph_operation(walk, live, args, kwargs)


def _call_graph_operation(
    walk: Walk, live: object, args: Sequence[Value], kwargs: Keywords
) -> Value:
    """Call something that Dynamo has left in the graph, such as a torch function."""
    name = (
        operation_name(live)
        if static.module_name(live).startswith(("torch", "numpy")) or walk.cursor.calls(live)
        else ""
    )
    if not name:
        return rules.opaque_call(walk, args, kwargs)
    operands = rules.torch_function(walk, args, kwargs)
    if name in tensors.QUERIES and operands:
        return tensors.method(walk, name, operands[0])
    if operands or walk.cursor.calls(live) or static.module_name(live).startswith("numpy"):
        return tensors.apply(walk, name, operands)
    return UNKNOWN


def _call_python_function(
    walk: Walk, callee: Object, args: Sequence[Value], kwargs: Keywords
) -> Value:
    """Walk into a function, unless Dynamo has not traced through it."""
    live = callee.live
    defined_in = static.module_name(callee.live)
    package = defined_in.partition(".")[0]
    if vars(live).get(DISABLE) and walk.cursor.finished:
        raise ReachedBreak
    if package in _SILENT:
        return UNKNOWN
    if defined_in in _MODULE_CODE and live.__name__ in modules.METHODS:
        return call(walk, modules.METHODS[live.__name__], args, kwargs)
    if walk.cursor.calls(live) or package == "numpy":
        return _call_graph_operation(walk, live, args, kwargs)
    if defined_in in ("torch.nn.functional", "torch.functional") and live.__name__[0] != "_":
        rules.torch_function(walk, args, kwargs)  # An operation to 2.3, whatever this release does.
    function = _read_function(walk, callee)
    if package != "torch" and package not in sys.stdlib_module_names:
        return _enter(walk, function, args, kwargs)
    # Dynamo replaces much library code with its own versions, so a failure in it is no doubt.
    depth = len(walk.frames)
    try:
        return _enter(walk, function, args, kwargs)
    except (OutOfBudget, Raised, ReachedBreak):
        raise
    except Exception:
        del walk.frames[depth:]
        return rules.opaque_call(walk, args, kwargs)


def _read_function(walk: Walk, callee: Object) -> Function:
    """Return the walk's view of a live function: its code, defaults and closure."""
    live = callee.live

    def load(value: object, store: str, key: object, *then: str) -> Value:
        path = callee.path and AccessPath(AccessPath(callee.path, "attr", store), "item", key)
        for name in then:
            path = path and AccessPath(path, "attr", name)
        return walk.heap.load(value, path, callee.is_owned)

    def cell(index: int, name: str, real: object) -> Cell:
        if id(real) not in walk.heap.cells:
            value = static.stored(real, "cell_contents")
            outermost = walk.frames[0]
            if name in outermost.code.co_freevars and walk.trace.frame.locals.get(name) is value:
                walk.heap.cells[id(real)] = outermost.cells[name]
            else:
                loaded = (
                    UNKNOWN
                    if value is MISSING
                    else load(value, "__closure__", index, "cell_contents")
                )
                contents = rules.load_global_or_attribute(walk, loaded)
                walk.heap.cells[id(real)] = walk.heap.track(Cell(contents))
        return walk.heap.cells[id(real)]

    free = zip(live.__code__.co_freevars, live.__closure__ or (), strict=True)
    return Function(
        live.__code__,
        live.__globals__,
        tuple(load(value, "__defaults__", i) for i, value in enumerate(live.__defaults__ or ())),
        {k: load(value, "__kwdefaults__", k) for k, value in (live.__kwdefaults__ or {}).items()},
        tuple(cell(index, name, real) for index, (name, real) in enumerate(free)),
    )


def _enter(walk: Walk, function: Function, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Bind the arguments to the function's parameters, and run its code."""
    code = function.code
    if len(walk.frames) > 1 or not walk.trace.frame.wraps_needlessly(code):
        rules.enter_function(walk, args)
    count = code.co_argcount
    named = code.co_argcount + code.co_kwonlyargcount
    positional = code.co_varnames[:count]
    rest = iter(code.co_varnames[named:])
    by_name = code.co_varnames[code.co_posonlyargcount : named]
    variables = dict(zip(positional[::-1], function.defaults[::-1], strict=False))
    variables |= function.keyword_defaults
    variables |= zip(positional, args, strict=False)
    variables |= {name: value for name, value in kwargs.items() if name in by_name}
    if code.co_flags & inspect.CO_VARARGS:
        variables[next(rest)] = tuple(args[count:])
    if code.co_flags & inspect.CO_VARKEYWORDS:
        variables[next(rest)] = {k: value for k, value in kwargs.items() if k not in by_name}
    return machine.Machine(walk, function, variables).run()


def _construct(walk: Walk, callee: Object, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Call a class."""
    cls = callee.live
    rules.construct(walk, args, kwargs)
    if inherits(cls, BaseException):
        return Object(cls)
    if inherits(cls, enum.Enum) and len(args) == 1:
        members = class_attribute(cls, "_value2member_map_")
        member = run_builtin(operator.getitem, members, rules.as_constant(walk, args[0]))
        return UNKNOWN if member is UNKNOWN else walk.heap.load_realised(member)
    if fields := static.field_names(cls):
        defaults = class_attribute(cls, "_field_defaults")
        given = dict(zip(fields, args, strict=False)) | kwargs
        return Object(
            cls,
            content=tuple(given[n] if n in given else walk.heap.load(defaults[n]) for n in fields),
        )
    instance = Object(cls)
    for base in (dict, list, collections.deque):
        if inherits(cls, base):
            instance.content = base()
    if inherits(cls, types.SimpleNamespace) and not args:
        instance.fields.update(kwargs)
        return instance
    is_layer = inherits(cls, nn.Module) and static.module_name(cls) not in _WEIGHTLESS_LAYERS
    is_torch_object = is_layer or class_attribute(cls, "__enter__") is not MISSING
    init = class_attribute(cls, "__init__")
    if (static.from_torch(cls) and is_torch_object) or (
        class_attribute(cls, "__new__") is not object.__new__ and instance.content is MISSING
    ):
        return rules.opaque_call(walk, args, kwargs)
    if instance.content is MISSING:  # 2.3 rebuilt a container, or a model's output, in one piece.
        walk.heap.track(instance, is_created=True)
    call(walk, walk.heap.load_realised(init, callee.path), [instance, *args], kwargs)
    return instance


def _is_function_apply(live: Any) -> bool:
    return (
        type(live) in (types.MethodType, types.BuiltinMethodType)
        and static.is_a(live.__self__, torch.autograd.function.FunctionMeta)
        and live.__name__ == "apply"
    )


def _apply_function(walk: Walk, cls: Value, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Call `apply` of an `autograd.Function`."""
    examples = [tensor.example for tensor in rules.graph_operation(walk, args, kwargs)]
    tracked = [id(example) for example in examples if getattr(example, "requires_grad", False)]
    has_node = walk.cursor.has_call("autograd_function_apply")
    walk.findings.repeats_function_operand |= has_node and len(set(tracked)) < len(tracked)
    setup = attributes.get(walk, cls, "setup_context")
    takes_context = isinstance(setup, Object) and static.from_torch(setup.live)
    context = [Object(torch.autograd.function.FunctionCtx)] if takes_context else []
    forward = attributes.get(walk, cls, "forward")
    cursor = walk.cursor
    start = len(walk.cursor.claimed)
    result = tensors.higher_order(
        walk, "autograd_function_apply", [forward], [*context, *args], kwargs
    )
    for node in cursor.claimed[start : start + 1]:
        if qualified_name(node) == FUNCTION_APPLY and not walk.in_subgraph:
            written = tuple(tensors.as_operand(rules.operand(walk, value)) for value in args)
            walk.findings.function_calls[node] = FunctionCall(written, isinstance(result, Tensor))
    return result
