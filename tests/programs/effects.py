"""Programs that leave tensors in objects, lists and dictionaries, and so have further outputs."""

import collections
import dataclasses
import functools

import torch
from cases import Case, T, filled
from torch import nn


class Cache:
    def __init__(self):
        self.keys, self.values = [], []

    def update(self, key, value):
        self.keys.append(key)
        self.values.append(value)
        return key, value


class Box:
    pass


class Stores(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        self.first = x.sin()
        self.second = self.fc(x)
        self.third = x.cos()
        return self.first + self.second * self.third


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.key, self.value = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, cache):
        key, value = cache.update(self.key(x), self.value(x))
        return x + key * value


class Decoder(nn.Module):
    def __init__(self, makes_cache):
        super().__init__()
        self.blocks, self.makes_cache = nn.ModuleList([Block(), Block()]), makes_cache

    def forward(self, x, cache=None):
        cache = Cache() if self.makes_cache else cache
        for block in self.blocks:
            x = block(x, cache)
        return x, cache


def two_objects(x, a, b):
    b.late = x.sin()
    a.early = x.cos()
    b.later = x.exp()
    return x + 1


def new_object(x):
    box = Box()
    box.b, box.a, box.c = x.sin(), x.cos(), x.exp()
    return x * 2, box


def list_and_dict(x, items, table):
    table["z"] = x.sin()
    items.append(x.cos())
    table["a"] = x.exp()
    items.append(x.tanh())
    return x - 1


def live_at_a_break(x, y):
    z = x.sin()
    a = y.cos()
    m = x * y
    torch._dynamo.graph_break()
    return m - a + z


def stack_at_a_break(x, y):
    kept = x.exp()
    return torch.stack([x.sin(), y.cos() * float(y.sum()), kept])


def closure_at_a_break(x, y):
    scale, shift = x.sin(), y.cos()

    def apply(v):
        return v * scale + shift

    z = apply(x)
    torch._dynamo.graph_break()
    return apply(z)


LAST = OTHER = None


def two_globals(x):
    global LAST, OTHER
    OTHER = x.sin()
    LAST = x.cos()
    return x + 2


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor, y):
        ctx.factor = factor
        ctx.save_for_backward(y)
        return x * factor + y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None, grad * ctx.saved_tensors[0]


def custom_function(x, y):
    return Scale.apply(y.sin(), 3, x).cos()


class Parent(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.shared = shared

    def forward(self, x):
        return self.shared(x).tanh()


class TwoParents(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        self.a, self.b = Parent(shared), Parent(shared)

    def forward(self, x):
        return self.b(self.a(x))


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * 2


class Dense(nn.Sequential):
    def __init__(self):
        super().__init__()
        self.add_module("norm", nn.LayerNorm(4))
        self.add_module("act", nn.ReLU())
        self.add_module("fc", nn.Linear(4, 4))

    def forward(self, x):
        return torch.cat([x, super().forward(x)])[2:6]


class Named(nn.Sequential):
    def __init__(self):
        super().__init__(collections.OrderedDict(fc=nn.Linear(4, 4), block=Dense()))


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    cell: torch.Tensor
    extra: object = None


Pair = collections.namedtuple("Pair", "left right")


def nested_results(x):
    inner = State(x.sin(), x.cos())
    return Pair(x.exp(), State(x.tanh(), x.neg(), inner)), {"last": x.abs()}


def dead_object(x, box):
    first, second = x.sin(), x.cos()
    unused = State(second, first)
    box.a, box.b = unused.cell, unused.hidden


def sizes_and_tensors(x, box):
    box.a = x.sin()
    box.rows = x.size(0) * 2
    box.b = x.cos()
    return x + 1


def gradients(x, y, g):
    y.grad = g * 2
    x.grad = g * 3
    return g + 1


def make_counter():
    total, last = T(), T()

    def step(x):
        nonlocal total, last
        last = x.sin()
        total = total + x
        return x.cos()

    return step


def calls_a_closure(x, step, box):
    box.a = x.exp()
    box.b = step(x)
    return x * 3


def partial_at_a_break(x):
    late = functools.partial(torch.add, x.sin(), other=x.cos())
    y = x.exp()
    torch._dynamo.graph_break()
    return late() * y


def two_breaks(x, y, z):
    a = x.sin()
    z = z * y
    torch._dynamo.graph_break()
    z = z + a
    a = a * x
    x = x.cos()
    torch._dynamo.graph_break()
    return a - z * x + y


def branch_on_data(x, box):
    box.b, box.a = x.sin(), x.cos()
    y = x.exp()
    if y.sum() > 0:
        return y + box.a
    return y


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 4)
        self.register_buffer("hidden", T())
        self.register_buffer("memory", T())
        self.history = []

    def forward(self, x):
        self.history.append(x.sin())
        self.hidden, self.memory = self.cell(x, (self.hidden, self.memory))
        self.last = self.hidden * 2
        return self.last + 1


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        z = x.exp()
        ctx.save_for_backward(x, z)
        return z * y, z + y

    @staticmethod
    def backward(ctx, first, second):
        x, z = ctx.saved_tensors
        return first * z + x, second * z


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        s = x.sigmoid()
        return grad * s * (1 + x * (1 - s))


def two_results(x, y):
    a, b = Fused.apply(x, y.sin())
    return a - b


def functions_in_turn(x):
    return Swish.apply(Reverse.apply(x.cos())).sum()


def trained(count):
    return [T().requires_grad_() for _ in range(count)]


CASES = {
    "three_stores": lambda: Case(filled(Stores()), [T()]),
    "cache_passed": lambda: Case(filled(Decoder(False)), [T(), Cache()]),
    "cache_made": lambda: Case(filled(Decoder(True)), [T()]),
    "two_objects": lambda: Case(two_objects, [T(), Box(), Box()]),
    "new_object": lambda: Case(new_object, [T()]),
    "list_and_dict": lambda: Case(list_and_dict, [T(), [], {}]),
    "two_globals": lambda: Case(two_globals, [T()]),
    "live_at_a_break": lambda: Case(live_at_a_break, [T(), T()]),
    "stack_at_a_break": lambda: Case(stack_at_a_break, [T(), T()]),
    "closure_at_a_break": lambda: Case(closure_at_a_break, [T(), T()]),
    "custom_function": lambda: Case(custom_function, trained(2)),
    "two_parents": lambda: Case(filled(TwoParents()), [T()]),
    "sequential_subclass": lambda: Case(filled(Outer(Residual(nn.Linear(4, 4), nn.ReLU()))), [T()]),
    "named_members": lambda: Case(filled(Outer(Dense())), [T()]),
    "named_members_outermost": lambda: Case(filled(Dense()), [T()]),
    "named_members_nested": lambda: Case(filled(Outer(Named())), [T()]),
    "nested_results": lambda: Case(nested_results, [T()]),
    "dead_object": lambda: Case(dead_object, [T(), Box()]),
    "sizes_and_tensors": lambda: Case(sizes_and_tensors, [T(3, 5), Box()], dynamic=True),
    "gradients": lambda: Case(gradients, [T(), T(), T()]),
    "calls_a_closure": lambda: Case(calls_a_closure, [T(), make_counter(), Box()]),
    "partial_at_a_break": lambda: Case(partial_at_a_break, [T()]),
    "two_breaks": lambda: Case(two_breaks, [T(), T(), T()]),
    "branch_on_data": lambda: Case(branch_on_data, [T(), Box()]),
    "recurrent": lambda: Case(filled(Recurrent()), [T()]),
    "two_results": lambda: Case(two_results, trained(2)),
    "functions_in_turn": lambda: Case(functions_in_turn, trained(1)),
}
