import logging

import pytest
import torch
from support import TORCH, check, reordered, since, tensors
from torch import nn

import compat
from compat._walk import state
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
    assert [row.torch_position for row in graph.rows] == [0, 1, 2]
    title, header, *rows = str(report).splitlines()
    assert title == "reordered: order derived"
    assert header.split() == ["input", "kind", "torch", "backend", "becomes"]
    assert {row.index("input L_") for row in rows} == {header.index("becomes")}


@since(8)
def test_attributes_and_constants():
    compiled = torch.compile(Net(), backend=wrap("eager"), dynamic=True)
    (graph,) = compat.explain(compiled, torch.randn(4), 1.5).graphs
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
    expected = str(compat.explain(Net(), *tensors(1), 2.0))
    with caplog.at_level(logging.DEBUG, logger="compat"):
        check(Net(), wrap(spy), *tensors(1), 2.0)
    assert [r.getMessage() for r in caplog.records if r.name == "compat"] == [expected]
