"""The walk leaves the program alone, and says so when it cannot tell the order."""

import contextlib
import dis
import inspect
import sys
import types
import warnings

import pytest
import torch
from support import REORDERED, Spy, check, reordered, since, tensors
from torch._dynamo.exc import BackendCompilerFailed

from compat._order.walk import decode, state
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning

pytestmark = since(4)


def test_no_user_code_runs():
    ran = []

    def note(what):
        if not torch.compiler.is_dynamo_compiling():
            ran.append(what)

    class Meta(type):
        def __repr__(cls):
            note("metaclass")
            return "Watched"

    class Watched(metaclass=Meta):
        def __init__(self):
            self.items = tensors(2)

        @property
        def first(self):
            note("property")
            return self.items[0]

        def __getattr__(self, name):
            if name != "second":
                raise AttributeError(name)
            note("getattr")
            return self.items[1]

        def __getitem__(self, index):
            note("getitem")
            return self.items[index]

        def __len__(self):
            note("len")
            return 2

    def helper(a, b):
        note("helper")
        return b - a

    def fn(watched, x):
        return helper(watched.second, x) * watched.first * len(watched) + watched[0]

    counts, args = [], (Watched(), *tensors(1))
    for backend in (Spy(), wrap(spy := Spy(), strict=True)):
        ran.clear()
        torch.compile(fn, backend=backend, fullgraph=True)(*args)
        counts.append(list(ran))
    assert counts[0] == counts[1]
    assert spy.names == ["L_watched_items_1_", "L_x_", "L_watched_items_0_"]


def test_an_iterator_is_not_consumed(spy):
    def fn(items, x):
        return torch.sub(x, next(items))

    items, x = tensors(3), torch.randn(4, 4)
    iterator = iter(tuple(items))
    next(iterator)
    assert torch.equal(torch.compile(fn, backend=wrap(spy))(iterator, x), x - items[1])
    assert [id(example) for example in spy.examples[0]] == [id(items[1]), id(x)]


def test_arguments_are_changed_once(spy):
    def fn(items, table, box, x):
        items.append(x)
        table["count"] += 1
        box.count += 1
        return torch.sub(x, items.pop(0))

    items, table, box = tensors(2), {"count": 0}, types.SimpleNamespace(count=0)
    torch.compile(fn, backend=wrap(spy))(items, table, box, torch.randn(4, 4))
    assert (len(items), table["count"], box.count) == (2, 1, 1)


@since(7)
@pytest.mark.parametrize("key", ["present", "absent"])
def test_exceptions_are_followed(spy, key):
    def look_up(table):
        with contextlib.nullcontext():
            return table[key]

    def fn(table, x, y, z):
        try:
            look_up(table)
            first = y
        except (IndexError, KeyError):
            first = z
        finally:
            second = x
        return torch.addcmul(x, y, z) + first + second

    check(fn, wrap(spy), {"present": 1}, *tensors(3))
    expected = ["L_y_", "L_x_", "L_z_"] if key == "present" else ["L_z_", "L_x_", "L_y_"]
    assert spy.names == expected


@since(13)
def test_patterns_are_followed(spy):
    class Box:
        __match_args__ = ("item",)

        def __init__(self, item):
            self.item = item

    def fn(x, value):
        match value:
            case {"k": [_, Box(last)]}:
                return x - last
        return x

    check(fn, wrap(spy), *tensors(1), {"k": [1, Box(torch.randn(4, 4))]}, fullgraph=True)
    assert spy.names == ["L_value_k_1_item", "L_x_"]


def test_a_signature_is_read(spy):
    def fn(x, y):
        count = len(inspect.signature(reordered).parameters)
        _ = y if count == 3 else x
        return x - y

    check(fn, wrap(spy), *tensors(2))
    assert spy.names == ["L_y_", "L_x_"]


def looping(x, y, z):
    total = 0
    for n in range(50):
        total += n
    kept = z
    return torch.sub(y, x) * kept + total


def nesting(x, y, z):
    return (lambda: (lambda: looping(x, y, z))())()


@pytest.mark.parametrize(
    ("limit", "value", "fn", "reason"),
    [
        ("MAX_STEPS", 40, looping, "more than 40 steps"),
        ("MAX_DEPTH", 2, nesting, "more than 2 deep"),
    ],
)
def test_past_the_budget_the_order_is_first_use(monkeypatch, spy, limit, value, fn, reason):
    monkeypatch.setattr(state, limit, value)
    with pytest.warns(
        CompatWarning, match=rf"{fn.__name__} .*test_search.py, line \d+.*{reason}.*pins="
    ):
        check(fn, wrap(spy), *tensors(3))
    assert not spy.graphs
    check(fn, wrap(spy, accept="uncertain-order"), *tensors(3))
    assert spy.names == ["L_y_", "L_x_", "L_z_"]


@pytest.fixture
def unknown_opcode(monkeypatch):
    """As on a Python whose `~` has a new instruction."""
    monkeypatch.delitem(decode._FIXED, "UNARY_INVERT")

    def fn(x, y, z, n):
        n = ~n
        kept = z
        return torch.sub(y, x) * kept

    return fn


def test_an_unknown_instruction_warns_once(unknown_opcode, spy):
    backend = wrap(spy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shape in ((4, 4), (3,), (2, 2, 2)):
            check(unknown_opcode, backend, *tensors(3, *shape), 1, dynamic=False)
    (warning,) = [w for w in caught if w.category is CompatWarning]
    assert "UNARY_INVERT" in str(warning.message)
    assert (warning.filename, warning.lineno) == (
        __file__,
        unknown_opcode.__code__.co_firstlineno + 1,
    )
    assert not spy.graphs


def test_strict_raises_instead(unknown_opcode, spy):
    with pytest.raises(BackendCompilerFailed, match="UNARY_INVERT") as caught:
        check(unknown_opcode, wrap(spy, strict=True), *tensors(3), 1)
    assert type(caught.value.inner_exception) is CompatError
    assert not spy.graphs


@pytest.mark.parametrize("order", ["native", "signature"])
def test_other_orders_do_not_depend_on_the_walk(unknown_opcode, spy, order):
    check(unknown_opcode, wrap(spy, order=order, strict=True), *tensors(3), 1)
    assert spy.calls == 1


def test_getting_lost_after_the_last_input_is_harmless(unknown_opcode, spy):
    def fn(x, y, z, n):
        return reordered(x, y, z) * ~n

    check(fn, wrap(spy, strict=True), *tensors(3), 1)
    assert spy.names == ["L_x_", "L_z_", "L_y_"]


def test_a_branch_that_the_graph_does_not_reveal_is_reported(spy):
    def fn(x, y):
        _ = y if torch.is_autocast_cache_enabled() else x
        return x - y

    with pytest.warns(CompatWarning, match="a branch depends on"):
        check(fn, wrap(spy), *tensors(2))


@pytest.mark.parametrize(
    "moved", ["compat._order.analyse.current_frame", "compat._order.analyse.describe_inputs"]
)
def test_moved_internals_cost_only_the_convention(monkeypatch, spy, moved):
    def missing(*args):
        raise ImportError("cannot import name 'InstructionTranslator'")

    monkeypatch.setattr(moved, missing)
    with pytest.warns(CompatWarning, match=r"reordered .*line \d+.*InstructionTranslator.*report"):
        check(reordered, wrap(spy), *tensors(3))
    assert not spy.graphs
    check(reordered, wrap(spy, accept="uncertain-order"), *tensors(3))
    assert spy.calls == 1


def test_native_order_is_left_alone(spy):
    check(reordered, bare := Spy(), *tensors(3))
    check(reordered, wrap(spy, order="native"), *tensors(3))
    assert spy.names == bare.names != REORDERED


@pytest.mark.parametrize(
    ("fn", "y"),
    [(lambda x, y: x * y.shape[0], torch.ones(5)), (lambda x, y: x * 2 if y > 3 else x, 5)],
    ids=["tensor", "integer"],
)
def test_an_input_that_is_only_measured_is_reported(spy, fn, y):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", CompatWarning)
        check(fn, wrap(spy), torch.randn(3), y, dynamic=True)
    reported = any("y was an input on torch 2.3" in str(warning.message) for warning in caught)
    assert reported != bool(spy.graphs and "L_y_" in spy.names)
    assert spy.calls == (not reported)


@pytest.mark.slow
def test_all_instructions_of_torchs_own_layers_are_known():
    def codes(code):
        yield code
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                yield from codes(constant)

    modules = [m for name, m in sys.modules.items() if name.startswith("torch.nn.")]
    holders = [*modules, *(v for m in modules for v in vars(m).values() if isinstance(v, type))]
    functions = {v for h in holders for v in vars(h).values() if isinstance(v, types.FunctionType)}
    unknown = {
        op.args[0]
        for function in functions
        if function.__name__ != "__annotate__"
        if not any(i.opname == "LOAD_BUILD_CLASS" for i in dis.get_instructions(function))
        for code in codes(function.__code__)
        for op in decode.decode(code).ops
        if op.name == "unknown"
    }
    assert len(functions) > 500
    assert unknown <= {"CLEANUP_THROW"}  # Reached only by throwing into a generator.


@pytest.mark.parametrize(
    "text",
    [lambda c: "{}".format(c), lambda c: "%s" % c, lambda c: f"{c}"],  # noqa: UP031, UP032
)
def test_formatting_an_object_does_not_run_its_repr(spy, text):
    class Config:
        def __str__(self):
            return "config"

        def __repr__(self):
            calls.append("__repr__")
            return "Config()"

    def fn(x, config):
        text(config)
        return x + 1

    counts = []
    for backend in (Spy(), wrap(spy)):
        calls = []
        torch.compile(fn, backend=backend)(torch.ones(4), Config())
        counts.append(len(calls))
    assert counts[0] == counts[1]
