"""Functions that make, rearrange or consume containers and iterators."""

from __future__ import annotations

import bisect
import collections
import functools
import heapq
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .. import protocols, rules
from ..state import Walk
from ..values import UNKNOWN, Bound, Object, Polyfill, Value, run_builtin
from .registry import builtin, polyfill

Native = Callable[..., object]
# Marks a result of `functools.cmp_to_key`.
_COMPARED = Polyfill(lambda walk, compare, item: UNKNOWN)
_BATCHED = [vars(itertools)["batched"]] if sys.version_info >= (3, 12) else []

builtin(iter)(protocols.iterate)


@builtin(next)
def _next(walk: Walk, iterator: Value, *default: Value) -> Value:
    return run_builtin(next, protocols.iterate(walk, iterator), *default)


@builtin(dict)
def _dict(walk: Walk, items: Value = (), /, **named: Value) -> Value:
    return protocols.mapping(walk, items) | named


@builtin(tuple.__new__)
def _new_tuple(walk: Walk, cls: Any, iterable: Value = ()) -> Value:
    return Object(cls.live, content=tuple(protocols.unpack(walk, iterable)))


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
    parts = _items(walk, iterables)
    return protocols.run_ahead(item for part in parts for item in _items(walk, part))


@builtin(reversed)
def _reversed(walk: Walk, value: Value) -> Value:
    return reversed(protocols.unpack(walk, value))


@builtin(map)
def _map(walk: Walk, function: Value, *iterables: Value) -> Iterator[Value]:
    rows = zip(*(_items(walk, iterable) for iterable in iterables), strict=False)
    return protocols.run_ahead(walk.call(function, row) for row in rows)


@builtin(
    filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile, pass_original=True
)
def _filter(function: Native, walk: Walk, predicate: Value, iterable: Value) -> Value:
    """Call a function that chooses among items by a predicate."""

    def holds(item: Value) -> Value:
        answer = item if predicate is None else walk.call(predicate, [item])
        return protocols.truth(walk, rules.operand(walk, answer))

    return run_builtin(protocols.run_ahead, function(holds, _counted(walk, iterable)))


@builtin(itertools.compress)
def _compress(walk: Walk, iterable: Value, selectors: Value) -> Value:
    chosen = (rules.as_constant(walk, selector) for selector in _items(walk, selectors))
    return run_builtin(protocols.run_ahead, itertools.compress(_counted(walk, iterable), chosen))


@builtin(functools.reduce)
def _reduce(walk: Walk, function: Value, iterable: Value, *initial: Value) -> Value:
    items = [*initial, *protocols.unpack(walk, iterable)]
    total = items[0]
    for item in items[1:]:
        total = walk.call(function, [total, item])
    return total


@builtin(itertools.accumulate)
def _accumulate(walk: Walk, iterable: Value, func: Value = None, *, initial: Value = None) -> Value:
    step = func or walk.heap.load_realised(operator.add)
    totals: Iterator[Value] = itertools.accumulate(
        _items(walk, iterable), lambda total, item: walk.call(step, [total, item]), initial=initial
    )
    return protocols.run_ahead(totals)


@builtin(sum)
def _sum(walk: Walk, iterable: Value, start: Value = 0) -> Value:
    return _reduce(walk, walk.heap.load_realised(operator.add), iterable, start)


@builtin(min, max, pass_original=True, computes=True)
@builtin(sorted, pass_original=True)
def _rank(function: Native, walk: Walk, /, *args: Value, key: Value = None, **rest: Value) -> Value:
    """Do what `sorted`, `min` or `max` does."""
    items = protocols.unpack(walk, args[0]) if len(args) == 1 else list(args)
    ranks = _keys(walk, key, items)
    if not items:
        return run_builtin(function, items, **rest)
    chosen = run_builtin(function, range(len(items)), key=ranks.__getitem__, **rest)
    if isinstance(chosen, list):
        return [run_builtin(operator.getitem, items, index) for index in chosen]
    return items[chosen] if isinstance(chosen, int) else UNKNOWN


def _keys(walk: Walk, key: Value, items: list[Value]) -> list[Any]:
    """Return what a `key=` function gives for each item, as values that Python can compare."""
    if isinstance(key, Bound) and key.function is _COMPARED:
        compare = key.args[0]

        def sign(left: Value, right: Value) -> Any:
            return rules.as_constant(walk, walk.call(compare, [left, right]))

        return list(map(functools.cmp_to_key(sign), items))
    keys: list[Any] = rules.as_constant(
        walk, list(items if key is None else _map(walk, key, items))
    )
    return keys


@builtin(functools.cmp_to_key)
def _comparing(walk: Walk, compare: Value) -> Value:
    return Bound(_COMPARED, (compare,))


@builtin(heapq.nlargest, heapq.nsmallest, pass_original=True)
def _extremes(
    function: Native, walk: Walk, count: Value, iterable: Value, key: Value = None
) -> Value:
    ranked = _rank(sorted, walk, iterable, key=key, reverse=function is heapq.nlargest)
    return run_builtin(operator.getitem, ranked, slice(count))


@builtin(heapq.heapify, heapq.heappush, heapq.heappop, pass_original=True)
@builtin(
    heapq.heappushpop,
    heapq.heapreplace,
    bisect.insort_left,
    bisect.insort_right,
    pass_original=True,
)
def _on_sorted_list(function: Native, walk: Walk, items: Any, *args: Value) -> Value:
    items[:] = rules.as_constant(walk, items)
    return run_builtin(function, items, *rules.as_constant(walk, args))


@builtin(itertools.groupby)
def _group(walk: Walk, iterable: Value, key: Value = None) -> Value:
    items = protocols.unpack(walk, iterable)
    runs = itertools.groupby(
        zip(_keys(walk, key, items), items, strict=True), operator.itemgetter(0)
    )
    return run_builtin(lambda: iter([(k, iter([item for _, item in run])) for k, run in runs]))


@builtin(itertools.starmap)
def _map_starred(walk: Walk, function: Value, iterable: Value) -> Value:
    rows = _items(walk, iterable)
    return protocols.run_ahead(walk.call(function, protocols.unpack(walk, row)) for row in rows)


@builtin(all, any, pass_original=True)
def _all_or_any(function: Native, walk: Walk, iterable: Value) -> Value:
    items = _items(walk, iterable)
    return run_builtin(
        function, (protocols.truth(walk, rules.operand(walk, item)) for item in items)
    )


@builtin(list, tuple, enumerate, itertools.islice, itertools.pairwise, pass_original=True)
@builtin(itertools.cycle, itertools.combinations, itertools.permutations, pass_original=True)
@builtin(itertools.combinations_with_replacement, itertools.tee, *_BATCHED, pass_original=True)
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


def _items(walk: Walk, iterable: Value) -> Iterator[Value]:
    """Return the items of an iterable that may be endless."""
    return protocols.run_ahead(_counted(walk, rules.operand(walk, iterable)))


def _counted(walk: Walk, iterable: Value) -> Iterator[Value]:
    """Yield the items and charge a step for each, so that an endless iterator stops the walk."""
    return (walk.count_step() or item for item in protocols.iterate(walk, iterable))  # type: ignore[func-returns-value]
