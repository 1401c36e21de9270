"""Operators are spelled as on 2.3 wherever no result changes."""

import operator

import pytest
import torch
from support import Spy, check, either_backend, since, tensors
from torch import nn
from torch.utils.checkpoint import checkpoint

from compat.backend import wrap

close = torch.testing.assert_close


def test_a_number_stays_on_its_side_of_a_comparison(spy):
    check(lambda x: (x < 1, 0 < x, x > 0, 1.5 >= x, 2 == x), wrap(spy), *tensors(1))  # noqa: SIM300
    found = [(n.target, n.args[0]) for n in spy.graphs[0].graph.nodes if n.op == "call_function"]
    x, op = found[0][1], operator
    assert found[:4] == [(op.lt, x), (op.lt, 0), (op.gt, x), (op.ge, 1.5)]


@since(5)
def test_a_mask_that_is_read_through_data_can_be_refilled_before_the_backward_pass():
    def masked(x, mask):
        y = x * 2
        y[mask.data] = 0
        return y

    x, mask = torch.ones(2, requires_grad=True), torch.tensor([True, False])
    y = torch.compile(masked, backend=wrap("eager"))(x, mask)
    mask.copy_(torch.tensor([True, False]))
    y.sum().backward()
    close(x.grad, torch.tensor([0.0, 2.0]))


def spellings(x, y):
    return (x.data + y.T + y.mT + y.H) * (x == y), nn.Tanh()(x)


def operators(gm):
    return [node.target for node in gm.graph.nodes if node.op.startswith("call")]


def test_operators_are_spelled_as_on_the_reference(spy):
    check(spellings, wrap(spy), *tensors(2))
    add, attribute = operator.add, getattr
    expected = ["detach", attribute, add, attribute, add, attribute, add, operator.eq, operator.mul]
    assert operators(spy.graphs[0]) == [*expected, torch.tanh]


def test_operators_are_translated_in_subgraphs(spy):
    check(lambda x: checkpoint(lambda a: (a * 2).T, x, use_reentrant=False), wrap(spy), *tensors(1))
    (body,) = spy.graphs[0].children()
    assert operators(body) == [operator.mul, getattr]


def test_native_order_leaves_the_body_alone(spy):
    for backend in (bare := Spy(), wrap(spy, order="native")):
        check(spellings, backend, *tensors(2), dynamic=True)
    assert spy.graphs[0].code == bare.graphs[0].code


@since(5)
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_data_keeps_its_own_version_counter(where):
    def fn(weight, x):
        result = (weight * x).sum()
        if where == "inside":
            weight.data.mul_(2)
        return result, weight.data

    weight, x = (one.requires_grad_() for one in tensors(2))
    result, data = torch.compile(fn, backend=wrap("eager"))(weight, x)
    data.add_(1)
    result.backward()  # Raises if the change has reached the counter of `weight`.
    close(weight.grad, x)


@either_backend
def test_updates_in_place_are_not_fused(name):
    def fn(a, b, c):
        return a.clone().addcmul_(b, c, value=0.3).addcdiv_(b, c, value=0.7)

    check(fn, wrap(spy := Spy()), *tensors(3))
    check(fn, wrap(name), *tensors(3))
    found = operators(spy.graphs[0])
    assert found[-3:] == [torch.div, torch.mul, "add_"]
    assert "fma" not in str(found)
