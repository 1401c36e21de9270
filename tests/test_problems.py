"""Each warning has a name, by which `accept=` lets it pass."""

import pickle
import re

import pytest
import torch
from support import ROOT, check, reordered, since, tensors
from torch._dynamo.exc import BackendCompilerFailed

from compat._base.problem import NAMES
from compat.backend import wrap
from compat.errors import CompatWarning, OptionError


@pytest.fixture(autouse=True)
def losing_the_order(monkeypatch):
    monkeypatch.setattr("compat._order.walk.state.MAX_STEPS", 1)


def run(backend):
    check(reordered, backend, *tensors(3))


@since(5)
def test_the_message_shows_the_name(spy):
    with pytest.warns(CompatWarning, match=r"reads_graph=True.*\[uncertain-order]"):
        run(wrap(spy))


@since(5)
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("accept", ["uncertain-order", ["uncertain-order", "no-backend"]])
def test_an_accepted_difference_neither_warns_nor_raises(spy, strict, accept):
    run(pickle.loads(pickle.dumps(wrap("eager", strict=strict, accept=accept))))
    run(wrap(spy, strict=strict, accept=accept))
    assert spy.calls == 1


@since(5)
def test_the_others_stay_strict(spy):
    with pytest.raises(BackendCompilerFailed, match="uncertain-order"):
        run(wrap(spy, strict=True, accept=["inlined-layer"]))


def test_the_order_of_names_makes_no_other_wrapper(spy):
    names = ["no-backend", "uncertain-order"]
    assert wrap(spy, accept=names) is wrap(spy, accept=set(names)) is not wrap(spy)


@pytest.mark.parametrize("accept", [["missing_input"], [3], None, True, [["no-backend"]]])
def test_an_unknown_name_is_refused(spy, accept):
    with pytest.raises(OptionError, match=r"not the name of a warning.*uncertain-order"):
        wrap(spy, accept=accept)


def test_the_manual_lists_every_name():
    page = (ROOT / "docs" / "differences.md").read_text("utf-8")
    section = page.partition("## With a warning")[2].partition("\n## ")[0]
    assert set(re.findall(r"^\| `([a-z-]+)` \|", section, re.M)) == NAMES


@since(5)
def test_a_backend_that_reads_its_graph_gets_it_with_one_short_warning(spy):
    with pytest.warns(CompatWarning) as caught:
        run(wrap(spy, reads_graph=True))
    (message,) = (str(w.message) for w in caught if w.category is CompatWarning)
    assert (spy.calls, message.count(". ")) == (1, 2)


@since(5)
@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
@pytest.mark.parametrize(("options", "expected"), [({}, [None]), ({"reads_graph": False}, [])])
def test_a_vendor_has_its_defaults_and_an_explicit_option_wins(options, expected):
    def backend(gm, example_inputs):
        contexts.append(torch._guards.TracingContext.try_get())
        return gm.forward

    backend.__module__, contexts = "openvino.frontend.pytorch.torchdynamo.backend", []
    run(wrap(backend, **options))
    assert contexts == expected
    torch.compiler.reset()
    run(wrap(backend, isolate=False))
    assert contexts[-1] is not None
