"""A backend returns its results in 2.3's order, and the program still gets the right ones."""

import json

import conformance
import pytest
import torch
from effects import Box, Cache, Decoder, Stores, new_object, two_objects
from support import ROOT, TORCH, Counter, either_backend, since, slow, tensors
from torch.fx.experimental.proxy_tensor import make_fx

import compat
from compat import aot
from compat.backend import wrap
from compat.errors import CompatWarning
from compat.testing import record, verify

close = torch.testing.assert_close


def returned(gm):
    """The name of the method or operator that makes each output."""
    outputs = list(gm.graph.nodes)[-1].args[0]
    return [getattr(node.target, "__name__", node.target) for node in outputs]


def check_new_object(backend):
    (x,) = tensors(1)
    doubled, box = torch.compile(new_object, backend=backend)(x)
    close([doubled, box.b, box.a, box.c], [x * 2, x.sin(), x.cos(), x.exp()])


def test_a_kernel_that_returns_by_position():
    def backend(gm, example_inputs):
        return lambda x: (x * 2, x.sin(), x.cos(), x.exp())

    check_new_object(wrap(backend, strict=True))


@pytest.mark.parametrize("order", ["2.3", "signature"])
def test_objects_come_in_the_order_in_which_they_were_met(spy, order):
    torch.compile(two_objects, backend=wrap(spy, order=order))(*tensors(1), Box(), Box())
    assert returned(spy.graphs[0]) == ["add", "sin", "exp", "cos"]


def test_native_keeps_this_torchs_order(spy):
    for backend in (spy, wrap(spy, order="native")):
        check_new_object(backend)
    bare, wrapped = map(returned, spy.graphs)
    assert wrapped == bare
    assert (bare == ["mul", "sin", "cos", "exp"]) == (TORCH < (2, 5))


def test_an_order_that_is_right_costs_nothing():
    given = []

    def backend(gm, example_inputs):
        given.append(gm)
        return gm.forward

    def outer(gm, example_inputs):
        code = wrap(backend)(gm, example_inputs)
        assert given == [gm] and code == gm.forward
        return code

    torch.compile(lambda x: (x.sin(), x.cos()), backend=outer)(*tensors(1))
    assert len(given) == 1


@either_backend
@pytest.mark.parametrize("dynamic", [False, True])
def test_further_models_and_batch_sizes(name, dynamic):
    backend = Counter(name)
    for model in (Decoder(False), Decoder(False)):
        compiled = torch.compile(model, backend=wrap(backend, strict=True), dynamic=dynamic)
        for batch in (2, 2, 3):
            x, sides = torch.randn(batch, 4), []
            for run in (compiled, model):
                result, cache = run(x, Cache())
                loss = result.sum() + (cache.keys[0] * 2 + cache.values[1] * 3).sum()
                gradients = torch.autograd.grad(loss, list(model.parameters()))
                sides.append([result, cache.keys, cache.values, gradients])
            close(*sides)
    assert backend.calls == 6


@since(5)
def test_a_call_without_the_backend():
    def backend(gm, example_inputs):
        return make_fx(gm)(*example_inputs)  # Its code calls no layer.

    model, (x,) = Decoder(True), tensors(1)
    compiled = torch.compile(model, backend=wrap(backend))
    compiled(x)
    model.blocks[0].key.register_forward_hook(lambda layer, args, result: result + 1)
    with pytest.warns(CompatWarning, match="no-backend"):
        close(*((result, vars(cache)) for result, cache in (compiled(x), model(x))))


def test_the_gradients_of_a_backward_graph_follow():
    gradients = []

    def bw_compiler(gm, example_inputs):
        def run(*args):
            gradients.extend(float(arg[0, 0]) for arg in args[-4:])
            return gm(*args)

        return aot.make_boxed_func(run)

    backend = aot.aot_autograd(
        fw_compiler=lambda gm, _: aot.make_boxed_func(gm), bw_compiler=bw_compiler
    )
    doubled, box = torch.compile(new_object, backend=wrap(backend))(tensors(1)[0].requires_grad_())
    (doubled + 2 * box.b + 3 * box.a + 4 * box.c).sum().backward()
    assert gradients == [1, 2, 3, 4]


@since(5)
def test_an_output_that_the_reference_lacked_comes_last(spy):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x, box):
            self.count += 1
            box.a, box.b = x.sin(), x.cos()
            return x.exp()

    torch.compile(Counting(), backend=wrap(spy))(*tensors(1), Box())
    assert returned(spy.graphs[0]) == ["exp", "sin", "cos", "iadd"]


@since(4)
def test_doubt_warns_and_keeps_the_graph_from_the_backend(monkeypatch, spy):
    monkeypatch.setattr("compat._order.walk.state.MAX_STEPS", 3)
    with pytest.warns(
        CompatWarning, match=r"order of outputs is not certain.*\[uncertain-outputs]"
    ):
        torch.compile(two_objects, backend=wrap(spy))(*tensors(1), Box(), Box())
    assert not spy.graphs


@since(4)
@pytest.mark.parametrize("suite", slow("effects", "stores-0-40"))
def test_dynamos_own_state_gives_the_same_order_as_the_walk(monkeypatch, suite):
    def outputs_of_each_program():
        runs = [conformance.observe(make, wrap)[1] for make in conformance.load(suite).values()]
        return [[run["outputs"] for run in program] for program in runs]

    expected = outputs_of_each_program()
    monkeypatch.setattr("compat._rewrite.plan.outputs._placed", lambda walked_outputs, nodes: [])
    assert outputs_of_each_program() == expected


def test_a_pin_replays_any_order(tmp_path, spy):
    with record(path := tmp_path / "box.json"):
        check_new_object(wrap(spy))
    document = json.loads(path.read_text())
    document["graphs"][0]["outputs"] = [".cos #1", "operator.mul #1", ".exp #1", ".sin #1"]
    path.write_text(json.dumps(document))
    with verify(path):
        check_new_object(wrap(spy, pins=path, strict=True))
    assert returned(spy.graphs[-1]) == ["cos", "mul", "exp", "sin"]


@since(4)
def test_a_pin_needs_no_walk(monkeypatch, tmp_path, spy):
    with record(path := tmp_path / "box.json"):
        check_new_object(wrap(spy))
    monkeypatch.setattr("compat._order.walk.state.MAX_STEPS", 3)
    with verify(path):
        check_new_object(wrap(spy, pins=path))


def test_a_recording_that_the_previous_release_made_on_a_newer_torch(spy):
    path = ROOT / "tests" / "stored" / "1.1.0" / "new_object-torch-2.16.json"
    with pytest.raises(AssertionError, match="output"), verify(path):
        check_new_object(wrap(spy))
    with verify(path):
        check_new_object(wrap(spy, pins=path, strict=True))


@since(5)
def test_the_report_shows_it():
    (graph,) = compat.explain(Stores(), *tensors(1)).graphs
    assert graph.translated == (("the order of outputs to the earlier one", 1),)
