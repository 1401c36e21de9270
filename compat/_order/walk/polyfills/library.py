"""Polyfills for functions of torch and the standard library that Dynamo does not trace into."""

from __future__ import annotations

import collections
import copy
import functools
import inspect
import math
import operator
import random
import re
import types
import typing
from collections.abc import Callable

import torch
from torch.utils.checkpoint import checkpoint

from ...._base import static
from ...._base.static import MISSING
from ...._dynamo import operators
from .. import attributes, protocols, rules, tensors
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


@polyfill(operator.itemgetter)
def _item_getter(walk: Walk, *keys: Value) -> Value:
    return Polyfill(functools.partial(_get_each, operator.getitem, keys))


@polyfill(operator.attrgetter)
def _attribute_getter(walk: Walk, *names: Value) -> Value:
    return Polyfill(functools.partial(_get_each, getattr, names))


def _get_each(getter: object, keys: tuple[Value, ...], walk: Walk, target: Value) -> Value:
    function = walk.heap.load_realised(getter)
    results = []
    for key in rules.operands(walk, *keys):
        value = target
        steps = key.split(".") if getter is getattr else [key]
        for step in steps:
            value = walk.call(function, [value, step])
        results.append(value)
    return results[0] if len(results) == 1 else tuple(results)


@polyfill(operator.methodcaller)
def _method_caller(walk: Walk, name: Value, /, *args: Value, **kwargs: Value) -> Value:
    def call(walk: Walk, target: Value) -> Value:
        return walk.call(_get_each(getattr, (name,), walk, target), args, kwargs)

    return Polyfill(call)


@builtin(vars(collections)["_count_elements"])
def _count_elements(walk: Walk, counter: Value, iterable: Value) -> None:
    counts = protocols.content(counter)
    for item in rules.as_constant(walk, protocols.unpack(walk, iterable)):
        counts[item] = rules.as_constant(walk, counts.get(item, 0)) + 1


@builtin(copy.copy)
def _shallow_copy(walk: Walk, value: Value) -> Value:
    if not isinstance(value, Object):
        return copy.copy(value) if type(value) in (list, dict, set, collections.deque) else value
    if (result := protocols.call_special(walk, value, "__copy__")) is not MISSING:
        return result
    names = [*static.instance_dict(value.live), *value.fields]
    fields = {name: attributes.lookup(walk, value, name) for name in names}
    content = MISSING if value.content is MISSING else copy.copy(value.content)
    return walk.heap.track(Object(value.cls, content=content, fields=fields), is_created=True)


@builtin(types.MappingProxyType)
def _read_only(walk: Walk, mapping: Value) -> Value:
    return mapping


@builtin(re.match, re.fullmatch, re.search, pass_original=True)
def _match(function: Callable[..., object], walk: Walk, /, *args: Value) -> Value:
    return walk.heap.load_realised(run_builtin(function, *args)) if _are_text(args) else UNKNOWN


@builtin(re.split, re.findall, re.sub, re.escape, pass_original=True)
def _edit_text(function: Callable[..., object], walk: Walk, /, *args: Value) -> Value:
    return run_builtin(function, *args) if _are_text(args) else UNKNOWN


def _are_text(values: tuple[Value, ...]) -> bool:
    return all(type(value) in (str, int) for value in values)


@polyfill(torch.nn.Parameter)
def _parameter(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    """Return the input that Dynamo has made for this call of `nn.Parameter`."""
    for data in rules.graph_operation(walk, args, kwargs):
        if not data.origin:
            continue
        for made in walk.trace.made_parameters:
            is_new = id(made) not in walk.heap.realised
            if is_new and made.is_set_to(data.origin.live):
                return rules.make_input(walk, made)
    return UNKNOWN


@builtin(random.random, random.Random.random, random.Random.uniform)
@builtin(random.Random.randint, random.Random.randrange)
def _draw(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    """Return the input that Dynamo has made for this random number."""
    made = walk.trace.random_values.get(walk.random_draws)
    walk.random_draws += 1
    return UNKNOWN if made is None else rules.make_input(walk, made)


@polyfill(inspect.signature)
def _signature(walk: Walk, function: Value, **_: Value) -> Value:
    function = rules.operand(walk, function)
    bound = 0
    if isinstance(function, Bound):
        bound = len(function.args)
        function = function.function
    if not isinstance(function, Object) or function.cls is not types.FunctionType:
        return UNKNOWN
    signature = inspect.signature(function.live)
    return walk.heap.load_realised(
        signature.replace(parameters=[*signature.parameters.values()][bound:])
    )
