"""The machine computes what CPython computes. Dynamo takes no part in these tests."""

import collections
import functools
import itertools
import types

import pytest
from torch import fx

from compat._base.paths import local_path
from compat._dynamo.frame import Frame
from compat._dynamo.modules import Modules
from compat._order.walk import calls
from compat._order.walk.result import Trace
from compat._order.walk.state import SharedWork, Walk
from compat._order.walk.values import Raised

Point = collections.namedtuple("Point", "x y")


class Shape:
    sides = 0

    def __init__(self, size):
        self.size = size

    @property
    def length(self):
        return self.sides * self.size

    def __enter__(self):
        self.size += 1
        return self

    def __exit__(self, *error):
        self.size *= 2


class Square(Shape):
    sides = 4

    def __init__(self, size):
        super().__init__(size + 1)

    def __add__(self, other):
        return Square(self.size + other)


def arithmetic(n):
    n += 2
    return -n, ~n, n**2 // 3 % 5, n << 2 | 1, n / 4, 1 < n <= 9, not n, n and "a", n or "b"


def loops(n):
    found = []
    for i in range(n):
        if i % 2:
            continue
        while i > 1:
            i -= 2
            found.append(i)
        if len(found) > 3:
            break
    else:
        found.append("done")
    return found


def comprehensions(n):
    i = "kept"
    return [i * j for i in range(n) for j in (1, 2) if i], {i: i % 3 for i in range(n)}, i


def unpacking(n):
    a, *middle, b = range(n + 3)
    a, b = b, a
    return [a, *middle[::-1], b], {**{"a": a}, "b": b}, middle[1:n]


def closures(n):
    def add(step=1, *rest, scale=2, **named):
        nonlocal n
        n += step * scale + len(rest) + len(named)

    add()
    add(3, 4, 5, other=1)
    add(*[2], **{"scale": 5})
    return n


def generators(n):
    def numbers():
        yield n
        yield from range(n)

    return list(numbers()), sum(x * x for x in numbers()), any(x > 4 for x in numbers())


def exceptions(n):
    steps = []
    try:
        try:
            steps.append([1, 2][n])
        except KeyError:
            steps.append("key")
        finally:
            steps.append("finally")
    except LookupError:
        steps.append("lookup")
    return steps


def objects(n):
    with Square(n) + 2 as square:
        inside = square.length
    point = Point(n, y=2)
    return inside, square.length, isinstance(square, Shape), getattr(square, "no", 1), point.y


def patterns(n):
    match [n, {"a": 1, "b": 2}, Point(n, 5)]:
        case [0, *_]:
            return "zero"
        case [first, {"a": a, **rest}, Point(y=y)]:
            return first, a, rest, y


def library(n):
    pairs = list(zip(itertools.count(n), "abc", strict=False))
    total = functools.reduce(lambda a, b: a * 2 + b, range(n), 1)
    return sorted(pairs, key=lambda pair: -pair[0]), total, functools.partial(max, 2)(n), f"{n:03}"


def containers(n):
    table, items = {"a": n}, [1, 2, 3]
    table.setdefault("b", []).append(items.pop())
    items[0:1] = [n, n]
    del items[-1], table["a"]
    return table, items, n in items, tuple(map(str, items))


def walked(function, n):
    frame = Frame(function.__code__, {}, function.__globals__, fx.Graph())
    trace = Trace(frame, {}, frozenset(), Modules(frame), [], types.SimpleNamespace())
    walk = Walk(trace, SharedWork(), {}, calls.call)
    result = walk.call(walk.heap.load(function), [walk.heap.load(n, local_path("n"))])
    assert not walk.choices.jumps, "no branch was guessed"
    return walk.heap.realise_deeply(result)


PROGRAMS = [arithmetic, loops, comprehensions, unpacking, closures, generators, exceptions]
PROGRAMS += [objects, patterns, library, containers]


@pytest.mark.parametrize("n", [0, 1, 7])
@pytest.mark.parametrize("function", PROGRAMS)
def test_the_result_is_pythons(function, n):
    assert walked(function, n) == function(n)


def test_an_exception_that_nothing_catches():
    with pytest.raises(Raised) as caught:
        walked(lambda n: 1 // n, 0)
    assert caught.value.args == (ZeroDivisionError,)
