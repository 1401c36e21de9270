"""Floats are constants, with one compilation for each value."""

import math

import pytest
import torch
from support import TORCH, Counter, Spy, check, copying, since, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat.backend import wrap
from compat.errors import CompatWarning


def scale(x, s):
    return x * (s / 2)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.s = nn.LayerNorm(4), 1.5

    def forward(self, x):
        return self.norm(x) * self.s


@pytest.mark.parametrize("dynamic", [None, True])
def test_each_value_compiles_once(spy, dynamic):
    for s in (1.5, 2.5, 3.5, 2.5, 1.5):
        check(scale, wrap(spy), torch.ones(1), s, dynamic=dynamic)
    # Dynamo's trace for any value takes over from a first one that has 1.5 built in.
    starts_with_any_value = dynamic and TORCH in ((2, 8), (2, 9))
    has_both_traces = TORCH >= (2, 6) and not starts_with_any_value
    assert len(spy.graphs) == 3 + has_both_traces
    assert spy.calls == 5
    _, product, _ = spy.graphs[2].graph.nodes
    assert product.args[1] == 1.75


@pytest.mark.parametrize("dynamic", [None, True])
def test_values_that_are_not_finite(spy, dynamic):
    compiled, x = torch.compile(scale, backend=wrap(spy), dynamic=dynamic), torch.ones(1)
    for s in (1.5, 2.5, math.inf, -math.inf, math.nan, math.inf):
        torch.testing.assert_close(compiled(x, s), scale(x, s), equal_nan=True)
    assert spy.calls == 6


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
@since(5)
def test_a_modules_floats(name):
    model, (x,) = Scaled(), tensors(1)
    for model.s, model.norm.eps in ((1.5, 1e-5), (2.5, 1e-5), (2.5, 0.5), (3.5, 0.25)):
        check(model, wrap(name), x, dynamic=True)


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_floats_inside_subgraphs(name):
    def fn(x, s):
        def inner(a):
            return checkpoint(lambda b: b * s, a.sin(), use_reentrant=False)

        return checkpoint(inner, x, use_reentrant=False)

    for s in (1.5, 3.5):
        check(fn, wrap(name), torch.ones(3), s, dynamic=True, fullgraph=True)


@pytest.mark.skipif(TORCH == (2, 6) or TORCH >= (2, 15), reason="it raises for any backend")
@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_floats_inside_branches(name):
    def fn(x, s, t):
        return torch.cond(x.sum() > 0, lambda a: a * t, lambda a: a - s, (x,))

    for sign, s, t in ((1, 1.5, 2.5), (-1, 3.5, 2.5), (1, 3.5, 4.5)):
        check(fn, wrap(name), torch.ones(3) * sign, s, t, dynamic=True, fullgraph=True)


@since(6)
def test_opting_out(spy):
    bare = Spy()
    for backend in (bare, wrap(spy, floats="inputs")):
        torch._dynamo.reset()
        for s in (1.5, 2.5, 3.5):
            check(scale, backend, torch.ones(1), s)
    assert (len(spy.graphs), spy.names) == (2, bare.names)


@since(8)
def test_a_layer_keeps_its_own_floats_when_others_are_inputs(spy):
    model, (x,) = Scaled(), tensors(1)
    for model.norm.eps in (1e-5, 0.5):
        check(model, wrap(spy, floats="inputs"), x, dynamic=True)
    assert (spy.names[-1], spy.layers, len(spy.graphs)) == ("L_self_s", ["LayerNorm"], 2)


@since(8)
@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
def test_the_sign_of_zero(spy):
    def fn(x, s):
        return 1 / (x * s)

    for s in (0.0, -0.0):
        check(fn, wrap(spy), torch.ones(1), s, dynamic=True)


@since(8)
def test_without_guards_on_modules_the_closure_checks(spy):
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    model, (x,) = Scaled(), tensors(1)
    compiled = check(model, wrap(spy), x, dynamic=True, options=options)
    model.s = 2.5
    torch.testing.assert_close(compiled(x), model(x))
    assert spy.calls == 2


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_an_integer_that_passes_through_zero_and_one(name):
    def fn(x, n):
        return checkpoint(lambda a: a * n, x, use_reentrant=False) + n

    for n in (0, 1, 2, 3, 1, 0):
        check(fn, wrap(name), torch.ones(3), n, dynamic=True, fullgraph=True)


@since(6)
@pytest.mark.parametrize("dynamic", [None, True])
def test_more_values_than_dynamo_would_trace(spy, dynamic):
    for step in range(12):
        check(scale, wrap(spy), torch.ones(1), step + 0.5, dynamic=dynamic)
    assert spy.calls == 12


@since(8)
def test_a_float_that_never_repeats_stops_compiling_and_says_so():
    counter = Counter(copying)
    with pytest.warns(CompatWarning, match="s has had 32 values"):
        for step in range(40):
            check(scale, wrap(counter), torch.ones(1), step + 0.5)
    assert counter.compiles == counter.calls == 33


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("name", ["eager", "aot_eager"])
@since(6)
def test_a_negative_base_of_a_power(name, dynamic):
    def fn(x, base):
        return base**x + (base - 5) ** x

    # The first value is positive, since Dynamo itself writes a negative constant wrongly.
    for base in (8.0, -2.0, -3.0):
        check(fn, wrap(name), torch.arange(4.0), base, dynamic=dynamic)


@since(8)
def test_asking_for_constants_does_not_reach_other_backends(spy):
    check(scale, wrap(Spy()), torch.ones(1), 1.5, dynamic=True)
    check(lambda x, s: x * s, spy, torch.ones(1), 1.5, dynamic=True)
    assert len(spy.names) == 2


# Until 2.6, Dynamo itself writes a negative base as `-1.5 ** x`.
@pytest.mark.parametrize("starts", [(0,), (0.5, 2.5), pytest.param((0.5, -1.5), marks=since(6))])
def test_a_tensor_is_combined_in_place_with_a_number(starts):
    def accumulate(x, total):
        power = total
        total += x.sum()
        power **= x.sum()
        return total, power

    for total in starts:
        check(accumulate, wrap("eager"), torch.ones(4), total, dynamic=True)


def test_no_restart_is_asked_for_through_another_backend(spy):
    def outer(gm, example_inputs):
        try:
            return wrap(spy)(gm, example_inputs)
        except Exception:
            return gm.forward

    for backend in (outer, wrap(outer, floats="inputs")):
        check(scale, backend, torch.ones(4), 0.5, dynamic=True)
    assert spy.calls == 2


@since(10)
@pytest.mark.parametrize(("operations", "attempts"), [(1, 2), (20, 1)])
def test_dynamo_traces_again_only_where_floats_are_much_of_a_call(spy, operations, attempts):
    def fn(x, s):
        for _ in range(operations):
            x = x.sin()
        return x * s

    def backend(gm, example_inputs):
        seen.append(torch._guards.CompileContext.get().attempt + 1)
        return gm.forward

    seen = []
    check(fn, wrap(backend), torch.ones(4), 0.5, dynamic=True)
    assert seen == [attempts]
