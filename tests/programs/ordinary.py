"""Everyday code that leaves plain Python: NumPy, namespaces, layers made in place, closures."""

import argparse
import collections
import dataclasses
import enum
import itertools
import math
import types

import numpy as np
import torch
import torch.nn.functional as F
from cases import Case, T
from torch import nn


def linspace_loop(x, a, b):
    for step in np.linspace(0, 1, 3):
        x = x + step
    rows = b.size(0)
    return (x + a) / rows - b


def arange_loop(x, a, b):
    for i, step in enumerate(np.arange(2)):
        x = x * step + i
    kept = b
    return x - a + kept


def array_loop(x, a, b):
    for low, high in zip(np.array([1.0, 2.0]), np.logspace(0, 1, 2) * 2):
        x = x * low + high
    kept = b
    return x - a + kept


def pairs_of_steps(x, a, b):
    steps = np.linspace(0, 1, 4)[::-1].copy()
    for i in range(len(steps) - 1):
        x = x + (steps[i + 1] - steps[i])
    kept = b
    return x - a + kept


def rows_of_an_array(x, a, b):
    for row in np.ones((2, 4), dtype=np.float32).T.T:
        x = x + torch.from_numpy(row)
    kept = b
    return x - a + kept


def numpy_numbers(x, a, b):
    x = x / np.sqrt(x.shape[-1]) + np.prod(x.shape)
    kept = b
    return x - a + kept


def tensor_loop(x, a, b):
    for step in torch.linspace(0, 1, 3):
        x = x + step
    kept = b
    return x - a + kept


def namespace(x, y):
    return types.SimpleNamespace(u=x.sin(), v=y.cos())


def namespace_reversed(x, y):
    first, second = x.sin(), y.cos()
    return types.SimpleNamespace(v=second, u=first, w=x + y)


def namespace_filled(x, y):
    result = argparse.Namespace()
    first, second = x.sin(), y.cos()
    result.v = second
    result.u = first
    return result


@dataclasses.dataclass
class Pair:
    u: torch.Tensor
    v: torch.Tensor


def dataclass_result(x, y):
    first, second = x.sin(), y.cos()
    return Pair(v=first, u=second)


def ordered_result(x, y):
    first, second = x.sin(), y.cos()
    return collections.OrderedDict(v=second, u=first)


def loss_made_in_place(prediction, target):
    return nn.MSELoss()(prediction, target)


def loss_by_keyword(prediction, target):
    return nn.L1Loss(reduction="sum")(target=target, input=prediction)


def loss_with_a_weight(prediction, target, weight):
    criterion = nn.BCEWithLogitsLoss(pos_weight=weight)
    return criterion(prediction, target)


def similarity_made_in_place(x, y, z):
    kept = nn.CosineSimilarity(dim=0)(z, y)
    return nn.Flatten(0)(x)[:4] + nn.Softmax(0)(kept)


def distribution(mean, scale, value):
    return torch.distributions.Normal(mean, scale.exp(), validate_args=False).log_prob(value)


def products(x, y, z):
    for i, j in itertools.product(range(2), range(2)):
        x = x + i * j
    return z * y * math.sqrt(2) + F.relu(x)


def closure(program):
    def make():
        first = second = None

        def stores(x, log):
            nonlocal first, second
            log["a"] = x * 2
            second = x * 3
            first = x * 4
            return x * 5

        def only_cells(x, log):
            nonlocal first, second
            second = x * 3
            first = x * 4
            return x * 5

        def in_a_tuple(x, log):
            nonlocal first, second
            second = x * 3
            first = [x * 4, x * 6]
            return x * 5, x * 7

        def through_a_helper(x, log):
            nonlocal second

            def helper():
                return x * 4

            second = helper()
            log["a"] = x * 2

        def around_a_break(x, log):
            nonlocal first, second
            second = x * 3
            first = x * 4
            y = x * 5
            torch._dynamo.graph_break()
            second = y + 1
            return y + 2

        return Case(locals()[program], [T(), {}])

    return make


class Side(enum.Enum):
    A = 1
    B = 2


def keyed(first, second):
    def by_keys(d):
        return torch.sub(d[second], d[first])

    return lambda: Case(by_keys, [{first: T(), second: T()}])


def function(fn, *shapes):
    return lambda: Case(fn, [T(*shape) for shape in shapes or [()] * fn.__code__.co_argcount])


FUNCTIONS = [linspace_loop, arange_loop, array_loop, pairs_of_steps, rows_of_an_array]
FUNCTIONS += [numpy_numbers, tensor_loop, namespace, namespace_reversed, namespace_filled]
FUNCTIONS += [dataclass_result, ordered_result, loss_made_in_place, loss_by_keyword]
FUNCTIONS += [loss_with_a_weight, similarity_made_in_place, distribution, products]
CLOSURES = ["stores", "only_cells", "in_a_tuple", "through_a_helper", "around_a_break"]
CASES = {
    **{fn.__name__: function(fn) for fn in FUNCTIONS},
    **{f"closure_{name}": closure(name) for name in CLOSURES},
    "enum_keys": keyed(Side.A, Side.B),
    "dtype_keys": keyed(torch.float32, torch.float16),
    "class_keys": keyed(int, float),
    "device_keys": keyed(torch.device("cpu"), torch.device("meta")),
    "tuple_keys": keyed(("a", 1), ("a", 2)),
    "tuples_of_dtypes": keyed(("a", torch.float32), ("a", torch.float16)),
}
