"""Layers fold where the call is equivalent, and only there."""

import operator

import pytest
import torch
from support import TORCH, check, since, tensors
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch.nn.utils import parametrize

from compat._order.walk import state
from compat._order.walk.polyfills import modules
from compat.backend import wrap
from compat.errors import CompatWarning


class Calls(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, *args):
        return self.layer(*args)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.loss = nn.MultiheadAttention(4, 2), nn.KLDivLoss(reduction="sum")

    def forward(self, x, memory):
        return self.loss(memory.abs(), self.attention(x, memory, x)[0].abs())


def test_new_nodes_carry_the_meta_that_backends_read(spy):
    check(Calls(Attends()), wrap(spy), *tensors(2))
    nodes = list(spy.graphs[0].graph.nodes)
    call = next(node for node in nodes if node.op == "call_module")
    assert [tuple(value.shape) for value in call.meta["example_value"]] == [(4, 4), (4, 4)]
    assert call.meta["source_fn_stack"][-1][1] is nn.MultiheadAttention
    assert dict(call.meta["nn_module_stack"]) == {
        "L__self___layer": ("L['self'].layer", Attends),
        "L__self___layer_attention": ("L['self'].layer.attention", nn.MultiheadAttention),
    }
    assert "self.attention(x, memory, x)" in call.stack_trace
    assert [user.target for user in call.users] == [operator.getitem]
    assert all("example_value" in node.meta for node in nodes if node.op != "output")


def test_identity_feeds_only_the_uses_of_its_result(spy):
    class Shortcut(Calls):
        def forward(self, x):
            kept = self.layer(x)
            return x.sin() + kept, self.layer(x.cos())

    check(Shortcut(nn.Identity()), wrap(spy), *tensors(1))
    calls = [node for node in spy.graphs[0].graph.nodes if node.op == "call_module"]
    assert [[user.target for user in call.users] for call in calls] == [[operator.add], ["output"]]


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
def test_hooks_run_once(spy, kind):
    model, calls = nn.Sequential(nn.Linear(4, 4), Calls(torch.relu)), []
    getattr(model[0], f"register_{kind}_hook")(lambda *args: calls.append(kind))
    torch.compile(Calls(model), backend=wrap(spy))(
        torch.randn(4, requires_grad=True)
    ).sum().backward()
    assert calls == [kind]
    assert spy.calls


def test_a_hook_that_changes_the_result_changes_it_once(spy):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    model[0].register_forward_hook(lambda module, args, result: result * 2)
    check(Calls(model), wrap(spy), *tensors(1))
    assert (spy.names, spy.layers) == (["L_args_0_"], ["ReLU"])


@since(5)
def test_a_layer_with_a_hook_inside_stays_inlined(spy):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    layer.linear1.register_forward_hook(lambda module, args, result: result * 2)
    with pytest.warns(CompatWarning, match="self.layer .*call_module node: its hooks"):
        check(Calls(layer), wrap(spy), *tensors(1))
    assert (len(spy.names), spy.layers, len(spy.targets("get_attr"))) == (1, [], 12)
    with pytest.raises(BackendCompilerFailed, match="its hooks"):
        check(Calls(layer), wrap(spy, strict=True), *tensors(1))
    check(Calls(layer), wrap(spy, strict=True, weights="attributes"), *tensors(1))


@since(5)
def test_a_global_hook_is_not_repeated(spy):
    def double(module, args, result):
        return result * 2 if isinstance(module, nn.Linear) else None

    handle = nn.modules.module.register_module_forward_hook(double)
    try:
        with pytest.warns(CompatWarning, match="its hooks"):
            check(Calls(nn.Linear(4, 4)).forward, wrap(spy), *tensors(1))
    finally:
        handle.remove()


@since(5)
def test_side_effects_inside_a_layer_are_not_repeated(spy):
    calls = []

    class Counting(nn.Module):
        def forward(self, weight):
            calls.append(True)
            return weight * 2

    layer = parametrize.register_parametrization(nn.Linear(4, 4), "weight", Counting())
    calls.clear()
    with pytest.warns(CompatWarning, match="side effects"):
        torch.compile(Calls(layer), backend=wrap(spy))(torch.randn(4))
    assert calls == [True]


@since(5)
def test_wrongly_guessed_arguments_are_not_believed(monkeypatch, spy):
    seen = modules._arguments
    monkeypatch.setattr(modules, "_arguments", lambda *a: (seen(*a)[0][::-1], {}))
    check(Attends(), wrap(spy, strict=True), *tensors(2))
    assert spy.layers == ["MultiheadAttention", "KLDivLoss"]


@since(5)
def test_layers_fold_without_the_walk(monkeypatch, spy):
    monkeypatch.setattr(state, "MAX_STEPS", 0)
    check(Calls(Attends()), wrap(spy, order="signature", strict=True), *tensors(2))
    assert spy.targets("call_module") == ["L__self___layer_attention", "L__self___layer_loss"]


@since(5)
def test_an_identity_that_the_walk_did_not_reach_is_reported(monkeypatch, spy):
    monkeypatch.setattr(state, "MAX_STEPS", 0)
    with pytest.warns(CompatWarning, match="Identity layers may be missing"):
        check(nn.Sequential(nn.Identity(), nn.ReLU()), wrap(spy), *tensors(1))


def test_checking_a_layer_leaves_its_state_and_the_generator_alone(spy):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    x, results = torch.randn(8, 4), []
    for run in (model, torch.compile(model, backend=wrap(spy))):
        torch.manual_seed(1)
        results.append(run(x))
    torch.testing.assert_close(*results)
    assert model[0].num_batches_tracked == 2


@since(5)
def test_a_layer_that_forward_assigns_to_stays_inlined_as_on_the_reference(spy):
    class Frozen(Calls):
        def forward(self, x):
            self.layer.training = False
            return self.layer(x)

    model, x = Frozen(nn.Dropout()).eval(), torch.ones(50)
    compiled = check(model, wrap(spy), x)
    model.layer.train()
    assert torch.equal(compiled(x), x)
    assert spy.layers == []


@since(5)
def test_a_layer_whose_part_forward_assigns_to_stays_inlined(spy):
    class Frozen(Calls):
        def forward(self, x):
            self.layer.dropout.training = False
            return self.layer(x)

    model, (x,) = Frozen(nn.TransformerEncoderLayer(4, 2, 8)).eval(), tensors(1)
    with pytest.warns(CompatWarning, match="assigns to it"):
        compiled = check(model, wrap(spy), x)
    model.layer.dropout.train()
    torch.testing.assert_close(compiled(x), model(x))


def test_a_hook_that_is_added_later_runs_as_on_the_reference(spy):
    compiled = check(model := Calls(nn.Linear(4, 4)), wrap(spy), x := torch.randn(4))
    model.layer.register_forward_hook(lambda module, args, result: result * 2)
    torch.testing.assert_close(compiled(x), model(x))


@since(5)
def test_a_backend_that_sets_the_mode_leaves_the_model_alone():
    model = Calls(nn.TransformerEncoderLayer(4, 2, 8))
    torch.compile(model, backend=wrap(lambda gm, example_inputs: gm.eval()))(*tensors(1))
    assert all(module.training for module in model.modules())


def test_a_lazy_layer(spy):
    model = Calls(nn.LazyLinear(3))
    check(model, wrap(spy), *tensors(1))
    assert spy.layers == ["Linear"]


@since(5)
def test_a_variable_may_be_named_like_a_member_of_the_module(spy):
    def fn(graph, forward, x):
        return forward(graph(x))

    check(fn, wrap(spy), nn.Linear(4, 4), nn.ReLU(), *tensors(1))
    assert spy.layers == ["Linear", "ReLU"]


def test_a_subclass_that_dynamo_is_patched_to_trace_into_stays_inlined(monkeypatch, spy):
    class Linear(nn.Linear):
        pass

    method = torch._dynamo.variables.functions.UserMethodVariable
    monkeypatch.setattr(method, "call_function", lambda s, *a: super(method, s).call_function(*a))
    check(Calls(Linear(4, 4)), wrap(spy), *tensors(1))
    assert spy.targets("call_function") == [nn.functional.linear]


@pytest.mark.skipif(TORCH == (2, 4), reason="Dynamo's own layer loses it there")
@pytest.mark.parametrize("stacked", [False, True])
def test_an_encoder_layer_keeps_its_fused_kernel_under_aot_autograd(spy, stacked):
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model = Calls(nn.TransformerEncoder(layer, 2) if stacked else layer).eval()
    backend = aot_autograd(fw_compiler=spy)
    with torch.no_grad():
        check(model, wrap(backend), torch.randn(2, 5, 16))
    fused = torch.ops.aten._transformer_encoder_layer_fwd.default
    assert spy.targets("call_function") == [fused] * (1 + stacked)


def test_a_large_layer_folds_and_its_example_stays_on_its_device(spy):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    check(Calls(nn.TransformerEncoder(layer, 6)), wrap(spy, strict=True), torch.randn(5, 2, 4))
    assert spy.layers == ["TransformerEncoder"]
    (call,) = (node for node in spy.graphs[0].graph.nodes if node.op == "call_module")
    assert call.meta["example_value"].device.type == "cpu"
