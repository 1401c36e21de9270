"""What keeps changing is an input or runs eagerly, and is a constant again once it has settled."""

import concurrent.futures
import copy
import threading
import warnings

import pytest
import torch
from support import Chain, Counter, check, copying, since, slow
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compat
from compat.backend import wrap
from compat.errors import CompatWarning

pytestmark = since(6)
X = torch.linspace(-1, 1, 8).reshape(2, 4)


class Net(Chain):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        self.mask, self.step = torch.ones(4), 2

    def forward(self, x):
        return super().forward(x) * self.mask.sum(0) / len(self.mask) * self.step


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = [torch.randn(4, 4)]


def changing(change):
    """Return a program that yields a function and its arguments, for each value of the step."""

    def program(steps):
        net = Net()
        for step in steps:
            if step is not None:
                change(net, step)
            yield net, X

    return program


def cache_for_each_request(steps):
    def attend(x, cache):
        return x @ cache.keys[0]

    for _ in steps:
        yield attend, X, Cache()


def temperature(steps):
    def soften(x, value):
        return (x / value).softmax(-1)

    for step in steps:
        value = value if step is None else 1.5 + step / 64  # noqa: F821
        yield soften, X, value


PROGRAMS = {
    "mask": changing(lambda net, step: setattr(net, "mask", torch.rand(4))),
    "growing": changing(lambda net, step: setattr(net, "mask", torch.rand(step + 2))),
    "checkpoint": changing(lambda net, _: net.load_state_dict(Net().state_dict(), assign=True)),
    "counter": changing(lambda net, step: setattr(net, "step", step + 2)),
    "update": changing(lambda net, step: net.layers[0].weight.data.add_(0.01)),
    "cache": cache_for_each_request,
    "temperature": temperature,
}


def run(name, steps, lower, **options):
    """Return the number of compilations, each call's number of inputs, and the warnings."""
    counter, calls = Counter(lower), []

    def backend(gm, examples):
        code = counter(gm, examples)
        return lambda *args: calls.__setitem__(-1, len(args)) or code(*args)

    wrapped, settings = wrap(backend, **options), {}
    if hasattr(torch._dynamo.config, "allow_unspec_int_on_nn_module"):
        settings["allow_unspec_int_on_nn_module"] = True
    with warnings.catch_warnings(record=True) as caught, torch._dynamo.config.patch(settings):
        warnings.simplefilter("always")
        for function, *args in PROGRAMS[name](steps):
            calls.append(None)
            check(function, wrapped, *args)
    messages = [str(warning.message) for warning in caught if warning.category is CompatWarning]
    return counter.compiles, calls, messages


def limit(name):
    """Return how many compilations it may take to see that the value keeps changing."""
    return 35 if name == "temperature" else 8


@pytest.mark.parametrize("name", [*sorted(PROGRAMS.keys() - {"temperature"}), *slow("temperature")])
def test_a_backend_that_returns_its_graph_unedited_keeps_every_call(name):
    backend = wrap(lambda gm, examples: gm.forward)
    with compat.watch() as report, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for function, *args in PROGRAMS[name](range(limit(name) + 4)):
            check(function, backend, *args)
    assert report.calls_without_backend == {}
    assert report.compilations <= limit(name) + 4
    assert sum(warning.category is CompatWarning for warning in caught) <= 1


def test_an_explicit_reads_graph_wins_over_an_unedited_graph():
    backend = wrap(lambda gm, examples: gm.forward, reads_graph=False)
    with compat.watch() as report, pytest.warns(CompatWarning, match="without the backend"):
        for function, *args in PROGRAMS["mask"](range(6)):
            check(function, backend, *args)
    assert report.calls_without_backend == {"replaced-weight": 3}


@pytest.mark.parametrize("when", ["compiling", "running"])
@pytest.mark.parametrize("name", ["checkpoint", "update"])
@torch.no_grad()
def test_a_backend_that_refuses_further_inputs_runs_eagerly(name, when):
    def refuse(*args):
        raise NotImplementedError("weights as inputs")

    def backend(gm, examples):
        if len(examples) == 1:
            return copying(gm, examples)
        return refuse() if when == "compiling" else refuse

    compilations, _, messages = run(name, range(12), backend, reads_graph=True)
    assert compilations == 4
    assert "NotImplementedError: weights as inputs" in messages[-1]


@pytest.mark.parametrize("reads_graph", [False, True])
@pytest.mark.filterwarnings(r"ignore:.*\[changing-weights]")
@torch.no_grad()
def test_updates_of_one_weight_after_another_end_compiling(reads_graph):
    net, counter = Chain(*(nn.Linear(4, 4) for _ in range(12))), Counter(copying)
    for weight in [*net.parameters()] * 4:
        check(net, wrap(counter, reads_graph=reads_graph), X)
        weight.add_(0.01)
    assert counter.compiles <= 6


@pytest.mark.filterwarnings(r"ignore:.*\[changing-weights]")
@torch.no_grad()
def test_validating_in_each_epoch_ends_compiling_where_inputs_are_possible():
    net, counter = Net(), Counter(copying)
    compiled = torch.compile(net, backend=wrap(counter, reads_graph=True))
    for _ in range(30):
        for _ in range(70):
            assert_close(compiled(X), net(X))
        net.layers[0].weight.add_(0.01)
    assert counter.calls == 2100 and counter.compiles <= 8


@pytest.mark.parametrize("lower", [copying, "aot_eager"])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_other_code_gets_an_input_if_it_reads_its_graph(name, lower):
    compilations, calls, messages = run(name, range(limit(name) + 20), lower, reads_graph=True)
    assert None not in calls and compilations <= limit(name) and len(messages) <= 1


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
@torch.no_grad()
def test_a_backend_that_may_bind_by_position_gets_no_new_input(name):
    _, calls, (message,) = run(name, range(limit(name) + 2), copying)
    assert set(calls) <= {1, None} and "reads_graph=True" in message


@pytest.mark.parametrize("reads_graph", [False, *slow(True)])
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"cache"}))
def test_what_has_settled_is_a_constant_again(name, reads_graph):
    _, calls, _ = run(
        name, [*range(limit(name) + 2), *[None] * 60], copying, reads_graph=reads_graph
    )
    assert set(calls[-20:]) == {1}


def test_a_backend_that_traces_its_graph_takes_no_float_for_a_constant():
    _, calls, _ = run("temperature", range(40), lambda gm, xs: make_fx(gm)(*xs), reads_graph=True)
    assert None not in calls


@pytest.mark.filterwarnings(r"ignore:.*\[changing-float]")
@pytest.mark.parametrize("backend", ["eager", pytest.param("traces", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_float_that_has_become_a_tensor_gives_the_same_bits(dtype, backend):
    def scale(x, value):
        return value * x, x * value, value + x, value - x, x - value, x / value

    def traces(gm, examples):
        return make_fx(gm)(*examples)

    backend = wrap(traces if backend == "traces" else backend, reads_graph=True)
    compiled, x = torch.compile(scale, backend=backend), (X / 300).to(dtype)
    with compat.watch() as report:
        for value in [step + 0.1 for step in range(36)] + [1e5, 1e-9, 1 / 3]:
            assert_close(compiled(x, value), scale(x, value), rtol=0, atol=0)
    assert report.compilations < 39 and report.calls_without_backend == {}


@pytest.mark.filterwarnings(r"ignore:.*\[replaced-weight]")
def test_threads_never_see_each_others_values():
    def waiting(gm, examples):
        return lambda *args: (barrier and barrier.wait(20), gm(*args))[1]

    def attend(x, cache):
        return x @ cache.keys[0]

    barrier, compiled = None, torch.compile(attend, backend=wrap(waiting, reads_graph=True))
    for _ in range(6):
        compiled(X, Cache())
    barrier, caches = threading.Barrier(4), [Cache() for _ in range(40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(compiled, [X] * 40, caches))
    assert_close(results, [attend(X, cache) for cache in caches])


@pytest.mark.filterwarnings(r"ignore:.*\[replaced-weight]")
def test_code_that_fetches_again_in_the_backward_pass_gets_right_gradients():
    def checkpointing(gm, examples):
        return lambda *args: checkpoint(gm, *args, use_reentrant=False)

    net, backend = Net(), wrap(checkpointing)
    for _ in range(8):
        net.mask = torch.rand(4)
        pair = torch.compile(net, backend=backend), net
        assert_close(*(torch.autograd.grad(f(X).sum(), net.layers[0].weight) for f in pair))


@pytest.mark.filterwarnings(r"ignore:.*\[replaced-weight]")
@pytest.mark.parametrize(("reads_graph", "compilations"), [(True, 18), (False, 24)])
def test_a_new_model_for_each_call_always_reaches_the_backend(reads_graph, compilations):
    counter, original = Counter(), Net()
    for _ in range(24):
        check(copy.deepcopy(original), wrap(counter, reads_graph=reads_graph), X)
    assert counter.calls == 24 and counter.compiles <= compilations
