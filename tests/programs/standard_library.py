"""Functions of three tensors that use what Dynamo traces of the standard library and of NumPy."""

import bisect
import collections
import contextlib
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import math
import operator
import random
import re
import sys
import types

import numpy as np
import torch
from torch import nn

PROGRAMS = {}
STEPS = np.int64(2)


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def repeat(count, x, y, z):
    """Only the right count claims every node, and only then is `z` seen to come first."""
    if count != 2:
        return x - y - z
    kept = z
    for _ in range(count):
        y = y + x
    return y - kept, x.cos()


def counted(expression):
    """Register a program that loops as often as the expression says, which must be twice."""

    def function(x, y, z):
        return repeat(expression(), x, y, z)

    PROGRAMS[expression.__name__] = function


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


class Side(enum.IntEnum):
    LEFT = 1
    RIGHT = 2


Point = collections.namedtuple("Point", "a b")


@program
def groupby(x, y, z):
    grouped = itertools.groupby([(0, y), (0, x), (1, z)], key=lambda item: item[0])
    return [sum(tensor for _, tensor in group) for _, group in grouped]


@program
def getters(x, y, z):
    a, b = operator.itemgetter("a", "b")({"a": y, "b": x})
    return operator.methodcaller("sub", b)(a) + operator.attrgetter("first")(Pair(z))


@program
def starmap(x, y, z):
    return list(itertools.starmap(torch.sub, [(z, y), (y, x)]))


@program
def selections(x, y, z):
    items = [(0, z), (1, y), (0, x)]
    taken = itertools.takewhile(lambda item: item[0] == 0, items)
    left = itertools.dropwhile(lambda item: item[0] == 0, items)
    return [t.sin() for _, t in left], [t.cos() for _, t in taken]


@program
def compress(x, y, z):
    first, second = itertools.tee(itertools.compress([z, x, y], [1, 0, 1]))
    odd = itertools.filterfalse(lambda item: item[0], [(0, x), (1, y)])
    return [t.sin() for t in first], [t.cos() for t in second], [t.exp() for _, t in odd]


@program
def pairs(x, y, z):
    return [a - b for a, b in itertools.combinations_with_replacement([z, y, x], 2)]


@program
def sort_in_place(x, y, z):
    items = [(2, x), (0, z), (1, y)]
    items.sort(key=operator.itemgetter(0))
    return [t.sin() for _, t in items]


@program
def sort_by_comparison(x, y, z):
    order = functools.cmp_to_key(lambda a, b: a[0] - b[0])
    return [t.sin() for _, t in sorted([(2, x), (0, z), (1, y)], key=order)]


@program
def move_to_end(x, y, z):
    cache = collections.OrderedDict()
    cache["a"], cache["b"] = y.sin(), x.cos()
    cache.move_to_end("a")
    return cache, z.exp()


@program
def pop_the_oldest(x, y, z):
    cache = collections.OrderedDict(a=z, b=y, c=x)
    cache.move_to_end("b", last=False)
    return cache.popitem(last=False)[1].sin(), [t.cos() for t in cache.values()]


@program
def chain_map(x, y, z):
    table = collections.ChainMap({"a": z}, {"a": x, "b": y})
    return table["a"] - table["b"] + x


@program
def deque(x, y, z):
    items = collections.deque([x, y], maxlen=3)
    items.extendleft([z])
    items.rotate(-1)
    return items.pop().sin(), items.popleft().cos(), items[0].exp()


@program
def tagged(x, y, z):
    out = z.exp()
    out.aux = y.sin()
    return out, x.cos()


@program
def tag_read_back(x, y, z):
    out = z.exp()
    out.aux = y.sin()
    return out.aux - x, out


@program
def shallow_copies(x, y, z):
    items, pair = copy.copy([z, y]), copy.copy(Pair(x))
    return items[0] - items[1] + pair.first


@program
def replaced(x, y, z):
    pair = dataclasses.replace(Pair(x, y), first=z)
    point = Point(x, y)._replace(a=pair.first)
    return point.a - pair.second + x, point._asdict()["b"].sin()


@program
def fields(x, y, z):
    pair = Pair(z, y)
    return [getattr(pair, field.name) - x for field in dataclasses.fields(pair)]


@program
def contexts(x, y, z):
    with contextlib.nullcontext(), contextlib.suppress(KeyError), contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.nullcontext())
        return repeat(2, x, y, z)


@contextlib.contextmanager
def doubled(tensor):
    yield tensor * 2


@program
def generator_as_context(x, y, z):
    with doubled(z) as twice:
        return y - twice + x


@program
def operators(x, y, z):
    items = operator.concat([z], [y])
    operator.setitem(items, 1, operator.isub(y.clone(), x))
    return operator.pos(items[0]) - operator.abs(items[1]), operator.itruediv(x.clone(), 2)


@program
def read_only_mapping(x, y, z):
    table = types.MappingProxyType({"a": z, "b": y})
    return table["a"] - table["b"] + x


@program
def parameter(x, y, z):
    return x - nn.Parameter(z, requires_grad=False) + y


@program
def draws(x, y, z):
    return z * (random.uniform(1, 2) > 0) + y * (random.randint(2, 5) > 0) - x


@counted
def counter():
    counts = collections.Counter("aab")
    counts.update(["b", "c"])
    return counts["a"] + counts["missing"] + len(counts.most_common(1)) - counts["c"]


@counted
def default_dict():
    groups = collections.defaultdict(list)
    groups["a"].append(1)
    return len(groups["a"]) + len(groups)


@counted
def heap():
    numbers = [5, 3]
    heapq.heapify(numbers)
    heapq.heappush(numbers, 2)
    return heapq.heappop(numbers) + heapq.nlargest(1, numbers)[0] - 5


@counted
def bisection():
    return bisect.bisect_left([1, 4, 9], 5)


@counted
def predicates():
    return operator.countOf([1, 1], 1) * operator.truth(operator.is_not(None, 1))


@counted
def bits():
    return operator.lshift(1, 1) * operator.contains([1], 1) * (len(bin(1) + hex(1)) - 5)


@counted
def pattern():
    return len(re.split(r"\.", sys.intern("a.b"))) if re.match("a", "ab") else 0


@counted
def enumeration():
    return Side(2).value + Side["LEFT"] - len(Side) + 1


@counted
def mathematics():
    return math.prod([1, 2]) * math.gcd(3, 4) * math.ceil(math.log2(2))


@counted
def numpy_logarithm():
    return int(np.log2(4))


@counted
def numpy_product():
    return int(np.prod([1, 2]))


@counted
def numpy_arithmetic():
    return int(np.ceil(np.sqrt(3) / 1.0))


@counted
def numpy_item():
    return np.floor(2.5).astype(np.int64).item()


@counted
def numpy_list():
    return np.cumsum([1, 1]).tolist()[-1]


@counted
def numpy_length():
    return len(np.arange(2))


@counted
def numpy_scalar_type():
    return int(np.float32(2.0))


@counted
def numpy_rounding():
    return round(float(np.mean([1.5, 2.5])))


@counted
def tensor_constant():
    return int(torch.tensor(2))


@counted
def name_of_a_class():
    return {"<class 'int'>": 2}[str(int)]
