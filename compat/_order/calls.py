"""Decide what a call is: code to walk into, an operation of the graph, or a built-in."""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import types
from typing import Any

import torch
from torch import nn

from .. import _static
from .._paths import Path
from .._static import MISSING, class_attribute, inherits
from . import attributes, library, machine, modules, rules, tensors
from .cursor import name_of
from .state import Walk
from .values import (
    UNKNOWN,
    Bound,
    Cell,
    Ended,
    Exhausted,
    Function,
    Lost,
    Model,
    Object,
)

_MODULE_CODE = ("torch.nn.modules.module", "torch.nn.modules.container")
_SILENT = ("logging", "warnings")


def call(walk: Walk, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    callee = walk.touch(callee)
    if type(callee) is Bound:
        return call(walk, callee.function, [*callee.args, *args], callee.kwargs | kwargs)
    if type(callee) is Model:
        return callee.function(walk, *args, **kwargs)
    if type(callee) is Function:
        rules.call_nested_function(walk, callee)
        return _enter(walk, callee, args, kwargs)
    if type(callee) is not Object:
        return opaque(walk, args, kwargs)
    live, cls = callee.live, callee.cls
    if model := library.model_of(live):
        return model(walk, *args, **kwargs)
    if _is_function_apply(live):
        owner = walk.adopt(live.__self__, callee.path and callee.path.base)
        return _apply_function(walk, owner, args, kwargs)
    if "_torchdynamo_inline" in _static.instance_dict(live):  # A scripted or compiled function.
        return call(walk, attributes.get(walk, callee, "_torchdynamo_inline"), args, kwargs)
    if cls is types.FunctionType:
        return _function(walk, callee, args, kwargs)
    if (
        walk.cursor.calls(live)
        or cls is types.BuiltinFunctionType
        or _static.home(cls) == "torch._ops"
    ):
        return _operation(walk, live, args, kwargs)
    if inherits(cls, type):
        return _construct(walk, callee, args, kwargs)
    if cls in attributes.METHODS:
        return library.method(walk, live.__name__, *args, **kwargs)
    if cls is types.MethodType:
        parts = [attributes.get(walk, callee, name) for name in ("__func__", "__self__")]
        return call(walk, parts[0], [parts[1], *args], kwargs)
    if inherits(cls, functools.partial):
        function, first, named = (
            attributes.get(walk, callee, n) for n in ("func", "args", "keywords")
        )
        rules.operands(walk, *first, *named.values())
        return call(walk, function, [*first, *args], named | kwargs)
    special = class_attribute(cls, "__call__")
    if inherits(cls, nn.Module) and _static.from_torch(special):
        return modules.call(walk, callee, *args, **kwargs)
    if type(special) is types.FunctionType:
        return call(walk, walk.adopt(special, callee.path), [callee, *args], kwargs)
    if cls.__name__ == "_lru_cache_wrapper":
        return call(walk, attributes.get(walk, callee, "__wrapped__"), args, kwargs)
    return _operation(walk, live, args, kwargs)


def opaque(walk: Walk, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A call that the walk cannot see into. Writing order is only a guess at its touches."""
    before = len(walk.touched)
    rules.graph_operation(walk, args, kwargs)
    fresh = list(walk.touched)[before:] if len(walk.touched) > before + 1 else ()
    if sum(key in walk.task.inputs for key in fresh) > 1:
        walk.suspect("it passes inputs to code that cannot be followed", before)
    return UNKNOWN


def _operation(walk: Walk, live: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """A call of torch's or NumPy's, or of anything else that Dynamo left in the graph."""
    name = (
        name_of(live)
        if _static.home(live).startswith(("torch", "numpy")) or walk.cursor.calls(live)
        else ""
    )
    if not name:
        return opaque(walk, args, kwargs)
    operands = rules.torch_function(walk, args, kwargs)
    if name in tensors.QUERIES and operands:
        return tensors.method(walk, name, operands[0])
    if operands or walk.cursor.calls(live):
        return tensors.apply(walk, name, operands)
    return UNKNOWN


def _function(walk: Walk, callee: Object, args: list[Any], kwargs: dict[str, Any]) -> Any:
    live, home = callee.live, _static.home(callee.live)
    package = home.partition(".")[0]
    if vars(live).get("_torchdynamo_disable") and walk.cursor.finished:
        raise Ended
    if package in _SILENT:
        return UNKNOWN
    if home in _MODULE_CODE and live.__name__ in modules.METHODS:
        return call(walk, modules.METHODS[live.__name__], args, kwargs)
    if walk.cursor.calls(live) or package == "numpy":
        return _operation(walk, live, args, kwargs)
    if home in ("torch.nn.functional", "torch.functional") and live.__name__[0] != "_":
        rules.torch_function(walk, args, kwargs)  # An operation to 2.3, whatever this release does.
    function = _read_function(walk, callee)
    if package != "torch" and package not in sys.stdlib_module_names:
        return _enter(walk, function, args, kwargs)
    # Dynamo has its own account of much library code, so a dead end in it means little.
    depth = walk.depth
    try:
        return _enter(walk, function, args, kwargs)
    except Exhausted:
        raise
    except Lost:
        del walk.frames[depth:]
        return opaque(walk, args, kwargs)


def _read_function(walk: Walk, callee: Object) -> Function:
    live = callee.live

    def load(value: Any, store: str, key: Any, *then: str) -> Any:
        path = callee.path and Path(Path(callee.path, "attr", store), "item", key)
        for name in then:
            path = path and Path(path, "attr", name)
        return walk.load(value, path, callee.owned)

    def cell(index: int, name: str, real: Any) -> Cell:
        if id(real) not in walk.cells:
            value, outermost = _static.stored(real, "cell_contents"), walk.frames[0]
            if name in outermost.code.co_freevars and walk.task.frame.locals.get(name) is value:
                walk.cells[id(real)] = outermost.cells[name]
            else:
                loaded = (
                    UNKNOWN
                    if value is MISSING
                    else load(value, "__closure__", index, "cell_contents")
                )
                walk.cells[id(real)] = Cell(rules.load_global_or_attribute(walk, loaded))
        return walk.cells[id(real)]

    free = zip(live.__code__.co_freevars, live.__closure__ or (), strict=True)
    return Function(
        live.__code__,
        live.__globals__,
        tuple(load(value, "__defaults__", i) for i, value in enumerate(live.__defaults__ or ())),
        {k: load(value, "__kwdefaults__", k) for k, value in (live.__kwdefaults__ or {}).items()},
        tuple(cell(index, name, real) for index, (name, real) in enumerate(free)),
    )


def _enter(walk: Walk, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
    rules.enter_function(walk, args)
    code = function.code
    count, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    positional, rest = code.co_varnames[:count], iter(code.co_varnames[named:])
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


def _construct(walk: Walk, callee: Object, args: list[Any], kwargs: dict[str, Any]) -> Any:
    cls = callee.live
    rules.construct(walk, args, kwargs)
    if inherits(cls, BaseException):
        return Object(cls)
    if fields := _static.field_names(cls):
        defaults = class_attribute(cls, "_field_defaults")
        given = dict(zip(fields, args, strict=False)) | kwargs
        return Object(
            cls, content=tuple(given[n] if n in given else walk.load(defaults[n]) for n in fields)
        )
    made = Object(cls)
    for base in (dict, list, collections.deque):
        if inherits(cls, base):
            made.content = base()
    is_torch_object = inherits(cls, nn.Module) or class_attribute(cls, "__enter__") is not MISSING
    init = class_attribute(cls, "__init__")
    if (_static.from_torch(cls) and is_torch_object) or (
        class_attribute(cls, "__new__") is not object.__new__ and made.content is MISSING
    ):
        return opaque(walk, args, kwargs)
    call(walk, walk.adopt(init, callee.path), [made, *args], kwargs)
    return made


def _is_function_apply(live: Any) -> bool:
    return (
        type(live) in (types.MethodType, types.BuiltinMethodType)
        and _static.is_a(live.__self__, torch.autograd.function.FunctionMeta)
        and live.__name__ == "apply"
    )


def _apply_function(walk: Walk, cls: Object, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """`autograd.Function.apply`."""
    rules.graph_operation(walk, args, kwargs)
    takes_context = _static.from_torch(attributes.get(walk, cls, "setup_context").live)
    context = [Object(torch.autograd.function.FunctionCtx)] * takes_context
    forward = attributes.get(walk, cls, "forward")
    return tensors.higher_order(
        walk, "autograd_function_apply", [forward], [*context, *args], kwargs
    )
