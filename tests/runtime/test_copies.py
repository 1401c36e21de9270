"""A backend that copies the weights follows their updates. One that reads them is left alone."""

import copy
import gc
import weakref

import pytest
import torch
from copiers import COPIERS
from support import TORCH, Chain, Counter, check, copying, since, slow
from torch import nn
from torch.testing import assert_close

from compat import aot
from compat.backend import wrap
from compat.errors import CompatWarning

pytestmark = since(4)
X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture(params=["by default", "installed"])
def either_way(request):
    """Run the test also where Dynamo's own graph holds the weights."""
    if request.param == "by default":
        yield
        return
    if TORCH < (2, 10):
        pytest.skip("needs torch 2.10 or later")
    with torch._dynamo.config.patch(install_free_tensors=True):
        yield


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, width), nn.BatchNorm1d(width)
        self.gain = nn.Parameter(torch.rand(width))

    def forward(self, x):
        return self.norm(self.fc(x)) * self.gain * torch.tensor([2.0])


class Copying:
    """Copies the graph when it compiles, or in its code's first call, or copies one layer alone."""

    def __init__(self, how="at once"):
        self.how, self.graphs = how, []

    def __call__(self, gm, example_inputs):
        copies = []
        self.graphs.append((weakref.ref(gm), len(example_inputs)))
        if self.how == "at once":
            copies.append(copy.deepcopy(gm))
        elif self.how == "one layer":
            name, layer = next(gm.named_children())
            setattr(gm, name, copy.deepcopy(layer))
            return gm.forward

        def run(*args):
            copies.extend([] if copies else [copy.deepcopy(gm)])
            return copies[0](*args)

        return run


def step(net, optimizer=torch.optim.SGD, **options):
    net(X).square().sum().backward()
    optimizer(net.parameters(), lr=0.1, **options).step()
    net.zero_grad()


UPDATES = {
    "checkpoint": lambda net: net.load_state_dict(Net(len(net.gain)).state_dict()),
    "step": step,
    "fused step": lambda net: step(net, torch.optim.AdamW, fused=True),
    "merge": lambda net: net.fc.weight.data.add_(0.5),
    "new data": lambda net: setattr(net.fc.weight, "data", net.fc.weight.data * 2),
    "statistics": lambda net: (net.train()(X), net.eval()),
}


@pytest.mark.parametrize("calls", [*slow(1), 3])
@pytest.mark.parametrize("how", ["at once", "lazily", *slow("one layer")])
@pytest.mark.parametrize("update", UPDATES)
def test_updates_are_followed(update, how, calls):
    net, backend = Net().eval(), Copying(how)
    for _ in range(3):
        with torch.no_grad():
            for _ in range(calls):
                check(net, wrap(backend), X)
        UPDATES[update](net)
    assert {inputs for _, inputs in backend.graphs} == {1}


@since(8)
@pytest.mark.filterwarnings(r"ignore:.*\[(inlined-layer|no-backend)]")
def test_a_late_copy_of_a_buffer_that_is_written_through_out_is_no_error():
    net = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    twin, backend = copy.deepcopy(net), Copying("lazily")
    compiled = torch.compile(lambda x: net(x), backend=wrap(backend))
    for _ in range(3):
        assert_close(compiled(X), twin(X))
    assert_close(net.state_dict(), twin.state_dict())
    assert backend.graphs


def test_a_merge_into_a_large_weight_is_seen_and_the_old_code_is_freed():
    net, backend = Net(100_000).eval(), Copying("lazily")
    with torch.no_grad():
        for _ in range(3):
            for _ in range(20):
                check(net, wrap(backend, strict=True), X)
            UPDATES["merge"](net)
    gc.collect()
    assert [graph() is None for graph, _ in backend.graphs] == [True, True, False]


@pytest.mark.parametrize("calls", [1, 3])
def test_watching_does_not_keep_a_weights_old_memory(calls):
    net, backend = Net().eval(), wrap(Copying())
    with torch.no_grad():
        for _ in range(calls):
            check(net, backend, X)
        old_memory = weakref.ref(net.fc.weight.untyped_storage())
        UPDATES["new data"](net)
        assert old_memory() is None
        check(net, backend, X)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_code_that_reads_the_weights_is_not_compiled_again(name, trains, either_way):
    net, counter = Net().train(trains), Counter(name)
    compiled = torch.compile(net, backend=wrap(counter, strict=True))
    for _ in range(5):
        assert_close(compiled(X), copy.deepcopy(net)(X))
        step(net)
    assert (counter.compiles, counter.calls) == (1, 5)


def test_a_copy_that_is_then_lowered_is_watched():
    lower = aot.aot_autograd(fw_compiler=lambda gm, _: aot.make_boxed_func(gm.forward))

    def backend(gm, example_inputs):
        return lower(Copying("one layer")(gm, example_inputs).__self__, example_inputs)

    net, backend = Net().eval(), wrap(backend)
    for _ in range(3):
        with torch.no_grad():
            check(net, backend, X)
        UPDATES["merge"](net)


def test_updates_at_every_call_cost_one_warning_and_no_input(either_way):
    net, backend = Net().eval(), Copying()
    with pytest.warns(CompatWarning, match="keeps being updated") as caught, torch.no_grad():
        for _ in range(6):
            check(net, wrap(backend), X)
            UPDATES["merge"](net)
    assert len([w for w in caught if w.category is CompatWarning]) == 1
    assert [inputs for _, inputs in backend.graphs] == [1] * 3


def test_watching_can_be_turned_off():
    net, backend = Net().eval(), Copying()
    compiled = check(net, wrap(backend, watch_weights=False), X)
    before = net(X)
    UPDATES["merge"](net)
    assert_close(compiled(X), before)


@pytest.mark.parametrize("how", ["at once", "one layer"])
def test_the_models_own_weights_get_the_gradients(how, either_way):
    backend = wrap(Copying(how))
    for _ in range(2):
        shared = nn.Linear(4, 4)
        net = Chain(shared, nn.Tanh(), shared, nn.Linear(4, 2))
        x, seen, weights = X.clone().requires_grad_(), [], list(net.parameters())
        for run in (torch.compile(net, backend=backend), net):
            torch.manual_seed(0)
            results = [run(x * 2).sin().sum() for _ in range(3)]
            seen.append([torch.autograd.grad(result, [x, *weights]) for result in results])
        assert_close(*seen)
        assert list(map(id, net.parameters())) == list(map(id, weights))


def test_a_layer_without_gradients_is_not_taken_for_a_copy(either_way):
    student, teacher = Net(), Net()

    def distil(x):
        return (student(x) - teacher(x).detach()).square().sum()

    losses = torch.compile(distil, backend=wrap(Counter(), strict=True))(X), distil(X)
    assert_close(*(torch.autograd.grad(loss, list(student.parameters())) for loss in losses))


def test_statistics_that_only_the_copy_would_get_reach_the_model(either_way):
    net = Net()
    reference, compiled = copy.deepcopy(net), torch.compile(net, backend=wrap(Copying()))
    with pytest.warns(CompatWarning, match="updates copies of them"):
        for _ in range(3):
            assert_close(compiled(X), reference(X))
    assert_close(net.state_dict(), reference.state_dict())


def test_a_call_with_side_effects_is_never_repeated(either_way):
    def program(net, x, count):
        count += 1
        return net(x)

    net, count = Net().eval(), torch.zeros(1)
    compiled = torch.compile(program, backend=wrap(Copying()))
    with torch.no_grad():
        for _ in range(3):
            assert_close(compiled(net, X, count), net(X))
            UPDATES["merge"](net)
    assert count == 3


@pytest.mark.parametrize("reads_graph", [False, pytest.param(True, marks=since(5))])
def test_gradients_that_cannot_be_recomputed_belong_to_the_results(reads_graph):
    def program(net, x, count):
        count += 1
        return nn.functional.dropout(net(x))

    net, counter, count = Net().eval(), Counter(copying), torch.zeros(1)
    compiled = torch.compile(program, backend=wrap(counter, reads_graph=reads_graph))
    with pytest.warns(CompatWarning, match="gradient"):
        results = [compiled(net, X, count) for _ in range(3)]
    for result in results:  # Each is proportional to the gain.
        assert_close(torch.autograd.grad(result.sum(), net.gain)[0], result.sum(0) / net.gain)
    assert (count, counter.calls) == (3, 3 if reads_graph else 0)


@pytest.mark.parametrize("has_statistics", [False, True])
@pytest.mark.parametrize("name", ["at once", "packing"])
def test_a_graph_that_draws_inside_autocast_leaves_autocast_off(name, has_statistics):
    def program(net, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return nn.functional.dropout(net(x)) + torch.rand(4)

    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4) if has_statistics else nn.Tanh())
    reference = copy.deepcopy(net)
    with pytest.warns(CompatWarning, match="without the backend"):
        torch.manual_seed(0)
        result = torch.compile(program, backend=wrap(COPIERS[name]))(net, X)
    assert not torch.is_autocast_cpu_enabled()
    if name == "at once":  # A deep copy shows before the call, so no number is drawn twice.
        torch.manual_seed(0)
        assert_close(result, program(reference, X))
        assert_close(net.state_dict(), reference.state_dict())
