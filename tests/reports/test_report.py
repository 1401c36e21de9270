import gc
import logging
import weakref

import pytest
import torch
from support import TORCH, Spy, check, count_alive, python, reordered, since, tensors
from torch import nn

import compat
from compat._order.walk import state
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4, bias=False), nn.Parameter(torch.randn(4))

    def forward(self, x, scale):
        return self.fc(x) * self.gain * scale


def test_the_table():
    x, y, z = tensors(3)
    report = compat.explain(reordered, x, y, z=z)
    (graph,) = report.graphs
    assert {row.path: row.backend_position for row in graph.rows} == {"z": 0, "x": 1, "y": 2}
    check(reordered, bare := Spy(), x, y, z)
    assert [f"L_{row.path}_" for row in sorted(graph.rows, key=lambda row: row[2])] == bare.names
    title, header, *rows = str(graph).splitlines()
    assert title == "reordered: order derived"
    assert header.split() == ["input", "kind", "torch", "backend", "becomes"]
    assert {row.index("input L_") for row in rows} == {header.index("becomes")}


@since(8)
def test_attributes_and_constants():
    compiled = torch.compile(Net(), backend=wrap("eager"), dynamic=True)
    with compat.watch() as report:
        for scale in (0.5, 1.5):
            compiled(torch.randn(4), scale)
    graph = report.graphs[-1]
    becomes = {row.path: row.becomes for row in graph.rows if row.backend_position is None}
    assert (
        becomes.items()
        >= {
            "self.fc.weight": "attribute of layer L__self___fc",
            "self.gain": "attribute L__self___gain",
            "scale": "constant 1.5",
        }.items()
    )
    assert str(graph).endswith("layers: L__self___fc (Linear)")


def test_one_table_for_each_graph_at_every_call():
    def fn(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    for _ in range(10):
        names = [
            graph.function.rpartition(".")[2] for graph in compat.explain(fn, *tensors(1)).graphs
        ]
        assert names == ["fn", "fn (resumed)"]


@pytest.mark.skipif(TORCH == (2, 3), reason="2.3 needs no walk")
def test_a_fallback_is_shown(monkeypatch):
    monkeypatch.setattr(state, "MAX_STEPS", 0)
    with pytest.warns(CompatWarning):
        assert "order fallback" in str(compat.explain(reordered, *tensors(3)))


def test_nothing_to_explain():
    assert "No graph reached" in str(compat.explain(lambda: 3))
    with pytest.raises(CompatError, match="Pass a function or module"):
        compat.explain("model")


def test_the_logger_gives_the_same(caplog, spy):
    expected = str(*compat.explain(Net(), *tensors(1), 2.0).graphs)
    with caplog.at_level(logging.DEBUG, logger="compat"):
        check(Net(), wrap(spy), *tensors(1), 2.0)
    assert [r.getMessage() for r in caplog.records if r.name == "compat"] == [expected]


def test_watch_sees_the_graphs_of_a_loop_with_the_users_own_options(spy):
    compiled = torch.compile(Net(), backend=wrap(spy, order="signature"))
    compiled(torch.randn(2, 4), 2)
    with compat.watch() as report:
        for batch in (2, 3, 4):
            compiled(torch.randn(batch, 4), 2)
    assert isinstance(report, compat.Report)
    assert [(graph.function, graph.order) for graph in report.graphs] == [
        ("Net.forward", "signature")
    ] * 2
    assert report.graphs[0].weights == ("L__self___gain", "L__self___fc.weight")
    compiled(torch.randn(2, 3, 4), 2)
    assert (len(report.graphs), len(spy.graphs)) == (2, 4)


def test_watch_is_filled_when_the_backend_raises():
    def refusing(gm, example_inputs):
        raise NotImplementedError("unsupported op")

    with pytest.raises(Exception, match="unsupported op"), compat.watch() as report:
        check(reordered, wrap(refusing), *tensors(3))
    assert [graph.function for graph in report.graphs] == ["reordered"]


@since(5)
def test_translations_and_new_operators_are_shown():
    def fn(x, y):
        return x.data + 1, y.data.mul_(2)

    report = compat.explain(fn, *tensors(2))
    (graph,) = report.graphs
    assert graph.translated == (("torch._C._autograd._get_data_attr to .detach", 1),)
    line = fn.__code__.co_firstlineno + 1
    assert f"not on 2.3: torch._C._autograd._get_data_attr (test_report.py line {line})" in str(
        report
    )


@pytest.mark.slow
def test_a_function_compiled_before_the_block_leaves_no_dead_backend_in_the_cache(tmp_path):
    program = """
import gc, torch, compat
from compat.backend import wrap

def fn(x):
    return x.sin()

compiled = torch.compile(fn, backend=wrap("eager"))
for _ in range(2):
    compat.explain(compiled, torch.ones(2))
del compiled
gc.collect()
print(torch.compile(fn, backend=wrap("eager"))(torch.zeros(2)))
"""
    (path := tmp_path / "program.py").write_text(program)
    # This allocator overwrites what is freed, so that reading it is likely to crash.
    assert "tensor([0., 0.])" in python(path, PYTHONMALLOC="debug")


def test_a_block_frees_the_backends_that_are_out_of_use():
    def backend(gm, example_inputs):
        return gm.forward

    reference = weakref.ref(backend)
    torch.compile(reordered, backend=backend)
    del backend
    gc.collect()
    with compat.watch():
        assert count_alive([reference]) == 0


@since(5)
def test_compilations_and_calls_are_counted():
    backend, nets = wrap("aot_eager", accept="no-backend"), [Net(), Net()]
    with compat.watch() as report:
        for net in nets * 3:
            check(net, backend, *tensors(1), 2.0)
        with nets[0].fc.register_forward_hook(lambda *_: None):
            check(nets[0], backend, *tensors(1), 2.0)
    check(nets[0], backend, *tensors(1), 2.0)
    for counted in (report, *report.graphs):
        assert (counted.compilations, counted.calls_on_backend) == (2, 6)
        assert counted.calls_without_backend == {"hook": 1}
    total = "total: 2 compilations, 6 calls on the backend, 1 without it (hook 1)"
    assert str(report).splitlines().count(total) == 1


@since(4)
@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
def test_a_graph_that_never_reaches_the_backend_is_counted(spy, monkeypatch):
    monkeypatch.setattr(state, "MAX_STEPS", 1)
    with compat.watch() as report:
        for _ in range(2):
            check(reordered, wrap(spy), *tensors(3))
    assert (report.compilations, report.calls_on_backend) == (0, 0)
    assert report.calls_without_backend == {"uncertain-order": 2}
