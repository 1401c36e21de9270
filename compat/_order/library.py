"""Models of the built-ins and library functions that traced code calls."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import math
import operator
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from .. import _static
from .._static import MISSING, inherits
from . import attributes, calls, protocols, rules, tensors
from .state import CONSTANTS, Walk
from .values import (
    UNKNOWN,
    Bound,
    Ended,
    Function,
    Lost,
    Model,
    Object,
    Raised,
    Super,
    Tensor,
    natively,
)


def model_of(live: Any) -> Callable[..., Any] | None:
    # The class methods of built-ins are new objects at each lookup.
    if type(live) is types.BuiltinMethodType and (
        model := _CLASS_METHODS.get((id(live.__self__), live.__name__))
    ):
        return model
    return _table().get(id(live))


def method(walk: Walk, name: str, receiver: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method that is written in C: of a tensor, a container, a constant or `object`."""
    receiver = walk.touch(receiver)
    if type(receiver) is Tensor:
        return tensors.method(walk, name, receiver, *args, **kwargs)
    if type(receiver) is Object:
        if name == "__getattribute__":
            return attributes.lookup(walk, receiver, *args)
        if name == "__setattr__":
            return attributes.overwrite(walk, receiver, *args)
        if name == "__init__" and inherits(receiver.cls, collections.defaultdict) and args:
            receiver.fields["default_factory"], args = args[0], args[1:]
        if receiver.content is MISSING:
            return None if name == "__init__" else calls.opaque(walk, list(args), kwargs)
        receiver = receiver.content
    if not hasattr(receiver, name) or "key" in kwargs:
        raise Lost(f"the method {name} is not supported")
    if type(receiver) in CONSTANTS or name in ("index", "count", "remove", "add"):
        args, kwargs = walk.settle(args), walk.settle(kwargs)
        receiver = walk.settle(receiver) if name in ("index", "count") else receiver
    elif args and name in ("update", "__init__") and type(receiver) is dict:
        args = (protocols.mapping(walk, args[0]),)
    elif args and name in ("update", "__init__", "extend"):
        args = (protocols.unpack(walk, args[0]), *args[1:])
    elif args and not name.startswith("append"):
        args = (walk.settle(args[0]), *args[1:])
    return natively(getattr(receiver, name), *args, **kwargs)


def is_instance(walk: Walk, value: Any, classes: Any) -> Any:
    cls = protocols.type_of(value)
    return UNKNOWN if cls is UNKNOWN else _is_subclass(walk, walk.adopt(cls), classes)


def _is_subclass(walk: Walk, cls: Any, classes: Any) -> Any:
    if type(classes) is tuple:
        return natively(any, [_is_subclass(walk, cls, walk.touch(one)) for one in classes])
    if type(cls) is not Object or type(classes) is not Object:
        return UNKNOWN
    if _static.home(classes.live) in ("collections.abc", "numbers", "typing", "types"):
        return natively(issubclass, cls.live, classes.live)
    return inherits(cls.live, classes.live) if inherits(classes.cls, type) else UNKNOWN


def _is_tensor(walk: Walk, value: Any) -> Any:
    return is_instance(walk, value, walk.adopt(torch.Tensor))


def _getattr(walk: Walk, target: Any, name: Any, default: Any = MISSING) -> Any:
    try:
        return attributes.get(walk, target, name) if type(name) is str else UNKNOWN
    except Raised as raised:
        if default is MISSING or not inherits(raised.args[0], AttributeError):
            raise
        return default


def _hasattr(walk: Walk, target: Any, name: Any) -> Any:
    if type(target) is Object and _static.stored(target.live, name) is not MISSING:
        return True  # Without touching it.
    absent = object()
    found = _getattr(walk, target, name, absent)
    return UNKNOWN if found is UNKNOWN else found is not absent


def _callable(walk: Walk, value: Any) -> Any:
    cls = protocols.type_of(value)
    return UNKNOWN if cls is UNKNOWN else _static.class_attribute(cls, "__call__") is not MISSING


def _type(walk: Walk, value: Any) -> Any:
    cls = protocols.type_of(value)
    return UNKNOWN if cls is UNKNOWN else walk.adopt(cls)


def _super(walk: Walk, *args: Any) -> Super:
    frame = walk.frames[-1]
    names = ("__class__", frame.code.co_varnames[0]) if not args else ()
    cls, receiver = args or (walk.touch(frame.cells[name].value) for name in names)
    return Super(cls.live, receiver)


def _next(walk: Walk, iterator: Any, *default: Any) -> Any:
    return natively(next, protocols.iterate(walk, iterator), *default)


def _dict(walk: Walk, items: Any = (), /, **named: Any) -> Any:
    return protocols.mapping(walk, items) | named


def _from_keys(walk: Walk, keys: Any, value: Any = None) -> Any:
    return natively(dict.fromkeys, walk.settle(protocols.unpack(walk, keys)), value)


def _set(walk: Walk, iterable: Any = ()) -> Any:
    return natively(set, walk.settle(protocols.unpack(walk, iterable)))


def _deque(walk: Walk, /, *args: Any, **kwargs: Any) -> Any:
    rules.construct(walk, list(args), kwargs)
    return _touching(_over_iterables(collections.deque, 1))(walk, *args, **kwargs)


def _flatten(walk: Walk, iterables: Any) -> Any:
    parts = protocols.unpack(walk, iterables)
    return iter([item for part in parts for item in protocols.unpack(walk, part)])


_CLASS_METHODS: dict[tuple[int, str], Callable[..., Any]] = {
    (id(dict), "fromkeys"): _from_keys,
    (id(itertools.chain), "from_iterable"): _flatten,
}


def _numel(walk: Walk, shape: Any) -> Any:
    return natively(math.prod, walk.settle(shape))


def _reversed(walk: Walk, value: Any) -> Any:
    return reversed(protocols.unpack(walk, value))


def _map(walk: Walk, function: Any, *iterables: Any) -> Any:
    rows = zip(*(protocols.unpack(walk, one) for one in iterables), strict=False)
    return iter([calls.call(walk, function, list(row), {}) for row in rows])


def _filter(walk: Walk, function: Any, iterable: Any) -> Any:
    items = protocols.unpack(walk, iterable)
    tests = items if function is None else _map(walk, function, items)
    answers = [protocols.truth(walk, walk.touch(test)) for test in tests]
    return natively(lambda: iter(list(itertools.compress(items, answers))))


def _reduce(walk: Walk, function: Any, iterable: Any, *initial: Any) -> Any:
    total, *items = *initial, *protocols.unpack(walk, iterable)
    for item in items:
        total = calls.call(walk, function, [total, item], {})
    return total


def _accumulate(walk: Walk, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    step = functools.partial(calls.call, walk, func or walk.adopt(operator.add))
    items = protocols.unpack(walk, iterable)
    return iter(list(itertools.accumulate(items, lambda *pair: step([*pair], {}), initial=initial)))


def _sum(walk: Walk, iterable: Any, start: Any = 0) -> Any:
    return _reduce(walk, walk.adopt(operator.add), iterable, start)


def _ranking(function: Any) -> Callable[..., Any]:
    """`sorted`, `min` or `max`."""

    def model(walk: Walk, /, *args: Any, key: Any = None, **kwargs: Any) -> Any:
        items = protocols.unpack(walk, args[0]) if len(args) == 1 else list(args)
        ranks = walk.settle(list(items if key is None else _map(walk, key, items)))
        if not items:
            return natively(function, items, **kwargs)
        chosen = natively(function, range(len(items)), key=ranks.__getitem__, **kwargs)
        if chosen is UNKNOWN:
            return chosen
        return items[chosen] if type(chosen) is int else [items[index] for index in chosen]

    return model


def _all_or_any(function: Any) -> Callable[..., Any]:
    def model(walk: Walk, iterable: Any) -> Any:
        items = protocols.unpack(walk, iterable)
        return natively(function, (protocols.truth(walk, walk.touch(item)) for item in items))

    return model


def _over_iterables(function: Any, count: int | None) -> Callable[..., Any]:
    """A function that only rearranges the items of its first `count` arguments."""

    def model(walk: Walk, /, *args: Any, **kwargs: Any) -> Any:
        iterables = [_counted(walk, protocols.iterate(walk, arg)) for arg in args[:count]]
        return natively(function, *iterables, *args[len(iterables) :], **kwargs)

    return model


def _counted(walk: Walk, items: Any) -> Any:
    for item in items:
        walk.tick()
        yield item


def _pure(function: Any) -> Callable[..., Any]:
    """A function of constants."""

    def model(walk: Walk, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = walk.settle(args), walk.settle(kwargs)
        if any(type(arg) in (Object, Tensor, Function, Bound) for arg in args):
            operands = rules.graph_operation(walk, args, kwargs)
            return tensors.apply(walk, "abs", operands) if function is abs else UNKNOWN
        return natively(function, *args, **kwargs)

    return model


def _graph_break(walk: Walk, *args: Any, **kwargs: Any) -> None:
    if walk.cursor.finished:
        raise Ended


def _checkpoint(walk: Walk, function: Any, *args: Any, **kwargs: Any) -> Any:
    own = torch.utils.checkpoint.checkpoint.__wrapped__.__kwdefaults__  # type: ignore[attr-defined]
    kwargs = {k: v for k, v in kwargs.items() if k not in (*own, "preserve_rng_state")}
    rules.graph_operation(walk, args, kwargs)
    return tensors.higher_order(walk, "tag_activation_checkpoint", [function], args, kwargs)


def _cond(walk: Walk, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    rules.graph_operation(walk, [pred, operands], {})
    bodies = [false_fn, true_fn] if walk.touch(pred) is False else [true_fn, false_fn]
    return tensors.higher_order(walk, "cond", bodies, protocols.unpack(walk, operands), {})


def _partial(walk: Walk, /, *args: Any, **kwargs: Any) -> Bound:
    rules.construct(walk, list(args), kwargs)
    return Bound(args[0], args[1:], kwargs)


def _signature(walk: Walk, function: Any, **_: Any) -> Any:
    function = walk.touch(function)
    bound = len(function.args) if type(function) is Bound else 0
    function = function.function if type(function) is Bound else function
    if type(function) is not Object or function.cls is not types.FunctionType:
        return UNKNOWN
    signature = inspect.signature(function.live)
    return walk.adopt(signature.replace(parameters=list(signature.parameters.values())[bound:]))


def _last(walk: Walk, *args: Any) -> Any:
    return args[-1]


def _constant(value: Any) -> Callable[..., Any]:
    return lambda walk, *args, **kwargs: value


def _operator(function: Any) -> Callable[..., Any]:
    return lambda walk, *values: protocols.operate(walk, function, *values)


@functools.cache
def _table() -> dict[int, Callable[..., Any]]:
    from torch import _dynamo

    operators = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "neg", "xor"]
    operators += ["and_", "or_", "iadd", "imul", "getitem", "eq", "ne", "lt", "le", "gt", "ge"]
    pure = [abs, complex, divmod, float, format, int, pow, range, repr, round, slice, str]
    pure += [chr, ord, operator.index, itertools.count]
    pure += [torch.Size, torch.device, torch.finfo, torch.iinfo, torch.promote_types]
    pure += [torch.get_default_dtype, *(f for f in vars(math).values() if type(f) is type(len))]
    rearranging: dict[Any, int | None] = {list: 1, tuple: 1, enumerate: 1, zip: None}
    rearranging |= {itertools.islice: 1, itertools.pairwise: 1, itertools.cycle: 1}
    rearranging |= {itertools.combinations: 1, itertools.permutations: 1, itertools.repeat: 0}
    rearranging |= dict.fromkeys((itertools.chain, itertools.product, itertools.zip_longest))
    builtins: dict[Any, Callable[..., Any]] = {
        **{function: _pure(function) for function in pure},
        **{function: _over_iterables(function, count) for function, count in rearranging.items()},
        **{function: _ranking(function) for function in (sorted, min, max)},
        **{function: _all_or_any(function) for function in (all, any)},
        **{function: _operator(function) for function in map(vars(operator).get, operators)},
        set: _set,
        frozenset: _set,
        dict: _dict,
        bool: protocols.truth,
        len: protocols.length,
        iter: protocols.iterate,
        isinstance: is_instance,
        issubclass: _is_subclass,
        getattr: _getattr,
        hasattr: _hasattr,
        setattr: attributes.assign,
        vars: functools.partial(attributes.get, name="__dict__"),
        callable: _callable,
        type: _type,
        super: _super,
        next: _next,
        reversed: _reversed,
        map: _map,
        filter: _filter,
        sum: _sum,
        functools.reduce: _reduce,
        itertools.accumulate: _accumulate,
        print: _graph_break,
        torch.is_tensor: _is_tensor,
    }
    others: dict[Any, Callable[..., Any]] = {
        collections.deque: _deque,
        functools.partial: _partial,
        functools.wraps: _constant(Model(_last)),
        inspect.signature: _signature,
        typing.cast: _last,
        torch.jit.annotate: _question(_last),
        torch.utils.checkpoint.checkpoint: _checkpoint,
        torch.cond: _cond,
        torch.Size.numel: _numel,
        _dynamo.graph_break: _graph_break,
    }
    # What Dynamo answers in place of these, in the releases that have them.
    for holder in (torch.compiler, torch.jit, torch.overrides, _dynamo, torch._utils):
        for name, function in vars(holder).items():
            if name in ("is_compiling", "is_dynamo_compiling"):
                others[function] = _constant(True)
            elif name == "is_tracing" or name.startswith("has_torch_function"):
                others[function] = _question(_constant(False))
    others |= {function: _touching(model) for function, model in builtins.items()}
    return {id(function): model for function, model in others.items()}


def _question(model: Callable[..., Any]) -> Callable[..., Any]:
    def question(walk: Walk, /, *args: Any, **kwargs: Any) -> Any:
        rules.torch_question(walk, list(args), kwargs)
        return model(walk, *args, *kwargs.values())

    return question


def _touching(model: Callable[..., Any]) -> Callable[..., Any]:
    def builtin(walk: Walk, /, *args: Any, **kwargs: Any) -> Any:
        values = rules.operands(walk, *args, *kwargs.values())
        return model(
            walk, *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
        )

    return builtin
