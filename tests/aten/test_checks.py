"""Bad values raise as in eager, though the compiler's graph has no check."""

import pytest
import torch
import torch.nn.functional as F
from support import TORCH, since
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import compat
from compat import aot
from compat.backend import inputs, wrap

EYE, HALVES, LOSS = torch.eye(2), torch.full((2,), 0.5), nn.BCELoss()
CHECKED = {
    "inv": (lambda a: torch.linalg.inv(a), EYE, EYE * 0),
    "inverse": (lambda a: a.inverse() + (a + 1).inverse(), EYE, EYE * 0),
    "cholesky": (lambda a: torch.linalg.cholesky(a), EYE, -EYE),
    "solve": (lambda a: torch.linalg.solve(a, a + 1), EYE, EYE * 0),
    "unused": (lambda a: (torch.linalg.inv(a), a.sin())[1], EYE, EYE * 0),
    "one_hot": (lambda a: F.one_hot(a.long(), 3) * a[0], HALVES, HALVES * 6),
    "cross entropy": (lambda a: F.binary_cross_entropy(a, HALVES), HALVES, HALVES * 4),
    "its layer": (lambda a: LOSS(a, HALVES), HALVES, HALVES * 4),
}
WAYS = {
    "plain": dict,
    "lowered": lambda: dict(
        decompositions=aot.core_aten_decompositions(),
        partition_fn=aot.min_cut_rematerialization_partition,
    ),
}


def raises(function, *args):
    try:
        function(*args)
    except RuntimeError:
        return True
    return False


@since(4)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CHECKED)
def test_bad_values_raise(name, trains, way):
    graphs = []

    def compiler(gm, example_inputs):
        graphs.append(([str(node.target) for node in gm.graph.nodes], inputs(gm)))
        assert len(example_inputs) == len(inputs(gm))
        return aot.make_boxed_func(gm.forward)

    fn, good, bad = CHECKED[name]
    good, bad = (value.clone().requires_grad_(trains) for value in (good, bad))
    backend = wrap(aot.aot_autograd(fw_compiler=compiler, **WAYS[way]()), strict=True)
    compiled = torch.compile(fn, backend=backend)
    results = compiled(good), fn(good)
    torch.testing.assert_close(*results)
    if trains:
        torch.testing.assert_close(*(torch.autograd.grad(r.sum(), good) for r in results))
    words = "assert", "check", "with_effects"
    assert not [t for targets, _ in graphs for t in targets if any(word in t for word in words)]
    assert graphs[0][1][0].kind in ("argument", "global")  # No token comes first.
    if TORCH >= (2, 16):  # Earlier releases drop some of the checks themselves.
        assert raises(fn, bad) and raises(compiled, bad)


@since(16)
def test_a_check_reads_an_input_before_the_graph_overwrites_it():
    def fn(classes):
        result = F.one_hot(classes, 3)
        classes.add_(5)
        return result

    compiler = lambda gm, _: aot.make_boxed_func(gm.forward)  # noqa: E731
    backend = wrap(aot.aot_autograd(fw_compiler=compiler, keep_inference_input_mutations=True))
    compiled = torch.compile(fn, backend=backend)
    assert not raises(compiled, torch.tensor([0, 2]))
    assert raises(compiled, torch.tensor([0, -1]))


@since(16)
def test_a_returned_graph_keeps_its_check_and_the_report_says_so():
    with compat.watch() as report:
        gm = aot.translate(make_fx(lambda a: torch.linalg.inv(a))(EYE))
    assert raises(gm, EYE * 0)
    assert "_linalg_check_errors.default stays in a returned graph" in str(report)
