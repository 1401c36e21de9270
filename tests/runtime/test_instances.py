"""Any number of models reach the backend, each with its own weights, and a deleted one is freed."""

import copy
import gc
import inspect
import weakref
from contextlib import nullcontext

import pytest
import torch
from support import (
    Chain,
    Counter,
    check,
    count_alive,
    either_backend,
    needs_setting,
    since,
    tensors,
    traces,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils.checkpoint import checkpoint

from compat.backend import wrap
from compat.errors import CompatWarning

close = torch.testing.assert_close
pytestmark = since(5)


def net():
    return Chain(nn.Linear(4, 4), nn.Tanh())


class Trainer:
    def __init__(self, model):
        self.model = model

    def step(self, x):
        return self.model(x)


@either_backend
@pytest.mark.parametrize("dynamic", [False, True])
def test_instances_share_a_trace_and_keep_their_gradients(name, dynamic):
    counter, models = Counter(name), [net() for _ in range(10)]
    for index, model in enumerate(models * 2):
        x = torch.randn(2 + dynamic * (index % 2 * 3 + index // 10), 4)
        results = torch.compile(model, backend=wrap(counter), dynamic=dynamic)(x), model(x)
        close(*results)
        close(*(torch.autograd.grad(one.sum(), list(model.parameters())) for one in results))
    assert (counter.compiles, counter.calls, len(traces(Chain.forward))) == (10, 20, 1)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_instances_under_inductor(dynamic):
    for batch in (2, 5, 3):
        model, x = net(), torch.randn(batch if dynamic else 2, 4)
        results = torch.compile(model, backend=wrap("inductor"), dynamic=dynamic)(x), model(x)
        close(*results)
        close(*(torch.autograd.grad(one.sum(), list(model.parameters())) for one in results))


def test_a_further_model_has_real_examples_that_fit_the_graph():
    def backend(gm, example_inputs):
        (result,) = gm(*example_inputs)
        assert type(result) is torch.Tensor
        shapes.append((example_inputs[0].node.hint, len(example_inputs[-1])))
        return gm.forward

    shapes = []
    for batch in (3, 7):
        check(net(), wrap(backend), torch.randn(batch, 4), dynamic=True)
    assert shapes == [(3, 3), (7, 7)]


@either_backend
def test_models_that_are_deleted_in_turn_all_compile_and_are_freed(name):
    counter, weights = Counter(name), []
    for _ in range(10):
        check(model := net(), wrap(counter), torch.ones(4))
        weights.append(weakref.ref(model.layers[0].weight))
        del model
    assert (counter.calls, count_alive(weights)) == (10, 0)


def test_models_behind_plain_objects_all_compile_and_are_freed():
    counter, trainers = Counter(), [Trainer(net()) for _ in range(12)]
    for index in range(12):
        check(trainers[index].step, wrap(counter), torch.ones(4))
    weight = weakref.ref(trainers.pop(0).model.layers[0].weight)
    assert (counter.calls, count_alive([weight])) == (12, 0)


def test_blocks_that_are_compiled_one_by_one():
    class Block(Chain):
        @torch.autocast("cpu", enabled=False)
        def forward(self, x):
            return self.layers[0](x)

    counter, model = Counter(), Chain(*(Block(nn.Linear(4, 4)) for _ in range(12)))
    expected = model(torch.ones(4))
    for block in model.layers:
        block.compile(backend=wrap(counter))
    close(model(torch.ones(4)), expected)
    assert counter.calls == 12


@pytest.mark.slow
def test_unlike_instances_go_past_dynamos_limit_as_on_the_reference():
    counter, models = Counter(), [Chain(nn.Linear(4, width)) for width in range(2, 14)]
    for model in models:
        check(model, wrap(counter), torch.ones(4))
    assert counter.calls == 12


def test_a_layer_that_is_made_in_the_call_and_live_at_a_break():
    def helper(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x + 1

    def step(x, y):
        return nn.MSELoss()(helper(x), y)

    check(step, wrap(counter := Counter()), *tensors(2))
    compiles, calls = counter.compiles, counter.calls
    for _ in range(11):
        check(step, wrap(counter), *tensors(2))
    assert (counter.compiles, counter.calls) == (compiles, 12 * calls)


def test_a_tensor_that_grows_through_data_stays_on_the_backend():
    class Memory(nn.Module):
        def forward(self, x):
            return x * self.bank.sum()

    def grow(backend):
        torch.compiler.reset()
        model = Memory()
        model.bank = torch.ones(2)
        for size in range(2, 14):
            model.bank.data = torch.ones(size)
            check(model, backend, torch.ones(4))

    for backend in ("eager", "aot_eager"):
        # Some releases do not notice the new sizes, and there each counts as an update.
        accept = ["resized-weight", "changing-weights"]
        grow(wrap(counter := Counter(backend), strict=True, accept=accept, reads_graph=True))
        assert counter.calls == 12


@either_backend
def test_a_layers_weight_that_is_replaced_at_every_call(name):
    counter, model = Counter(name), net()
    for _ in range(10):
        model.layers[0].weight = nn.Parameter(torch.randn(4, 4))
        check(model, wrap(counter, accept="replaced-weight"), torch.ones(4))
    assert (counter.compiles, counter.calls) == (4, 10)


@either_backend
@pytest.mark.parametrize("on_a_layer", [False, True])
def test_a_hook_on_only_one_instance_runs(name, on_a_layer):
    first, second, counter = Chain(net()), Chain(net()), Counter(name)
    hooked = second.layers[0].layers[0] if on_a_layer else second.layers[0]
    hooked.register_forward_hook(lambda module, args, result: result * (3 + (module is hooked)))
    is_traced_over = on_a_layer and name == "aot_eager"
    with pytest.warns(CompatWarning, match="has a hook") if is_traced_over else nullcontext():
        for model in (first, second, first):
            check(model, wrap(counter), torch.ones(4))
    assert counter.calls == 3 - is_traced_over


def test_hooks_that_come_and_go_after_compiling():
    model, counter, x = net(), Counter(), torch.ones(4)
    check(model, wrap(counter), x)
    handles = [
        model.layers[0].register_forward_pre_hook(
            lambda m, a, k: ((a[0] + 1,), k), with_kwargs=True
        ),
        model.layers[1].register_forward_hook(lambda module, args, result: result * 3),
    ]
    for handle in handles:
        check(model, wrap(counter), x)
        handle.remove()
    check(model, wrap(counter), x)
    assert (counter.compiles, counter.calls) == (1, 4)


def test_a_backends_error_for_a_further_model_is_raised_as_dynamo_would():
    def only_once(gm, example_inputs):
        if graphs:
            raise NotImplementedError("no room")
        graphs.append(gm)
        return gm.forward

    graphs = []
    check(net(), wrap(only_once), torch.ones(4))
    with pytest.raises(BackendCompilerFailed, match="no room"):
        check(net(), wrap(only_once), torch.ones(4))
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.warns(CompatWarning, match="room"),
    ):
        check(net(), wrap(only_once), torch.ones(4))


@since(8)
@either_backend
def test_a_second_instance_is_right_without_guards_on_modules(name):
    options = {"guard_filter_fn": torch.compiler.skip_guard_on_all_nn_modules_unsafe}
    counter = Counter(name)
    for model in [net(), net()] * 2:
        check(
            model,
            wrap(lambda gm, inputs, options=None: counter(gm, inputs)),
            *tensors(1),
            options=options,
        )
    assert counter.calls == 4


@needs_setting("invalidate_compile_context_weakrefs")
@pytest.mark.parametrize(
    "name", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_weights_can_be_swapped_after_compiling(name):
    models, x = [net(), net()], torch.ones(4)
    with torch._dynamo.config.patch(invalidate_compile_context_weakrefs=True), torch.no_grad():
        for model in models:
            check(model, wrap(name), x)
        gc.collect()
        for model in models:
            torch.utils.swap_tensors(model.layers[0].weight, nn.Parameter(torch.randn(4, 4)))
            check(model, wrap(name), x)


def test_a_copy_of_an_aot_autograd_backend_does_not_compile_again(spy):
    backend, model = wrap(aot_autograd(fw_compiler=spy)), net()
    for _ in range(3):
        check(model, copy.deepcopy(backend), torch.ones(4))
    assert (len(spy.graphs), spy.calls) == (1, 3)


@pytest.mark.slow
@pytest.mark.skipif("name" not in inspect.signature(torch.compile).parameters, reason="no name=")
def test_inductor_takes_a_name():
    check(lambda x: x + 1, wrap("inductor"), torch.ones(2), name="block")


@pytest.mark.slow
def test_a_reset_reaches_the_cuda_graphs_of_an_earlier_compilation():
    from torch._inductor import cudagraph_trees

    check(lambda x: x + 1, wrap("inductor"), torch.ones(2), mode="reduce-overhead")
    check(lambda x: x + 2, wrap("inductor"), torch.ones(2))
    cudagraph_trees.mark_step_begin()
    assert cudagraph_trees.MarkStepBox.mark_step_counter
    wrap("inductor").reset()
    assert not cudagraph_trees.MarkStepBox.mark_step_counter


class Busy(Chain):
    def __init__(self, how):
        super().__init__(nn.Linear(4, 4))
        self.how, self.gain = how, nn.Parameter(torch.randn(4))

    def forward(self, x):
        (fc,) = self.layers
        if self.how == "checkpoint":
            return checkpoint(lambda a: fc(a) * self.gain, x, use_reentrant=False)
        if self.how == "cond":
            return torch.cond(x.sum() > 0, lambda a: fc(a), lambda a: a * self.gain, (x,))
        if self.how == "unbacked":
            return fc(x[x[:, 0] > 0]) * self.gain
        if self.how == "item":
            return fc(x) * self.gain * x.sum().long().item()
        return fc(x) * self.gain


SURROUNDINGS = {
    "checkpoint": nullcontext,
    "cond": torch.no_grad,
    "unbacked": lambda: torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
    "item": lambda: torch._dynamo.config.patch(capture_scalar_outputs=True),
    "autocast": lambda: torch.autocast("cpu"),
    "inference": torch.inference_mode,
    "device": lambda: torch.device("cpu"),
    "saved hooks": lambda: torch.autograd.graph.save_on_cpu(),
}


@either_backend
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("how", SURROUNDINGS)
@pytest.mark.slow
def test_a_further_model_in_other_surroundings(name, how, dynamic):
    def outcome(decorate):
        torch._dynamo.reset()
        counter = Counter(name)
        with SURROUNDINGS[how]():
            for model, x in zip(models, batches, strict=True):
                check(model, decorate(counter), x, dynamic=dynamic)
        return counter.calls

    models, batches = [Busy(how), Busy(how)], [torch.randn(5, 4), torch.randn(5 + dynamic, 4)]
    assert outcome(wrap) == outcome(lambda backend: backend) > 0
