"""torch's layers and functions give ATen compilers what torch 2.3.1 gave them."""

import aten_conformance
import conformance
import pytest
from support import TORCH

# The entries of docs/differences.md#aten-graphs, with the levels at which some release differs.
ALL = {"backward", "operators", "work"}
KNOWN = {
    "attention_3d": ALL,
    "attention_biased": ALL,
    "attention_masked": ALL,
    "attention_narrow": ALL,
    "bicubic": ALL,
    "binary": {"backward", "work"},
    "blends": {"operators", "work"},
    "decoder": {"operators", "work"},
    "divergences": {"work"},
    "factories": {"work"},
    "group_norm": {"work"},
    "leaky": ALL,
    "logits": {"operators", "work"},
    "margins": {"operators", "work"},
    "outer": {"backward", "work"},
    "rounding": {"operators", "work"},
    "scatter": {"operators", "work"},
    "shrinks": ALL,
    "triangles": {"backward", "work"},
}


@pytest.mark.slow
@pytest.mark.parametrize("way", aten_conformance.WAYS)
@pytest.mark.parametrize("name", conformance.load("operators"))
def test_program(name, way):
    if TORCH == (2, 3) and f"{name}/{way}" not in aten_conformance.recorded():
        pytest.skip("torch 2.3.1 itself computes wrong gradients here")
    missed = aten_conformance.misses(name, way)
    assert missed <= KNOWN.get(name, set())
