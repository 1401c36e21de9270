"""Polyfills for functions of torch and the standard library that Dynamo does not trace into."""

from __future__ import annotations

import functools
import inspect
import math
import types
import typing

import torch
from torch.utils.checkpoint import checkpoint

from ..._dynamo import operators
from .. import protocols, rules, tensors
from ..state import Walk
from ..values import UNKNOWN, Bound, Object, Polyfill, ReachedBreak, Value, run_builtin
from .registry import builtin, polyfill


@polyfill(*operators.dynamo_functions("graph_break"))
@builtin(print)
def _graph_break(walk: Walk, /, *args: Value, **kwargs: Value) -> None:
    if walk.cursor.finished:
        raise ReachedBreak


@polyfill(checkpoint)
def _checkpoint(walk: Walk, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    its_own_keywords = inspect.unwrap(checkpoint).__kwdefaults__
    kwargs = {k: v for k, v in kwargs.items() if k not in (*its_own_keywords, "preserve_rng_state")}
    rules.graph_operation(walk, args, kwargs)
    return tensors.higher_order(walk, "tag_activation_checkpoint", [function], args, kwargs)


@polyfill(torch.cond)
def _cond(walk: Walk, pred: Value, true_fn: Value, false_fn: Value, operands: Value = ()) -> Value:
    rules.graph_operation(walk, [pred, operands], {})
    bodies = [false_fn, true_fn] if rules.operand(walk, pred) is False else [true_fn, false_fn]
    return tensors.higher_order(walk, "cond", bodies, protocols.unpack(walk, operands), {})


@polyfill(torch.Size.numel)
def _numel(walk: Walk, shape: Value) -> Value:
    return run_builtin(math.prod, rules.as_constant(walk, shape))


@polyfill(*operators.dynamo_functions("is_compiling", "is_dynamo_compiling"))
def _is_compiling(walk: Walk) -> Value:
    return True


@polyfill(torch.jit.is_tracing, torch.overrides.has_torch_function)
@polyfill(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def _never(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    rules.torch_query(walk, args, kwargs)
    return False


@polyfill(torch.jit.annotate)
def _annotate(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    rules.torch_query(walk, args, kwargs)
    return [*args, *kwargs.values()][-1]


@polyfill(typing.cast)
def _last(walk: Walk, *args: Value) -> Value:
    return args[-1]


@polyfill(functools.wraps)
def _wraps(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    return Polyfill(_last)


@polyfill(functools.partial)
def _partial(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    rules.construct(walk, args, kwargs)
    return Bound(args[0], args[1:], kwargs)


@polyfill(inspect.signature)
def _signature(walk: Walk, function: Value, **_: Value) -> Value:
    function, bound = rules.operand(walk, function), 0
    if isinstance(function, Bound):
        bound = len(function.args)
        function = function.function
    if not isinstance(function, Object) or function.cls is not types.FunctionType:
        return UNKNOWN
    signature = inspect.signature(function.live)
    return walk.heap.load_realised(
        signature.replace(parameters=[*signature.parameters.values()][bound:])
    )
