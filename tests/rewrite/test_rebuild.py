"""The new graph module, and the closure around the backend's result."""

import sys

import pytest
import torch
from support import REORDERED, check, reordered, since, tensors
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.fx._lazy_graph_module import _LazyGraphModule

from compat.backend import wrap
from compat.errors import CompatWarning


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x, y, z):
        return self.fc(reordered(z, x, y)) * self.gain


def intercept(backend):
    """A backend that calls `backend`, and the list that gets (Dynamo's graph, the result)."""
    seen = []

    def outer(gm, example_inputs):
        def snapshot():
            nodes = [(n.name, n.target, n.args, n.kwargs, dict(n.meta)) for n in gm.graph.nodes]
            return [node[:4] + tuple(map(id, node[4].values())) for node in nodes], list(
                example_inputs
            )

        nodes, examples = snapshot()
        seen.append((gm, backend(gm, example_inputs)))
        assert snapshot()[0] == nodes
        assert list(map(id, example_inputs)) == list(map(id, examples))
        return seen[-1][1]

    return outer, seen


@since(4)
def test_dynamos_graph_is_not_edited(spy):
    outer, seen = intercept(wrap(spy))
    check(Net(), outer, *tensors(3), dynamic=True)
    check(reordered, outer, *tensors(3))
    assert spy.graphs[1] is not seen[1][0]


def test_with_nothing_to_change_nothing_is_in_between():
    def compiled(x):
        callers.append(sys._getframe(1).f_code.co_filename)
        return (x.sin(),)

    given, callers = [], []
    outer, seen = intercept(wrap(lambda gm, example_inputs: (given.append(gm), compiled)[1]))
    check(lambda x: x.sin(), outer, *tensors(1))
    assert seen == [(given[0], compiled)]
    assert "compat" not in callers[0].rpartition("site-packages")[2]


@since(4)
def test_what_dynamo_attached_is_carried_over():
    def backend(gm, example_inputs):
        made.append(gm)
        for node in gm.graph.find_nodes(op="placeholder"):
            assert node._dynamo_source is node.meta["grapharg"].source
        return gm

    made = []
    outer, seen = intercept(wrap(backend))
    check(Net(), outer, *tensors(3))
    (new,), ((old, _),) = made, seen
    # This one lists the weights that the graph holds, which Dynamo's does not.
    refilled = {"dynamo_flat_name_to_original_fqn": None, "backend_id": None}
    assert new.meta | refilled == old.meta | refilled
    assert new.compile_subgraph_reason is old.compile_subgraph_reason
    assert new._source_to_user_stacks is old._source_to_user_stacks
    assert {name for name, _ in new.named_parameters()} <= set(new._param_name_to_source)
    assert not hasattr(new, "_backend_id")


@since(7)
def test_aot_autograd_keeps_its_static_inputs():
    def forward(gm, example_inputs):
        counts.append(len(torch._guards.TracingContext.get().fw_metadata.static_input_indices))
        return gm.forward

    counts, (x, y, z) = [], tensors(3)
    torch._dynamo.mark_static_address(z, guard=False)
    for decorate in (lambda b: b, wrap, lambda b: wrap(b, weights="inputs")):
        check(Net(), decorate(aot_autograd(fw_compiler=forward)), x, y, z)
    assert counts == [4, 4, 4]


@since(8)
def test_saved_tensor_hooks_reach_aot_autograd():
    def double(x):
        return x * 2

    def keep(x):
        return x * 1

    def gradient(backend):
        x, y, z = (t.clone().requires_grad_() for t in args)
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            torch.compile(reordered, backend=backend)(x, y, z).sum().backward()
        return x.grad

    args, hooks = tensors(3), [torch.fx.symbolic_trace(fn) for fn in (double, keep)]
    torch.testing.assert_close(gradient(wrap("aot_eager")), gradient("aot_eager"))


@since(8)
def test_a_graph_that_is_passed_again_to_be_specialised(spy):
    model, args = Net(), [torch.randn(6, 4), *tensors(2, 4)]
    torch._dynamo.mark_dynamic(args[0], 0, specialize_on=[lambda size: size == 8])
    compiled = check(model, wrap(spy), *args)
    args[0] = torch.randn(8, 4)
    torch.testing.assert_close(compiled(*args), model(*args))
    assert len(spy.graphs) == 2
    assert spy.targets("placeholder", 0) == spy.names
    assert spy.layers == ["Linear"]


def test_a_lazy_module_is_compiled_once():
    def backend(gm, example_inputs):
        return _LazyGraphModule(gm, gm.graph).forward

    def note(frame, event, arg):
        if event == "call" and frame.f_code.co_name in ("_lazy_forward", "recompile"):
            entered.append(frame.f_code.co_name)

    entered, args = [], tensors(3)
    compiled = check(reordered, wrap(backend), *args)
    sys.setprofile(note)
    try:
        compiled(*args)
    finally:
        sys.setprofile(None)
    assert entered == []


def test_a_backends_edit_needs_no_recompile_as_on_the_reference():
    def backend(gm, example_inputs):
        next(node for node in gm.graph.nodes if node.target is torch.sub).target = torch.add
        return gm.forward

    x, y, z = tensors(3)
    torch.testing.assert_close(
        torch.compile(reordered, backend=wrap(backend))(x, y, z), (x + y) * z
    )


@pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="this torch has no torch.jit.freeze")
@pytest.mark.parametrize("fn", [reordered, lambda x, y, z: x.sin()])
def test_a_frozen_script_module(fn):
    def backend(gm, example_inputs):
        return torch.jit.freeze(torch.jit.trace(gm, example_inputs).eval())

    check(fn, wrap(backend), *tensors(3))


def test_verify_correctness(spy):
    with torch._dynamo.config.patch(verify_correctness=True):
        check(reordered, wrap(spy), *tensors(3))
        assert spy.names == REORDERED
        check(Net(), wrap(spy), *tensors(3))
        assert (spy.names, spy.layers) == (["L_z_", "L_y_", "L_x_"], ["Linear"])


@since(5)
def test_verify_correctness_checks_the_backend_and_spares_the_model(spy):
    def wrong(gm, example_inputs):
        return lambda *args: [result + 1 for result in gm(*args)]

    model = nn.Sequential(nn.BatchNorm1d(4))
    with torch._dynamo.config.patch(verify_correctness=True):
        torch.compile(model, backend=wrap(spy))(*tensors(1))
        assert model[0].num_batches_tracked == 1
        with pytest.raises(Exception, match="incorrect results"):
            torch.compile(model, backend=wrap(wrong))(*tensors(1))


def test_graphs_that_are_not_dynamos_pass_through(spy):
    gm, args = torch.fx.symbolic_trace(reordered), tensors(3)
    torch.testing.assert_close(wrap(spy)(gm, args)(*args), reordered(*args))
    assert spy.graphs == [gm]
    with pytest.warns(CompatWarning, match="not its fw_compiler"):
        check(Net(), aot_autograd(fw_compiler=wrap(spy)), *args)
    assert spy.names[0].startswith("primals")


def test_isolate_hides_the_tracing_context():
    def backend(gm, example_inputs):
        contexts.append(torch._guards.TracingContext.try_get())
        return gm.forward

    contexts = []
    for isolate in (False, True):
        check(Net(), wrap(backend, isolate=isolate), *tensors(3))
    assert [context is None for context in contexts] == [False, True]


@pytest.mark.slow
def test_two_thousand_inputs(spy):
    def fn(xs, y):
        kept = y
        return torch.stack(xs[::-1]) * kept

    xs, y = tensors(2000, 1), torch.randn(1)
    check(fn, wrap(spy, strict=True), xs, y)
    assert spy.names == ["L_y_", *(f"L_xs_{n}_" for n in reversed(range(2000)))]
