"""A backend cannot tell a call for a further model from Dynamo's first."""

import contextlib
import functools
import random
import re
import sys
import threading

import pytest
import torch
import torch.utils.checkpoint
from support import TORCH, Chain, Counter, check, either_backend, needs, since
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, LocalSource
from torch._guards import CompileContext, TracingContext
from torch.testing._internal.two_tensor import TwoTensor

from compat.backend import inputs, wrap
from compat.errors import CompatWarning

close = torch.testing.assert_close
pytestmark = since(5)


class Gain(nn.Module):
    """A model with one weight, so that each instance is a further model."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(()) + 1)

    def forward(self, x):
        return x * self.gain


class Mean(Gain):
    def forward(self, x):
        return x.sum() * self.gain / x.size(0)


def with_hints(example_inputs):
    """Return the examples with integers for their symbols. It adds no guard."""
    return [x.node.hint if isinstance(x, torch.SymInt) else x for x in example_inputs]


def summary(value):
    """Return a value if it is plain, and otherwise as much of it as two compilations share."""
    if isinstance(value, (bool, int, float, str, type(None), torch.dtype, torch.device)):
        return value
    return type(value).__name__, bool(value) if isinstance(value, (list, dict, set)) else None


def surroundings(gm, example_inputs):
    """Return all that a backend can ask about where it runs, without naming torch's fields."""
    context = TracingContext.get()
    shape_env = context.fake_mode.shape_env
    # Caches, counters, and the trace's own guards and inlined functions are no settings.
    volatile = ("cache", "counter", "previously", "_id", "val_to_var", "guards", "axioms", "fresh")
    volatile += ("stacks",)
    found = {
        f"{type(holder).__name__}.{name}": summary(value)
        for holder in (context, CompileContext.get(), context.fake_mode, shape_env, gm)
        for name, value in vars(holder).items()
        if not any(word in name for word in volatile)
    }
    # The functions of torch's that answer a question without an argument.
    for module in (torch, torch.compiler, torch._C):
        for name in dir(module):
            if name.startswith(
                ("is_", "_is_", "are_", "get_default", "_len_torch", "get_autocast")
            ):
                with contextlib.suppress(Exception):
                    found[f"{module.__name__}.{name}"] = summary(getattr(module, name)())
    for config in (torch._dynamo.config, torch._functorch.config):
        found[config.__name__] = {k: summary(v) for k, v in config.shallow_copy_dict().items()}
    placeholders = [node for node in gm.graph.nodes if node.op == "placeholder"]
    return found | {
        "settings": shape_env.settings,
        "traced code": list(getattr(context, "traced_code", ())),
        "callback": torch._C._dynamo.eval_frame.set_eval_frame(None),
        "thread": threading.get_ident(),
        "code": re.sub(r"_[0-9a-f]{16}\b", "", gm.code),  # Without the mark of its weights.
        "meta": [sorted(gm.meta), *(sorted(node.meta) for node in gm.graph.nodes)],
        "values": [
            str(getattr(node.meta.get("example_value"), "shape", "")) for node in gm.graph.nodes
        ],
        "sources": [(n._dynamo_source, n.meta["grapharg"].source) for n in placeholders],
        "inputs": inputs(gm),
        "examples": [
            (type(x), str(x) if isinstance(x, torch.SymInt) else "") for x in example_inputs
        ],
        "contexts": [x in context.tensor_to_context for x in example_inputs if torch.is_tensor(x)],
        "random": (random.getstate(), torch.get_rng_state().tolist()),
    }


CONTEXTS = {
    "none": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device": lambda: torch.device("cpu"),
}


@pytest.mark.parametrize("options", [{}, {"dynamic": True, "fullgraph": True}], ids=str)
@pytest.mark.parametrize("context", CONTEXTS)
def test_the_surroundings_are_the_same(context, options):
    def backend(gm, example_inputs):
        snapshots.append(surroundings(gm, example_inputs))
        torch.rand(3), random.random()
        return gm.forward

    snapshots, models, x = [], [Chain(nn.Linear(4, 4), Mean()) for _ in range(2)], torch.ones(3, 4)
    with CONTEXTS[context]():
        for model in models:
            check(model, wrap(backend), x, **options)
    first, second = snapshots
    assert len(first) > 80
    assert first == second


def test_the_examples_are_the_calls_own_tensors():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag = nn.EmbeddingBag(30, 2)

        def forward(self, words, offsets):
            return self.bag(words, offsets)

    def backend(gm, example_inputs):
        gm(*with_hints(example_inputs))
        given.append([x for x in example_inputs if torch.is_tensor(x)])
        return gm.forward

    given = []
    for length in (2, 5):
        args = torch.arange(length * 4), torch.arange(4 - (length == 2)) * length
        check(Bag(), wrap(backend), *args, dynamic=True)
        assert list(map(id, given.pop())) == list(map(id, args))


@since(6)
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_alias_each_other(dynamic):
    class Edit(Gain):
        def forward(self, x, view):
            x.add_(1)
            return view * self.gain

    for size in (4, 4 + 2 * dynamic):
        model, x = Edit(), torch.zeros(size)
        compiled = torch.compile(model, backend=wrap("aot_eager"), dynamic=dynamic)
        for count in (1, 2):
            close(compiled(x, x.view(size)), torch.full((size,), count) * model.gain)


def make_sizes_constant(gm):
    for node in gm.graph.nodes:
        size = node.meta.get("example_value")
        for user in list(node.users) if isinstance(size, torch.SymInt) else ():
            user.args = tuple(int(size) if arg is node else arg for arg in user.args)
    gm.recompile()


def test_a_guard_on_a_size_holds():
    def backend(gm, example_inputs):
        graphs.append(gm)
        if len(graphs) > 1:
            make_sizes_constant(gm)
        return gm.forward

    graphs, first, second = [], Mean(), Mean()
    for model, size in [(first, 3), *[(second, 3), (second, 5), (first, 5)] * 3]:
        check(model, wrap(backend), torch.ones(size), dynamic=True)
    assert len(graphs) == 3


def test_a_guard_on_a_range_of_sizes_holds():
    def backend(gm, example_inputs):
        offset = int(bool(example_inputs[0] > 4)) if compiled_before else 0
        compiled_before.append(True)
        return lambda *args: [gm(*args)[0] + offset]

    compiled_before, second = [], Gain()
    check(Gain(), wrap(backend), torch.ones(3), dynamic=True)
    compiled = torch.compile(second, backend=wrap(backend), dynamic=True)
    for size in (3, 6, 4, 9, 3, 6):
        close(compiled(torch.ones(size)), second(torch.ones(size)) + (size > 4))
    assert len(compiled_before) == 3


def test_a_guard_on_a_variable_of_the_frame_holds():
    def backend(gm, example_inputs):
        if factors:
            source = AttrSource(LocalSource("self"), "factor")
            install_guard(source.make_guard(GuardBuilder.CONSTANT_MATCH))
        factors.append(factor := second.factor if factors else 1)
        return lambda *args: [gm(*args)[0] * factor]

    factors, second, x = [], Gain(), torch.ones(3)
    check(Gain(), wrap(backend), x)
    for second.factor in (2, 2, 3, 2):
        close(torch.compile(second, backend=wrap(backend))(x), second(x) * second.factor)
    assert factors == [1, 2, 3]


def test_a_backend_that_fixes_every_size_warns_at_dynamos_limit():
    def backend(gm, example_inputs):
        if graphs:
            make_sizes_constant(gm)
        graphs.append(gm)
        return gm.forward

    graphs, second = [], Mean()
    check(Mean(), wrap(backend), torch.ones(3), dynamic=True)
    with pytest.warns(CompatWarning, match="recompile limit"):
        for size in range(2, 12):
            check(second, wrap(backend), torch.ones(size), dynamic=True)
    assert len(graphs) == 9


@either_backend
def test_sizes_that_happen_to_be_equal_do_not_compile_again(name):
    counter, second = Counter(name), Chain(nn.Linear(4, 4))
    check(Chain(nn.Linear(4, 4)), wrap(counter), torch.ones(2, 3, 4), dynamic=True)
    for shape in ((4, 4, 4), (5, 6, 4), (3, 2, 4)):
        check(second, wrap(counter), torch.randn(shape), dynamic=True)
    assert (counter.compiles, counter.calls) == (2, 4)


@pytest.mark.parametrize("name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_views_with_other_bases_and_strides(name):
    second = Gain()
    check(Gain(), wrap(name), torch.randn(9, 12)[:3, :5], dynamic=True)
    for x in (torch.randn(4, 6), torch.randn(2, 7, 11)[0, :4, :6], torch.randn(5, 9)[:, :3]):
        check(second, wrap(name), x, dynamic=True)


@either_backend
def test_an_integer_that_is_an_input(name):
    class Repeat(Gain):
        def forward(self, x, count):
            return x.repeat(count) * self.gain + count

    counter, second = Counter(name), Repeat()
    check(Repeat(), wrap(counter), torch.ones(3), 4, dynamic=True)
    for count in (5, 7):
        check(second, wrap(counter), torch.ones(2), count, dynamic=True)
    assert (counter.compiles, counter.calls) == (2, 3)


@since(8)
@pytest.mark.parametrize(
    "name", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_float_that_is_an_input(name):
    class Scaled(Gain):
        def forward(self, x, scale):
            return x * scale * self.gain

    counter = Counter(name)
    for model in (Scaled(), Scaled()):
        for scale in (1.5, 2.5, 3.5):
            check(model, wrap(counter, floats="inputs"), torch.ones(3), scale, dynamic=True)
    assert (counter.compiles, counter.calls) == (2, 6)


@either_backend
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_wrapper_subclass(name, dynamic):
    counter = Counter(name)
    for size in (3, 3 + 2 * dynamic):
        model, x = Gain(), TwoTensor(torch.randn(size), torch.randn(size))
        result = torch.compile(model, backend=wrap(counter), dynamic=dynamic)(x)
        close((result.a, result.b), (model(x.a), model(x.b)))
    assert counter.calls == 2


@either_backend
@pytest.mark.filterwarnings("ignore:.*was an input on torch 2.3:compat.errors.CompatWarning")
def test_a_jagged_tensor(name):
    counter = Counter(name)
    for lengths in ((2, 3), (4, 5)):
        model = Chain(nn.Linear(4, 4))
        x = torch.nested.nested_tensor([torch.randn(n, 4) for n in lengths], layout=torch.jagged)
        with torch.no_grad():
            close(torch.compile(model, backend=wrap(counter))(x).values(), model(x).values())
    assert counter.calls == 2


@since(6)
@either_backend
def test_an_unbacked_input(name):
    counter = Counter(name)
    for size in (6, 9):
        torch._dynamo.decorators.mark_unbacked(x := torch.randn(size, 4), 0)
        check(Gain(), wrap(counter), x, fullgraph=True)
    assert (counter.compiles, counter.calls) == (2, 2)


def test_a_subgraph_that_the_backend_edits_is_edited_once():
    class Saving(Gain):
        def forward(self, x):
            y = torch.utils.checkpoint.checkpoint(lambda a: a * 2, x, use_reentrant=False)
            return y * self.gain

    def tripling(gm, example_inputs):
        (body,) = gm.children()
        (product,) = (node for node in body.graph.nodes if node.op == "call_function")
        product.update_arg(1, product.args[1] * 3)
        body.recompile()
        return gm.forward

    for model in (Saving(), Saving()):
        close(torch.compile(model, backend=wrap(tripling))(torch.ones(2)), model(torch.ones(2)) * 3)


class Streaming(Gain):
    def forward(self, x, stream):
        y = x * self.gain
        stream.synchronize()
        return y + 1


@since(10)
def test_an_event_that_the_backend_adds():
    """AOTAutograd adds such events between the streams of a backward pass."""
    found = []

    def backend(gm, example_inputs):
        index = torch._dynamo.variables.streams.new_event(device="cpu")

        def run(*args):
            event = torch._dynamo.graph_bytecode_inputs.get_external_object_by_index(index)
            found.append(type(event))
            return gm(*args)

        return run

    stream = torch.Stream(device="cpu")
    for _ in range(3):
        check(Streaming(), wrap(backend), torch.ones(4), stream, fullgraph=True)
    assert found == [torch.Event] * 3


@since(10)
def test_a_stream():
    def backend(gm, example_inputs):
        gm(*example_inputs)
        return gm.forward

    stream = torch.Stream(device="cpu")
    for _ in range(2):
        check(Streaming(), wrap(backend), torch.ones(4), stream, fullgraph=True)


def test_selective_checkpointing_around_the_call():
    checkpoint, saved = torch.utils.checkpoint, [torch.ops.aten.addmm.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    first, second = (Chain(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
    check(first, wrap("aot_eager"), x := torch.randn(3, 4, requires_grad=True))
    compiled = torch.compile(second, backend=wrap("aot_eager"))
    y = checkpoint.checkpoint(compiled, x, use_reentrant=False, context_fn=contexts)
    close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(second(x).sum(), x))


@needs(torch.compiler, "set_stance")
@pytest.mark.parametrize("stance", ["eager_on_recompile", "fail_on_recompile"])
def test_a_stance_keeps_it_from_compiling_while_it_lasts(stance):
    counter, second, x = Counter(), Gain(), torch.ones(4)
    check(Gain(), wrap(counter), x)
    fails = pytest.raises(RuntimeError, match=stance)
    with torch.compiler.set_stance(stance), fails if "fail" in stance else contextlib.nullcontext():
        check(second, wrap(counter), x)
    assert (counter.compiles, counter.calls) == (1, 1)
    check(second, wrap(counter), x)
    assert (counter.compiles, counter.calls) == (2, 2)


@needs(torch.compiler, "set_stance")
def test_a_stance_that_forces_the_backend():
    counter = Counter()
    with torch.compiler.set_stance("default", force_backend=wrap(counter)):
        for _ in range(2):
            check(Gain(), "eager", torch.ones(4))
    assert (counter.compiles, counter.calls) == (2, 2)


@since(10)  # torch 2.8 crashes under these stances, with any backend.
@pytest.mark.parametrize("stance", ["eager_then_compile", "aot_eager_then_compile"])
def test_a_stance_that_delays_compiling(stance):
    counter, models = Counter(), [Gain() for _ in range(3)]
    with torch.compiler.set_stance(stance):
        for model in models * 3:
            check(model, wrap(counter), torch.ones(4), may_skip=True)
        compiles, calls = counter.compiles, counter.calls
        for model in models:
            check(model, wrap(counter), torch.ones(4))
    assert (counter.compiles, counter.calls) == (compiles, calls + 3)


def test_callbacks_surround_every_call_of_the_backend():
    events = []
    torch._dynamo.on_compile_start(lambda *_: events.append("start"))
    torch._dynamo.on_compile_end(lambda *_: events.append("end"))
    backend = wrap(lambda gm, example_inputs: events.append("backend") or gm)
    try:
        for _ in range(2):
            check(Gain(), backend, torch.ones(4))
    finally:
        torch._dynamo.callback_handler.clear()
    assert events == ["start", "backend", "end"] * 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_it_falls_back_where_dynamo_would(fullgraph):
    def backend(gm, example_inputs):
        graphs.append(gm)
        if len(graphs) > 1:
            raise torch._subclasses.fake_tensor.DataDependentOutputException(torch.ops.aten.item)
        return gm.forward

    graphs, second = [], Gain()
    check(Gain(), wrap(backend), torch.ones(4), fullgraph=fullgraph)
    raises, warns = pytest.raises(torch._dynamo.exc.Unsupported), pytest.warns(CompatWarning)
    with raises if fullgraph else warns:
        for _ in range(3):
            check(second, wrap(backend), torch.ones(4), fullgraph=fullgraph)
    assert len(graphs) == 2


def test_an_error_names_the_backend():
    def only_once(gm, example_inputs):
        if graphs:
            raise NotImplementedError("no room")
        graphs.append(gm)
        return gm.forward

    graphs = []
    check(Gain(), wrap(only_once), torch.ones(4))
    with pytest.raises(BackendCompilerFailed, match=r"(?s)backend='only_once' raised.*no room"):
        check(Gain(), wrap(only_once), torch.ones(4))
    suppressing = torch._dynamo.config.patch(suppress_errors=True)
    with suppressing, pytest.warns(CompatWarning, match="no room"):
        check(Gain(), wrap(only_once), torch.ones(4))


def test_code_that_another_backend_runs_in_a_thread():
    def outer(gm, example_inputs):
        code = inner(gm, example_inputs)

        def run(*args):
            thread = threading.Thread(target=lambda: results.append(code(*args)))
            thread.start()
            thread.join()
            return results.pop()

        return run

    results, inner = [], wrap(counter := Counter())
    check(first := Chain(nn.Linear(4, 4)), outer, torch.ones(4))
    with pytest.warns(CompatWarning, match="not by the compiled function"):
        for model in (Chain(nn.Linear(4, 4)), Chain(nn.Linear(4, 4)), first):
            check(model, outer, torch.ones(4))
    assert (counter.compiles, counter.calls) == (1, 2)


def test_a_wrapper_inside_a_wrapper():
    inner = wrap(counter := Counter())
    outer = wrap(lambda gm, example_inputs: inner(gm, example_inputs))
    for size in (3, 5):
        check(Chain(nn.Linear(4, 4), Mean()), outer, torch.ones(size, 4), dynamic=True)
    assert (counter.compiles, counter.calls) == (2, 2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_steady_call_runs_as_much_python_as_the_first_models(dynamic):
    def count_calls(model):
        calls = []
        compiled = torch.compile(model, backend=wrap("aot_eager"), dynamic=dynamic)
        for _ in range(3):
            compiled(x)
        sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(frame.f_code))
        try:
            compiled(x)
        finally:
            sys.setprofile(None)
        return [
            code.co_name
            for code in calls
            if "_dynamo" not in code.co_filename and code.co_name != "__eq__"
        ]

    x = torch.ones(3, 4)
    first, second = (count_calls(Chain(nn.Linear(4, 4))) for _ in range(2))
    assert first == second


@pytest.mark.skipif(not torch.cuda.is_available() or TORCH < (2, 5), reason="needs CUDA")
def test_nothing_is_compiled_while_a_cuda_graph_is_captured():
    counter, x, second = Counter(), torch.ones(4, device="cuda"), Gain().cuda()
    with torch.no_grad():
        check(Gain().cuda(), wrap(counter), x)
        compiled, graph = torch.compile(second, backend=wrap(counter)), torch.cuda.CUDAGraph()
        with pytest.warns(CompatWarning, match="being captured"), torch.cuda.graph(graph):
            result = compiled(x)
        graph.replay()
        close(result, second(x))
    assert counter.compiles == 1
