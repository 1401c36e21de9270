"""A function gets its arguments whatever was compiled before, and ordinary code stays compiled."""

import collections
import hashlib
import io
import itertools

import conformance
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import TORCH, Spy, check, needs_setting, since, slow
from torch import nn
from torch._dynamo import graph_break
from torch.testing import assert_close

from compat._order.walk.state import Walk
from compat.aot import aot_autograd, make_boxed_func, make_fx, translate
from compat.backend import wrap


def graphs_of(fn, *args, **options):
    """Compile and check a call. Return each graph that the backend got."""
    graphs = []
    backend = wrap(lambda gm, examples: graphs.append(gm) or gm.forward)
    assert_close(torch.compile(fn, backend=backend, **options)(*args), fn(*args))
    return graphs


def inputs_of(fn, *args):
    return [
        [node.target for node in gm.graph.nodes if node.op == "placeholder"]
        for gm in graphs_of(fn, *args)
    ]


def outputs_of(fn, *args):
    results = [list(gm.graph.nodes)[-1].args[0] for gm in graphs_of(fn, *args)]
    return [[getattr(node.target, "__name__", node.target) for node in nodes] for nodes in results]


def seen_by_compiler(fn, see, *args):
    seen = []
    backend = wrap(
        aot_autograd(
            fw_compiler=lambda gm, examples: seen.append(see(examples)) or make_boxed_func(gm)
        )
    )
    assert_close(torch.compile(fn, backend=backend)(*args), fn(*args))
    return seen


def setting(name):
    """Turn on a setting of Dynamo's, where this torch has it."""
    return torch._dynamo.config.patch({name: True} if hasattr(torch._dynamo.config, name) else {})


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.register_buffer("table", torch.rand(4))
        self.mask = torch.rand(4)

    def forward(self, x):
        return (self.fc(x) + self.table) * self.mask


X, Y = torch.rand(2, 4)


# Dynamo marks each tensor that it meets in a module as static. That is not the mark of the user.


@pytest.mark.parametrize("name", ["table", "mask"])
def test_a_models_tensor_is_an_input_of_a_function_that_is_given_it(name):
    model = Net()
    graphs_of(model, X)
    assert inputs_of(lambda a, b: a / b, getattr(model, name), X) == [["L_a_", "L_b_"]]


def test_a_buffer_that_lives_across_a_break():
    class Broken(Net):
        def forward(self, x):
            table = self.table
            y = x * table
            graph_break()
            return y - table

    assert inputs_of(Broken(), X) == [["L_x_"], ["L_y_", "L_table_"]]


def test_a_helper_objects_tensor_after_a_break():
    class Transform:
        def __init__(self):
            self.mask = torch.rand(4)

        def apply(self, x):
            y = self.mask * x
            graph_break()
            return y + 1

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.transform = Transform()

        def forward(self, x):
            return self.transform.apply(x + 1)

    assert inputs_of(Model(), X)[1] == ["L_self_mask", "L_x_"]


# Outputs whose values the walk does not know.


def numpy_constant(x, y):
    doubled = x * 2
    identity = torch.from_numpy(np.array([1, 0, 0, 1]).astype(np.float32))
    graph_break()
    return doubled + identity


def sum_and_max(x, y):
    return sum(t * 2 for t in (x, y)), max(x.sum(), y.sum())


def numbers_that_become_tensors(x, y):
    total, rest = 0, 1
    total += x
    rest -= y
    return rest, total


class Both(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, first, second):
        return first + second


def both_results(x, y):
    return Both.apply(x * torch.ones(4, requires_grad=False))


def keeps_a_closure(x, y):
    global KEPT
    later = x + 1
    KEPT = lambda: later  # noqa: E731
    return x * y


def numpy_grid(x, y):
    return [torch.from_numpy(grid) for grid in np.meshgrid(x.numpy(), y.numpy())]


def own_named_tuple(x, y):
    return tuple(collections.namedtuple("Pair", "more less")(x + 1, y - 1))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (numpy_constant, ["mul", "as_tensor"]),
        (sum_and_max, ["add", "maximum"]),
        (numbers_that_become_tensors, ["sub", "add"]),
    ],
)
def test_outputs_are_in_their_places(fn, expected):
    assert outputs_of(fn, X, Y)[:1] == [expected]


@pytest.mark.parametrize("fn", [both_results, keeps_a_closure, numpy_grid, own_named_tuple])
def test_ordinary_code_reaches_the_backend(fn):
    assert graphs_of(fn, X.clone().requires_grad_(fn is both_results), Y)


# Two settings that upstream has proposed as defaults.


def helper(a, b):
    total = a + b
    graph_break()
    return total * a


def test_every_operation_reaches_the_backend_under_nested_graph_breaks():
    """pytorch#186100."""
    with setting("nested_graph_breaks"):
        graphs = graphs_of(lambda a, b: helper(a * 2, b) + 1, X, Y)
    assert sum(node.op == "call_function" for gm in graphs for node in gm.graph.nodes) == 4


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, x):
        return self.b(x).tanh() - self.a(x).cos()


def test_sorted_nodes_leave_a_compilers_weights_in_their_places():
    """pytorch#181781."""
    with setting("canonicalize_output_graph_node_order"):
        shapes = seen_by_compiler(
            Branches(), lambda examples: [tuple(e.shape) for e in examples], X
        )
    assert shapes == [[(1, 4), (1,), (3, 4), (3,), (4,)]]


# What backends read from their examples and their graph.


@pytest.mark.parametrize("gradients", [False, True])
def test_an_aten_compiler_tells_parameters_by_their_class(gradients):
    """Ascend/torchair, merge request 1926: it freezes only those."""
    with torch.set_grad_enabled(gradients):
        frozen = seen_by_compiler(
            Net(), lambda examples: [isinstance(e, nn.Parameter) for e in examples], X
        )
    assert frozen == [[True, True, False, False, False]]


def test_an_aten_compilers_examples_say_which_need_gradients():
    flags = seen_by_compiler(
        Net(), lambda examples: [e.requires_grad for e in examples], X.clone().requires_grad_()
    )
    assert flags == [[True, True, False, False, True]]


def test_one_model_is_saved_to_the_same_bytes_twice():
    """CentML/centml-python-client#40: their hash is the key of a cache."""
    model, keys = Net(), []

    def backend(gm, examples):
        torch.save(gm, file := io.BytesIO(), pickle_protocol=4)
        keys.append(hashlib.sha256(file.getvalue()).hexdigest())
        return gm.forward

    for _ in range(2):
        torch.compiler.reset()
        torch.compile(model, backend=wrap(backend))(X)
    assert keys[0] == keys[1]


# Harm that the bare backend does not do.


def test_make_fx_in_fake_mode_inside_a_backend_leaves_dynamos_guards_alone():
    def backend(gm, examples):
        make_fx(gm, tracing_mode="fake")(*examples)
        return gm.forward

    args = torch.randn(2, 5, 3, 4), torch.randn(2, 5, 3, 4), torch.randn(2, 5, 3, 6)
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v)  # noqa: E731
    assert_close(torch.compile(attend, backend=wrap(backend))(*args), attend(*args))


def test_a_stand_in_is_not_filled_under_deterministic_algorithms():
    """`torch.empty_strided` then writes nan into each element, at every call."""
    received, large = [], torch.zeros(300, 500)
    backend = wrap(lambda gm, examples: lambda *args: received.extend(args) or gm(*args))
    torch.use_deterministic_algorithms(True)
    try:
        torch.compile(lambda x, y: y.add_(1) * x.size(0), backend=backend, dynamic=True)(
            large, large[0, :5]
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert received and not any(torch.is_tensor(arg) and arg.isnan().all() for arg in received)


def test_attention_on_three_dimensions_takes_a_mask_of_four():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask)

    args = *torch.randn(3, 2, 3, 4), torch.randn(1, 2, 3, 3)
    try:
        attend(*args)
    except RuntimeError:
        pytest.skip("this torch refuses such a mask")
    assert seen_by_compiler(attend, len, *args) == [4]


@since(16)
def test_a_method_of_an_integer_that_has_become_a_constant(spy):
    def fill(n):
        return torch.ones(2) * n.bit_length()

    for n in (0, 1, 5, 300):
        check(fill, wrap(spy), n, fullgraph=True, dynamic=True)


def test_translate_writes_slices_out_of_place():
    class Masking(nn.Module):
        def forward(self, x):
            mask = torch.zeros(3, 3)
            mask[:2, 1:] = -9.0
            before = mask * 2
            mask[2] += x[0]
            return x + mask, before

    x = torch.rand(3, 3)
    gm = translate(torch.export.export(Masking(), (x,)).module())
    assert_close(gm(x), Masking()(x))
    assert not [node for node in gm.graph.nodes if "fill_" in str(node.target)]


def odd_numbers():
    n = 1
    while True:
        yield n
        n += 2


ENDLESS = {
    "filter": lambda: filter(lambda n: n % 2, itertools.count()),
    "map": lambda: map(lambda n: 2 * n + 1, itertools.count()),  # noqa: C417
    "generator": odd_numbers,
}


@since(13)
@pytest.mark.parametrize("name", ENDLESS)
def test_the_walk_takes_only_the_first_items_of_an_endless_iterator(name, monkeypatch):
    def add_odd_numbers(x, y):
        for odd, _ in zip(ENDLESS[name](), range(2), strict=False):
            x = x + odd
        return y - x

    steps = itertools.count()
    monkeypatch.setattr(Walk, "count_step", lambda walk: next(steps) * 0)
    assert inputs_of(add_odd_numbers, X, Y) == [["L_x_", "L_y_"]]
    assert next(steps) < 200_000


@needs_setting("nested_graph_breaks")
@since(13)
def test_both_sides_of_a_break_in_a_helper_reach_the_backend(spy):
    def inner(a, b, box):
        box.first, kept = a.sin(), b.cos()
        graph_break()
        return kept * a - b

    def outer(a, b, box):
        doubled = a * 2
        return inner(b, doubled, box) / doubled, box.first

    with setting("nested_graph_breaks"):
        check(outer, wrap(spy), X, Y, nn.Module())
    calls = [node for gm in spy.graphs for node in gm.graph.nodes if node.op.startswith("call")]
    assert len(calls) == 6


class Holder(nn.Module):
    """Has a program's tensors as buffers."""

    def __init__(self, tensors):
        super().__init__()
        for number, tensor in enumerate(tensors):
            self.register_buffer(f"held{number}", tensor)

    def forward(self):
        return [tensor.sum() for tensor in self.buffers()]


@pytest.mark.parametrize("suite", slow("generated-0-60", "stores-0-40"))
def test_random_programs_on_the_tensors_of_a_compiled_model(suite):
    def after_a_model(make):
        case = make()
        leaves = torch.utils._pytree.tree_leaves([case.args, case.kwargs])
        holder = Holder(leaf for leaf in leaves if type(leaf) is torch.Tensor)
        check(holder, wrap(Spy()))
        return case

    for name, old in list(conformance.recorded(suite).items())[:20]:
        make = conformance.load(suite)[name]
        missed, _ = conformance.misses(lambda make=make: after_a_model(make), old, wrap)
        assert not missed, name


def by_position(kernel):
    """Return a backend that never looks at its graph."""
    return lambda gm, example_inputs: kernel


def do_the_main_job(decorate):
    """Run the reported product, a model, and a function that is given the model's buffer."""
    x, y = torch.rand(2, 4, 4)
    model = Net()

    def reported(x, y):
        return torch.matmul(x, y)

    def scale(table, x):
        return table / x

    def forward(x):
        return ((F.linear(x, model.fc.weight, model.fc.bias) + model.table) * model.mask,)

    check(reported, decorate(by_position(lambda x, y: (x @ y,))), x, y)
    with torch.no_grad():
        check(model, decorate(by_position(forward)), x)
    check(scale, decorate(by_position(lambda table, x: (table / x,))), model.table, x)


def test_the_main_job():
    do_the_main_job(wrap)


@pytest.mark.skipif(TORCH < (2, 4), reason="torch 2.3 needs no shim")
def test_the_main_job_fails_without_compat():
    with pytest.raises((AssertionError, TypeError)):
        do_the_main_job(lambda backend: backend)
