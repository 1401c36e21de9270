"""A backend that takes dynamic sizes for constants is called again for other sizes."""

import pytest
import torch
from support import Chain, Counter, check, since
from torch._dynamo.backends import common
from torch.fx.experimental.proxy_tensor import make_fx

import compat
from compat import aot
from compat._base.changes import LIMITS, Change
from compat.backend import wrap
from compat.errors import CompatWarning

pytestmark = since(5)


def mean(x):
    return x.sum(0) / x.shape[0]


class Mean(Chain):
    def forward(self, x):
        return mean(super().forward(x))


def boxed(gm, example_inputs):
    return aot.make_boxed_func(gm.forward)


def retracing(gm, example_inputs):
    examples = [int(e.node.hint) if isinstance(e, torch.SymInt) else e for e in example_inputs]
    return make_fx(gm)(*examples)


def retracing_symbolically(gm, example_inputs):
    inputs = [node.meta["example_value"] for node in gm.graph.nodes if node.op == "placeholder"]
    return make_fx(gm)(*inputs)


def count_compilations(program, backend, sizes=(2, 3, 5, 7, 3, 5), **options):
    counter = Counter()
    counter.backend = backend
    with torch.no_grad():
        for rows in sizes:
            check(program, wrap(counter, **options), torch.randn(rows, 4))
    return counter.compiles


@pytest.mark.parametrize("make", [lambda: mean, lambda: Mean(torch.nn.Linear(4, 4))])
def test_each_size_gets_its_own_code(make):
    assert count_compilations(make(), retracing) == 4
    assert count_compilations(make(), common.aot_autograd(fw_compiler=boxed), isolate=True) == 4


def test_a_backend_that_keeps_sizes_symbolic_keeps_its_dynamic_graph():
    assert count_compilations(mean, aot.aot_autograd(fw_compiler=boxed), isolate=True) == 2
    torch.compiler.reset()
    assert count_compilations(mean, retracing_symbolically) == 2


def test_past_the_limit_a_size_runs_without_the_backend(monkeypatch):
    monkeypatch.setitem(LIMITS, Change.SIZES, 2)
    with pytest.warns(CompatWarning, match="takes sizes for constants"):
        assert count_compilations(mean, retracing, range(2, 12)) == 3


def test_a_backend_that_traces_only_to_look_keeps_every_size(monkeypatch):
    def looking(gm, example_inputs):
        retracing(gm, example_inputs)
        return gm.forward

    monkeypatch.setitem(LIMITS, Change.SIZES, 2)
    with compat.watch() as report:
        for rows in range(2, 12):
            check(mean, wrap(looking), torch.randn(rows, 4))
    assert (report.compilations, report.calls_on_backend) == (2, 10)
