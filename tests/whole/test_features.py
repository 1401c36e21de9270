"""What works with the bare backend works with the wrapped one."""

import contextlib
import copy
import threading
import warnings

import pytest
import torch
from support import REORDERED, TORCH, Counter, Spy, check, reordered, since, tensors
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from compat.backend import wrap
from compat.errors import CompatWarning

backends = pytest.mark.parametrize("name", ["eager", "aot_eager"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Softmax(0)
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x, y):
        kept = y
        return self.act(self.norm(self.fc(x))) * self.gain - kept


def check_gradients(model, backend, *args, **options):
    reference = copy.deepcopy(model)
    results = [run(*args) for run in (torch.compile(model, backend=backend, **options), reference)]
    torch.testing.assert_close(*results)
    for result in results:
        result.float().square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, reference)))
    assert any(p.grad is not None for p in model.parameters())


@pytest.mark.slow
def test_inductor_with_a_mode():
    check_gradients(Net(), wrap("inductor"), *tensors(2), mode="max-autotune-no-cudagraphs")
    with pytest.raises(Exception, match="Unrecognized mode"):
        check(reordered, wrap("inductor"), *tensors(3), mode="no such mode")


@pytest.mark.slow
@pytest.mark.parametrize("freezing", [False, True])
def test_inductors_caches_tell_models_apart(freezing):
    first, second, other = Net().eval(), Net().eval(), Net().eval()
    other.act = nn.Softmax(1)
    with torch.no_grad(), torch._inductor.config.patch(freezing=freezing):
        for model in (first, second, other, first):
            check(model, wrap("inductor"), *tensors(2))


@pytest.mark.slow
def test_inductor_with_a_changing_float():
    for s in (1.5, 2.5, 3.5):
        check(lambda x, s: x * s, wrap("inductor"), *tensors(1), s)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_aot_autograd_backend(spy, dynamic):
    check_gradients(Net(), wrap(aot_autograd(fw_compiler=spy)), *tensors(2, 6, 4), dynamic=dynamic)
    assert spy.calls == 2


@since(4)
@pytest.mark.parametrize("is_accepted", [False, True])
def test_compiled_autograd_is_passed_through(spy, is_accepted):
    model, args = Net(), tensors(2)
    expected = torch.autograd.grad(model(*args).sum(), model.gain)[0]
    loss, module = model(*args).sum(), torch._dynamo.compiled_autograd
    enable = getattr(module, "_enable", None) or module.enable
    warns = pytest.warns(CompatWarning, match="compiled autograd")
    backend = wrap(spy, accept=["compiled-autograd"] * is_accepted)
    with contextlib.nullcontext() if is_accepted else warns, enable(torch.compile(backend=backend)):
        loss.backward()
    torch.testing.assert_close(model.gain.grad, expected)
    assert spy.calls == is_accepted


@backends
def test_cond(name):
    class Branching(Net):
        def forward(self, x, y):
            chosen = torch.cond(y.sum() > 0, lambda a: self.fc(a), lambda a: a * self.gain, (x,))
            return self.act(chosen)

    model = Branching()
    with torch.no_grad():
        for sign in (1, -1):
            check(model, wrap(name), *tensors(1), torch.full((4,), sign), fullgraph=True)


@backends
@pytest.mark.parametrize("dynamic", [False, True])
def test_activation_checkpointing(name, dynamic):
    class Saving(Net):
        scale = 0.5

        def forward(self, x, y):
            inner = checkpoint(lambda a: self.fc(a) * self.scale - y, x, use_reentrant=False)
            return self.norm(self.fc(inner))

    check_gradients(Saving(), wrap(name), *tensors(2, 6, 4), fullgraph=True, dynamic=dynamic)


@backends
def test_autograd_function(name):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return b * a

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return 2 * grad * b, (3 * grad * a).sum(0)

    class Custom(Net):
        def forward(self, x, y):
            return self.act(Product.apply(self.fc(y), self.gain)) - x

    check_gradients(Custom(), wrap(name), *tensors(2), fullgraph=True)


@backends
def test_autocast_around_the_call(name):
    model = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(), nn.Conv1d(4, 4, 1))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert check(model, wrap(name), x := torch.randn(2, 4, 3))(x).dtype is torch.bfloat16


@backends
def test_inference_mode(name):
    with torch.inference_mode():
        check(Net().eval(), wrap(name), *tensors(2))


@backends
def test_wrapper_subclasses(name):
    args = [TwoTensor(*tensors(2)) for _ in range(3)]
    result, expected = torch.compile(reordered, backend=wrap(name))(*args), reordered(*args)
    torch.testing.assert_close((result.a, result.b), (expected.a, expected.b))
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    result, expected = torch.compile(model, backend=wrap(name))(args[0]), model(args[0])
    torch.testing.assert_close((result.a, result.b), (expected.a, expected.b))


@since(8)
@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
def test_torch_function_subclasses_and_modes(spy):
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result * 2 if func is nn.functional.linear else result

    class DoublingMode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is nn.functional.linear else result

    model, (x,) = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), tensors(1)

    def outcome(backend, x):
        return torch.compile(model, backend=backend)(x).as_subclass(torch.Tensor)

    torch.testing.assert_close(*(outcome(b, x.as_subclass(Doubling)) for b in (wrap(spy), Spy())))
    with DoublingMode():
        results = [outcome(backend, x) for backend in (wrap(spy), Spy())]
    torch.testing.assert_close(*results)


@backends
@pytest.mark.parametrize("alias", [lambda x: x.clone(), lambda x: x, lambda x: x.view(4, 4)])
def test_mutated_and_aliased_inputs(name, alias):
    def fn(x, y, z):
        kept = z
        y.mul_(2)
        return torch.sub(x, y) * kept

    x, z = tensors(2)
    mine, theirs = x.clone(), x.clone()
    compiled = torch.compile(fn, backend=wrap(name))
    torch.testing.assert_close(compiled(mine, alias(mine), z), fn(theirs, alias(theirs), z))
    torch.testing.assert_close(mine, theirs)


@backends
@since(4)
def test_unbacked_sizes(name):
    class Selecting(Net):
        def forward(self, x, mask):
            kept = mask
            return self.fc(x.sin()[kept]).relu() * self.gain

    model = Selecting()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), torch.no_grad():
        for count in (2, 3):
            check(model, wrap(name), *tensors(1), torch.arange(4) < count, fullgraph=True)


@since(6)
def test_an_unbacked_input(spy):
    model, x = Net().eval(), torch.randn(6, 4)
    torch._dynamo.decorators.mark_unbacked(x, 0)
    check(nn.Sequential(model.fc, nn.ReLU()), wrap(spy), x, fullgraph=True)
    assert (len(spy.names), spy.layers) == (2, ["Linear", "ReLU"])


def test_an_optimizer_step(spy):
    model = Net()
    reference = copy.deepcopy(model)
    args = tensors(2)
    for net in (model, reference):
        net(*args).sum().backward()
    torch.optim.Adam(reference.parameters()).step()
    optimizer = torch.optim.Adam(model.parameters())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CompatWarning)
        torch.compile(lambda: optimizer.step(), backend=wrap(spy))()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert spy.calls


def test_explain_and_export_see_through_a_compiled_function(spy):
    compiled, args = torch.compile(reordered, backend=wrap(spy)), tensors(3)
    assert torch._dynamo.explain(compiled)(*args).graph_count == 1
    exported = torch._dynamo.export(compiled)(*args).graph_module
    torch.testing.assert_close(exported(*args), reordered(*args))
    torch.testing.assert_close(compiled(*args), reordered(*args))
    assert spy.names == REORDERED


@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
def test_an_exported_graph_keeps_its_signature(spy):
    model, args = Net().eval(), tensors(2)
    exported = torch._dynamo.export(model)(*args).graph_module
    torch.testing.assert_close(wrap(spy)(exported, args)(*args), model(*args))


@pytest.mark.skipif(TORCH < (2, 5), reason="compiling in several threads fails in torch itself")
def test_threads():
    """Each model is compiled once. Without a first trace, Dynamo would make one for each thread."""
    models, args, results = [Net().eval() for _ in range(4)], tensors(2), {}
    barrier, counter = threading.Barrier(2 * len(models)), Counter()
    check(models[0], wrap(counter), *args)

    def call_often(model):
        barrier.wait()
        compiled = torch.compile(model, backend=wrap(counter))
        results[model] = [compiled(*args) for _ in range(20)][-1]

    threads = [threading.Thread(target=call_often, args=(model,)) for model in models * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for model in models:
        torch.testing.assert_close(results[model], model(*args))
    assert (counter.compiles, counter.calls) == (len(models), 1 + 20 * len(threads))
