"""`inputs(gm)` and `order="signature"` give the same on every release."""

import collections
import functools
import types

import pytest
import torch
from support import TORCH, check, reordered, since, tensors
from torch import nn

from compat.backend import Input, inputs, wrap
from compat.errors import CompatError

GLOBAL = torch.randn(4, 4)
Pair = collections.namedtuple("Pair", "u v")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.blocks = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4, bias=False)])
        self.heads = nn.ModuleDict({"out": nn.Sequential(nn.Linear(4, 4, bias=False))})

    def forward(self, x, context):
        return self.fc(context) - self.heads["out"](self.blocks[0](x))


def received(fn, *args, decorate=wrap, dynamic=None, kwargs=None, **options):
    """(kind, path) of each input, for each graph."""
    graphs = []

    def backend(gm, example_inputs):
        records = inputs(gm)
        assert len(records) == len(example_inputs)
        graphs.append([(record.kind, record.path) for record in records])
        return gm.forward

    compiled = torch.compile(fn, backend=decorate(backend, **options), dynamic=dynamic)
    torch.testing.assert_close(compiled(*args, **kwargs or {}), fn(*args, **kwargs or {}))
    return graphs


def bare(backend):
    return backend


def by_signature(fn, *args, **options):
    graphs = received(fn, *args, order="signature", **options)
    return [[path for _, path in graph] for graph in graphs]


@pytest.mark.parametrize("decorate", [wrap, bare])
def test_kinds_and_paths(decorate):
    enclosed = torch.randn(4, 4)

    def fn(batch, pair, box, xs):
        return batch["image"] * pair.v + box.item * xs[1] - GLOBAL * enclosed

    a, b, c, d, e, f = tensors(6)
    args = {"image": a}, Pair(b, c), types.SimpleNamespace(item=d), [e, f]
    (graph,) = received(fn, *args, decorate=decorate)
    assert sorted(graph) == [
        ("argument", "batch['image']"),
        ("argument", "box.item"),
        ("argument", "pair.v"),
        ("argument", "xs[1]"),
        ("global", "GLOBAL"),
        ("other", "enclosed"),
    ]


@pytest.mark.parametrize("decorate", [wrap, bare])
def test_sizes_and_scalars(decorate):
    def fn(x, y, n):
        return torch.matmul(x, y) + n

    (graph,) = received(
        fn, torch.randn(3, 5), torch.randn(5, 7), 11, decorate=decorate, dynamic=True
    )
    assert sorted(graph) == [
        ("argument", "x"),
        ("argument", "y"),
        ("scalar", "n"),
        ("size", "x.shape[0]"),
        ("size", "x.shape[1]"),
        ("size", "y.shape[1]"),
    ]


@since(5)
@pytest.mark.parametrize("decorate", [lambda b: wrap(b, weights="inputs"), bare])
def test_weights(decorate):
    (graph,) = received(Net(), *tensors(2), decorate=decorate)
    assert sorted(path for kind, path in graph if kind == "weight") == [
        "self.blocks[0].weight",
        "self.fc.bias",
        "self.fc.weight",
        "self.heads['out'][0].weight",
    ]


@since(8)
def test_a_float_input():
    (graph,) = received(lambda x, s: x * s, torch.ones(1), 1.5, decorate=bare, dynamic=True)
    assert graph == [("argument", "x"), ("scalar", "s")]


def test_records_follow_the_placeholders_and_outlast_the_call(spy):
    check(reordered, wrap(spy), *tensors(3))
    assert inputs(spy.graphs[0]) == [Input("argument", path) for path in "zxy"]


def test_a_graph_that_is_not_dynamos():
    assert inputs(torch.fx.symbolic_trace(reordered)) == [Input("other", path) for path in "xyz"]
    with pytest.raises(CompatError, match="Pass the GraphModule"):
        inputs(reordered)


def test_signature_order_ignores_the_body_and_the_call():
    def fn(a, unused, b, *rest, key, **named):
        return named["m"] * named["z"] + key * rest[1] - rest[0] * GLOBAL + b * a

    z, m, key = tensors(3)
    assert by_signature(fn, *tensors(5), kwargs={"z": z, "m": m, "key": key}) == [
        ["a", "b", "rest[0]", "rest[1]", "key", "named['z']", "named['m']", "GLOBAL"]
    ]


def test_items_follow_their_container():
    def fn(xs, table, box, pair):
        return pair.v * pair.u + box.a * box.z + table["a"][0] * table["z"] + xs[10] * xs[2]

    a, b, c, d = tensors(4)
    args = tensors(11), {"z": a, "a": [b]}, types.SimpleNamespace(z=c, a=d), Pair(*tensors(2))
    assert by_signature(fn, *args) == [
        ["xs[2]", "xs[10]", "table['z']", "table['a'][0]", "box.z", "box.a", "pair.u", "pair.v"]
    ]


def test_sizes_come_before_the_first_tensor_that_has_them():
    def fn(x, n, y):
        return torch.matmul(y, x) + n

    assert by_signature(fn, torch.randn(5, 7), 11, torch.randn(3, 5), dynamic=True) == [
        ["y.shape[1]", "x.shape[1]", "x", "n", "y.shape[0]", "y"]
    ]


def test_a_tensor_that_is_passed_twice_goes_first():
    x, y = tensors(2)
    assert by_signature(reordered, x, y, x) == [["z", "y"]]


def test_after_a_graph_break():
    def fn(z, y):
        b, a = y.sin(), z.cos()
        torch._dynamo.graph_break()
        return b * a - y * z

    assert by_signature(fn, *tensors(2)) == [["z", "y"], ["z", "y", "a", "b"]]


def test_a_module_follows_forward():
    assert by_signature(Net(), *tensors(2)) == [["x", "context"]]
    weights = [
        "self.fc.weight",
        "self.fc.bias",
        "self.blocks[0].weight",
        "self.heads['out'][0].weight",
    ]
    expected = ["x", "context", *weights * (TORCH >= (2, 5))]
    assert by_signature(Net(), *tensors(2), weights="inputs") == [expected]


def test_one_of_torchs_modules_follows_forward_too():
    query, key, value = tensors(3)
    kwargs = {"value": value, "key": key}
    assert by_signature(nn.MultiheadAttention(4, 2), query, kwargs=kwargs) == [
        ["query", "key", "value"]
    ]


def passing_on(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)

    return wrapper


def test_a_decorated_function_follows_its_own_declaration():
    class Decorated(Net):
        forward = passing_on(Net.forward)

    x, y, z = tensors(3)
    assert by_signature(passing_on(reordered), x, kwargs={"z": z, "y": y}) == [["x", "y", "z"]]
    assert by_signature(Decorated(), kwargs={"context": y, "x": x}) == [["x", "context"]]
    assert by_signature(Decorated(), x, y) == [["x", "context"]]
