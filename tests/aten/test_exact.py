"""Programs that need two things at once to go wrong, such as a write and a saved tensor."""

import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from aot_programs import UsesSnapshot
from functorch import compile as functorch
from support import TORCH, since
from torch import nn
from torch._dynamo.backends import common
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from compat.aot import aot_autograd, default_partition, get_decompositions, make_boxed_func
from compat.aot import min_cut_rematerialization_partition as min_cut
from compat.backend import inputs, wrap

pytestmark = since(4)
aten = torch.ops.aten


def keeping(graphs):
    def compiler(gm, examples):
        if graphs is not None:
            graphs.append(gm)
        return make_boxed_func(gm.forward)

    return compiler


def lowering(graphs=None, **options):
    return wrap(aot_autograd(fw_compiler=keeping(graphs), **options))


def torchs_lowering(graphs=None, **options):
    if options.get("partition_fn") is min_cut:
        options["partition_fn"] = functorch.min_cut_rematerialization_partition
    elif "partition_fn" in options:
        options["partition_fn"] = functorch.default_partition
    return common.aot_autograd(fw_compiler=keeping(graphs), **options)


def unless_torch_fails_too(test):
    """Skip a failure on a release before 2.16 whose own `aot_autograd` fails the test as well."""

    @functools.wraps(test)
    def run(**parameters):
        try:
            return test(**parameters)
        except Exception as error:
            failure = error
        torch.compiler.reset()
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(globals(), "lowering", torchs_lowering)
            try:
                test(**parameters)
            except type(failure):
                if TORCH < (2, 16):
                    pytest.skip("this torch fails without compat too")
        raise failure

    return run


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def agree(fn, backend, *args, tol=1e-4):
    """Compare the result and the gradients with eager's, from the same seed."""
    leaves, seen = [arg for arg in args if arg.requires_grad], []
    for run in torch.compile(fn, backend=backend), fn:
        torch.manual_seed(1)
        result = run(*args)
        grads = torch.autograd.grad(result.float().sin().sum(), leaves) if leaves else ()
        seen.append([result.detach(), *grads])
    assert_close(*seen, atol=tol, rtol=tol)


def saved_count(partition_fn, fn, *args):
    torch.compiler.reset()
    graphs = []
    torch.compile(fn, backend=lowering(graphs, partition_fn=partition_fn))(*args).sum().backward()
    return sum(node.op == "placeholder" for node in graphs[1].graph.nodes) - 1


# Wrong results and gradients


def test_a_split_by_a_negative_axis_leaves_other_tensors_alone():
    def fn(matrix, images):
        matrix, images = matrix * 1, images * 1
        red, blue = images.chunk(2, 1)
        left, right = matrix.chunk(2, -1)
        images.relu_(), matrix.relu_()
        return (left * right).sum() + (red * blue).sum()

    agree(fn, lowering(), torch.randn(3, 4), torch.randn(2, 4, 4, 4))


def test_clamp_has_eagers_gradient_when_denormals_are_flushed():
    x = torch.tensor([-1.0, 0.0, 1.0], requires_grad=True)
    torch.set_flush_denormal(True)
    try:
        agree(lambda x: x.clamp(min=0) + 1, lowering(), x)
    finally:
        torch.set_flush_denormal(False)


@unless_torch_fails_too
def test_softshrink_has_eagers_gradient_at_nan():
    x = torch.full((5,), torch.nan, requires_grad=True)
    fn = lambda x: F.softshrink(x, 0.5)
    runs = torch.compile(fn, backend=lowering()), fn
    assert_close(*(torch.autograd.grad(run(x), x, torch.ones(5)) for run in runs))


# Faults that torch 2.3.1 had too


@pytest.mark.parametrize("keep", [False, True])
@unless_torch_fails_too
def test_a_copy_made_for_the_backward_pass_is_made_in_the_forward_graph(keep):
    def fn(x, scale):
        y = UsesSnapshot.apply(x, scale)
        scale.add_(1)
        return y

    x, backend = leaf(4), lowering(keep_inference_input_mutations=keep)
    torch.compile(fn, backend=backend)(x, torch.ones(4)).sum().backward()
    assert_close(x.grad, torch.ones(4))


class SavesItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        noise = torch.rand_like(x)
        ctx.save_for_backward(noise)
        return (x * noise).sum()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0]


def test_a_gradient_that_the_forward_pass_drew_is_not_drawn_again():
    x = leaf(4)
    y = torch.compile(lambda x: SavesItsGradient.apply(x), backend=lowering(partition_fn=min_cut))(
        x
    )
    y.backward()
    assert_close((x * x.grad).sum(), y)


@unless_torch_fails_too
def test_a_dropout_that_drops_nothing_passes_gradients_under_no_grad():
    def fn(x):
        hidden = x.sin()
        with torch.no_grad():
            dropped = F.dropout(hidden, 0.5, training=False)
        return dropped * x

    agree(fn, lowering(), leaf(4))


@unless_torch_fails_too
def test_a_hook_behind_a_dropout_that_drops_nothing_gets_the_whole_gradient():
    def fn(x):
        hidden = x.sin()
        dropped = F.dropout(hidden, 0.5, training=False)
        dropped.register_hook(lambda grad: grad * 2)
        return dropped * 3 + hidden

    agree(fn, lowering(), leaf(3))


def test_dropout_in_place_drops_under_inference_mode():
    fn = lambda x: F.dropout(x + 1, 0.5, training=True, inplace=True) * 2
    with torch.inference_mode():
        assert (torch.compile(fn, backend=lowering())(torch.ones(200)) == 0).any()


@pytest.mark.parametrize("partition_fn", [default_partition, min_cut], ids=["default", "min_cut"])
@unless_torch_fails_too
def test_editing_an_output_whose_view_is_saved_raises_or_does_no_harm(partition_fn):
    def fn(x, w):
        hidden = x @ w
        return hidden, hidden @ w

    x, w = leaf(2, 3, 4), leaf(4, 4)
    expected = torch.autograd.grad(fn(x, w)[1].sum(), (x, w))
    hidden, y = torch.compile(fn, backend=lowering(partition_fn=partition_fn))(x, w)
    hidden.add_(1)
    try:
        found = torch.autograd.grad(y.sum(), (x, w))
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("dtype", "value", "exponent"), [(torch.float16, 1e-3, 20), (torch.float32, 0.0, 200)]
)
def test_ldexp_does_not_overflow_on_the_way(dtype, value, exponent):
    x, exponents = torch.tensor([value], dtype=dtype), torch.tensor([exponent])
    if not torch.ldexp(x, exponents).isfinite().all():
        pytest.skip("this torch's eager mode overflows too")
    agree(lambda x, e: torch.ldexp(x, e), lowering(), x, exponents)


# Crashes


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_embedding_bag_with_two_index_types(mode):
    indices, offsets = torch.tensor([1, 2, 4, 2, 0], dtype=torch.int32), torch.tensor([0, 2])
    agree(lambda w: F.embedding_bag(indices, w, offsets, mode=mode), lowering(), leaf(5, 3))


@unless_torch_fails_too
def test_embedding_bag_sum_in_bfloat16():
    indices, offsets = torch.tensor([1, 2, 4, 2, 0]), torch.tensor([0, 2])
    fn = lambda w: F.embedding_bag(indices, w, offsets, mode="sum")
    agree(fn, lowering(), leaf(5, 3, dtype=torch.bfloat16), tol=2e-2)


@pytest.mark.parametrize("transform", ["vmap", "grad"])
@pytest.mark.parametrize("body", ["in place", "dropout"])
def test_function_transforms(transform, body):
    def inner(row):
        row = row.sin()
        return (row.relu_() if body == "in place" else F.dropout(row, 0.5, False)).sum()

    transformed = getattr(torch.func, transform)
    agree(lambda x: transformed(inner)(x) + 1, lowering(), torch.randn(3, 4))


@pytest.mark.filterwarnings("ignore:.*inlined-layer")
@unless_torch_fails_too
def test_vmap_over_a_model_with_dropout_in_evaluation():
    net = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)).eval()
    agree(lambda x: torch.vmap(net)(x), lowering(), leaf(3, 4))


def test_solve_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        matrix = torch.eye(3) + 0.1 * torch.rand(3, 3)
        agree(lambda a: torch.linalg.solve(a @ a.T, a), lowering(), matrix, tol=1e-1)


def test_attention_on_three_dimensions_keeps_its_strides():
    def fn(x):
        query = x.transpose(0, 1)
        return F.scaled_dot_product_attention(query, query, query).transpose(0, 1).view(4, -1)

    try:
        fn(leaf(4, 2, 8))
    except RuntimeError:
        pytest.skip("this torch's eager mode has no such view")
    agree(fn, lowering(), leaf(4, 2, 8))


@unless_torch_fails_too
def test_min_cut_does_not_save_an_input_that_is_written_afterwards():
    def fn(x):
        y = (x + 1).sin()
        x.mul_(2)
        return y

    x = leaf(4)
    torch.compile(fn, backend=lowering(partition_fn=min_cut))(x * 1).sum().backward()
    assert_close(x.grad, (x + 1).cos())


def test_retain_graph_under_isolate():
    backend = wrap(
        aot_autograd(fw_compiler=lambda gm, _: make_boxed_func(gm.forward)), isolate=True
    )
    compiled = torch.compile(lambda x: x.sin().sin(), backend=backend)
    compiled(leaf(4)).sum().backward()
    compiled(leaf(4)).sum().backward(retain_graph=True)


def test_an_aot_backend_can_be_pickled():
    agree(
        torch.sin,
        pickle.loads(pickle.dumps(wrap(aot_autograd(fw_compiler=functorch.nop)))),
        leaf(3),
    )


# Compilations, and silent departures from 2.3.1


@unless_torch_fails_too
def test_embedding_bag_keeps_its_number_of_indices_dynamic():
    graphs, weight = [], leaf(17, 3)
    fn = lambda w, indices, offsets: F.embedding_bag(indices, w, offsets, mode="sum")
    compiled = torch.compile(fn, backend=lowering(graphs), dynamic=True)
    for count in 5, 6, 7:
        compiled(weight, torch.arange(count), torch.tensor([0, 2])).sum().backward()
    assert len(graphs) == 2


def chain(x):
    return x.cumsum(0).sin().cumsum(0).sin().cumsum(0).sin()


def test_aggressive_recomputation():
    with torch._functorch.config.patch(aggressive_recomputation=True):
        assert saved_count(min_cut, chain, leaf(8)) == 1


def test_activation_memory_budget():
    if not hasattr(torch._functorch.config, "activation_memory_budget"):
        pytest.skip("this torch has no budget")
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert saved_count(min_cut, chain, leaf(8)) == 1


def test_a_partial_of_torchs_min_cut():
    partial = functools.partial(
        functorch.min_cut_rematerialization_partition, recomputable_ops=[aten.cos]
    )
    agree(lambda x: x.cos().cos(), lowering(partition_fn=partial), leaf(3))


@pytest.mark.parametrize("name", ["zeros", "logical_not"])
def test_respelled_operators_go_through_the_users_table(name):
    graphs, table = [], get_decompositions([getattr(aten, name)])
    fn = lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask).max(-1).values
    mask = torch.ones(4, 4).tril().bool()
    agree(fn, lowering(graphs, decompositions=table), leaf(2, 4, 8), mask)
    assert not {str(n.target) for gm in graphs for n in gm.graph.nodes if n.target in table}


def test_a_saved_random_state_is_not_named_a_gradient():
    types_by_path = {}

    def compiler(gm, examples):
        types_by_path.update({i.path: e.dtype for i, e in zip(inputs(gm), examples)})
        return make_boxed_func(gm.forward)

    fn = lambda x: checkpoint(lambda t: (torch.rand_like(t) * t).sin(), x, use_reentrant=False)
    torch.compile(fn, backend=wrap(aot_autograd(fw_compiler=compiler)))(leaf(4)).sum().backward()
    assert types_by_path["gradient 0"] == torch.float32


# Corners of other rewrites


@unless_torch_fails_too
def test_a_copy_of_an_idle_dropouts_strided_result_stays_a_copy():
    def fn(x):
        first = F.dropout((x * 2)[:, 0], training=False)
        shifted = first.contiguous()
        shifted += 1
        return first.sum() + shifted.sum()

    agree(fn, lowering(), leaf(2, 3, 4))


def test_attention_on_no_keys_with_a_mask_of_floats():
    fn = lambda q, kv, mask: F.scaled_dot_product_attention(q, kv, kv, mask)
    agree(fn, lowering(), leaf(2, 3, 8), torch.zeros(2, 0, 8), torch.zeros(3, 0))


def test_chunks_of_an_empty_tensor_that_is_changed_in_place():
    def fn(x):
        y = x * 2
        first, second = y.chunk(2, 0)
        y.add_(1)
        return first * second

    agree(fn, lowering(), torch.zeros(0, 4))


def test_a_users_function_keeps_its_assertion_whatever_it_is_called():
    @torch.compiler.allow_in_graph
    def checked_one_hot(x):
        torch._assert_async((x > 0).all(), "not positive")
        return x + 1

    compiled = torch.compile(lambda x: checked_one_hot(x), backend=lowering())
    with pytest.raises(RuntimeError, match="not positive"):
        compiled(-torch.ones(2))


@pytest.mark.parametrize("keeps_writes", [False, True])
def test_min_cut_does_not_recompute_from_an_input_that_has_been_written(keeps_writes):
    def fn(count, x):
        return (count.mul_(2) + 1) * x, count

    x = leaf(4)
    backend = lowering(partition_fn=min_cut, keep_inference_input_mutations=keeps_writes)
    torch.compile(fn, backend=backend)(torch.ones(4), x)[0].sum().backward()
    assert_close(x.grad, torch.full((4,), 3.0))
