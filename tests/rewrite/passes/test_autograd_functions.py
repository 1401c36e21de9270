"""The node of an `autograd.Function` has 2.3's operands, and gradients stay right."""

import pytest
import torch
from effects import Fused, Scale
from support import TORCH, Counter, either_backend

import compat
from compat.backend import wrap


class Reversed(torch.autograd.Function):
    """It uses its arguments from right to left, and gives one no gradient."""

    @staticmethod
    def forward(ctx, a, name, b, c, nothing):
        ctx.save_for_backward(b)
        return c.sin() + b * a

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None, None, grad * 5, None


class Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, x):
        return x * factor, x.floor()

    @staticmethod
    def backward(ctx, grad, _):
        return None, grad * 7


class OneTuple(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 2,)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


PROGRAMS = {
    "constant": lambda x, y: Scale.apply(y.sin(), 3, x),
    "reversed": lambda x, y: Reversed.apply(x, "text", y, x.cos(), None) * y,
    "twice": lambda x, y: Scale.apply(Scale.apply(x, 2, y), 0.5, x),
    "one_tensor_twice": lambda x, y: Scale.apply(x, 2, x) + y,
    "size": lambda x, y: Scale.apply(x, x.size(0), y),
    "two_results": lambda x, y: torch.sub(*Fused.apply(x, y)),
    "leading_constant": lambda x, y: torch.add(*Marked.apply(2, x)) * y,
    "one_tuple": lambda x, y: OneTuple.apply(x)[0] * y,
    "edited_in_place": lambda x, y: Scale.apply(x, 2, y).add_(1),
}


def leaves(rows=3):
    return [torch.randn(rows, 4, requires_grad=True) for _ in range(2)]


@either_backend
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_results_and_gradients(program, dynamic, name):
    if (program, dynamic) == ("size", True) and TORCH == (2, 3):
        pytest.skip("torch 2.3 itself fails on a size as an argument")
    if program == "one_tensor_twice" and TORCH in [(2, 11), (2, 12)]:
        pytest.skip("tests/whole/test_defaults.py has this case, in which the backend cannot run")
    fn, backend = PROGRAMS[program], Counter(name)
    compiled = torch.compile(fn, backend=wrap(backend, strict=True), dynamic=dynamic)
    for rows in (3, 5):
        args = leaves(rows)
        results = compiled(*args), fn(*args)
        torch.testing.assert_close(*((r, torch.autograd.grad(r.sum(), args)) for r in results))
    assert backend.calls >= 2


def test_the_operands_are_as_written_and_the_result_is_a_tensor(spy):
    torch.compile(PROGRAMS["reversed"], backend=wrap(spy))(*leaves())
    (node,) = (n for n in spy.graphs[0].graph.nodes if "autograd_function_apply" in n.name)
    operands = [getattr(arg, "target", arg) for arg in node.args[2:]]
    assert operands == ["L_x_", "text", "L_y_", "cos", None]
    # On 2.11 the node also returns the function's intermediate tensors.
    expected_user = "getitem" if TORCH == (2, 11) else "mul"
    assert [user.target.__name__ for user in node.users] == [expected_user]


def test_the_report_names_the_keywords_that_must_stay():
    (graph,) = compat.explain(PROGRAMS["constant"], *leaves()).graphs
    notes = [note for note in graph.notes if "autograd_function_apply keeps its new keyw" in note]
    assert len(notes) == (TORCH > (2, 3))
