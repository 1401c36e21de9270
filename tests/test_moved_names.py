"""A torch that has moved a private name costs one warning, and never a crash or a wrong number."""

import ast
import cProfile
import functools
import random
import sys
import traceback
import types
import warnings
from pathlib import Path

import pytest
import torch
from support import Chain, Spy, check, python, reordered, since, tensors
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import compat
from compat import aot
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning, RecordingError
from compat.testing import record, verify

pytestmark = since(8)
PACKAGE = Path(compat.__file__).parent
PRIVATE = ("torch._", "torch.fx.experimental", "torch.utils._", "fx._", "fx.experimental")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, gate):
        scale = gate
        return self.fc(x).tanh() * scale


def boxed(gm, example_inputs):
    return aot.make_boxed_func(gm.forward)


def train_two_models(lowers):
    """Check results and gradients. Return how many tensors each graph took, and the warnings."""
    inner, counts = aot.aot_autograd(fw_compiler=boxed), []

    def backend(gm, example_inputs):
        counts.append(sum(map(torch.is_tensor, example_inputs)))
        return inner(gm, example_inputs) if lowers else lambda *args: gm(*args)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        backend = wrap(backend)
        for net in Net(), Net():
            for rows in (2, 2, 2, 3):
                args = torch.randn(rows, 4), torch.randn(4)
                results = torch.compile(net, backend=backend)(*args), net(*args)
                torch.testing.assert_close(*results)
                gradients = [torch.autograd.grad(y.sum(), net.fc.weight) for y in results]
                torch.testing.assert_close(*gradients)
    return counts, [str(w.message) for w in caught if w.category is CompatWarning]


def private_names():
    """Return the dotted names of torch's private API that the package's source reads."""
    trees = (ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py"))
    reads = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    names = {name for name in map(ast.unparse, reads) if name.startswith(PRIVATE)}
    names = {name for name in names if name.replace(".", "").isidentifier() and "__" not in name}
    return sorted(name if name.startswith("torch") else f"torch.{name}" for name in names)


class Without:
    """compat's view of a module of torch's, from which one name is gone. It notes each request."""

    def __init__(self, real, name, gone, asked):
        vars(self).update(_real=real, _name=name, _gone=gone, _asked=asked)

    def __getattr__(self, member):
        name = f"{self._name}.{member}"
        self._asked.add(name)
        if name == self._gone:
            raise AttributeError(f"torch no longer has {member}")
        value = getattr(self._real, member)
        if isinstance(value, types.ModuleType) and name in NAMESPACES:
            return Without(value, name, self._gone, self._asked)
        return value


def remove(name, monkeypatch):
    """Hide the name from compat. Return the set that gets each name for which compat asks."""
    asked = set()
    for module in [m for key, m in sys.modules.items() if key.startswith("compat.")]:
        for variable, real in ("torch", torch), ("fx", torch.fx):
            if vars(module).get(variable) is real:
                monkeypatch.setattr(module, variable, Without(real, real.__name__, name, asked))
    return asked


NAMES = private_names()
NAMESPACES = {name[:end] for name in NAMES for end in range(len(name)) if name[end] == "."}


@functools.cache
def names_in_use(lowers):
    """Return those of the private names for which `train_two_models` asks."""
    train_two_models(lowers)  # Some are read only once in a process.
    torch._dynamo.reset()
    with pytest.MonkeyPatch.context() as monkeypatch:
        asked = remove(None, monkeypatch)
        train_two_models(lowers)
    torch._dynamo.reset()
    return sorted(asked.intersection(NAMES))


def sample(items, quick):
    """Return the items as test parameters, all but a seeded few of them slow."""
    chosen = random.Random(0).sample(items, quick)
    return [pytest.param(i, marks=[] if i in chosen else [pytest.mark.slow]) for i in items]


def check_survival(lowers):
    counts, messages = train_two_models(lowers)
    assert set(counts) <= {2}  # The backend never gets other inputs than on torch 2.3.
    assert messages or len(counts) >= 3
    # A second warning comes only if a later graph loses more, and must leave the backend.
    leaving = [message for message in messages if "might bind by position" in message]
    # `wrap` itself may have needed the same name, before there was any graph.
    from_wrap = [message for message in messages if "recognise the backend" in message]
    others = len(messages) - len(leaving) - len(from_wrap)
    assert len(leaving) <= 1 and len(from_wrap) <= 1 and others <= 1, messages
    assert all(torch.__version__.partition("+")[0][:4] in message for message in messages), messages
    return messages


@pytest.mark.parametrize("share", sample([number / 80 for number in range(80)], quick=2))
@pytest.mark.parametrize("lowers", [False, True])
def test_a_name_that_is_gone(share, lowers, monkeypatch):
    names = names_in_use(lowers)
    assert 40 < len(names) <= 80
    name = names[int(share * len(names))]
    asked = remove(name, monkeypatch)
    check_survival(lowers)
    assert name in asked


def moved(*args, **kwargs):
    raise AttributeError("a private name has moved")


def private_functions():
    """Return the plain functions and methods of `compat._dynamo`, by their qualified names."""
    modules = [module for name, module in sys.modules.items() if name.startswith("compat._dynamo.")]
    values = [value for module in modules for value in vars(module).values()]
    values += [member for cls in values if isinstance(cls, type) for member in vars(cls).values()]
    return {
        f"{f.__module__.rpartition('.')[2]}.{f.__qualname__}": f
        for f in values
        if type(f) is types.FunctionType
        and f.__code__.co_filename.startswith(str(PACKAGE / "_dynamo"))
        and not f.__closure__
    }


@functools.cache
def functions_in_use(lowers):
    """Return the names of those of the functions that `train_two_models` calls, in order."""
    names = {function.__code__: name for name, function in private_functions().items()}
    train_two_models(lowers)  # Some functions run only once in a process.
    torch._dynamo.reset()
    profile = cProfile.Profile()
    profile.runcall(train_two_models, lowers)
    torch._dynamo.reset()
    return sorted(names[entry.code] for entry in profile.getstats() if entry.code in names)


@pytest.mark.parametrize("share", sample([number / 60 for number in range(60)], quick=2))
@pytest.mark.parametrize("lowers", [False, True])
def test_a_function_that_fails(share, lowers, monkeypatch):
    names = functions_in_use(lowers)
    function = private_functions()[names[int(share * len(names))]]
    monkeypatch.setattr(function, "__code__", moved.__code__)
    assert check_survival(lowers), f"nothing said that {function.__qualname__} failed"


@pytest.mark.parametrize(
    "field", ["_expr", "expr", "hint", "member", "index", "base", "source", "params_flat"]
)
def test_a_field_that_is_gone(field, monkeypatch):
    """compat asks for another name than torch has, wherever it reads this field."""
    for function in private_functions().values():
        code = function.__code__
        if field in code.co_names:
            names = tuple(f"{name}_moved" if name == field else name for name in code.co_names)
            texts = tuple(f"{c}_moved" if c == field else c for c in code.co_consts)
            monkeypatch.setattr(function, "__code__", code.replace(co_names=names, co_consts=texts))
    assert check_survival(lowers=True)


def test_a_stub_that_dynamo_cannot_trace(monkeypatch):
    monkeypatch.setattr(private_functions()["function._operation"], "__code__", moved.__code__)
    check_survival(lowers=False)


@pytest.mark.slow
def test_importing_reads_no_private_name():
    """Every private module of torch's is emptied while compat is imported."""
    script = """
import sys, torch, torch._dynamo, torch.utils.checkpoint, wrapt
from torch.utils import hooks, weak
private = ("torch._dynamo", "torch._functorch", "torch._guards", "torch._decomp",
           "torch._subclasses",
           "torch._dispatch", "torch.fx.experimental", "torch.utils._python_dispatch")
for name, module in list(sys.modules.items()):
    if name.startswith(private):
        for key in [key for key in vars(module) if not key.startswith("__")]:
            del vars(module)[key]
import compat.aot, compat.backend, compat.testing, compat._pytest
compat.backend.wrap(compat.aot.aot_autograd(fw_compiler=print))
print("imported", flush=True)
import os; os._exit(0)
"""
    assert python("-c", script).strip() == "imported"


def test_a_fault_in_layers_leaves_the_order_restored(monkeypatch, spy):
    for module in ("_order.analyse", "_rewrite.passes.layers"):
        monkeypatch.setattr(f"compat.{module}.find_regions", moved)
    with pytest.warns(CompatWarning, match="restore the layers"):
        check(Net(), wrap(spy), *tensors(2))
    assert (spy.names, spy.layers) == (["L_gate_", "L_x_"], [])


def test_a_fault_in_the_aten_level_leaves_dynamos_graph_restored(monkeypatch):
    monkeypatch.setattr("compat._aten.translator.Translator.rewrite_nodes", moved)
    counts, (message,) = train_two_models(lowers=True)
    assert set(counts) == {2}
    assert "The compilers get this torch's" in message


@pytest.fixture
def without_frames(monkeypatch):
    monkeypatch.setattr("compat._order.analyse.current_frame", moved)


def test_the_warning_says_what_is_missing_and_what_to_do(without_frames, spy):
    with pytest.warns(CompatWarning) as caught:
        check(reordered, wrap(spy), *tensors(3))
    (message,) = (str(w.message) for w in caught if w.category is CompatWarning)
    parts = torch.__version__, "has moved", "without the backend", "upgrade", "reads_graph="
    assert [part for part in parts if part not in message] == []
    with pytest.raises(BackendCompilerFailed, match="has moved") as raised:
        check(reordered, wrap(spy, strict=True), *tensors(3))
    assert (type(raised.value.inner_exception), spy.graphs) == (CompatError, [])


@pytest.mark.parametrize("lowers", [False, True])
@pytest.mark.parametrize("is_further", [False, True])
def test_a_backends_exception_keeps_its_type_and_traceback(lowers, is_further):
    calls = []

    def failing(gm, example_inputs):
        calls.append(gm)
        if len(calls) > is_further:
            raise AttributeError("the vendor's own")
        return boxed(gm, example_inputs) if lowers else gm.forward

    backend = wrap(aot.aot_autograd(fw_compiler=failing) if lowers else failing)
    with pytest.raises(BackendCompilerFailed) as raised, torch.no_grad():
        for _ in range(2):
            check(Chain(nn.Linear(4, 4)), backend, torch.ones(4))
    error = raised.value.inner_exception
    assert (type(error), str(error), len(calls)) == (
        AttributeError,
        "the vendor's own",
        1 + is_further,
    )
    assert traceback.extract_tb(error.__traceback__)[-1].name == "failing"


@pytest.mark.parametrize("where", ["policy.Policy.decide", "hooks.noting_calls", "cache.rebuild"])
def test_a_graph_with_a_side_effect_runs_once_when_a_boundary_catches(where, monkeypatch):
    def program(net, x, count):
        count += 1
        return net(x)

    compiled, count = torch.compile(program, backend=wrap(Spy())), torch.zeros(1)
    if where != "hooks.noting_calls":
        compiled(Chain(nn.Linear(4, 4)), torch.ones(4), torch.zeros(1))
    monkeypatch.setattr(f"compat._runtime.{where}", moved)
    with pytest.warns(CompatWarning, match="without the backend"):
        result = compiled(net := Chain(nn.Linear(4, 4)), torch.ones(4), count)
    torch.testing.assert_close((result, count), (net(torch.ones(4)), torch.ones(1)))


@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
@pytest.mark.parametrize("broken", ["_order.analyse.current_frame", "_aten.reporting.announce"])
def test_nothing_reports_success_where_it_could_not_look(broken, monkeypatch, tmp_path):
    def run():
        backend = aot.aot_autograd(fw_compiler=boxed)
        check(reordered, wrap(backend, accept=["uncertain-order", "internal-fault"]), *tensors(3))

    with record(path := tmp_path / "graphs.json"):
        run()
    monkeypatch.setattr(f"compat.{broken}", moved)
    with pytest.raises(AssertionError, match="has moved"), verify(path, accept="graphs"):
        run()
    with pytest.raises(RecordingError, match="has moved"), record(path):
        run()
    with compat.watch() as report:
        run()
    assert "has moved" in str(report)


def test_watching_refuses_to_start_if_dynamo_cannot_be_reset(monkeypatch):
    monkeypatch.setattr("compat._reports.watching.reset_dynamo", moved)
    with pytest.raises(CompatError, match="reset Dynamo"), compat.watch():
        pass
