"""A steady call skips the search for its model, which takes far longer than the call itself."""

from collections import OrderedDict

import conformance
import pytest
import torch
from copiers import copying
from support import TORCH, since
from torch import nn
from torch.testing import assert_close

import compat
from compat._runtime.cache import SpecialisationCache
from compat.backend import wrap
from compat.errors import CompatWarning

QUICK = {"modules"}
NEEDS = {"models": "transformers", "libraries": "diffusers", "architectures": "diffusers"}
SUITES = ["modules", "layers", "idioms", "realistic", "ordinary", "nets-0-40", *NEEDS]
PROGRAMS = [
    pytest.param(suite, name, marks=[] if suite in QUICK else [pytest.mark.slow])
    for suite in SUITES
    for name in conformance.recorded(suite)
]


@pytest.fixture
def slow_calls(monkeypatch):
    """Return a list that gets an entry for each call that no fast path takes."""
    calls = []
    prepare = SpecialisationCache._prepare_call

    def noting(cache, args):
        calls.append(cache)
        return prepare(cache, args)

    monkeypatch.setattr(SpecialisationCache, "_prepare_call", noting)
    return calls


@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
@pytest.mark.parametrize(("suite", "name"), PROGRAMS)
def test_each_model_of_the_conformance_suite(suite, name, slow_calls):
    if suite in NEEDS:
        pytest.importorskip(NEEDS[suite])
    case = conformance.load(suite)[name]()
    backend = wrap(lambda gm, _: gm.forward)
    compiled = torch.compile(case.fn, backend=backend, dynamic=case.dynamic)
    for _ in range(4):
        slow_calls.clear()
        compiled(*case.args, **case.kwargs)
    assert not slow_calls


def linears():
    return [nn.Linear(2, 2) for _ in range(3)]


def parameters():
    return [nn.Parameter(torch.randn(2)) for _ in range(3)]


CONTAINERS = {
    "ModuleList": (lambda: nn.ModuleList(linears()), 1),
    "ModuleList from the end": (lambda: nn.ModuleList(linears()), -2),
    "Sequential": (lambda: nn.Sequential(*linears()), 1),
    "Sequential with names": (lambda: nn.Sequential(OrderedDict(zip("abc", linears()))), 1),  # noqa: B905
    "ModuleDict": (lambda: nn.ModuleDict(zip("abc", linears(), strict=True)), "b"),
    "ParameterList": (lambda: nn.ParameterList(parameters()), 1),
    "ParameterDict": (lambda: nn.ParameterDict(zip("abc", parameters(), strict=True)), "b"),
    "list": (linears, 1),
    "dict": (lambda: dict(zip("abc", linears(), strict=True)), "b"),
}


class Holder(nn.Module):
    def __init__(self, container, key):
        super().__init__()
        self.container = container
        self.key = key

    def forward(self, x):
        member = self.container[self.key]
        return member(x) if isinstance(member, nn.Module) else member * x


@pytest.mark.parametrize("kind", CONTAINERS)
@torch.no_grad()
def test_a_member_of_a_container(kind, slow_calls):
    make, key = CONTAINERS[kind]
    model = Holder(make(), key)
    compiled = torch.compile(model, backend=wrap(copying))
    x = torch.randn(2)

    def check_steady_calls():
        for _ in range(4):
            slow_calls.clear()
            assert_close(compiled(x), model(x))
        assert not slow_calls

    check_steady_calls()
    if TORCH == (2, 3):
        return  # It does not notice a replaced member, and compat changes nothing there.
    if "List" in kind and "Module" in kind:
        del model.container[0]  # The container then has a new dictionary.
        check_steady_calls()
    model.container[key] = make()[key]
    check_steady_calls()


@since(4)
@torch.no_grad()
def test_calls_without_the_backend_are_fast_counted_and_end(slow_calls):
    model = Holder(nn.ModuleList(linears()), 1)
    compiled = torch.compile(model, backend=wrap(copying))
    x = torch.randn(2)

    def eager_calls_among(count, is_updating):
        before = sum(compat.stats().calls_without_backend.values())
        for _ in range(count):
            if is_updating:
                model.container[1].weight.add_(1)
            assert_close(compiled(x), model(x))
        return sum(compat.stats().calls_without_backend.values()) - before

    with pytest.warns(CompatWarning, match="changing-weights"):
        eager_calls_among(8, is_updating=True)
    slow_calls.clear()
    assert eager_calls_among(64, is_updating=True) == 64
    assert len(slow_calls) <= 5
    eager_calls_among(64, is_updating=False)
    assert eager_calls_among(8, is_updating=False) == 0
