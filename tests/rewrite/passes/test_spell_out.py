"""Operators that 2.3 lacked are listed in the report, and spelled out if the user asks."""

import pytest
import torch
from support import Chain, Counter, either_backend, since, tensors
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import compat
from compat.backend import wrap

ATTENTION = "torch._C._nn.scaled_dot_product_attention"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.plain = (
            nn.RMSNorm(4, eps=1e-3),
            nn.RMSNorm((3, 4), elementwise_affine=False),
        )
        self.gain = nn.Parameter(torch.randn(4))
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        query = self.norm(x) + self.plain(x)
        key = F.rms_norm(x[:, :2], x.shape[-1:], self.gain, eps=1e-5)
        return F.scaled_dot_product_attention(query, key, value=x[:, 4:], enable_gqa=True)


def heads(batch=2):
    return torch.randn(batch, 6, 3, 4)


def report_of(fn, *args, **options):
    (graph,) = compat.explain(torch.compile(fn, backend=wrap("eager", **options)), *args).graphs
    return graph


@since(5)
def test_by_default_they_are_passed_on_and_listed():
    graph = report_of(Block(), heads())
    names = [name.replace(".nn.functional", "") for name, _ in graph.new_operators]
    assert sorted(names) == [f"{ATTENTION}(enable_gqa=)", "torch.nn.RMSNorm", "torch.rms_norm"]
    assert all(place.startswith("test_spell_out.py line ") for _, place in graph.new_operators)
    assert "spell_out=True" in str(graph)


@since(5)
def test_spelled_out_nothing_is_new():
    graph = report_of(Block(), heads(), spell_out=True, strict=True)
    assert (graph.new_operators, graph.layers, graph.notes) == ((), (), ())
    assert dict(graph.translated)["torch.nn.RMSNorm to older operators"] == 2


@since(5)
@either_backend
@pytest.mark.parametrize("weights", ["modules", "inputs"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_results_and_gradients(name, dynamic, weights):
    backend = Counter(name)
    wrapped = wrap(backend, spell_out=True, strict=True, weights=weights)
    for model in (Block(), Block()):
        for x in (heads(2), heads(5)):
            results = torch.compile(model, backend=wrapped, dynamic=dynamic)(x), model(x)
            weights = list(model.parameters())
            sides = [(r, torch.autograd.grad(r.square().sum(), weights)) for r in results]
            torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-4)
    assert backend.calls == 4


@since(4)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_default_epsilon_is_this_torchs(spy, dtype):
    model, x = Chain(nn.RMSNorm(4, dtype=dtype)), (torch.randn(3, 4) / 300).to(dtype)
    result = torch.compile(model, backend=wrap(spy, spell_out=True))(x)
    torch.testing.assert_close(result, model(x), rtol=4 * torch.finfo(dtype).eps, atol=0)
    assert spy.layers == []


@since(4)
def test_in_a_subgraph():
    def fn(x):
        return checkpoint(lambda y: F.rms_norm(y, (4,)), x, use_reentrant=False)

    x = torch.randn(3, 4, requires_grad=True)
    assert len(report_of(fn, x).new_operators) == 1
    assert report_of(fn, x, spell_out=True).new_operators == ()
    torch.testing.assert_close(torch.compile(fn, backend=wrap("eager", spell_out=True))(x), fn(x))


@since(9)
def test_the_list_comes_from_facts_and_not_from_known_novelties():
    def fn(x):
        return torch.hash_tensor(x), x.hash_tensor(), torch.sum(x, axis=0), x.sum(dim=0)

    names = [name for name, _ in report_of(fn, *tensors(1)).new_operators]
    assert names == [".hash_tensor", "torch.hash_tensor"]


def test_the_operators_of_a_graph_with_counts_and_first_lines():
    graph = report_of(Chain(nn.Linear(4, 4), nn.Linear(4, 4)), *tensors(1))
    assert [(use.name, use.uses) for use in graph.operators] == [
        ("operator.mul", 1),
        ("torch.nn.Linear", 2),
    ]
    assert all(use.place.startswith("support.py line ") for use in graph.operators)
    assert graph.new_operators == ()
