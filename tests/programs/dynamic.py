"""Dynamic shapes and scalars: inputs that are not tensors of the caller's."""

import math

import torch
from cases import Case, T, filled
from torch.utils.checkpoint import checkpoint

RATE, COUNT = 0.25, 13


def matmul(x, y):
    return torch.matmul(x, y)


def swapped(x, y):
    return torch.matmul(y, x)


def size_read(x, y):
    return torch.matmul(x, y).reshape(y.shape[1], x.shape[0])


def scaled(x, y, factor):
    return torch.matmul(x, y) * factor


def count_first(n, x, y):
    return torch.cat([x, y]) + n


def broken(x, y):
    z = torch.matmul(x, y)
    torch._dynamo.graph_break()
    return torch.cat([z, y])


def three(x, y, z):
    return torch.cat([z, x]).sum(0) @ y


def only_measured(x, y, z):
    return torch.sub(z, x) * y.dim()


def float_arithmetic(x, y, rate):
    return torch.sub(y, x, alpha=1 - rate) * (rate**2 / 2) + math.sqrt(rate)


def float_branch(x, y, rate):
    return torch.sub(y, x) * rate if rate > 2 else torch.sub(x, y) + rate


def floats_in_containers(x, options):
    return x * options["rates"][1] + options["shift"]


def float_across_break(x, rate):
    rate, y = rate * 2, x * rate
    torch._dynamo.graph_break()
    return y * rate


def float_in_checkpoint(x, y, rate):
    return checkpoint(lambda a: a * rate + y, x, use_reentrant=False)


def two_ints(x, rows, columns):
    return x[:, :columns][:rows]


def global_numbers(x, y, shift=7):
    return torch.cat([y, x]) * RATE + COUNT + shift


def strided(x, y):
    return torch.sub(y, x)


def rates(fn, count):
    first, *rest = ([*(T(3, 5) for _ in range(count)), rate] for rate in (1.5, 2.5, 3.5))
    return Case(fn, first, then=rest)


def mlp():
    return filled(torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.ReLU()))


def shape_as_argument(x, shape, y):
    rows, columns = shape
    return torch.sub(y, x).view(columns, rows) * shape[1:].numel()


def shape_across_break(x, y, z):
    doubled = x * 2
    shape = doubled.shape
    print(end="")
    return torch.sub(z, y).view(shape) * doubled


def sliced(x, rows, y):
    return torch.sub(y[rows], x[rows])


def rolled(axis, steps, x):
    first = axis
    return x.roll(steps, first) * axis


class Tables(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.repeats = (T(5), T(9)), 2

    def forward(self, x, y):
        return self.repeats * self.tables[1].sum() * y.sum() + x * self.tables[0]


CASES = {
    "matmul": lambda: Case(matmul, [T(3, 5), T(5, 7)], dynamic=True, then=[[T(6, 9), T(9, 2)]]),
    "swapped": lambda: Case(swapped, [T(5, 7), T(3, 5)], dynamic=True),
    "size_read": lambda: Case(size_read, [T(3, 5), T(5, 7)], dynamic=True),
    "int_argument": lambda: Case(scaled, [T(3, 5), T(5, 7), 11], dynamic=True),
    "int_first": lambda: Case(count_first, [11, T(3, 5), T(7, 5)], dynamic=True),
    "float_argument": lambda: Case(
        scaled, [T(3, 5), T(5, 7), 1.5], dynamic=True, then=[[T(3, 5), T(5, 7), 2.5]]
    ),
    "float_changes": lambda: Case(
        scaled, [T(3, 5), T(5, 7), 1.5], then=[[T(3, 5), T(5, 7), 2.5], [T(3, 5), T(5, 7), 3.5]]
    ),
    "batch_changes": lambda: Case(
        matmul, [T(3, 5), T(5, 7)], then=[[T(6, 5), T(5, 7)], [T(8, 5), T(5, 7)]]
    ),
    "both_change": lambda: Case(matmul, [T(3, 5), T(5, 7)], then=[[T(6, 5), T(5, 9)]]),
    "graph_break": lambda: Case(broken, [T(3, 5), T(5, 7)], dynamic=True),
    "module": lambda: Case(mlp(), [T(3, 5)], dynamic=True, then=[[T(8, 5)]]),
    "module_batch_changes": lambda: Case(mlp(), [T(3, 5)], then=[[T(8, 5)]]),
    "three": lambda: Case(three, [T(3, 5), T(5, 7), T(9, 5)], dynamic=True),
    "three_change": lambda: Case(
        three, [T(3, 5), T(5, 7), T(9, 5)], then=[[T(4, 6), T(6, 8), T(2, 6)]]
    ),
    "shared_size_changes": lambda: Case(swapped, [T(5, 7), T(3, 5)], then=[[T(6, 8), T(4, 6)]]),
    "only_measured": lambda: Case(only_measured, [T(3, 5), T(7, 5), T(3, 5)], dynamic=True),
    "float_arithmetic": lambda: rates(float_arithmetic, 2),
    "float_branch": lambda: rates(float_branch, 2),
    "float_across_break": lambda: rates(float_across_break, 1),
    "float_in_checkpoint": lambda: rates(float_in_checkpoint, 2),
    "floats_in_containers": lambda: Case(
        floats_in_containers, [T(3, 5), {"rates": (0.5, 1.5), "shift": 2.5}], dynamic=True
    ),
    "two_ints": lambda: Case(two_ints, [T(7, 9), 3, 4], dynamic=True),
    "int_changes": lambda: Case(two_ints, [T(7, 9), 3, 4], then=[[T(7, 9), 5, 2]]),
    "global_numbers": lambda: Case(global_numbers, [T(3, 5), T(7, 5)], dynamic=True),
    "equal_batches_change": lambda: Case(
        lambda x, y: torch.cosine_similarity(y, x).view(x.shape[0], 1),
        [T(3, 4), T(3, 4)],
        then=[[T(5, 4), T(5, 4)]],
    ),
    "tensors_of_a_module": lambda: Case(
        Tables(), [T(3, 5), T(7)], dynamic=True, then=[[T(6, 5), T(8)]]
    ),
    "shape_as_argument": lambda: Case(
        shape_as_argument, [T(3, 5), torch.Size([3, 5]), T(3, 5)], dynamic=True
    ),
    "shape_across_break": lambda: Case(
        shape_across_break, [T(3, 5), T(3, 5), T(3, 5)], dynamic=True
    ),
    "slice_as_argument": lambda: Case(sliced, [T(7, 9), slice(2, 5), T(7, 9)], dynamic=True),
    "zero_and_one": lambda: Case(
        rolled, [1, 3, T(7, 9)], dynamic=True, then=[[0, 3, T(7, 9)], [1, 4, T(7, 9)]]
    ),
    "strided": lambda: Case(strided, [T(6, 11)[2:5, :5], T(5, 3).T], dynamic=True),
}
