"""Each warning has a name, by which `accept=` lets it pass."""

import pickle
import re
from typing import get_args

import pytest
import torch
from support import ROOT, check, since
from torch._dynamo.exc import BackendCompilerFailed

from compat._problems.problem import ProblemName
from compat.backend import wrap
from compat.errors import CompatWarning, OptionError


def only_measured(x, y):
    return x.sin() * y.size(0)


def run(backend):
    check(only_measured, backend, torch.randn(3), torch.randn(5), dynamic=True)


@since(5)
def test_the_message_shows_the_name(spy):
    with pytest.warns(CompatWarning, match=r"\[missing-input].*accept=\['missing-input']"):
        run(wrap(spy))


@since(5)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("accept", ["missing-input", ["missing-input", "no-backend"]])
def test_an_accepted_difference_neither_warns_nor_raises(spy, strict, accept):
    run(pickle.loads(pickle.dumps(wrap("eager", strict=strict, accept=accept))))
    run(wrap(spy, strict=strict, accept=accept))
    assert spy.calls == 1


@since(5)
def test_the_others_stay_strict(spy):
    with pytest.raises(BackendCompilerFailed, match="missing-input"):
        run(wrap(spy, strict=True, accept=["uncertain-order"]))


def test_the_order_of_names_makes_no_other_wrapper(spy):
    names = ["no-backend", "missing-input"]
    assert wrap(spy, accept=names) is wrap(spy, accept=set(names)) is not wrap(spy)


@pytest.mark.parametrize("accept", [["missing_input"], [3], None, True, [["no-backend"]]])
def test_an_unknown_name_is_refused(spy, accept):
    with pytest.raises(OptionError, match=r"not the name of a warning.*missing-input"):
        wrap(spy, accept=accept)


def test_the_manual_lists_every_name():
    page = (ROOT / "docs" / "differences.md").read_text("utf-8")
    section = page.partition("## With a warning")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z-]+)` \|", section, re.M)) == set(get_args(ProblemName))
