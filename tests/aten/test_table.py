"""Each translation fires on its own program, changes the graph, and gives eager's numbers."""

import collections
import re

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, TORCH, since
from torch._inductor import decomposition as inductors

import compat
from compat import aot
from compat._aten import checks, reference, table
from compat._dynamo.aten.graphs import operator_named
from compat.backend import wrap

LIBRARY = torch.library.Library("compat_table", "DEF")
LIBRARY.define("store(Tensor(a!) cache, Tensor x) -> ()")
LIBRARY.impl("store", lambda cache, x: (cache.copy_(x), None)[1], "CPU")
LIBRARY.impl("store", lambda cache, x: None, "Meta")
# A row's program is an expression in these names, and in the tensors x, w and index.
NAMES = {"torch": torch, "F": F, "aten": torch.ops.aten, "store": torch.ops.compat_table.store}
rows = pytest.mark.parametrize("row", table.TRANSLATIONS, ids=lambda row: row.today)


def lower(row):
    """Train the row's program, check it against eager, and return its operators and the report."""
    operators = collections.Counter()

    def compiler(gm, example_inputs):
        operators.update(str(n.target) for n in gm.graph.nodes if n.op == "call_function")
        tensors = [n for n in gm.graph.nodes if torch.is_tensor(n.meta.get("val")) and n.args]
        assert [n for n in tensors if n.meta["tensor_meta"].shape != n.meta["val"].shape] == []
        return aot.make_boxed_func(gm.forward)

    asked = list(map(operator_named, row.targets)) if row.mechanism == "requested" else []
    if "batch_norm" in row.program:
        asked.append(torch.ops.aten._native_batch_norm_legit_no_training)
    requested = aot.get_decompositions(asked)
    if row.replaces_inductors:
        requested = {op: inductors.decompositions[op] for op in asked}
    backend = aot.aot_autograd(fw_compiler=compiler, decompositions=requested)
    torch.manual_seed(0)
    program = eval(f"lambda x, w, index: {row.program}", NAMES)
    x, w = torch.randn(2, 3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    with compat.watch() as report:
        runs = torch.compile(program, backend=wrap(backend, strict=True), fullgraph=True), program
        results = [run(x, w, torch.tensor([3, 0, 1, 1])) for run in runs]
        gradients = [torch.autograd.grad(r.sin().sum(), (x, w), allow_unused=True) for r in results]
    return operators, report, (results, gradients)


def skip_if_not_needed(row):
    if (2, row.since) > TORCH:
        pytest.skip("this release has torch 2.3's form")


@since(4)
@rows
def test_the_row_fires_and_gives_eagers_numbers(row):
    skip_if_not_needed(row)
    _, report, pairs = lower(row)
    for pair in pairs:
        torch.testing.assert_close(*pair, atol=1e-4, rtol=1e-4)
    names = [getattr(target, "__name__", target) for target in row.targets]
    translated = [text.partition(" to ")[0] for g in report.graphs for text, _ in g.translated]
    assert any(text.endswith(name) for text in translated for name in names), translated


@since(4)
@rows
@pytest.mark.slow
def test_the_graph_differs_without_the_row(row, monkeypatch):
    skip_if_not_needed(row)
    translated = lower(row)[0]
    monkeypatch.setattr(table, "TRANSLATIONS", [r for r in table.TRANSLATIONS if r is not row])
    if row.mechanism == "check":
        monkeypatch.setattr(checks, "is_check", lambda node: False)
    assert lower(row)[0] != translated


def as_markdown(row):
    device = ", on the CPU" if row.is_cpu_only else ""
    cause = f" ({row.cause})" if row.cause else ""
    cells = row.today + cause, f"2.{row.since}", row.on_2_3, row.condition + device
    return f"| {' | '.join(cells)} | `{row.program}` |"


def test_the_manual_has_the_same_table():
    page = (ROOT / "docs" / "translations.md").read_text("utf-8")
    section = page.partition("## ATen operators")[2].partition("\n## ")[0]
    listed = re.findall(r"^\|.*", section, re.M)[2:]
    assert listed == list(map(as_markdown, table.TRANSLATIONS))


@since(7)
def test_a_form_that_stays_is_in_the_report():
    backend = wrap(aot.aot_autograd(fw_compiler=lambda gm, _: aot.make_boxed_func(gm.forward)))
    compiled = torch.compile(lambda x: F.rrelu(x, training=True), backend=backend)
    (note,) = compat.explain(compiled, torch.randn(3)).graphs[1].notes
    assert "`rrelu_with_noise_functional` stays" in note


@since(16)
def test_a_row_for_the_cpu_leaves_other_devices_alone():
    def operators(device):
        x = torch.empty(3, device=device, requires_grad=True)
        program = lambda x: (F.softshrink(x).sum(),)  # noqa: E731
        gm = aot.aot_export_joint_simple(program, [x], trace_joint=True)
        return {str(node.target) for node in gm.graph.nodes}

    assert "aten.softshrink_backward.default" in operators("meta") - operators("cpu")


def test_an_operator_with_another_signature_is_new():
    assert not reference.is_new(torch.ops.aten._cdist_backward.default)  # Only a name changed.
    assert reference.is_new(torch.ops.aten._scaled_mm.default) == (TORCH >= (2, 5))
