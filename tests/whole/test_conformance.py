"""Every program gives a backend what torch 2.3.1 gave it. On 2.3 this checks the recordings."""

import contextlib

import conformance
import pytest
import torch
from support import TORCH, since

from compat.backend import wrap
from compat.errors import CompatWarning

# The entries of docs/differences.md: the program, the first and last minor release of torch 2 on
# which it differs, and the levels at which it does.
EVERY_LEVEL = "order inputs outputs layers names weights operators body"
KNOWN = [
    ("constructs/autograd_function", 4, 99, "body"),
    ("constructs/autograd_function_without_grad", 8, 99, "body"),
    ("constructs/generator", 7, 99, "body"),
    ("constructs/generator_expression", 7, 99, "body"),
    ("constructs/partial_of_a_builtin", 6, 99, "body operators"),
    ("dynamic/float_across_break", 6, 99, "body operators outputs"),
    ("dynamic/float_in_checkpoint", 6, 99, "body"),
    ("dynamic/float_in_checkpoint", 7, 14, "operators"),
    ("effects/custom_function", 4, 99, "body"),
    ("effects/custom_function", 11, 11, "operators"),
    ("effects/functions_in_turn", 4, 99, "body"),
    ("effects/functions_in_turn", 11, 11, "operators"),
    ("effects/two_results", 4, 99, "body"),
    ("ordinary/loss_with_a_weight", 5, 99, "names"),
    ("stores-0-40/stores_26", 5, 99, "body outputs"),
    ("layers/parameters_listed", 7, 99, "body"),
    ("layers/recurrent_cells", 5, 5, "body layers names operators weights"),
    ("layers/updates_state_in_place", 5, 99, "body outputs"),
    ("realistic/adam_step", 12, 99, "body"),
    ("realistic/clip_gradients", 6, 99, "body outputs"),
    ("realistic/multi_task_loss", 7, 99, "body"),
    ("realistic/runge_kutta", 7, 99, "body"),
    ("architectures/dice_loss", 10, 99, "order inputs outputs names body"),
    ("architectures/prior", 4, 99, EVERY_LEVEL),
    ("architectures/seg_resnet", 4, 99, EVERY_LEVEL),
]
# These say so when they differ.
WARN = {"layers/recurrent_cells"}
NEEDS = {"models": "transformers", "libraries": "diffusers", "architectures": "diffusers"}
QUICK = {"functions", "modules", "idioms", "effects"}
PROGRAMS = [
    pytest.param(f"{suite}/{name}", marks=[] if suite in QUICK else [pytest.mark.slow])
    for suite in [*conformance.SUITES, *conformance.PUBLISHED]
    for name in conformance.recorded(suite)
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_program(program):
    check_program(program)


@pytest.mark.slow
@since(16)
@pytest.mark.parametrize("setting", ["nested_graph_breaks", "canonicalize_output_graph_node_order"])
@pytest.mark.parametrize("suite", conformance.SUITES)
def test_programs_under_a_setting_that_may_become_the_default(suite, setting):
    with torch._dynamo.config.patch({setting: True}):
        for name, old in conformance.recorded(suite).items():
            if (setting, name) == (
                "nested_graph_breaks",
                "break_in_helper",
            ):  # It has fewer graphs.
                missed, new = conformance.misses(conformance.load(suite)[name], old, wrap)
                assert new and "result" not in missed
            else:
                check_program(f"{suite}/{name}")


def check_program(program):
    suite, name = program.split("/")
    if suite in NEEDS:
        pytest.importorskip(NEEDS[suite])
    expected = set()
    for known, first, last, levels in KNOWN:
        if known == program and (2, first) <= TORCH <= (2, last):
            expected.update(levels.split())
    old = conformance.recorded(suite)[name]
    with pytest.warns(CompatWarning) if expected and program in WARN else contextlib.nullcontext():
        missed, new = conformance.misses(conformance.load(suite)[name], old, wrap)
    assert missed == expected, f"2.3.1: {old}\nnow: {new}"


@pytest.mark.parametrize("suite", conformance.SUITES)
def test_every_program_is_recorded(suite):
    assert list(conformance.load(suite)) == list(conformance.recorded(suite))
