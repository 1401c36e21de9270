"""Reports and recordings show the ATen graphs, or say that they do not."""

import json

import pytest
import torch
from support import ROOT, since
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import compat
from compat import aot
from compat.backend import wrap
from compat.errors import CompatWarning
from compat.testing import record, verify

STORED = ROOT / "tests" / "recordings" / "format-3.json"


def boxed(gm, example_inputs):
    return aot.make_boxed_func(gm.forward)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2, bias=False)

    def forward(self, x):
        return self.second(nn.functional.silu(self.first(x)).tanh()).softmax(-1)


def train(backend=None, **options):
    backend = backend or aot.aot_autograd(fw_compiler=boxed, **options)
    torch.compile(Net(), backend=wrap(backend))(torch.randn(2, 3, 4)).sum().backward()


def test_the_references_recording_holds():
    with verify(STORED):
        train()


def test_verify_sees_other_operators_and_saved_tensors():
    with pytest.raises(AssertionError, match=r"\(backward\)") as caught, verify(STORED):
        train(
            partition_fn=aot.min_cut_rematerialization_partition,
            decompositions=aot.core_aten_decompositions(),
        )
    assert "'inputs'" in str(caught.value)
    assert "'aten.permute.default'" in str(caught.value)


def test_a_recording_without_aten_graphs_verifies_a_run_that_has_them(tmp_path):
    with record(path := tmp_path / "net.json"):
        train(aot_autograd(fw_compiler=boxed))
    assert [json.loads(file.read_text())["version"] for file in (path, STORED)] == [3, 3]
    with verify(path):
        train()


def test_aten_graphs_are_no_pins():
    pinned = wrap(aot.aot_autograd(fw_compiler=boxed), pins=STORED, strict=True)
    assert (
        compat.explain(torch.compile(Net(), backend=pinned), torch.ones(2, 3, 4)).graphs[0].order
        == "pinned"
    )


def test_watch_shows_both_graphs_with_their_inputs_and_operators():
    with compat.watch() as report:
        train()
    dynamo, forward, backward = report.graphs
    assert [graph.stage for graph in report.graphs] == ["dynamo", "forward", "backward"]
    assert [row.path for row in forward.rows] == [
        "self.first.weight",
        "self.first.bias",
        "self.second.weight",
        "x",
    ]
    uses = {use.name: use for use in forward.operators}
    assert (uses["aten.silu.default"].uses, uses["aten.silu.default"].place[:17]) == (
        1,
        "test_reporting.py",
    )
    assert (backward.rows[-1].path, backward.new_operators, dynamo.notes) == ("gradient 0", (), ())
    assert "aten.tanh_backward.default (1)" in str(report)


@since(5)
def test_translations_are_shown():
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x)

    compiled = torch.compile(attend, backend=wrap(aot.aot_autograd(fw_compiler=boxed)))
    forward = compat.explain(compiled, torch.randn(2, 3, 4, requires_grad=True)).graphs[1]
    translated = [text for text, _ in forward.translated]
    assert any(text.startswith("aten._safe_softmax.default to _softmax") for text in translated)


@since(6)
def test_an_operator_that_stays_new_is_listed_with_its_line():
    def fn(x):
        return nn.functional.rrelu(x, training=True)

    compiled = torch.compile(fn, backend=wrap(aot.aot_autograd(fw_compiler=boxed)))
    place = f"test_reporting.py line {fn.__code__.co_firstlineno + 1}"
    new_operators = compat.explain(compiled, torch.randn(4)).graphs[1].new_operators
    assert new_operators == (("aten.rrelu_with_noise_functional.default", place),)


def test_the_report_says_that_torchs_own_aot_autograd_is_not_checked():
    with compat.watch() as report:
        train(aot_autograd(fw_compiler=boxed))
    assert len(report.graphs) == 1
    assert "neither restored nor checked" in str(report)


def test_wrapping_the_compiler_by_mistake_warns():
    with pytest.warns(CompatWarning, match="Wrap the backend, not its fw_compiler"):
        torch.compile(Net(), backend=aot_autograd(fw_compiler=wrap(boxed)))(torch.ones(4))
