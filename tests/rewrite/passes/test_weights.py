"""A graph that holds weights runs with the right ones, whatever happens to the model."""

import copy
import gc
import weakref

import pytest
import torch
from support import Spy, check, since, tensors
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize

from compat.backend import wrap
from compat.errors import CompatWarning


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.out = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.gain = nn.Parameter(torch.randn(4))
        self.register_buffer("offset", torch.randn(4))
        self.plain = torch.randn(4)

    def forward(self, x):
        return self.out(self.norm(self.fc(x)).relu()) * self.gain + self.offset + self.plain


@pytest.fixture(params=["modules", "attributes"])
def backend(request, spy):
    return wrap(spy, weights=request.param)


@pytest.fixture
def x():
    return torch.randn(6, 4)


def test_weights_are_the_models_own_tensors(spy, x):
    check(model := Net().eval(), wrap(spy), x)
    (gm,) = spy.graphs
    assert spy.names == ["L_x_"]
    assert spy.targets("get_attr") == ["L__self___gain", "L__self___offset", "L__self___plain"]
    assert gm.L__self___fc.weight is model.fc.weight
    assert gm.get_parameter("L__self___gain") is model.gain
    assert gm.get_buffer("L__self___offset") is model.offset
    assert gm.L__self___plain is model.plain


@since(5)
def test_opting_out(x):
    model, bare, attributes, inputs = Net().eval(), Spy(), Spy(), Spy()
    check(model, bare, x)
    check(model, wrap(attributes, weights="attributes"), x)
    check(model, wrap(inputs, weights="inputs"), x)
    assert (attributes.names, attributes.layers) == (["L_x_"], [])
    assert attributes.graphs[0].L__self___fc_weight is model.fc.weight
    assert (inputs.names, inputs.layers, inputs.targets("get_attr")) == (bare.names, [], [])


def test_twelve_instances_all_compile(backend, spy, x):
    models = [Net().eval() for _ in range(12)]
    for model in models * 2:
        check(model, backend, x)
    assert (len(spy.graphs), spy.calls) == (12, 24)


def test_each_instance_gets_its_own_gradients(backend, x):
    first, second = Net(), Net()
    torch.compile(first, backend=backend)(x)
    torch.compile(second, backend=backend)(x).sum().backward()
    assert all(p.grad is None for p in first.parameters())
    assert all(p.grad is not None for p in second.parameters())


@pytest.mark.parametrize("weights", ["modules", "attributes"])
@pytest.mark.slow
def test_a_deleted_model_is_freed(weights, x):
    model = Net().eval()
    compiled = check(model, wrap(lambda gm, example_inputs: gm.forward, weights=weights), x)
    references = [weakref.ref(held) for held in (model, model.fc.weight, model.gain)]
    del model, compiled
    for _ in range(3):
        gc.collect()
    assert [reference() is None for reference in references] == [True] * 3


def test_a_deleted_layer_is_freed(x):
    compiled = check(layer := nn.Linear(4, 4), wrap(lambda gm, example_inputs: gm.forward), x)
    weight = weakref.ref(layer.weight)
    del layer, compiled
    for _ in range(3):
        gc.collect()
    assert weight() is None


def test_repeated_layers_with_a_graph_break(backend, spy, x):
    class Block(Net):
        def forward(self, x):
            x = self.fc(x)
            torch._dynamo.graph_break()
            return self.out(x) * self.gain

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Block() for _ in range(10))

        def forward(self, x):
            for block in self.blocks:
                x = block(x)
            return x

    check(Stack(), backend, x)
    assert spy.calls == 20


def test_a_deep_copy(backend, x):
    compiled = check(model := Net().eval(), backend, x)
    duplicate = copy.deepcopy(model)
    duplicate.fc.weight.data.mul_(3)
    check(duplicate, backend, x)
    torch.testing.assert_close(compiled(x), model(x))


CHANGES = {
    "in place": lambda m: m.fc.weight.data.mul_(2),
    "data": lambda m: setattr(m.gain, "data", torch.randn(4)),
    "load": lambda m: m.load_state_dict(Net().state_dict()),
    "train": lambda m: m.train(),
}
# 2.3 and 2.4 miss some of these by themselves.
REPLACEMENTS = {
    "layer's parameter": lambda m: setattr(m.fc, "weight", nn.Parameter(torch.randn(4, 4))),
    "own parameter": lambda m: setattr(m, "gain", nn.Parameter(torch.randn(4))),
    "buffer": lambda m: setattr(m, "offset", torch.randn(4)),
    "plain tensor": lambda m: setattr(m, "plain", torch.randn(4)),
    "layer": lambda m: setattr(m, "fc", nn.Linear(4, 4)),
    "assign": lambda m: m.load_state_dict(Net().state_dict(), assign=True),
    "late tying": lambda m: setattr(m.out, "weight", m.fc.weight),
    "setting": lambda m: setattr(m.norm, "eps", 0.5),
    "one layer trains": lambda m: m.norm.train(),
}


@pytest.mark.parametrize(
    "change", [*CHANGES, *(pytest.param(name, marks=since(5)) for name in REPLACEMENTS)]
)
@pytest.mark.slow
def test_a_change_to_the_model_is_seen(backend, spy, x, change):
    compiled = check(model := Net().eval(), backend, x)
    (CHANGES | REPLACEMENTS)[change](model)
    torch.testing.assert_close(compiled(x), model(x))
    assert spy.calls == 2


@since(5)
def test_a_replaced_layer_without_weights_is_seen(spy, x):
    model = nn.Sequential(old := nn.LeakyReLU(0.1))
    compiled = check(model, wrap(spy), x)
    model[0], old.negative_slope = nn.LeakyReLU(0.1), 5.0
    torch.testing.assert_close(compiled(x), model(x))


@since(5)
def test_another_dtype(backend, x):
    compiled = check(model := Net().eval(), backend, x)
    for dtype in (torch.float64, torch.float32):
        torch.testing.assert_close(compiled.to(dtype)(x.to(dtype)), model(x.to(dtype)))


@since(5)
def test_functional_call_around_the_compiled_model(backend, x):
    compiled = check(model := Net().eval(), backend, x)
    other = {name: torch.randn_like(p) for name, p in model.named_parameters()}
    result = functional_call(compiled, {f"_orig_mod.{k}": v for k, v in other.items()}, x)
    torch.testing.assert_close(result, functional_call(model, other, x))
    torch.testing.assert_close(compiled(x), model(x))


@since(5)
def test_functional_call_inside_the_compiled_function(spy, x):
    model = Net().eval()

    def fn(weight, x):
        return functional_call(model, {"fc.weight": weight}, x)

    with pytest.warns(CompatWarning, match="model.fc cannot be a call_module"):
        compiled = check(fn, wrap(spy), *tensors(1), x)
    weight = torch.randn(4, 4)
    torch.testing.assert_close(compiled(weight, x), fn(weight, x))


@since(5)
def test_a_tensor_replaced_before_each_call_is_never_a_further_input(backend, spy, x):
    compiled = torch.compile(model := Net().eval(), backend=backend, fullgraph=True)
    with pytest.warns(CompatWarning, match="keeps being replaced.*reads_graph=True"):
        for _ in range(12):
            model.plain = torch.randn(4)
            torch.testing.assert_close(compiled(x), model(x))
    assert (len(spy.graphs), spy.calls, spy.names) == (3, 3, ["L_x_"])


@since(5)
@pytest.mark.parametrize("nested", [False, True])
def test_state_assigned_in_forward_compiles_once(backend, spy, x, nested):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.state, self.history = torch.zeros(6, 4), [torch.zeros(6, 4)]

        def forward(self, x):
            self.state = self.state + x
            self.history[0] = self.history[0] + self.state
            return self.history[0] * 1

    compiled = torch.compile(nn.Sequential(Recurrent()) if nested else Recurrent(), backend=backend)
    for factor in (1, 3, 6):
        torch.testing.assert_close(compiled(x), factor * x)
    assert len(spy.graphs) == 1


def test_a_weight_that_is_also_an_argument(spy):
    def fn(model, weight):
        return model(weight * 2)

    compiled = check(fn, wrap(spy), model := nn.Linear(4, 4), model.weight)
    other = nn.Parameter(torch.randn(4, 4))
    torch.testing.assert_close(compiled(model, other), fn(model, other))


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
@pytest.mark.parametrize("weights", ["modules", "attributes"])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.slow
def test_three_training_steps(name, weights, tied, x):
    model = Net()
    if tied:
        model.out.weight = model.fc.weight
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend=wrap(name, weights=weights))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, reference)]
    for step in range(3):
        for run, optimizer in zip((compiled, reference), optimizers, strict=True):
            optimizer.zero_grad()
            run(x + step).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))
        torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert model.norm.num_batches_tracked == 3
    torch.testing.assert_close(compiled.eval()(x), reference.eval()(x))


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_a_parametrization_is_recomputed_and_trained(name, x):
    model = Net().eval()
    parametrize.register_parametrization(model.fc, "weight", nn.Tanh())
    compiled = check(model, wrap(name), x)
    original = model.fc.parametrizations.weight.original
    original.data.mul_(2)
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).sum(), original) for m in (compiled, model))
    )


@since(8)
def test_without_guards_on_modules_the_closure_checks(spy, x):
    def fn(models, x):
        return models[0](x)

    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    compiled = check(fn, wrap(spy), [first := Net().eval()], x, options=options)
    first.fc.weight = nn.Parameter(torch.randn(4, 4))
    torch.testing.assert_close(compiled([first], x), first(x))
    assert spy.calls == 2


@since(5)
@pytest.mark.parametrize("marked", ["weight", "argument"])
def test_a_size_that_is_marked_dynamic_stays_so(spy, marked):
    class Offset(nn.Module):
        def forward(self, x):
            return x + self.tables[0]

    model, x = Offset(), torch.randn(5)
    model.tables = (torch.randn(5),)
    torch._dynamo.mark_dynamic(x if marked == "argument" else model.tables[0], 0)
    check(model, wrap(spy), x, dynamic=True)
    assert spy.names == ["s0", "L_x_"]
