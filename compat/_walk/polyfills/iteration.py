"""Functions that make, rearrange or consume containers and iterators."""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Iterator

from .. import protocols, rules
from ..state import Walk
from ..values import UNKNOWN, Value, run_builtin
from .registry import builtin, polyfill

Native = Callable[..., object]

builtin(iter)(protocols.iterate)


@builtin(next)
def _next(walk: Walk, iterator: Value, *default: Value) -> Value:
    return run_builtin(next, protocols.iterate(walk, iterator), *default)


@builtin(dict)
def _dict(walk: Walk, items: Value = (), /, **named: Value) -> Value:
    return protocols.mapping(walk, items) | named


@polyfill(dict.fromkeys)
def _from_keys(walk: Walk, keys: Value, value: Value = None) -> Value:
    return run_builtin(dict.fromkeys, rules.as_constant(walk, protocols.unpack(walk, keys)), value)


@builtin(set, frozenset)
def _set(walk: Walk, iterable: Value = ()) -> Value:
    return run_builtin(set, rules.as_constant(walk, protocols.unpack(walk, iterable)))


@polyfill(collections.deque)
def _deque(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    rules.construct(walk, args, kwargs)
    limits = rules.as_constant(walk, (*args[1:], *kwargs.values()))
    return _over_first(collections.deque, walk, *rules.operands(walk, *args[:1] or [()]), *limits)


@polyfill(itertools.chain.from_iterable)
def _flatten(walk: Walk, iterables: Value) -> Value:
    parts = protocols.unpack(walk, iterables)
    return iter([item for part in parts for item in protocols.unpack(walk, part)])


@builtin(reversed)
def _reversed(walk: Walk, value: Value) -> Value:
    return reversed(protocols.unpack(walk, value))


@builtin(map)
def _map(walk: Walk, function: Value, *iterables: Value) -> Iterator[Value]:
    rows = zip(*(protocols.unpack(walk, iterable) for iterable in iterables), strict=False)
    return iter([walk.call(function, row) for row in rows])


@builtin(filter)
def _filter(walk: Walk, function: Value, iterable: Value) -> Value:
    items = protocols.unpack(walk, iterable)
    tests = items if function is None else _map(walk, function, items)
    answers = [protocols.truth(walk, rules.operand(walk, test)) for test in tests]
    return run_builtin(lambda: iter(list(itertools.compress(items, answers))))


@builtin(functools.reduce)
def _reduce(walk: Walk, function: Value, iterable: Value, *initial: Value) -> Value:
    total, *items = *initial, *protocols.unpack(walk, iterable)
    for item in items:
        total = walk.call(function, [total, item])
    return total


@builtin(itertools.accumulate)
def _accumulate(walk: Walk, iterable: Value, func: Value = None, *, initial: Value = None) -> Value:
    step = func or walk.heap.load_realised(operator.add)
    items = protocols.unpack(walk, iterable)
    totals: list[Value] = [] if initial is None else [initial]
    for item in items:
        totals.append(walk.call(step, [totals[-1], item]) if totals else item)
    return iter(totals)


@builtin(sum)
def _sum(walk: Walk, iterable: Value, start: Value = 0) -> Value:
    return _reduce(walk, walk.heap.load_realised(operator.add), iterable, start)


@builtin(sorted, min, max, pass_original=True)
def _rank(function: Native, walk: Walk, /, *args: Value, key: Value = None, **rest: Value) -> Value:
    """Do what `sorted`, `min` or `max` does."""
    items = protocols.unpack(walk, args[0]) if len(args) == 1 else list(args)
    ranks = rules.as_constant(walk, list(items if key is None else _map(walk, key, items)))
    if not items:
        return run_builtin(function, items, **rest)
    chosen = run_builtin(function, range(len(items)), key=ranks.__getitem__, **rest)
    if isinstance(chosen, list):
        return [run_builtin(operator.getitem, items, index) for index in chosen]
    return items[chosen] if isinstance(chosen, int) else UNKNOWN


@builtin(all, any, pass_original=True)
def _all_or_any(function: Native, walk: Walk, iterable: Value) -> Value:
    items = protocols.unpack(walk, iterable)
    return run_builtin(
        function, (protocols.truth(walk, rules.operand(walk, item)) for item in items)
    )


@builtin(list, tuple, enumerate, itertools.islice, itertools.pairwise, pass_original=True)
@builtin(itertools.cycle, itertools.combinations, itertools.permutations, pass_original=True)
def _over_first(function: Native, walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    """Call a function that only rearranges the items of its first argument."""
    return run_builtin(function, *(_counted(walk, arg) for arg in args[:1]), *args[1:], **kwargs)


@builtin(zip, itertools.chain, itertools.product, itertools.zip_longest, pass_original=True)
def _over_all(function: Native, walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    """Call a function that only rearranges the items of all its arguments."""
    return run_builtin(function, *(_counted(walk, arg) for arg in args), **kwargs)


@builtin(itertools.repeat)
def _repeat(walk: Walk, /, *args: Value, **kwargs: Value) -> Value:
    return run_builtin(itertools.repeat, *args, **kwargs)


def _counted(walk: Walk, iterable: Value) -> Iterator[Value]:
    """Yield the items and charge a step for each, so that an endless iterator stops the walk."""
    return (walk.count_step() or item for item in protocols.iterate(walk, iterable))  # type: ignore[func-returns-value]
