"""A replaced weight and a deleted model are freed, and code that is still in use stays."""

import copy
import gc
import weakref

import pytest
import torch
from copiers import READERS
from support import Chain, Counter, check, count_alive, either_backend, needs_setting, since
from torch import nn
from torch.func import functional_call

from compat.backend import wrap

close = torch.testing.assert_close
pytestmark = since(5)
X = torch.linspace(-1, 1, 12).reshape(3, 4)


class Net(Chain):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh())

    def tap(self, *args):
        pass


@either_backend
@pytest.mark.parametrize("how", ["loading hook", "later hook"])
def test_a_model_whose_method_is_a_layers_hook_is_freed(name, how):
    references = []
    for _ in range(2):
        model = Net()
        if how == "loading hook":
            model.layers[0].register_load_state_dict_post_hook(model.tap)
        check(model, wrap(name), X)
        model.layers[0].register_forward_hook(model.tap)
        references += [weakref.ref(model), weakref.ref(model.layers[0].weight)]
        del model
    assert count_alive(references) == 0


@either_backend
def test_a_replaced_weight_is_freed_by_every_trace_without_another_call(name):
    model = Net()
    for trains in (True, False):
        with torch.set_grad_enabled(trains):
            check(model, wrap(name), X)
    old = weakref.ref(model.layers[0].weight)
    model.load_state_dict(Net().state_dict(), assign=True)
    assert count_alive([old]) == 0
    check(model, wrap(name), X)


def test_a_replaced_weight_is_freed_while_the_user_keeps_another():
    check(model := Net(), wrap("eager"), X)
    kept, old = model.layers[0].weight, weakref.ref(model.layers[0].bias)
    model.load_state_dict(Net().state_dict(), assign=True)
    assert (count_alive([old]), vars(kept).keys() - vars(model.layers[0].weight).keys()) == (
        0,
        {"_dynamo_static_input_type"} & vars(kept).keys(),
    )


def test_weights_that_come_back_keep_their_code():
    counter, model = Counter(), Net()
    compiled = torch.compile(model, backend=wrap(counter, strict=True))
    others = {name: nn.Parameter(torch.randn_like(p)) for name, p in compiled.named_parameters()}
    expected = functional_call(
        model, {k.removeprefix("_orig_mod."): v for k, v in others.items()}, X
    )
    for _ in range(4):
        close(compiled(X), model(X))
        close(functional_call(compiled, others, X), expected)
        gc.collect()
    assert (counter.compiles, counter.calls) == (2, 8)
    references = list(map(weakref.ref, others.values()))
    del others, expected
    assert count_alive(references) == 0


def test_an_optimizers_state_keeps_its_code_and_is_freed_after_a_reset():
    counter, model = Counter(), Net()
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(optimizer.step, backend=wrap(counter, order="native"))
    for _ in range(3):
        model(X).sum().backward()
        step()
        gc.collect()
    assert (counter.compiles, counter.calls) == (1, 3)
    references = [weakref.ref(state["exp_avg"]) for state in optimizer.state.values()]
    del optimizer, step
    torch.compiler.reset()
    assert count_alive(references) == 0


def test_an_input_is_not_kept_across_a_graph_break():
    class Breaking(Net):
        def forward(self, inputs):
            y = self.layers[0](inputs.pop())
            torch._dynamo.graph_break()
            return y, look()

    @torch.compiler.disable
    def look():
        return reference() is not None

    def is_kept(backend):
        nonlocal reference
        compiled = torch.compile(Breaking(), backend=backend)
        for _ in range(3):
            inputs = [torch.ones(4)]
            reference = weakref.ref(inputs[0])
            with torch.no_grad():
                _, answer = compiled(inputs)
        return answer

    reference = None
    assert is_kept(wrap("eager")) == is_kept("eager")


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path / 'store'}"
    torch.distributed.init_process_group("gloo", init_method=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_models_behind_ddps_splitter_train_and_are_freed(process_group, dynamic):
    def train(batch):
        layers = nn.Linear(4, 512), nn.Linear(512, 600), nn.ReLU(inplace=True), nn.Linear(600, 512)
        model, x = Chain(*layers, nn.Linear(512, 4)), torch.randn(batch, 4)
        expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        ddp = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        torch.compile(ddp, backend=wrap(counter), dynamic=dynamic)(x).sum().backward()
        close([weight.grad for weight in model.parameters()], list(expected))
        return list(map(weakref.ref, model.parameters()))

    counter = Counter("aot_eager")
    references = [*train(3), *train(3 + 2 * dynamic)]
    assert count_alive(references) == 0
    assert counter.compiles == 6  # Three parts for each model.


@needs_setting("invalidate_compile_context_weakrefs")
@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_weights_can_be_swapped_after_a_registered_backend(name):
    for model in (Net(), Net()):
        check(model, wrap(name), X)
        gc.collect()
        torch.utils.swap_tensors(model.layers[0].weight, nn.Parameter(torch.ones(4, 4)))
        check(model, wrap(name), X)


@pytest.mark.parametrize("role", ["activation", "weight's hook"])
def test_a_reset_frees_a_model_whose_method_the_graph_holds(role):
    class Owner(Chain):
        def __init__(self):
            super().__init__(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
            if role == "activation":
                self.layers[0].activation = self.twice
            else:
                self.layers[0].linear1.weight.register_hook(self.twice)

        def twice(self, x):
            return x * 2

    check(model := Owner(), wrap("eager"), X)
    references = [weakref.ref(model), weakref.ref(model.layers[0].linear1.weight)]
    del model
    torch.compiler.reset()
    assert count_alive(references) == 0


@pytest.mark.parametrize("reader", ["forward", "interpreter"])
def test_dropped_models_are_freed_without_the_collector(reader):
    backend, references = wrap(READERS[reader]), []
    gc.disable()
    try:
        for _ in range(6):
            model = Net()
            for _ in range(3):
                check(model, backend, X)
            references.append(weakref.ref(model.layers[0].weight))
        del model
        assert sum(reference() is not None for reference in references) <= 2
    finally:
        gc.enable()


def test_a_graph_that_the_backend_has_kept_outlives_its_model(spy):
    expected = []
    for _ in range(2):
        check(model := Net(), wrap(spy), X)
        expected.append(model(X).detach())
    del model
    for gm, result in zip(spy.graphs, expected, strict=True):
        gm.graph.lint()
        close(copy.deepcopy(gm)(X)[0], result)
