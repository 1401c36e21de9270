"""Training and updated weights, with backends whose code compat cannot see into."""

import copy
import mmap
import os
import re
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import ROOT, TORCH, Counter, check, copying, interpreting, python, since
from torch import fx, nn
from torch.fx.passes.split_module import split_module
from torch.jit._trace import trace
from torch.testing import assert_close

from compat._runtime.weights import written_pages
from compat.backend import wrap

pytestmark = [
    since(4),
    pytest.mark.usefixtures("either_digest"),
    pytest.mark.filterwarnings(r"ignore:.*\[(changing-weights|costly-check|bare-backend)]"),
]
WORKER = ThreadPoolExecutor(1)


class Net(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.body = nn.Sequential(*(layers or (nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))))

    def forward(self, x):
        return self.body(x)


class Scaled(Net):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.body(x) * self.scale


def tracing(gm, examples):
    return trace(gm, [example.detach().clone() for example in examples], check_trace=False)


def on_a_worker(gm, examples):
    return lambda *args: WORKER.submit(gm, *args).result()


def partitioning(gm, examples):
    calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
    return split_module(gm, gm, lambda node: int(node in calls[2:]), keep_original_order=True)


def transforming(gm, examples):
    return fx.Interpreter(fx.Transformer(gm).transform()).run


@torch.no_grad()
def update(model):
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight))


def train_step(call, model, x):
    call(x).pow(3).sum().backward()
    torch.optim.SGD(model.parameters(), 0.001).step()
    model.zero_grad()


def assert_trains_as_eager(model, backend, batches):
    twin, compiled = copy.deepcopy(model), torch.compile(model, backend=wrap(backend))
    for x in batches:
        train_step(compiled, model, x)
        train_step(twin, twin, x)
    assert_close(model.state_dict(), twin.state_dict())


@torch.no_grad()
def assert_follows_an_update(model, backend, change=update, x=None):
    compiled = torch.compile(model, backend=wrap(backend))
    x = torch.randn(2, 4) if x is None else x
    for _ in range(3):
        assert_close(compiled(x), model(x))
    change(model)
    assert_close(compiled(x), model(x))


# What trained on 2.3.1 trains on the backend, with one compilation.


@pytest.mark.parametrize("backend", [tracing, on_a_worker, partitioning, transforming])
def test_training_compiles_once(backend):
    counter = Counter(backend)
    assert_trains_as_eager(Scaled(), counter, torch.randn(8, 2, 4))
    assert (counter.compiles, counter.calls) == (1, 8)


def test_fine_tuning_beside_frozen_weights_compiles_once():
    model, counter = Net(), Counter(tracing)
    model.body[0].requires_grad_(False)
    assert_trains_as_eager(model, counter, torch.randn(8, 2, 4))
    assert (counter.compiles, counter.calls) == (1, 8)


def test_a_backends_own_trial_run_leaves_the_statistics_alone():
    counter = Counter(tracing)
    assert_trains_as_eager(Net(nn.Linear(4, 4), nn.BatchNorm1d(4)), counter, torch.randn(6, 8, 4))
    assert (counter.compiles, counter.calls) == (1, 6)


def test_a_copy_outside_no_grad_runs_the_model_once():
    class TwoResults(Net):
        def forward(self, x):
            features = self.body[0](x)
            return features, self.body[2](features.tanh())

    counter, x = Counter(copying), torch.randn(2, 4)
    compiled = torch.compile(TwoResults().eval(), backend=wrap(counter))
    compiled(x)
    compiled(x)
    with torch.autograd.profiler.profile() as profile:
        compiled(x)
    assert sum(event.name == "aten::addmm" for event in profile.function_events) == 2
    assert counter.calls == 3


# Reading a weight is no proof of using it.


def test_an_interpreter_with_prepacked_constants():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 4))

        def forward(self, x):
            return torch.matmul(x, self.weight).tanh()

    class Runtime(fx.Interpreter):
        def __init__(self, gm):
            super().__init__(gm)
            self.packed = {
                node: getattr(gm, node.args[1].target).detach().clone()
                for node in gm.graph.nodes
                if node.target is torch.matmul and node.args[1].op == "get_attr"
            }

        def run_node(self, node):
            if node in self.packed:
                return self.env[node.args[0]] @ self.packed[node]
            return super().run_node(node)

    assert_follows_an_update(Projection(), lambda gm, examples: Runtime(gm).run)


def test_a_packed_layer_that_asks_for_its_weights_dtype():
    class Packed(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.packed = layer, layer.weight.detach().t().contiguous()

        def forward(self, x):
            return torch.addmm(self.layer.bias, x.to(self.layer.weight.dtype), self.packed)

    def backend(gm, examples):
        for name, layer in list(gm.named_children()):
            if type(layer) is nn.Linear:
                setattr(gm, name, Packed(layer))
        return gm

    assert_follows_an_update(Net(), backend)


def test_functional_call_on_prepared_weights():
    def backend(gm, examples):
        prepared = {name: weight.detach().clone() for name, weight in gm.named_parameters()}
        return lambda *args: torch.func.functional_call(gm, prepared, args)

    assert_follows_an_update(Net(), backend)


def test_a_tied_weight_that_is_trained_in_one_place_and_copied_in_another():
    def backend(gm, examples):
        for name, layer in list(gm.named_children()):
            if type(layer) is nn.Linear:
                setattr(gm, name, copy.deepcopy(layer))
        return lambda *args: gm(*args)

    model = Net(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
    model.body[1].weight = model.body[0].weight
    assert_trains_as_eager(model, backend, torch.randint(8, (6, 3)))


# New code may have old weights.


def test_a_cache_that_is_keyed_on_the_code_serves_two_models():
    cache, x = {}, torch.randn(2, 4)
    backend = wrap(lambda gm, examples: cache.setdefault(gm.code, gm.forward))
    for model in Net(), Net():
        assert_close(torch.compile(model, backend=backend)(x), model(x))


def copying_once_for_each_text():
    cache = {}
    return lambda gm, examples: cache.setdefault(gm.code, copying(gm, examples))


def test_a_cache_that_is_keyed_on_the_code_follows_an_update():
    assert_follows_an_update(Net(), copying_once_for_each_text())


def test_a_cache_that_is_keyed_on_the_code_tells_layers_without_weights_apart():
    backend = wrap(copying_once_for_each_text())
    for layer in nn.ReLU(), nn.Tanh(), nn.LeakyReLU(0.1), nn.LeakyReLU(0.3):
        check(Net(layer), backend, torch.randn(4, 4))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model.body[0], "eps", 1.0),
    ],
    ids=["mode", "setting"],
)
@since(5)
@torch.no_grad()
def test_a_cache_that_is_keyed_on_the_code_follows_a_change_of_settings(change):
    model, x = Net(nn.LayerNorm(4), nn.RReLU(0.1, 0.9)), torch.randn(4, 4)
    compiled = torch.compile(model, backend=wrap(copying_once_for_each_text()))
    compiled(x)
    change(model)
    torch.manual_seed(0)
    result = compiled(x)
    torch.manual_seed(0)
    assert_close(result, model(x))


@pytest.mark.parametrize("kind", ["interpreting", "copying", "caching"])
@pytest.mark.parametrize("trained_at_first", [[], [2], [0, 2]])
@pytest.mark.filterwarnings(r"ignore:.*gradients would go.*\[no-backend]")
def test_gradients_follow_layers_that_are_frozen_and_unfrozen(kind, trained_at_first):
    """Some releases do not trace again for that."""
    counter = Counter(copying if kind == "copying" else interpreting)
    backend = wrap(copying_once_for_each_text() if kind == "caching" else counter)
    model, x = Net(), torch.randn(2, 4)
    compiled = torch.compile(model, backend=backend)
    for trained in trained_at_first, [0], [0, 2]:
        for index, layer in enumerate(model.body):
            layer.requires_grad_(index in trained)
        results = compiled(x), model(x)
        if weights := [weight for weight in model.parameters() if weight.requires_grad]:
            assert_close(*(torch.autograd.grad(y.sum(), weights) for y in results))
    assert kind != "interpreting" or counter.calls == 3


def test_unfreezing_a_layer_that_gets_no_gradient_does_not_repeat_a_write():
    class Detaching(Net):
        def forward(self, x):
            return self.body[1](self.body[0](x).detach())

    model = Detaching(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4))
    twin, counter, x = copy.deepcopy(model), Counter(interpreting), torch.randn(3, 4)
    compiled = torch.compile(model, backend=wrap(counter))
    for step in range(22):
        model.body[0].requires_grad_(step >= 20)
        assert_close(compiled(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())
    assert counter.calls == 22


@torch.no_grad()
def test_a_checkpoint_that_arrives_while_the_backend_compiles_is_used_or_named():
    model, x = Net(), torch.randn(2, 4)
    arrivals = [model]

    def slow(gm, examples):
        code = copying(gm, examples)
        if arrivals:
            WORKER.submit(update, arrivals.pop()).result()
        return code

    compiled = torch.compile(model, backend=wrap(slow))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled(x)
    if not any("body" in str(item.message) for item in caught):
        assert_close(compiled(x), model(x))


class Pair(Net):
    def forward(self, x, y):
        return self.body[0](x) - 2 * y


@pytest.mark.parametrize("second", ["the same weights", "another checkpoint"])
@torch.no_grad()
def test_openvino_starts_from_its_disk_cache(tmp_path, second):
    """With `model_caching` it reverses the inputs, and keys its files on `gm.code`."""
    pytest.importorskip("openvino.torch")
    options = {
        "model_caching": True,
        "cache_dir": str(tmp_path),
        "config": {"INFERENCE_PRECISION_HINT": "f32"},
    }
    model, (x, y) = Pair(), torch.randn(2, 2, 4)
    for _ in range(2):
        torch.compiler.reset()
        assert_close(
            torch.compile(model, backend=wrap("openvino"), options=options)(x, y), model(x, y)
        )
        if second == "another checkpoint":
            update(model)


# Compiling ends.


@torch.no_grad()
def test_updates_at_each_step_are_not_compiled_without_end():
    model, counter, x = Net(), Counter(tracing), torch.randn(2, 4)
    compiled = torch.compile(model, backend=wrap(counter))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(30):
            assert_close(compiled(x), model(x))
            update(model)
    assert counter.compiles <= 4
    if counter.calls < 30:
        (advice,) = [
            str(item.message) for item in caught if item.category.__name__ == "CompatWarning"
        ]
        assert "watch_weights=False" in advice
        assert ("reads_graph=True" in advice) == (TORCH >= (2, 5))  # 2.4 passes no weights.


@since(5)
@torch.no_grad()
def test_a_backend_that_takes_inputs_is_not_called_again_for_each_epoch():
    """OpenVINO keeps every model that it has compiled."""
    model, counter, x = Net(), Counter(copying), torch.randn(2, 4)
    compiled = torch.compile(model, backend=wrap(counter, reads_graph=True))
    for _ in range(30):
        for _ in range(20):
            assert_close(compiled(x), model(x))
        update(model)
    assert counter.calls == 600
    assert counter.compiles <= 6


@torch.no_grad()
def test_a_table_of_layers_that_refuses_weights_as_inputs_is_no_crash():
    def backend(gm, examples):
        for node in gm.graph.nodes:
            if node.op == "call_function":
                raise NotImplementedError(node.target)
        return copying(gm, examples)

    model, x = Net(), torch.randn(2, 4)
    compiled = torch.compile(model, backend=wrap(backend, reads_graph=True))
    for _ in range(8):
        assert_close(compiled(x), model(x))
        update(model)


@torch.no_grad()
def test_compiling_again_does_not_repeat_a_write_into_an_argument():
    class Counting(Net):
        def forward(self, x, total):
            total.add_(1)
            return self.body(x)

    model, x, total = Counting(), torch.randn(2, 4), torch.zeros(())
    compiled = torch.compile(
        model, backend=wrap(lambda gm, examples: trace(gm, examples, check_trace=False))
    )
    compiled(x, total)
    total.zero_()
    for _ in range(5):
        update(model)
        compiled(x, total)
    assert total.item() == 5


def serve_while_reloading():
    model = Net(nn.Embedding(200_000, 64), nn.Linear(64, 4)).requires_grad_(False)
    compiled, rows = torch.compile(model, backend=wrap(tracing)), torch.tensor([1, 2, 3])
    for _ in range(3):
        compiled(rows)
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            compiled(rows)

    server = WORKER.submit(serve)
    for version in range(12):
        time.sleep(0.4)
        model.body[0].weight.data = torch.full((200_000, 64), float(version))
    stop.set()
    server.result()
    print("served")


@pytest.mark.slow
def test_new_data_from_another_thread_is_no_segmentation_fault():
    assert python(__file__, path=[ROOT / "tests"]) == "served\n"


# What a backend does on purpose, and memory that changes in unusual ways.


@torch.no_grad()
def test_a_backend_that_scales_a_weight_in_place_is_not_made_to_do_it_twice():
    def backend(gm, examples):
        for layer in gm.children():
            layer.weight.mul_(2)
        code = copying(gm, examples)
        return lambda *args: [result / 2 for result in code(*args)]

    model, x = Net(nn.Linear(4, 4, bias=False)), torch.randn(2, 4)
    expected, compiled = model(x), torch.compile(model, backend=wrap(backend))
    for _ in range(3):
        assert_close(compiled(x), expected)


@pytest.mark.slow
@torch.no_grad()
def test_each_short_lived_model_reaches_the_backend():
    counter, x = Counter(copying), torch.randn(2, 4)
    for _ in range(24):
        model = Net()
        assert_close(torch.compile(model, backend=wrap(counter))(x), model(x))
    assert counter.calls == 24


ROWS = torch.arange(4096)


def table(weight=None):
    return Net(nn.Embedding.from_pretrained(torch.randn(4096, 128) if weight is None else weight))


@pytest.mark.parametrize("row", [0, 2000, 4095])
def test_a_write_through_an_earlier_numpy_view(row):
    """The first and the last page are shared with other memory."""
    model = table()
    view = model.body[0].weight.numpy()
    assert_follows_an_update(model, copying, lambda _: view[row].fill(1), ROWS)


def test_another_process_writes_into_shared_memory():
    def in_a_child(model):
        if (child := os.fork()) == 0:
            model.body[0].weight.numpy()[2000] = 1
            os._exit(0)
        os.waitpid(child, 0)

    # `is_shared()` knows only of memory that torch itself has shared.
    weight = torch.frombuffer(mmap.mmap(-1, 4096 * 128 * 4), dtype=torch.float32).view(4096, 128)
    assert_follows_an_update(table(weight.normal_()), copying, in_a_child, ROWS)


def test_the_file_under_a_private_mapping_is_overwritten(tmp_path, monkeypatch):
    path = tmp_path / "weights"
    torch.randn(4096, 128).numpy().tofile(path)

    def overwrite(model):
        with open(path, "r+b") as file:
            file.seek(2**20)
            file.write(bytes(512))

    weight = torch.from_numpy(np.memmap(path, np.float32, "c", shape=(4096, 128)))
    monkeypatch.setattr(written_pages, "_SECONDS_UNTIL_A_FILE_IS_OLD", 0.02)
    time.sleep(0.05)
    assert_follows_an_update(table(weight), copying, overwrite, ROWS)


@torch.no_grad()
def test_two_models_whose_weights_overlap():
    memory = torch.randn(6144, 128)
    models = table(memory[:4096]), table(memory[2048:])
    calls = [torch.compile(model, backend=wrap(copying)) for model in models]
    for _ in range(3):
        for call, model in zip(calls * 2, models * 2, strict=True):
            assert_close(call(ROWS), model(ROWS))
        memory.numpy()[3000] += 1


def marks_in(backend, *models):
    """Return the mark in the graph of each model, or None where it has none."""
    marks = []

    def noting(gm, examples):
        marks.append(next(iter(re.findall(r"_[0-9a-f]{16}\b", gm.code)), None))
        return backend(gm, examples)

    torch.compiler.reset()
    for model in models:
        check(model, wrap(noting), torch.ones(4))
    return marks


def test_only_the_graphs_of_further_models_are_marked_and_by_their_values():
    first, second = Net(), Net()
    marks = marks_in(copying, first, second, copy.deepcopy(second))
    assert marks[0] is None and len(set(marks)) == 3
    assert marks_in(copying, copy.deepcopy(first), copy.deepcopy(second)) == marks[:2]


def test_graphs_for_aot_autograd_have_no_mark_unless_a_cache_skips_it():
    lower, cache = torch._dynamo.lookup_backend("aot_eager"), {}

    def caching(gm, examples):
        if gm.code not in cache:
            cache[gm.code] = lower(gm, examples)
        return cache[gm.code]

    assert marks_in(lower, Net(), Net()) == [None, None]
    assert marks_in(caching, Net(), Net())[-1]


if __name__ == "__main__":
    serve_while_reloading()
