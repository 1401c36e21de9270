"""Compiling comes to an end, with a warning, and compat never uses up Dynamo's recompile limit."""

import gc
import warnings

import pytest
import torch
from support import Chain, Counter, check, copying, either_backend, since, traces
from torch import nn

from compat.backend import wrap
from compat.errors import CompatWarning

pytestmark = since(5)
X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Scaled(Chain):
    def forward(self, x, scale):
        return self.layers[0](x) * scale


@since(6)
@pytest.mark.slow
def test_a_schedule_stays_on_an_aot_autograd_backend():
    counter, model = Counter("aot_eager"), Scaled(nn.Linear(4, 4))
    with (
        pytest.warns(CompatWarning, match="scale has had 32 values.*now an input"),
        torch.no_grad(),
    ):
        for step in range(40):
            check(model, wrap(counter), X, 0.99**step)
    assert (counter.compiles, counter.calls, len(traces(Scaled.forward))) == (34, 40, 2)


@since(6)
@pytest.mark.slow
def test_a_float_that_aot_autograd_cannot_take_runs_without_it_and_says_so():
    def leaky(x, slope):
        return nn.functional.leaky_relu(x, slope)

    counter = Counter("aot_eager")
    with pytest.warns(CompatWarning) as caught:
        for step in range(36):
            check(leaky, wrap(counter), X, 0.5 + step)
    assert counter.calls == 33
    messages = [str(warning.message) for warning in caught if warning.category is CompatWarning]
    assert "without the backend" in messages[-1]


@since(6)
def test_past_the_limit_an_earlier_float_still_runs_in_the_backend():
    counter, model = Counter(copying), Scaled(nn.Linear(4, 4))
    backend = wrap(counter, accept="replaced-weight")
    with pytest.warns(CompatWarning) as caught:
        for step in range(40):
            model.layers[0].bias = nn.Parameter(torch.rand(4))
            check(model, backend, X, step + 0.5)
    (too_many,) = (str(w.message) for w in caught if w.category is CompatWarning)
    assert "32 values" in too_many
    check(model, backend, X, 20.5)
    assert (counter.compiles, counter.calls) == (33, 34)


def test_replacing_one_layer_does_not_count_against_the_others(spy):
    model = Chain(nn.Linear(4, 4), nn.Linear(4, 4))
    backend = wrap(
        lambda gm, examples: copying(spy(gm, examples) and gm, examples), accept="replaced-weight"
    )
    for _ in range(6):
        check(model, backend, X)
        model.layers[1] = nn.Linear(4, 4)
        gc.collect(0)
    assert (len(spy.graphs), spy.targets("call_module")) == (4, ["L__self___layers_0"])
    check(Chain(nn.Linear(4, 4), nn.Linear(4, 4)), backend, X)
    assert spy.layers == ["Linear", "Linear"]


def test_a_layer_with_the_users_code_belongs_to_its_model():
    class Distance:
        weight = 1

        def __call__(self, a, b):
            return (a - b).abs().sum(-1) * self.weight

    def loss(layer, x):
        return layer(x, x.sin(), x * 0.9)

    first, second = (nn.TripletMarginWithDistanceLoss(distance_function=Distance()) for _ in "ab")
    for layer in (first, first, first, second):
        check(loss, wrap("eager"), layer, X)
    first.distance_function.weight = 5
    check(loss, wrap("eager"), second, X)


def test_the_eighth_kind_of_model_keeps_the_backend_when_instances_die():
    counter = Counter()
    kept = [Chain(*(nn.Linear(4, 4) for _ in range(depth))) for depth in range(2, 9)]
    for model in kept:
        check(model, wrap(counter), X)
    for _ in range(3):
        check(Chain(nn.Linear(4, 4)), wrap(counter), X)
        gc.collect()
    assert counter.calls == 10


LENGTH = 2


@pytest.mark.parametrize(
    "number", [pytest.param("float", marks=[since(8), pytest.mark.slow]), "int"]
)
def test_numbers_that_compat_fixes_cost_none_of_dynamos_traces(number, monkeypatch):
    def fn(x, scale):
        return x * (scale if number == "float" else LENGTH)

    def count_calls(decorate):
        torch._dynamo.reset()
        counter = Counter()
        for value in (2, 3, 4):
            monkeypatch.setitem(globals(), "LENGTH", value)
            for rank in range(1, 8):
                check(
                    fn,
                    decorate(counter),
                    torch.ones([2] * rank),
                    value + 0.5,
                    dynamic=True,
                    may_skip=True,
                )
        return counter.calls

    assert count_calls(wrap) >= count_calls(lambda backend: backend) >= 8


@either_backend
def test_gradients_are_inputs(name):
    def step(model, optimizer, x):
        model(x).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    counter, model, counts = Counter(name), nn.Linear(4, 4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*order is not certain", CompatWarning)
        for _ in range(5):
            torch.compile(step, backend=wrap(counter))(model, optimizer, X)
            counts.append(counter.compiles)
    assert counts == counts[:1] * 5


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_a_new_replica_at_each_step_is_not_compiled_without_end(name):
    def replicate(module):
        """Do on the CPU what `nn.parallel.replicate` does."""
        replica = module._replicate_for_data_parallel()
        replica._modules = {key: replicate(child) for key, child in module.named_children()}
        for key, weight in module.named_parameters(recurse=False):
            setattr(replica, key, weight.clone())
        return replica

    model, x, counter = Chain(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4), Counter(name)
    compiled = torch.compile(lambda m, x: m(x), backend=wrap(counter, accept="replaced-weight"))
    for _ in range(8):
        results = compiled(replicate(model), x), model(x)
        gradients = (torch.autograd.grad(y.sum(), list(model.parameters())) for y in results)
        torch.testing.assert_close(*gradients)
    assert (counter.compiles, counter.calls) == (4, 8)
