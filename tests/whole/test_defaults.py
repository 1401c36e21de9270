"""With default settings, nothing gives a wrong number or loses an error."""

import gc
import threading
import warnings
import weakref

import pytest
import torch
from support import TORCH, Chain, Counter, Spy, check, reordered, since, tensors
from torch import nn

from compat import aot
from compat._order.walk import state
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning, RecordingError
from compat.testing import record, verify

X = torch.linspace(-1, 1, 12).reshape(3, 4)


def by_position(gm, example_inputs):
    return lambda z, x, y: ((x - y) * z,)


@pytest.fixture
def lose_the_order(monkeypatch):
    return lambda: monkeypatch.setattr(state, "MAX_STEPS", 1)


@since(4)
def test_a_positional_backend_gets_no_guess_until_it_has_a_pin(lose_the_order, tmp_path):
    with record(pin := tmp_path / "pin.json"):
        check(reordered, wrap(Spy()), *tensors(3))
    lose_the_order()
    torch.compiler.reset()
    with pytest.warns(CompatWarning, match=r"without the backend.*reads_graph=True.*pins="):
        check(reordered, wrap(by_position), *tensors(3))
    check(reordered, wrap(by_position, pins=pin, strict=True), *tensors(3))


@since(4)
@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_torchs_own_backends_go_on_running(lose_the_order, name):
    lose_the_order()
    with pytest.warns(CompatWarning, match="not certain") as caught:
        check(reordered, wrap(name), *tensors(3))
    assert "without the backend" not in str(caught[0].message)


@since(4)
def test_a_vendors_compiler_behind_aot_autograd_gets_no_guess(lose_the_order, spy):
    lose_the_order()
    with pytest.warns(CompatWarning, match="without the backend"):
        check(reordered, wrap(aot.aot_autograd(fw_compiler=spy)), *tensors(3))
    assert not spy.graphs


@since(4)
@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
def test_a_graph_that_left_the_backend_is_neither_recorded_nor_verified(lose_the_order, tmp_path):
    def run():
        check(lambda x: x.sin(), wrap(Spy()), X)
        check(reordered, wrap(Spy()), *tensors(3))

    with record(path := tmp_path / "graphs.json"):
        run()
    lose_the_order()
    with pytest.raises(AssertionError, match="not certain"), verify(path, accept="graphs"):
        run()
    with pytest.raises(RecordingError, match="not certain"), record(path):
        run()


class Varied(Chain):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.register_buffer("table", torch.ones(2))
        self.count, self.scale = 2, 0.5

    def forward(self, x):
        return super().forward(x) * self.table.sum() * self.count * self.scale


CHANGES = {
    "cast": lambda net: net.half().float(),
    "resize": lambda net: setattr(net, "table", torch.ones(len(net.table) + 1)),
    "integer": lambda net: setattr(net, "count", net.count + 1),
    "float": lambda net: setattr(net, "scale", net.scale + 1),
}


@since(8)
@pytest.mark.parametrize(
    ("change", "epochs"),
    [
        ("cast", 6),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [("resize", 6), ("integer", 6), ("float", 40)]
        ),
    ],
)
def test_a_change_in_each_epoch_keeps_the_convention(spy, change, epochs):
    net = Varied().eval()
    with torch._dynamo.config.patch(allow_unspec_int_on_nn_module=True):
        for _ in range(epochs):
            for _ in range(20):
                check(net, wrap(spy, strict=True), X)
            CHANGES[change](net)
    assert ({len(examples) for examples in spy.examples}, spy.calls) == ({1}, 20 * epochs)


@since(5)
def test_strict_raises_for_a_call_that_leaves_the_backend():
    net = Chain(nn.Linear(4, 4))
    compiled = check(net, wrap("aot_eager", strict=True), X)
    net.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(CompatError, match=r"\[no-backend]"):
        compiled(X)


@since(5)
@pytest.mark.parametrize("is_set_first", [False, True])
def test_error_on_recompile_fires_for_a_model_of_another_width(is_set_first):
    with torch._dynamo.config.patch(error_on_recompile=is_set_first):
        check(Chain(nn.Linear(4, 4)), wrap("eager"), X)
    with (
        torch._dynamo.config.patch(error_on_recompile=True),
        pytest.raises(torch._dynamo.exc.RecompileError),
    ):
        check(Chain(nn.Linear(4, 5)), wrap("eager"), X)


@since(5)
def test_a_model_built_while_another_thread_compiles_keeps_its_layers():
    counts, inside, leave = [], threading.Event(), threading.Event()

    @wrap
    def backend(gm, example_inputs):
        counts.append(len(example_inputs))
        if len(counts) == 2:
            inside.set()
            leave.wait(20)
        return gm.forward

    first, second = (torch.compile(Chain(nn.Linear(4, 4)), backend=backend) for _ in range(2))
    first(X)
    (thread := threading.Thread(target=second, args=[X])).start()
    inside.wait(20)
    first(X)
    third = Chain(nn.Linear(4, 4))
    leave.set()
    thread.join()
    check(third, backend, X)
    assert counts == [1, 1, 1]


@since(5)
def test_large_dropped_weights_do_not_wait_for_a_full_collection():
    backend = wrap("eager")
    check(Chain(nn.Linear(4, 4)), backend, X)
    check(net := Chain(nn.Linear(4, 4200), nn.Linear(4200, 4200)), backend, X)
    large = weakref.ref(net.layers[1].weight)
    gc.collect()  # Dynamo's own trace has left cycles.
    del net
    assert large() is None


class Weighted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        return first * 2 + second * 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, grad * 3


def test_a_function_that_gets_one_tensor_twice_gives_both_gradients():
    x = torch.ones(2, requires_grad=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompatWarning)
        torch.compile(lambda x: Weighted.apply(x, x), backend=wrap(Counter()))(x).sum().backward()
    assert x.grad.tolist() == [5, 5]
    assert any("view_as" in str(w.message) for w in caught) == (TORCH in [(2, 11), (2, 12)])


def test_a_graph_without_layers_has_the_models_mode(spy):
    net = Chain()
    net.gain = nn.Parameter(torch.ones(4))
    check(lambda x: net(x) * net.gain, wrap(spy), X)
    net.eval()
    torch.compiler.reset()
    check(lambda x: net(x) * net.gain, wrap(spy), X)
    assert [gm.training for gm in spy.graphs] == [True, TORCH < (2, 5)]
