"""The facts about torch 2.3.1 are true, and a vendor's table of its operators is enough."""

import json
from pathlib import Path

import aten_table
import pytest
from support import ROOT, TORCH, python, since
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import BackendCompilerFailed

import compat
from compat.backend import wrap


@pytest.mark.skipif(TORCH != (2, 3), reason="only the reference knows")
@pytest.mark.parametrize(
    ("facts", "file"),
    [("aten", "_aten/reference.json"), ("names", "_reports/reference_names.json")],
)
def test_the_facts_are_the_references(facts, file):
    stored = json.loads((Path(compat.__file__).parent / file).read_text())
    assert json.loads(python(ROOT / "tests" / "scripts" / "reference_facts.py", facts)) == stored


def test_the_example_trains_on_the_references_table(capsys):
    aten_table.main()
    assert "as in eager" in capsys.readouterr().out


@since(5)
def test_it_does_not_with_torchs_own_aot_autograd():
    from torch._decomp import core_aten_decompositions

    backend = aot_autograd(
        fw_compiler=aten_table.compile_graph, decompositions=core_aten_decompositions()
    )
    with pytest.raises(BackendCompilerFailed, match="no kernel"):
        aten_table.main(wrap(backend))
