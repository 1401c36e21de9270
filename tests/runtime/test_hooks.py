"""A hook affects only its own layer, and only while it is registered."""

import collections
import contextlib
import copy
import gc

import pytest
import torch
from support import TORCH, Chain, Counter, check, either_backend, since
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from compat.backend import wrap
from compat.errors import CompatWarning

close = torch.testing.assert_close
pytestmark = since(5)
X = torch.linspace(-1, 1, 12).reshape(3, 4)
torch_module = nn.modules.module


def net():
    return Chain(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def outcome(function):
    x = X.clone().requires_grad_()
    result = function(x)
    return result, torch.autograd.grad(result.sum(), x)


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda m, a, y: y + (m is layer)),
    "pre": lambda layer: layer.register_forward_pre_hook(lambda m, a: (a[0] * 2,)),
    "keywords": lambda layer: layer.register_forward_pre_hook(
        lambda m, a, k: ((a[0] + 1,), k), with_kwargs=True
    ),
    "backward": lambda layer: layer.register_full_backward_hook(lambda m, g, _: (g[0] * 0,)),
    "backward pre": lambda layer: layer.register_full_backward_pre_hook(lambda m, g: (g[0] * 3,)),
}


@either_backend
@pytest.mark.parametrize("when", ["before its first call", "later"])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_that_the_trace_did_not_see(name, when, kind):
    counter, first, second = Counter(name), net(), net()
    compiled = [torch.compile(model, backend=wrap(counter)) for model in (first, second)]
    for function in compiled[: 1 + (when == "later")]:
        outcome(function)
    calls = counter.calls
    warns = pytest.warns(CompatWarning, match="has a hook")
    with HOOKS[kind](second.layers[1]), warns if name == "aot_eager" else contextlib.nullcontext():
        close(outcome(compiled[1]), outcome(second))
        close(outcome(compiled[0]), outcome(first))
    close(outcome(compiled[1]), outcome(second))
    assert (counter.compiles, counter.calls - calls) == (2, 3 - (name == "aot_eager"))


@pytest.mark.parametrize("when", ["before its first call", "later"])
@pytest.mark.filterwarnings("ignore:.*without the backend:compat.errors.CompatWarning")
@pytest.mark.filterwarnings("ignore:.*hooks would run twice:compat.errors.CompatWarning")
@either_backend
def test_a_global_hook(name, when):
    second = net()
    check(net(), wrap(name), X)
    compiled = torch.compile(second, backend=wrap(name))
    if when == "later":
        compiled(X)
    with torch_module.register_module_forward_hook(
        lambda m, a, y: y + 1 if m is second.layers[0] else None
    ):
        close(compiled(X), second(X))
    close(compiled(X), second(X))


def test_a_prepended_hook_runs_first():
    compiled = check(model := net(), wrap("eager"), X)
    model.layers[0].register_forward_hook(lambda module, args, y: y + 1)
    close(compiled(X), model(X))
    model.layers[0].register_forward_hook(lambda module, args, y: y * 10, prepend=True)
    close(compiled(X), model(X))


def test_a_dictionary_of_hooks_that_is_replaced_and_put_back():
    compiled = check(model := net(), wrap("eager"), X)
    hooks = model.layers[0]._forward_hooks = collections.OrderedDict(a=lambda m, args, y: y + 1)
    for model.layers[0]._forward_hooks in (hooks, collections.OrderedDict(), hooks):
        for _ in range(2):
            close(compiled(X), model(X))


def test_a_pre_hook_can_change_its_layer():
    compiled = check(model := net(), wrap("eager"), X)
    model.layers[0].register_forward_pre_hook(lambda module, args: setattr(module, "bias", None))
    close(compiled(X), model(X))


def test_a_hook_on_a_part_of_a_layer():
    model = Chain(nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0))
    compiled = check(model, wrap(counter := Counter()), X)
    with model.layers[0].linear1.register_forward_hook(lambda module, args, y: y + 1):
        close(compiled(X), model(X))
    close(compiled(X), model(X))
    assert (counter.compiles, counter.calls) == (1, 3)


@pytest.mark.parametrize("has_weights", [False, True])
def test_models_with_the_same_weights_keep_their_own_hooks(has_weights):
    shared = [nn.Linear(4, 4)] * has_weights
    plain, hooked = Chain(*shared, nn.ReLU()), Chain(*shared, nn.ReLU())
    hooked.layers[-1].register_forward_hook(lambda module, args, y: y + 1)
    for model in (plain, plain, plain, hooked, plain, hooked):
        check(model, wrap("eager"), X)


def test_hooks_follow_a_replaced_activation():
    compiled = check(model := net(), wrap(counter := Counter()), X)
    old, model.layers[1] = model.layers[1], nn.Tanh()
    old.register_forward_hook(lambda module, args, y: y * 0)
    close(compiled(X), model(X))
    model.layers[1] = copy.deepcopy(old)
    close(compiled(X), model(X))
    assert (counter.compiles, counter.calls) == (1, 3)


def test_a_backend_that_traces_at_its_first_call_does_not_keep_a_hook():
    def lazy(gm, example_inputs):
        traced = []

        def run(*args):
            traced[:] = traced or [make_fx(gm)(*args)]
            return traced[0](*args)

        return run

    check(net(), wrap(lazy), X)
    second = net()
    hook = second.layers[0].register_forward_hook(lambda module, args, y: y + 1)
    with hook, pytest.warns(CompatWarning, match="has a hook"):
        check(second, wrap(lazy), X)
    check(second, wrap(lazy), X)


def test_the_backend_sees_no_hook(spy):
    check(net(), wrap(spy), X)
    second = net()
    second.layers[0].register_forward_hook(lambda module, args, y: y + 1)
    check(second, wrap(spy), X)
    assert [any(m._forward_hooks for m in gm.modules()) for gm in spy.graphs] == [False, False]


@either_backend
def test_hooks_on_a_module_of_the_users_do_not_use_up_dynamos_limit(name):
    counter, model = Counter(name), Chain(net())
    # These releases still count the trace of a hook once that has been freed.
    may_skip = TORCH in ((2, 6), (2, 7))
    for step in range(10):
        # Some releases do not tell two hooks apart that differ only in a default or a closure.
        with model.layers[0].register_forward_hook(eval(f"lambda m, args, y: y + {step}")):
            check(model, wrap(counter), X, may_skip=may_skip)
        check(model, wrap(counter), X)
        gc.collect()
    assert counter.calls in ((18, 20) if may_skip else (20,))
