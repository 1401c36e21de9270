"""Attention's edge cases, the user's errors, `make_fx` inside a backend, and exported programs."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import check, since, slow
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

from compat import aot
from compat.backend import wrap

aten = torch.ops.aten
LIBRARY = torch.library.Library("compat_gaps", "DEF")
LIBRARY.define("twist(Tensor(a!) a, Tensor(b!) b) -> ()")
LIBRARY.impl("twist", lambda a, b: (a.mul_(2), b.add_(1), None)[2], "CPU")
LIBRARY.impl("twist", lambda a, b: None, "Meta")
FUSED = aten._scaled_dot_product_flash_attention_for_cpu


def lowering(seen=None, **keywords):
    def compiler(gm, example_inputs):
        if seen is not None:
            seen.extend(node.target for node in gm.graph.nodes)
        return aot.make_boxed_func(gm.forward)

    return wrap(aot.aot_autograd(fw_compiler=compiler, **keywords), strict=True)


def targets(gm):
    return [node.target for node in gm.graph.nodes]


@since(5)
@pytest.mark.parametrize("shape", [(2, 4, 8), *slow((1, 2, 4, 8))])
@pytest.mark.parametrize("mask", ["none", "causal", "boolean", "float"])
@pytest.mark.parametrize("oddity", ["minus infinity", "overflow", "unwritten key"])
def test_attention_gives_nan_only_where_eager_does(oddity, mask, shape):
    q, k, v = torch.randn(shape), torch.rand(shape) + 100, torch.randn(shape)
    if oddity == "unwritten key":
        k[..., -1, :] = math.nan
    else:
        q[..., 0, :] = -math.inf if oddity == "minus infinity" else -3e38
    masks = {"boolean": torch.ones(4, 4, dtype=torch.bool).tril(), "float": torch.zeros(4, 4)}

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, masks.get(mask), is_causal=mask == "causal")

    compiled = torch.compile(
        attend, backend=lowering(decompositions=aot.get_decompositions([FUSED]))
    )
    results = compiled(q, k, v), attend(q, k, v)
    torch.testing.assert_close(*results, equal_nan=True, atol=1e-3, rtol=1e-3)


@since(5)
def test_a_row_of_the_users_brings_back_the_plain_softmax():
    table = {aten._safe_softmax.default: lambda x, dim, dtype=None: x.softmax(dim, dtype)}
    backend = lowering(seen := [], decompositions=table)
    check(lambda q: F.scaled_dot_product_attention(q, q, q), backend, torch.randn(2, 3, 4))
    assert aten._softmax.default in seen and aten.amax.default not in seen


@pytest.mark.parametrize("place", ["partitioner", "decomposition", "module"])
def test_an_error_in_the_users_code_is_raised_the_first_time(place):
    def failing(*args, **kwargs):
        attempts.append(True)
        raise ZeroDivisionError

    class Failing(nn.Module):
        forward = failing

    def lower_another_module(gm, examples):
        return aot.aot_module_simplified(Failing(), examples, lambda gm, _: gm)

    backends = {
        "partitioner": lowering(partition_fn=failing),
        "decomposition": lowering(decompositions={aten.tanh.default: failing}),
        "module": wrap(lower_another_module),
    }
    attempts = []
    with pytest.raises(BackendCompilerFailed) as raised:
        check(lambda x: x.tanh(), backends[place], torch.ones(4, requires_grad=True))
    assert (type(raised.value.inner_exception), len(attempts)) == (ZeroDivisionError, 1)


@since(8)
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.scaled_dot_product_attention(x[0], x[0], x[0]),
        lambda x: F.scaled_dot_product_attention(x[0], x[0], x[0], is_causal=True),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ],
)
def test_make_fx_in_fake_mode_works_inside_a_backend(fn):
    backend = wrap(lambda gm, xs: aot.make_fx(gm, tracing_mode="fake")(*xs), strict=True)
    check(fn, backend, torch.randn(1, 2, 3, 4))


@pytest.mark.parametrize("shape", [(2, 3, 4), (1, 2, 3, 4)])
def test_make_fx_fills_a_boolean_mask(shape):
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    args = torch.randn(shape), torch.ones(3, 3, dtype=torch.bool).tril()
    gm = aot.make_fx(attend)(*args)
    torch.testing.assert_close(gm(*args), attend(*args))
    assert aten.where.self not in targets(gm)


class Writing(nn.Module):
    def __init__(self, through_a_view):
        super().__init__()
        self.fc, self.through_a_view = nn.Linear(3, 3), through_a_view

    def forward(self, x):
        y = self.fc(x)
        (y[0] if self.through_a_view else y).add_(x[0])
        return y.relu_()


@since(8)
@pytest.mark.parametrize("through_a_view", [False, True])
def test_an_exported_program_loses_the_writes_that_nothing_else_sees(through_a_view):
    model, x = Writing(through_a_view), torch.randn(2, 3)
    gm = aot.translate(torch.export.export(model, (x,)).module())
    torch.testing.assert_close(gm(x), model(x))
    assert {aten.add_.Tensor, aten.relu_.default}.isdisjoint(targets(gm))


@pytest.mark.parametrize(
    ("divide", "expected"),
    [
        (lambda y: y.split([2, 2, 2], -1), aten.split_with_sizes.default),
        (lambda y: y.unbind(0), aten.unbind.int),
    ],
)
def test_pieces_that_a_custom_operator_writes_come_from_a_split(divide, expected):
    def fn(x):
        q, k, v = divide(x * 2)
        torch.ops.compat_gaps.twist(q, k)
        return q * k + v

    check(fn, lowering(seen := []), torch.randn(3, 6))
    assert expected in seen


@since(16)
def test_a_mapped_region_can_be_exported():
    """With the markers of 2.3.1 it could not, and dead code elimination would remove one."""
    backend = wrap(lambda gm, examples: torch.export.export(gm, tuple(examples)).module())
    check(lambda x: torch.vmap(torch.sum, in_dims=-1)(x), backend, torch.randn(3, 2))


def test_the_backend_gets_no_empty_graph_and_no_integer_that_was_fixed(spy):
    def step(x, number):
        if number == 1:
            torch._dynamo.graph_break()
        return x + 1

    for number in range(3):
        check(step, wrap(spy), torch.ones(3), number)
    assert [list(map(torch.is_tensor, examples)) for examples in spy.examples] == [[True]] * 3
    check(step, wrap(spy), torch.ones(3), 3)
    assert spy.names == ["L_number_", "L_x_"]
