"""The manual's code runs, and prints what the manual says. So does the self-check."""

import doctest
import inspect
import re
import runpy
import sys

import pytest
import torch
from support import ROOT, TORCH, python, since

import compat
import compat.__main__

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

PUBLIC_FUNCTIONS = {
    name: value
    for module in (compat, compat.backend, compat.aot, compat.testing)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name))
}
# These start a C++ compiler.
SLOW_FUNCTIONS = {"compile_fx", "compile_fx_inner"}
VENDOR = """import torch
def optimise(model):
    return torch.compile(model, backend=lambda gm, example_inputs: gm.forward)
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_code(page, tmp_path, monkeypatch, capsys, caplog):
    """A page's Python blocks are one program. Its `output` blocks are what that prints."""
    monkeypatch.chdir(tmp_path)
    caplog.set_level("WARNING", logger="compat")  # So that pytest undoes what a page sets.
    (script := tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    runpy.run_path(str(script), run_name="page")
    printed = capsys.readouterr().out
    for expected in blocks(page, "output"):
        assert expected in printed


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=[pytest.mark.slow] if n in SLOW_FUNCTIONS else [])
        for n in PUBLIC_FUNCTIONS
    ],
)
def test_the_example_in_a_docstring(name, tmp_path, monkeypatch):
    if name == "redirect_imports" and TORCH == (2, 3):
        pytest.skip("on torch 2.3 a redirected package stays as it is")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.meta_path", list(sys.meta_path))
    (tmp_path / "vendor.py").write_text(VENDOR)
    function = inspect.unwrap(PUBLIC_FUNCTIONS[name])
    scope = {**function.__globals__, "compat": compat, "torch": torch}
    (test,) = doctest.DocTestFinder().find(function, globs=scope)
    printed = []
    failed, attempted = doctest.DocTestRunner().run(test, out=printed.append)
    assert attempted and not failed, "".join(printed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_changelog_has_this_version():
    assert f"## {compat.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")


@pytest.mark.slow
def test_the_self_check_passes_outside_the_checkout(tmp_path):
    title, matmul, model, features, verdict = python("-m", "compat", cwd=tmp_path).split("\n\n")
    assert " on torch 2." in title
    assert features.count(" works") == (9 if TORCH == (2, 3) else 10)
    assert matmul.endswith("with the shim:    forward(self, L_x_, L_y_)")
    without, with_shim = (line.partition(":")[2].strip() for line in model.splitlines()[1:])
    assert with_shim == "forward(self, L_gate_, L_x_, L_y_), layers L__self___fc"
    assert (without == with_shim, verdict) == (TORCH == (2, 3), "OK\n")


@since(4)
def test_the_self_check_names_each_feature_that_fails(monkeypatch, capsys):
    def moved(*args):
        raise AttributeError("moved away")

    monkeypatch.setattr("compat._aten.partition.saved_by_default", moved)
    monkeypatch.setattr("sys.argv", ["compat"])
    assert compat.__main__.main() == 1
    (failure,) = re.findall(r"^(\S.*?) +FAILED .*moved away", capsys.readouterr().out, re.M)
    assert failure == "compat.aot"
