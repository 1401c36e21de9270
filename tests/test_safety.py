"""The graph's layers endanger neither model nor result, and a fault of ours costs little."""

import copy
import threading
import time

import numpy as np
import pytest
import torch
from support import REORDERED, Chain, Counter, check, either_backend, reordered, since, tensors
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.utils import parametrizations, parametrize

from compat._plan import plan
from compat._rewrite.passes import identities, layers, metadata, operators, sizes, weights
from compat.backend import wrap
from compat.errors import CompatWarning

close = torch.testing.assert_close
may_warn = pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0, **options)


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
    assert counter.compiles == 1 or name == "aot_eager"  # That one may have Dynamo trace again.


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


class Everything(nn.Module):
    """Every rewrite has something to do here."""

    def __init__(self):
        super().__init__()
        self.fc, self.skip = nn.Linear(4, 4), nn.Identity()
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x, y, z):
        mixed = reordered(x, y, z)
        return nn.Tanh()(self.skip(self.fc(mixed))) * self.gain / x.size(0)


def fail(self, draft):
    raise KeyError("broken")


REWRITES = {
    "identities": (identities.InsertIdentities, ["Linear"]),
    "layers": (layers.FoldLayers, []),
    "operators": (operators.TranslateOperators, ["Linear", "Identity"]),
    "sizes": (sizes.ReadSizes, ["Linear", "Identity"]),
    "weights": (weights.AttachWeights, ["Linear", "Identity"]),
    "metadata": (metadata.RestoreMetadata, ["Linear", "Identity"]),
}


@since(5)
@pytest.mark.parametrize("topic", REWRITES)
def test_a_rewrite_that_fails_costs_that_rewrite_alone(monkeypatch, spy, topic):
    rewrite, kept = REWRITES[topic]
    monkeypatch.setattr(rewrite, "apply", fail)
    monkeypatch.setattr(operators, "has_work", lambda gm: True)
    with pytest.warns(CompatWarning, match=f"the {topic} .*broken.*fault in dynamo-compat.*report"):
        for _ in range(2):
            check(Everything(), wrap(spy), *tensors(3, 5, 4), dynamic=True)
    assert [name for name in spy.names if name in REORDERED] == ["L_x_", "L_z_", "L_y_"]
    assert spy.layers == kept
    assert any("gain" in name for name in spy.names) == (topic == "weights")


@since(5)
def test_rewrites_that_fail_leave_no_guard_behind(monkeypatch):
    def guards(backend):
        torch._dynamo.reset()
        found = []
        optimize = torch._dynamo.optimize(backend, guard_export_fn=found.extend)
        optimize(Everything())(*tensors(3))
        return sorted(f"{guard.name} {guard.guard_types}" for guard in found if "L[" in guard.name)

    for rewrite in (layers.FoldLayers, weights.AttachWeights):
        monkeypatch.setattr(rewrite, "apply", fail)
    with pytest.warns(CompatWarning, match="fault in dynamo-compat"):
        assert guards(wrap(Counter())) == guards(Counter()) != []


@since(5)
def test_strict_raises_for_a_rewrite_that_fails(monkeypatch, spy):
    monkeypatch.setattr(layers.FoldLayers, "apply", fail)
    with pytest.raises(BackendCompilerFailed, match="fault in dynamo-compat"):
        check(Everything(), wrap(spy, strict=True), *tensors(3))


@since(5)
def test_a_fault_while_choosing_weights_costs_that_rewrite_alone(monkeypatch, spy):
    monkeypatch.setattr(plan, "choose_weights", lambda *args: fail(None, None))
    with pytest.warns(CompatWarning, match="the weights .*broken"):
        check(Everything(), wrap(spy), *tensors(3))
    assert [name for name in spy.names if name in REORDERED] == ["L_x_", "L_z_", "L_y_"]
    assert spy.layers == ["Linear", "Identity"]
