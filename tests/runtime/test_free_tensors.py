"""Under `install_free_tensors` Dynamo does not guard the weights, so compat's closure does."""

import pytest
import torch
from support import Chain, Counter, check, count_alive, either_backend, needs_setting, since
from torch import nn

from compat.backend import wrap

pytestmark = [needs_setting("install_free_tensors"), since(10)]
X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def installing():
    with torch._dynamo.config.patch(install_free_tensors=True):
        yield


class Net(Chain):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.gain = nn.Parameter(torch.rand(4))

    def forward(self, x):
        return super().forward(x) * self.gain


CHANGES = {
    "weight": lambda net: setattr(net.layers[0], "weight", nn.Parameter(torch.rand(4, 4))),
    "own weight": lambda net: setattr(net, "gain", nn.Parameter(torch.rand(4))),
    "layer": lambda net: net.layers.__setitem__(2, nn.Linear(4, 4)),
    "dictionary": lambda net: setattr(net.layers[0], "_parameters", nn.Linear(4, 4)._parameters),
    "checkpoint": lambda net: net.load_state_dict(Net().state_dict(), assign=True),
    "in place": lambda net: net.gain.data.mul_(2),
}


@either_backend
@pytest.mark.parametrize("skips_guards", [False, True])
@pytest.mark.parametrize("weights", ["modules", "inputs"])
def test_each_call_runs_with_its_own_weights(name, weights, skips_guards):
    counter, first, second = Counter(name), Net(), Net()
    backend = wrap(counter, weights=weights, accept="changing-weights")
    check(first, backend, X)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=skips_guards):
        for net in (first, first, second, second, second, first):
            check(net, backend, X)
        for change in CHANGES.values():
            for _ in range(18):  # Enough to open the fast path.
                check(first, backend, X)
            change(first)
        check(first, backend, X)
    assert counter.calls == 8 + 18 * len(CHANGES)


def test_a_weight_that_is_swapped_and_put_back_needs_no_compilation():
    counter, net = Counter(), Net()
    backend, own, other = wrap(counter), net.gain, nn.Parameter(torch.rand(4))
    for weight in (own, own, own, other, other, own, own, other, own):
        net.gain = weight
        check(net, backend, X)
    assert (counter.compiles, counter.calls) == (2, 9)


def test_a_further_model_is_freed():
    backend, references = wrap("eager"), []
    for net in (Net() for _ in range(3)):
        for _ in range(3):
            check(net, backend, X)
        references.append(torch.utils.weak.TensorWeakRef(net.layers[0].weight).ref)
    del net
    assert count_alive(references[1:]) == 0
