"""What a backend supplies still fits, and results and gradients are today's eager ones."""

import copy
import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from functorch import compile as functorch
from support import TORCH, since
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from compat import aot
from compat.backend import inputs, wrap
from compat.errors import BackendError

close, aten = torch.testing.assert_close, torch.ops.aten
WAYS = {
    "plain": dict,
    "lowered": lambda: dict(
        decompositions=aot.core_aten_decompositions(),
        partition_fn=aot.min_cut_rematerialization_partition,
    ),
}
either_way = pytest.mark.parametrize("way", WAYS)


class Compiler:
    """Keeps each graph, and what its inputs are."""

    def __init__(self):
        self.graphs, self.inputs = [], []

    def __call__(self, gm, example_inputs=()):
        self.graphs.append(gm)
        self.inputs.append([(item.kind, item.path) for item in inputs(gm)])
        return aot.make_boxed_func(gm.forward)

    @property
    def operators(self):
        return {name for gm in self.graphs for name in operators(gm)}

    def backend(self, **options):
        return wrap(aot.aot_autograd(fw_compiler=self, **options))


def operators(gm):
    return {str(node.target) for node in gm.graph.nodes if node.op == "call_function"}


@pytest.fixture
def compiler():
    return Compiler()


class Net(nn.Module):
    def __init__(self, activation=F.silu):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Sequential(nn.Linear(6, 2, bias=False))
        self.register_buffer("shift", torch.randn(6))
        self.activation = activation

    def forward(self, x):
        return self.second(self.activation(self.first(x) + self.shift))


def check_gradients(fn, backend, *args, **options):
    weights = list(fn.parameters()) if isinstance(fn, nn.Module) else []
    leaves = [*weights, *(arg for arg in args if arg.requires_grad)]
    results = torch.compile(fn, backend=backend, **options)(*args), fn(*args)
    close(*results)
    close(*(torch.autograd.grad(result.sin().sum(), leaves) for result in results))


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def test_the_signatures_are_the_references():
    def parameters(function):
        return " ".join(p for p in inspect.signature(function).parameters if p != "later_keywords")

    assert parameters(aot.aot_module_simplified) == (
        "mod args fw_compiler bw_compiler partition_fn decompositions "
        "keep_inference_input_mutations inference_compiler"
    )
    assert parameters(aot.min_cut_rematerialization_partition) == (
        "joint_module _joint_inputs compiler recomputable_ops num_fwd_outputs"
    )
    assert parameters(aot.default_partition) == "joint_module _joint_inputs num_fwd_outputs"


def test_a_partitioner_gets_only_the_references_arguments(compiler):
    def partition(joint, joint_inputs, **keywords):
        assert keywords == {"num_fwd_outputs": 1}
        assert "aten.silu_backward.default" not in operators(joint)
        return aot.default_partition(joint, joint_inputs, **keywords)

    check_gradients(Net(), compiler.backend(partition_fn=partition), torch.randn(3, 4))
    assert len(compiler.graphs) == 2


def test_torchs_own_partitioner_is_replaced(compiler):
    check_gradients(
        Net(torch.tanh), compiler.backend(partition_fn=functorch.default_partition), leaf(3, 4)
    )
    assert "aten.detach.default" not in operators(compiler.graphs[0])


@pytest.mark.parametrize(
    ("recomputable", "in_backward"), [([], False), ([aten.cos, aten.mul], True)]
)
def test_min_cut_recomputes_only_what_it_is_told(compiler, recomputable, in_backward):
    def partition(joint, joint_inputs, **keywords):
        min_cut = aot.min_cut_rematerialization_partition
        return min_cut(joint, joint_inputs, recomputable_ops=recomputable, **keywords)

    check_gradients(lambda x: x.cos() * x, compiler.backend(partition_fn=partition), leaf(8))
    assert ("aten.cos.default" in operators(compiler.graphs[1])) == in_backward


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (F.gelu, aten.gelu_backward.default),
        # Earlier releases take this one apart before any table is asked.
        pytest.param(F.silu, aten.silu_backward.default, marks=since(16)),
    ],
)
def test_the_users_decomposition_wins(compiler, function, operator):
    table = {operator: lambda grad, x, **_: grad * torch.erf(x)}
    backend = compiler.backend(decompositions=table)
    torch.compile(lambda x: function(x), backend=backend)(leaf(3)).sum().backward()
    assert "aten.erf.default" in compiler.operators


def test_get_decompositions_leads_to_the_references_operators(compiler):
    table = aot.get_decompositions([aten.embedding_dense_backward])
    check_gradients(nn.Embedding(5, 3), compiler.backend(decompositions=table), torch.arange(4))
    assert "aten._unsafe_index_put.default" in compiler.operators


@either_way
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_second_instance_and_a_second_batch_size(compiler, way, dynamic):
    backend = compiler.backend(**WAYS[way]())
    for batch in (3, 3 + 2 * dynamic):
        check_gradients(Net(), backend, torch.randn(batch, 5, 4), dynamic=dynamic)
    first, _, second, _ = compiler.inputs
    assert first == second


def test_a_compiler_can_ask_what_its_inputs_are(compiler):
    model, x = Net(), torch.randn(3, 4)
    check_gradients(model, compiler.backend(), x)
    with torch.no_grad():
        torch.compile(model, backend=compiler.backend())(x)
    weights = ["first.weight", "first.bias", "second[0].weight", "shift"]
    forward, backward, inference = compiler.inputs
    assert forward == inference == [*(("weight", f"self.{w}") for w in weights), ("argument", "x")]
    assert (backward[0], backward[-1]) == (("argument", "x"), ("other", "gradient 0"))


def test_aot_module_simplified_inside_a_backend(compiler):
    backend = wrap(lambda gm, examples: aot.aot_module_simplified(gm, examples, compiler))
    check_gradients(Net(), backend, torch.randn(3, 4))
    assert "aten.silu_backward.default" not in compiler.operators


def test_aot_module_simplified_without_dynamo(compiler):
    class Wrapped(Net):
        def forward(self, x):
            return (super().forward(x),)

    model, x = Wrapped(), torch.randn(3, 4)
    close(aot.aot_module_simplified(model, [x], compiler)(x)[0], model(x)[0])
    assert compiler.inputs[0][0] == ("weight", "first.weight")


def test_without_wrap_the_operators_are_still_restored(compiler):
    check_gradients(Net(), aot.aot_autograd(fw_compiler=compiler), torch.randn(3, 4))
    assert "aten.silu_backward.default" not in compiler.operators


def test_a_later_backward_pass_can_retain_its_graph(compiler):
    model, x = Net(torch.tanh), torch.randn(3, 4)
    compiled = torch.compile(model, backend=compiler.backend())
    compiled(x).sum().backward()
    loss = compiled(x).sum()
    first = torch.autograd.grad(loss, model.first.weight, retain_graph=True)
    close(torch.autograd.grad(loss, model.first.weight), first)


@since(5)
@either_way
@pytest.mark.parametrize("shape", [(2, 3, 4), (2, 2, 3, 4)], ids=["3d", "4d"])
@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_row_that_is_masked_in_full_gives_zeros(compiler, way, shape, is_boolean):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]]).bool()
    mask = mask if is_boolean else torch.where(mask, 0.0, -math.inf)
    attend = lambda q, mask: F.scaled_dot_product_attention(q, q.cos(), q.sin(), mask)  # noqa: E731
    check_gradients(attend, compiler.backend(**WAYS[way]()), leaf(*shape), mask)
    assert "aten._safe_softmax.default" not in compiler.operators


@since(5)
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"enable_gqa": True, "scale": 0.3}], ids=str
)
def test_fused_attention_has_right_gradients_under_the_core_table(compiler, options):
    heads = 1 if "enable_gqa" in options else 2
    args = leaf(2, 2, 5, 4), leaf(2, heads, 5, 4), leaf(2, heads, 5, 4)
    attend = lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)  # noqa: E731
    check_gradients(attend, compiler.backend(**WAYS["lowered"]()), *args)


@either_way
def test_the_gradient_of_clamp_at_its_bounds(compiler, way):
    x = torch.tensor([-1, 0, 1e-45, 0.1, 0.09999999, 2], requires_grad=True)
    check_gradients(lambda x: x.clamp(0, 0.1) + 1, compiler.backend(**WAYS[way]()), x)
    assert "aten.lt.Scalar" not in compiler.operators


EDITED = {"product": lambda x, w: F.linear(x, w), "quotient": lambda x, w: x / w.sum().exp()}


@either_way
@pytest.mark.parametrize("kind", ["product", pytest.param("quotient", marks=since(4))])
def test_an_output_can_be_edited_in_place(compiler, way, kind):
    fn, args = EDITED[kind], (leaf(2, 3, 4), leaf(5, 4))
    runs = torch.compile(fn, backend=compiler.backend(**WAYS[way]())), fn
    close(*(torch.autograd.grad(run(*args).add_(1).sin().sum(), args) for run in runs))


@either_way
def test_buffers_and_inputs_that_are_written(compiler, way):
    class Updating(nn.BatchNorm1d):
        def forward(self, x, total):
            total += 1
            return super().forward(x) * total

    model, x, totals = Updating(4), leaf(5, 4), [torch.zeros(4), torch.zeros(4)]
    reference = copy.deepcopy(model)
    backend = compiler.backend(keep_inference_input_mutations=True, **WAYS[way]())
    results = torch.compile(model, backend=backend)(x, totals[0]), reference(x, totals[1])
    close(*(torch.autograd.grad(result.sin().sum(), x) for result in results))
    close((totals[0], model.state_dict()), (totals[1], reference.state_dict()))


@either_way
def test_dropout_is_drawn_once_for_each_call(compiler, way):
    x = torch.ones(200, requires_grad=True)
    fn = torch.compile(
        lambda x: F.dropout(x) + 4 * F.dropout(x), backend=compiler.backend(**WAYS[way]())
    )
    (result := fn(x)).sum().backward()
    close(x.grad, result.detach())
    assert set(result.tolist()) == {0, 2, 8, 10}


@either_way
def test_checkpointing(compiler, way):
    model = Net()
    fn = lambda x: checkpoint(model, x, use_reentrant=False).cos()  # noqa: E731
    check_gradients(fn, compiler.backend(**WAYS[way]()), leaf(3, 4))
    assert {"aten.addmm.default"} <= operators(compiler.graphs[1])


@since(5)
@either_way
def test_a_size_that_depends_on_data(compiler, way):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        backend = compiler.backend(**WAYS[way]())
        check_gradients(lambda x: x[x > 0].sin(), backend, leaf(9), fullgraph=True)


@either_way
def test_a_wrapper_subclass(compiler, way):
    x = TwoTensor(torch.randn(3, 4), torch.randn(3, 4)).requires_grad_()
    result = torch.compile(lambda x: F.silu(x) * 2, backend=compiler.backend(**WAYS[way]()))(x)
    close((result.a, result.b), (F.silu(x.a) * 2, F.silu(x.b) * 2))


@pytest.fixture(scope="module")
def store():
    library = torch.library.Library("compat_vendor", "DEF")
    library.define("store(Tensor(a!) cache, Tensor x) -> ()")
    library.impl("store", lambda cache, x: (cache.copy_(x), None)[1], "CPU")
    library.impl("store", lambda cache, x: None, "Meta")
    yield torch.ops.compat_vendor.store
    del library


@pytest.mark.parametrize(
    "part", [lambda c: c, lambda c: c[1], lambda c: c[1:]], ids=["all", "row", "slice"]
)
def test_a_custom_operator_that_writes_into_its_argument(compiler, store, part):
    def fn(cache, x):
        store(part(cache), x.sin())
        return cache + 1

    caches, x = [torch.zeros(3, 2), torch.zeros(3, 2)], torch.ones(2)
    result = torch.compile(fn, backend=compiler.backend())(caches[0], x)
    close((result, caches[0]), (fn(caches[1], x), caches[1]))
    assert "auto_functionalized" in compiler.operators


def cast_and_resize(x):
    return (F.interpolate(x.to(torch.float64).to(x.dtype), scale_factor=2) + 1,)


def test_a_joint_export_has_no_new_operator():
    x = torch.randn(1, 2, 3, 3)
    gm = aot.aot_export_joint_simple(cast_and_resize, [x], trace_joint=False)
    close(tuple(gm(x)), cast_and_resize(x))
    assert not {"aten._assert_tensor_metadata.default", "aten.upsample_nearest2d.vec"} & operators(
        gm
    )


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, q):
        return F.scaled_dot_product_attention(self.fc(q), q, q[..., :2]).double()


LOWERINGS = {
    "real": lambda model, x: make_fx(model)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("how", LOWERINGS)
def test_translate_returns_a_copy_in_the_references_operators(how):
    model, x = Attends(), torch.randn(2, 3, 4)
    gm = LOWERINGS[how](model, x)
    before, translated = gm.code, aot.translate(gm)
    close(translated(x), model(x))
    assert gm.code == before
    new = ("_safe_softmax", "_assert_tensor_metadata", "linear", "scaled_dot_product_attention")
    assert not {f"aten.{name}.default" for name in new} & operators(translated)


def test_a_translated_graph_keeps_its_symbols():
    attend = lambda q: F.scaled_dot_product_attention(q, q, q[..., :2])  # noqa: E731
    gm = aot.translate(make_fx(attend, tracing_mode="symbolic")(torch.randn(3, 5, 4)))
    close(gm(x := torch.randn(6, 7, 4)), attend(x))


def test_bad_input_names_the_remedy():
    with pytest.raises(BackendError, match="Pass a function"):
        aot.aot_autograd(compiler=print)
    with pytest.raises(BackendError, match="Pass a GraphModule"):
        aot.translate(nn.Linear(2, 2))


@either_way
def test_an_inverse_needs_no_token(compiler, way):
    fn = lambda a: a.inverse() + torch.linalg.solve(a, a.T) + torch.linalg.inv(a * 2)  # noqa: E731
    check_gradients(fn, compiler.backend(**WAYS[way]()), (torch.eye(3) + 0.1).requires_grad_())
    assert compiler.inputs[0] == [("argument", "a")]


def test_replacing_a_call_keeps_the_order_of_weights(compiler):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 2, 1, bias=False)
    )
    x = torch.randn(2, 2, 4, 4).contiguous(memory_format=torch.channels_last)
    check_gradients(model, compiler.backend(), x)
    paths = [path for _, path in compiler.inputs[0]]
    assert paths == ["self[0].weight", "self[0].bias", "self[2].weight", "input"]


def test_equal_gradients_are_computed_once_and_accumulate_apart(compiler):
    def fn(x, first, second):
        return (x + first + second).tanh()

    compiled, sides = torch.compile(fn, backend=compiler.backend(**WAYS["lowered"]())), []
    x, first, second = torch.randn(3, 4), leaf(4), leaf(4)
    for run in (compiled, fn):
        first.grad = second.grad = None
        for _ in range(2):
            run(x, first, second).sum().backward()
            first.grad.mul_(3)
        sides.append((first.grad, second.grad))
    if TORCH > (2, 3):  # 2.3 gave both the same memory.
        torch.testing.assert_close(*sides)


def test_the_pieces_of_a_changed_tensor_come_from_splits(compiler):
    def fn(x):
        first, second = (x * 2).relu_().chunk(2, dim=1)
        return first.sin() * second.cos()

    check_gradients(fn, compiler.backend(), leaf(3, 6))
    assert "aten.split.Tensor" in compiler.operators
    assert "aten.slice.Tensor" not in compiler.operators
