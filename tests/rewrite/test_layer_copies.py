"""The graph's copies of the layers endanger neither the model nor a result."""

import copy
import threading
import time

import numpy as np
import pytest
import torch
from support import Chain, Counter, check, either_backend, since, tensors
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from compat.backend import wrap

close = torch.testing.assert_close
may_warn = pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, **options)


def count_bare_compiles(name, model, value, x):
    torch._dynamo.reset()
    counter = Counter(name)
    for factor in (1, 2, 3):
        model.scale = value * np.float32(factor)
        check(model, counter, x)
    return counter.compiles


@either_backend
@pytest.mark.parametrize("value", [np.float32(2), np.sqrt(4.0), np.full(4, 2, np.float32)], ids=str)
def test_a_numpy_value_on_a_module_is_an_input(name, value):
    class Scaled(Chain):
        def forward(self, x):
            return self.layers[0](x) / torch.as_tensor(self.scale)

    model, counter, (x,) = Scaled(nn.Linear(4, 4)), Counter(name), tensors(1)
    for factor in (1, 2, 3):
        model.scale = value * np.float32(factor)
        check(model, wrap(counter, strict=True), x)
    assert counter.calls == 3
    assert counter.compiles == count_bare_compiles(name, model, value, x)


@since(5)
@pytest.mark.parametrize("shared", [pytest.param("layer", marks=since(6)), "norm", "part"])
@pytest.mark.slow
def test_a_shared_sublayer_keeps_its_real_parameters(shared):
    model = Chain(encoder_layer(), encoder_layer())
    if shared == "layer":
        model = Chain(nn.TransformerEncoder(encoder_layer(), 2, enable_nested_tensor=False))
        model.layers[0].layers[1] = model.layers[0].layers[0]
    elif shared == "norm":
        model.layers[1].norm1 = model.layers[0].norm1
    else:
        model.layers.append(model.layers[0].linear1)
    before = list(model.parameters())
    check(model, wrap("aot_eager", strict=True), torch.randn(2, 1, 4))
    assert list(map(id, model.parameters())) == list(map(id, before))


@since(5)
def test_another_thread_can_run_the_model_while_it_compiles():
    model, (x,) = Chain(*(nn.Linear(4, 4) for _ in range(10))), tensors(1)
    results, done = [], threading.Event()

    def serve():
        while not done.wait(0.001):
            try:
                results.append(type(model(x)))
            except Exception as error:
                results.append(error)

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        torch.compile(model, backend=wrap("aot_eager"))(x)
    finally:
        done.set()
        thread.join()
    assert set(results) == {torch.Tensor}


@since(5)
@may_warn
def test_the_cache_of_parametrizations_gets_no_fake_tensor():
    model, (x,) = Chain(parametrizations.weight_norm(nn.Linear(4, 4))), tensors(1)
    expected = model(x)
    with parametrize.cached():
        close(torch.compile(model, backend=wrap("eager"))(x), expected)
        close(model(x), expected)


@since(5)
@either_backend
def test_a_plain_tensor_as_a_layers_weight_gets_its_gradient(name):
    layer, (source, x) = nn.Linear(4, 4), tensors(2)
    del layer.weight
    layer.weight = source.requires_grad_() * 2
    model = Chain(layer)
    results = torch.compile(model, backend=wrap(name, strict=True))(x), model(x)
    close(*(torch.autograd.grad(one.sum(), layer.weight) for one in results))


@since(5)
def test_a_plain_tensor_inside_a_parametrization():
    class Masked(nn.Module):
        def forward(self, weight):
            return weight * self.mask

    masked, layer = Masked(), nn.Linear(4, 4)
    masked.mask = torch.eye(4)
    parametrize.register_parametrization(layer, "weight", masked)
    check(Chain(layer), wrap("aot_eager", strict=True), *tensors(1))


@since(5)
def test_a_compiled_layer_inside_a_compiled_model():
    model, (x,) = Chain(nn.Linear(4, 4)), tensors(1)
    expected = model(x)
    model.layers[0].compile(backend=wrap("aot_eager"))
    close(torch.compile(model, backend=wrap("aot_eager"))(x), expected)


class Updating(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.norm = how, nn.BatchNorm1d(4)
        self.fc, self.average = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            if self.how == "clamp":
                self.fc.weight.clamp_(-0.1, 0.1)
            elif self.how == "data":
                self.fc.weight.data = self.fc.weight.data.clamp(-0.1, 0.1)
            elif self.how == "average":
                self.average.weight.lerp_(self.fc.weight, 0.5)
        return self.norm(self.fc(x) + self.average(x)) + self.norm.running_mean


@since(5)
@either_backend
@pytest.mark.parametrize("how", ["clamp", "data", "average", "statistics"])
def test_a_layers_tensor_that_is_changed_and_also_used_directly(name, how):
    model = Updating(how)
    reference, compiled = copy.deepcopy(model), torch.compile(model, backend=wrap(name))
    for x in tensors(2):
        close(compiled(x), reference(x))
        close(model.state_dict(), reference.state_dict())


@since(5)
def test_a_list_setting_that_is_edited_and_then_put_back():
    model, x = Chain(pool := nn.AdaptiveAvgPool2d([2, 2])), torch.randn(1, 1, 6, 6)
    check(model, wrap("eager"), x)
    pool.output_size[0] = 3
    check(model, wrap("eager"), x)
    pool.output_size = [2, 2]
    check(model, wrap("eager"), x)


@since(5)
def test_a_hook_that_is_added_later_gets_the_users_own_layer():
    given = []
    compiled = check(Chain(layer := nn.Linear(4, 4)), wrap("eager"), torch.ones(4))
    layer.register_forward_hook(lambda module, args, result: given.append(module))
    compiled(torch.ones(4))
    assert given == [layer]


FACTOR = 1.0


def scaled(x):
    return x * FACTOR


@torch.compiler.allow_in_graph
def scaled_in_one_node(x):
    return x * FACTOR


@pytest.mark.slow
@since(5)
@pytest.mark.parametrize("activation", [scaled, scaled_in_one_node])
def test_inductors_cache_sees_the_users_code_inside_a_layer(monkeypatch, activation):
    model, x = Chain(encoder_layer(activation=activation)).eval(), torch.randn(2, 1, 4)
    for factor in (1.0, 5.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        torch._dynamo.reset()
        with torch.no_grad():
            close(torch.compile(model, backend=wrap("inductor"))(x), model(x), atol=1e-4, rtol=0)


@since(5)
def test_a_large_table_on_a_layer_is_not_searched():
    def seconds(entries):
        torch._dynamo.reset()
        layer = nn.Embedding(4, 4)
        layer.vocabulary = {str(number): number for number in range(entries)}
        start = time.process_time()
        torch.compile(Chain(layer), backend=wrap("eager", strict=True))(torch.arange(4))
        return time.process_time() - start

    seconds(0)
    assert min(seconds(250_000) for _ in range(3)) < 3 * seconds(0) + 0.05
