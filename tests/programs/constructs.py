"""Functions that each use one construct of the language, or one corner of 2.3's rules."""

import collections
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import operator
import types

import functions
import numpy as np
import torch
import torch.nn.functional as F
from cases import Case, T
from torch.utils.checkpoint import checkpoint

CASES = {}
TABLE = {"a": T(serial=921), "b": T(serial=922)}
DEFAULT = T(serial=923)
Pair = collections.namedtuple("Pair", "u v")


def case(*makers, **options):
    def register(fn):
        chosen = makers or [T] * fn.__code__.co_argcount
        CASES[fn.__name__] = lambda: Case(fn, [make() for make in chosen], **options)
        return fn

    return register


def built(make):
    CASES[make.__name__] = make
    return make


def three():
    return [T(), T(), T()]


def abc():
    return {"a": T(), "b": T(), "c": T()}


def trainable():
    return T().requires_grad_()


class Mode(enum.Enum):
    FORWARD = 1
    REVERSE = 2


class Holder:
    shared = T(serial=924)

    def __init__(self, u, v):
        self.u, self.v = u, v

    @property
    def both(self):
        return self.v * self.u

    @staticmethod
    def static(a, b):
        return b - a

    @classmethod
    def by_class(cls, a, b):
        return torch.sub(b, a)

    def method(self, a, b):
        return torch.addcmul(b, self.v, a)

    def __call__(self, a, b):
        return b * a + self.u

    def __getitem__(self, index):
        return (self.u, self.v)[index]


class Derived(Holder):
    def method(self, a, b):
        return super().method(b, a) - self.u


class Slotted:
    __slots__ = ("u", "v")

    def __init__(self, u, v):
        self.u, self.v = u, v


class Forwarding:
    def __init__(self, **items):
        self.items = items

    def __getattr__(self, name):
        return self.items[name]


@dataclasses.dataclass
class Box:
    u: torch.Tensor
    v: torch.Tensor


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return b * a

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b, grad * a


def holder():
    return Holder(T(), T())


def logged(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


@logged
def _decorated(a, b, c):
    return torch.addcmul(c, b, a)


def _backwards(a, b, c):
    return torch.addcmul(c, b, a)


def _with_default(a, b=DEFAULT, *, c=TABLE["b"]):
    return c * b - a


def _pairs(items):
    for item in items:
        yield item.sin()
        yield item


def _delegating(first, second):
    yield from second
    yield from first


def _recursive(items):
    return items[0] if len(items) == 1 else torch.sub(_recursive(items[1:]), items[0])


def _scaler(weight):
    return lambda a, b: torch.addcmul(b, a, weight)


def _captures(a, b, c):
    kept = c

    def inner():
        return b * kept

    return inner() + a


SCALED = _scaler(T(serial=925))


@case(holder, T)
def property_read(h, x):
    return torch.sub(x, h.both)


@case(holder, T, T)
def methods(h, x, y):
    return h.method(x, y)


@case(holder, T, T, T)
def static_and_class_methods(h, x, y, z):
    return Holder.static(y, x) + h.by_class(z, h.shared)


@case(holder, T, T)
def callable_object(h, x, y):
    return h(x, y)


@case(holder, T)
def object_indexed(h, x):
    return torch.sub(x, h[1]) * h[0]


@case(lambda: Derived(T(), T()), T, T)
def super_call(h, x, y):
    return h.method(x, y)


@case(lambda: Slotted(T(), T()), T)
def slots(s, x):
    return torch.addcmul(x, s.v, s.u)


@case(lambda: Forwarding(p=T(), q=T()), T)
def getattr_hook(f, x):
    return torch.addcmul(x, f.q, f.p)


@case(lambda: types.SimpleNamespace(p=T(), q=T()), T)
def reflection(ns, x):
    if hasattr(ns, "q") and getattr(ns, "absent", None) is None:
        return torch.sub(x, getattr(ns, "p")) * ns.q  # noqa: B009
    return x


@case()
def object_made(x, y, z):
    h = Holder(z, y)
    return x * h.v + h.u


@case()
def dataclass_made(x, y, z):
    box = Box(v=z, u=y)
    return x * box.v + box.u


@case()
def named_tuple_made(x, y, z):
    pair = Pair(v=z, u=y)
    return x * pair.v + pair.u


@case(holder, T, T)
def attribute_assigned(h, x, y):
    h.u = y
    return x * h.v + h.u


@case(T, T, lambda: Mode.REVERSE)
def enum_branch(x, y, mode):
    if mode is Mode.FORWARD:
        return torch.sub(x, y)
    return torch.sub(y, x) if mode == Mode.REVERSE else x


@case(T, T, lambda: "sum_last")
def string_branch(x, y, how):
    if how.split("_")[-1] in ("last", "end") and f"{how}!".endswith("t!"):
        kept = y
    else:
        kept = x
    return x * y + kept


@case()
def decorated_helper(x, y, z):
    return _decorated(y, x, z)


@case()
def tensor_defaults(x):
    return _with_default(x)


@case()
def helper_with_closure(x, y):
    return SCALED(y, x)


@case()
def helper_cell(x, y, z):
    return _captures(x, y, z)


@case()
def global_container(x):
    return torch.addcmul(x, TABLE["b"], TABLE["a"])


@case()
def global_of_another_module(x):
    return torch.sub(x, functions.H) + functions.global_second(x)


@case()
def partial_made(x, y, z):
    return functools.partial(_backwards, y, c=x)(z)


@case(lambda: functools.partial(_backwards, T(), c=T()), T, T)
def partial_passed(fn, x, y):
    return torch.sub(y, fn(x))


@case(three, T)
def generator(xs, y):
    for item in _pairs(xs[::-1]):
        y = torch.sub(y, item)
    return y


@case(three, three)
def generator_delegates(xs, ys):
    return torch.stack([*_delegating(xs, ys)])


@case(three, T)
def generator_expression(xs, y):
    return torch.sub(y, sum(x * 2 for x in reversed(xs)))


@case(three, three, T)
def nested_comprehension(xs, ys, z):
    return torch.stack([z * y - x for x in xs[1:] for y in ys if y.dim() == 2])


@case(abc, T)
def dict_comprehension(d, x):
    scaled = {key: x * d[key] for key in sorted(d, reverse=True)}
    return scaled["a"] + scaled["b"] + scaled["c"]


@case(three, T)
def comprehension_shadows(xs, x):
    ys = [x.sin() for x in xs]
    return torch.sub(x, ys[0]) + ys[1] + ys[2]


@case(three)
def recursion(xs):
    return _recursive(xs)


@case(three, T)
def while_loop(xs, y):
    i = len(xs)
    while i:
        i -= 1
        if i == 1:
            continue
        y = torch.sub(y, xs[i])
    return y


@case(three, T)
def loop_breaks(xs, y):
    for i, x in enumerate(xs[::-1], 1):
        if i > 2:
            break
        y = y * x
    else:
        y = y + 1
    return y


@case()
def try_finally(x, y, z):
    try:
        a = torch.sub(z, y)
    finally:
        b = x.sin()
    return a * b


@case()
def try_except(x, y):
    try:
        return torch.sub(y, x)
    except ValueError:
        return x


@case()
def nested_with(x, y, z):
    with torch.no_grad(), contextlib.nullcontext():
        a = torch.sub(z, x)
    with torch.autocast("cpu", enabled=False):
        return torch.sub(y, a)


@case()
def branch_on_grad_mode(x, y):
    with torch.no_grad():
        if torch.is_grad_enabled():
            return torch.sub(x, y)
        return torch.sub(y, x)


@case()
def rotated_names(x, y, z):
    x, y, z = y, z, x
    return torch.addcmul(x, y, z)


@case()
def four_names(w, x, y, z):
    a, b, c, d = z, x, w, y
    return a * d + c * b


@case()
def walrus_and_chained(x, y, z):
    a = b = z
    return x * (c := y) + a + b + c


@case()
def chained_comparison(x, y):
    scale = 2 if 0 < y.dim() <= x.dim() else 1
    return x * scale + y


@case(T, T, lambda: None)
def boolean_operators(x, y, mask):
    scale = (mask is not None and 3) or y.ndim
    return x * scale - y


@case(abc, T)
def double_starred(d, x):
    return _backwards(**{**d, "b": x})


@case(abc, T)
def dict_methods(d, x):
    d = d.copy()
    d.update({"z": x})
    last = d.pop("c")
    return torch.addcmul(d.get("z"), d.get("b"), d.get("missing", last))


@case(lambda: collections.OrderedDict(b=T(), a=T()), T)
def ordered_dict(d, x):
    for key in d:
        x = torch.sub(d[key], x)
    return x


@case(lambda: {0: [T(), {"k": T()}], 1: (T(),)})
def nested_containers(d):
    return torch.addcmul(d[1][0], d[0][1]["k"], d[0][0])


@case(three, T)
def list_grown(xs, y):
    items = [y]
    items.append(xs[2])
    items.extend(xs[:2])
    items += [y]
    return torch.stack(items[::-1])


@case(three, three)
def mapped(xs, ys):
    return torch.stack(list(map(torch.sin, ys + xs)))


@case(three, three)
def chained(xs, ys):
    return torch.stack([t.cos() for t in itertools.chain(ys, xs)])


@case(three, T)
def reduced(xs, y):
    return functools.reduce(operator.mul, xs[::-1], y)


@case(three, T)
def all_checked(xs, y):
    assert all(x.shape == (4, 4) for x in xs[1:])
    return y * xs[0] + xs[1] + xs[2]


@case(T, three, T)
def keyword_after_list(x, xs, y):
    return torch.cat(tensors=[y, *xs, x], dim=0)


@case()
def list_then_tensor(x, y, z):
    return torch.index_put(z, [(y > 0)], x.sum())


@case()
def method_with_keywords(x, y, z):
    return z.addcmul(tensor2=x, tensor1=y)


@case(T, lambda: torch.tensor([1, 0]), lambda: torch.tensor([2, 3]), lambda: T(2))
def indexed_assignment(x, rows, columns, values):
    x[rows, columns] = values
    return x


@case()
def unary(x, y):
    return -y + abs(x)


@case()
def size_arithmetic(x, y, z):
    n = math.prod(z.shape) // len(y)
    return x.reshape(n, -1) + y + z


@case()
def tensor_properties(x, y):
    return torch.sub(x, y.T) + y.mT


@case(T, lambda: T().numpy(), lambda: T().numpy())
def numpy_operators(x, a, b):
    return x * torch.from_numpy(np.subtract(b, a) + a.sum())


@case(trainable, trainable, trainable)
def autograd_function(x, y, z):
    return torch.sub(z, Product.apply(y, x))


@case()
def autograd_function_without_grad(x, y, z):
    return torch.sub(z, Product.apply(y, x))


@case(trainable, trainable, trainable)
def checkpointed(x, y, z):
    return checkpoint(lambda a, b: torch.addcmul(z, b, a), y, x, use_reentrant=False)


@case()
def conditional(x, y, z):
    return torch.cond(z.sum() > 0, lambda a, b: b - a, lambda a, b: a * b, (y, x))


@case()
def break_in_helper(x, y, z):
    def helper(a, b):
        c = torch.sub(b, a)
        torch._dynamo.graph_break()
        return torch.addcmul(b, a, c)

    return torch.sub(z, y) * functions.graph_break(y, x, z)


@case()
def break_in_with(x, y, z):
    with torch.no_grad():
        a = torch.sub(y, x)
        torch._dynamo.graph_break()
        return torch.addcmul(z, a, x)


@case()
def two_breaks(x, y, z):
    a = torch.mul(z, x)
    torch._dynamo.graph_break()
    b = torch.sub(y, a)
    torch._dynamo.graph_break()
    return torch.addcmul(b, x, a)


@torch.compiler.disable
def _outside(a):
    return a.flip(0)


@case()
def values_on_the_stack(x, y, z):
    return torch.addcmul(torch.sub(y, x), z, _outside(x))


@case(T, T, T)
def functional_keywords(x, weight, bias):
    return F.layer_norm(x, (4, 4), bias=bias, weight=weight)


@built
def rebinds_closure():
    w, v = T(), T()

    def fn(x):
        total = v

        def add(a):
            nonlocal total
            total = total + a

        add(x)
        add(w)
        return total

    return Case(fn, [T()])


@built
def without_source():
    scope = {"torch": torch}
    exec("def fn(x, y, z):\n    return torch.addcmul(z, y, x)", scope)
    return Case(scope["fn"], three())


@built
def without_source_with_break():
    scope = {"torch": torch}
    exec("def fn(x, y):\n a = torch.sub(y, x)\n torch._dynamo.graph_break()\n return y * a", scope)
    return Case(scope["fn"], [T(), T()])


@built
def compiled_partial():
    return Case(functools.partial(_backwards, T(), c=T()), [T()])


@built
def compiled_callable_object():
    return Case(holder(), [T(), T()])


@built
def compiled_torch_function():
    return Case(torch.addcmul, three())


@built
def many_variables():
    """Arguments past 255 need EXTENDED_ARG."""
    names = [f"v{n}" for n in range(260)]
    lines = "".join(f" {name} = {n}.5\n" for n, name in enumerate(names))
    scope = {"torch": torch}
    exec(f"def fn(x, y, z):\n{lines} last = z\n return torch.sub(y, x) * v259 + last", scope)
    return Case(scope["fn"], three())


@case()
def defaults_of_a_lambda(x, y, z):
    shift = lambda value, offset=z: torch.sub(value, offset)  # noqa: E731
    return shift(y) * x


@case()
def defaults_beside_a_closure(x, y, z):
    def shift(value, *, offset=z):
        return torch.sub(value, offset) * x

    return shift(y)


@case()
def deque_of_inputs(x, y, z):
    queue = collections.deque([y, z])
    return torch.sub(x, queue.pop()) * queue[0]


@case()
def partial_of_a_builtin(x, y, z):
    shift = functools.partial(torch.sub, other=z)
    scale = functools.partial(torch.Tensor.mul, y)
    return scale(shift(x))


@case()
def rearranged_without_a_touch(x, y, z):
    table = dict.fromkeys("ab", z)
    items = list(itertools.chain.from_iterable([[y], itertools.repeat(x, 2)]))
    return torch.stack([*items, table["b"]])


@case()
def compared_with_an_empty_list(x, y, z):
    if [z, y] == []:
        return x
    return torch.stack([x, y, z])


@case()
def questions_to_torch(x, y, z):
    items = torch.jit.annotate(list, [z, x])
    if torch.overrides.has_torch_function([y, x]):
        return x
    return torch.stack([x, y, *items])
