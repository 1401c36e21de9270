"""No backend's copies go stale, whenever and however it makes them."""

import copy

import pytest
import torch
from copiers import COPIERS, READERS, after_warm_up, for_each_shape, packing
from support import Chain, Counter, check, copying, since, slow
from torch import nn
from torch.testing import assert_close

from compat._runtime.weights.digest import Snapshot
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning

pytestmark = [since(4), pytest.mark.filterwarnings(r"ignore:.*\[changing-weights]")]
X = torch.linspace(-1, 1, 12).reshape(3, 4)
CALLS = []


@torch.compiler.allow_in_graph
def logged(x):
    if type(x) is torch.Tensor:
        CALLS.append(True)
    return x.clone()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.gain = nn.Parameter(torch.rand(()) + 1)

    def forward(self, x):
        return self.tied(self.first(self.first(x)).tanh()) * self.gain


def update(net):
    for weight in net.parameters():
        weight.data.view(-1)[-1] += 0.5


@pytest.mark.parametrize("calls", [1, *slow(7)])
@pytest.mark.parametrize("name", COPIERS)
@torch.no_grad()
def test_every_kind_of_copy_follows_an_update(name, calls):
    net, counter = Net(), Counter(COPIERS[name])
    for _ in range(3):
        for rows in [3, 2, 1] * calls:
            result = torch.compile(net, backend=wrap(counter))(X[:rows])
            assert_close(result, net(X[:rows]), atol=0.05 if "half" in name else 1e-5, rtol=0.05)
        update(net)
    assert counter.calls >= 9 * calls
    assert {(weight.dtype, weight.requires_grad) for weight in net.parameters()} == {
        (torch.float32, True)
    }


@pytest.mark.parametrize("has_effects", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_training_code_that_reads_its_graph_compares_nothing(name, has_effects, monkeypatch):
    def program(x):
        return logged(net(x)) if has_effects else net(x)

    def note_comparison(snapshot):
        compared.update(snapshot.weights)
        return frozenset()

    net, compilations, compared = Net(), [], set()
    backend = wrap(lambda gm, examples: compilations.append(1) or READERS[name](gm, examples))
    compiled = check(program, backend, X)
    monkeypatch.setattr(Snapshot, "updated", note_comparison)
    for _ in range(20):
        update(net)
        assert_close(*(torch.autograd.grad(f(X).sum(), net.gain) for f in (compiled, program)))
    assert (len(compilations), compared) == (1, set())


@pytest.mark.parametrize("backend", [for_each_shape(packing), after_warm_up(3), packing])
@torch.no_grad()
def test_effects_happen_once(backend):
    def program(x, total):
        total += net(x)
        return logged(total)

    net, compiled = Net(), torch.compile(program, backend=wrap(backend))
    for _ in range(8):
        CALLS.clear()
        compiled(X, total := torch.zeros(3, 4))
        assert_close((total, len(CALLS)), (net(X), 1))
        update(net)


def test_a_stale_call_that_cannot_be_repeated_raises():
    def switching(gm, examples):
        packed = packing(gm, examples)
        return lambda *args: packed(*args) if is_switched else gm(*args)

    net, is_switched = Net(), False
    compiled = check(lambda x: logged(net(x)), wrap(switching), X)
    update(net)
    is_switched = True
    with pytest.raises(CompatError, match="side effects"):
        compiled(X)
    with torch.no_grad():
        assert_close(compiled(X), net(X))


def test_an_unused_output_and_a_changed_input_do_not_spoil_the_gradients():
    class TwoHeads(Chain):
        def forward(self, x):
            y = self.layers[0](x * 2)
            return y, self.layers[1](y - y).mul(0).sqrt()

    net, seen = TwoHeads(nn.Linear(4, 4), nn.Linear(4, 4)), []
    for run in (torch.compile(net, backend=wrap(copying, strict=True)), net):
        net.zero_grad()
        x = X.clone()
        x += run(x)[0]
        x.square().sum().backward()
        seen.append([weight.grad for weight in net.parameters()])
    assert_close(*seen)


def test_an_update_before_the_recomputed_backward_pass_raises():
    loss = torch.compile(net := Net(), backend=wrap(copying))(X).sum()
    update(net)
    with pytest.raises(CompatError, match="between the forward and the backward"):
        loss.backward()


@torch.no_grad()
def test_a_write_by_index_reaches_the_model():
    class Cached(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(8, 4))

        def forward(self, x, positions):
            self.cache[positions] = x
            return self.cache.sum(0)

    compiled = torch.compile(net := Cached(), backend=wrap(copying))
    with pytest.warns(CompatWarning, match="updates copies"):
        compiled(X, torch.arange(3))
    assert_close(net.cache[:3], X)


@torch.no_grad()
def test_a_costly_comparison_is_mentioned_once_and_is_no_error(without_the_kernel):
    backend = wrap(copying, strict=True)
    with pytest.warns(CompatWarning, match="watch_weights=False") as caught:
        for net in Chain(nn.Embedding(100_000, 64)), Chain(nn.Embedding(100_000, 64)):
            for _ in range(10):
                check(net, backend, torch.tensor([7]))
    assert sum(warning.category is CompatWarning for warning in caught) == 1


@torch.no_grad()
def test_a_costly_comparison_is_not_mentioned_after_an_update(without_the_kernel):
    net, counter = Chain(nn.Embedding(100_000, 64)), Counter(copying)
    for call in range(12):
        check(net, wrap(counter), torch.tensor([7]))
        if call == 0:
            update(net)
    assert (counter.compiles, counter.calls) == (2, 12)


def test_a_write_that_changes_nothing_at_first_is_not_taken_for_lost():
    net, counter = Chain(nn.BatchNorm1d(4)), Counter()
    twin, compiled = copy.deepcopy(net), torch.compile(net, backend=wrap(counter, strict=True))
    for x in X * 0, X, X + 1:
        assert_close(compiled(x), twin(x))
    assert_close(net.state_dict(), twin.state_dict())
    assert (counter.compiles, counter.calls) == (1, 3)


@torch.no_grad()
def test_code_that_stops_writing_after_many_calls_raises():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            self.total.add_(1)
            return x * self.total

    compiled = torch.compile(Counting(), backend=wrap(after_warm_up(20)))
    with pytest.raises(CompatError, match="in the model's place"):
        for count in range(1, 30):
            assert_close(compiled(X), X * count)


def guided(net, x):
    constant = net(x)
    with torch.enable_grad():
        return net(x) * constant


def guided_with_noise(net, x):
    return guided(net, x), torch.rand(4).floor()


def leaving_gradients_off(net, x):
    result = net(x) + torch.rand(4).floor()
    torch.set_grad_enabled(False)
    return result


@pytest.mark.filterwarnings(r"ignore:.*\[no-backend]")
@pytest.mark.parametrize(
    ("program", "mode"),
    [
        (guided, False),
        (guided_with_noise, False),
        (leaving_gradients_off, True),
        (lambda net, x: (net(x), torch.set_grad_enabled(False))[0], True),
    ],
)
def test_a_graph_that_switches_gradients_on_or_off(program, mode):
    def outcome(function):
        torch.manual_seed(0)
        with torch.set_grad_enabled(mode):
            results, mode_after = function(net, x), torch.is_grad_enabled()
        first = results[0] if isinstance(results, tuple) else results
        return results, mode_after, torch.autograd.grad(first.sum(), [net.weight, x])

    net, x = nn.Linear(4, 4), X.clone().requires_grad_()
    compiled = torch.compile(program, backend=wrap(COPIERS["at once"]))
    for _ in range(3):
        assert_close(outcome(compiled), outcome(program))
        net.weight.data += 1


def test_the_graph_module_copies_and_exports_as_a_plain_one(spy):
    check(net := Net(), wrap(spy), X)
    (gm,) = spy.graphs
    assert {type(part._parameters) for part in copy.deepcopy(gm).children()} == {dict}
    assert_close(torch.export.export(gm, (X,), strict=True).module()(X)[0], net(X))


@pytest.mark.parametrize("layer", [0, 9, 19])
def test_one_replaced_weight_among_many_is_noticed(layer):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    compiled = torch.compile(model, backend=wrap(COPIERS["at once"], watch_weights=False))
    with torch.no_grad():
        for _ in range(4):
            compiled(x := torch.ones(2))
        model[layer].bias = nn.Parameter(torch.full((2,), 1e9))
        torch.testing.assert_close(compiled(x), model(x))
