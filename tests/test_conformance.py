"""Every program gives a backend what torch 2.3.1 gave it. On 2.3 this checks the recordings."""

import contextlib

import conformance
import pytest
from support import TORCH

from compat.backend import wrap
from compat.errors import CompatWarning

# The entries of docs/differences.md: the program, its first and last release, and the levels.
KNOWN = {
    "realistic/clip_gradients": (6, 99, {"outputs"}),
    "dynamic/float_across_break": (6, 99, {"outputs"}),
    "layers/updates_state_in_place": (5, 99, {"outputs"}),
    "layers/recurrent_cells": (5, 5, {"layers", "names"}),
}
NEEDS = {"models": "transformers", "libraries": "diffusers", "architectures": "diffusers"}
PROGRAMS = [
    pytest.param(f"{suite}/{name}", marks=[pytest.mark.slow] if suite in NEEDS else [])
    for suite in [*conformance.SUITES, *conformance.PUBLISHED]
    for name in conformance.recorded(suite)
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program):
    suite, name = program.split("/")
    if suite in NEEDS:
        pytest.importorskip(NEEDS[suite])
    first, last, levels = KNOWN.get(program, (0, 0, set()))
    expected = levels if (2, first) <= TORCH <= (2, last) else set()
    old = conformance.recorded(suite)[name]
    with pytest.warns(CompatWarning) if "layers" in expected else contextlib.nullcontext():
        missed, new = conformance.misses(conformance.load(suite)[name], old, wrap)
    assert missed == expected, f"2.3.1: {old}\nnow: {new}"


@pytest.mark.parametrize("suite", conformance.SUITES)
def test_every_program_is_recorded(suite):
    assert list(conformance.load(suite)) == list(conformance.recorded(suite))
