"""A copying backend's results have eager's views and autograd history, which later code can see."""

import copy

import pytest
import torch
from support import copying, since
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import compat
from compat.backend import wrap

pytestmark = [
    since(4),
    pytest.mark.filterwarnings(r"ignore:.*\[(changing-weights|no-backend)]"),
]
# torch 2.4 itself fails if it compiles under `checkpoint`.
CHECKPOINTING = since(5)
X = torch.linspace(-1, 1, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))
        self.register_buffer("cache", torch.zeros(6, 4))

    def forward(self, x):
        return (self.fc(x) * self.gain).tanh() + self.cache.sum(0)


def with_features(net, x):
    features = net.fc(x)
    return features, features.tanh() * net.gain


def write_after_a_break(compile_, net):
    def step(x):
        rows, y = net.cache[1 : len(x)], net(x.sum(0))
        torch._dynamo.graph_break()
        rows.add_(y)
        return y * 2

    with torch.no_grad():
        return [compile_(step)(X.repeat(rows, 1)) for rows in (2, 3, 4)]


def write_through_results(compile_, net):
    compiled, results = compile_(lambda x: (net.cache[1], net.gain.data, net(x))), []
    for _ in range(3):
        row, gain, y = compiled(X)
        row += 1
        gain *= 2
        results.append(y)
    return results


def write_into_aliased_results(compile_, net):
    def aliased(x):
        y = net.fc(x.clone())
        return y, y[:2], x[1:]

    x = X.clone().requires_grad_()
    y, part, tail = compile_(aliased)(hidden := x * 1)
    part.mul_(3), tail.mul_(5)
    (y.sum() + hidden.sum()).backward()
    return y, hidden, x.grad


def hook_on_features(compile_, net):
    features, y = compile_(with_features)(net, X)
    features.retain_grad()
    features.register_hook(lambda gradient: gradient * 2)
    y.sum().backward()
    return features.grad


def gradient_penalty(compile_, net):
    features, y = compile_(with_features)(net, X)
    (gradient,) = torch.autograd.grad(y.sum(), features, create_graph=True)
    gradient.square().sum().backward()
    return gradient


def hook_on_a_weight_without_a_gradient(compile_, net):
    def distil(x):
        with torch.no_grad():
            target = net(x)
        return net.fc(x) - target

    net.gain.register_hook(lambda gradient: gradient * 2)
    compile_(distil)(X).sum().backward()
    compile_(lambda x: (net.fc(x), net.gain * x))(X)[0].sum().backward()


def update_a_static_tensor(compile_, net):
    torch._dynamo.mark_static_address(table := torch.ones(4), guard=True)
    compiled, results = compile_(lambda x: x * table), []
    for _ in range(3):
        results.append(compiled(X))
        table.add_(1)
    return results


def checkpointed(compile_, net):
    for is_reentrant in (False, True, False):
        x = X.clone().requires_grad_()
        checkpoint(compile_(net), x, use_reentrant=is_reentrant).sum().backward()
    return x.grad


def computed_weight(compile_, net):
    holder = nn.Module()
    holder.net, holder.forward = net, compile_(lambda x: net(x))
    for factor in (2, 3):
        torch.func.functional_call(holder, {"net.gain": net.gain * factor}, X).sum().backward()


def checkpointed_dropout(compile_, net):
    compiled = compile_(lambda x: nn.functional.dropout(net(x)))
    for _ in range(2):
        checkpoint(compiled, X, use_reentrant=False).sum().backward()


def write_at_a_computed_place(compile_, net):
    def step(x):
        flat = x.repeat(2)
        return net.cache.view(-1, 2, 4).expand_as(flat.view(2, 4).expand(3, 2, 4))[0], net(x)

    with torch.no_grad():
        for _ in range(2):
            rows, y = compile_(step)(X)
            rows += y


def write_through_an_argument(compile_, net):
    def step(x, row):
        row.add_(1)
        return net(x)

    with torch.no_grad():
        return [compile_(step)(X, row) for row in (torch.ones(4), net.cache[1], net.cache[2])]


def hook_in_the_graph(compile_, net):
    def step(x):
        y = net.fc(x)
        y.register_hook(lambda gradient: gradient * 3)
        return y * net.gain

    compile_(step)(X).sum().backward()


def optimizer_step(compile_, net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    step = compile_(lambda: optimizer.step())
    for _ in range(3):
        net(X).sum().backward()
        step()


@torch.compiler.allow_in_graph
def opaque(x):
    return x.clone()


def training_with_a_hidden_effect(compile_, net):
    compiled = compile_(lambda x: opaque(net(x)))
    for _ in range(2):
        compiled(X).sum().backward()


def compare(program, **options):
    """Check results, state and gradients against eager's, and return the report."""

    def outcome(compile_):
        torch.manual_seed(0)
        results = program(compile_, net := Net())
        return results, net.state_dict(), [weight.grad for weight in net.parameters()]

    with compat.watch() as report:
        found = outcome(lambda f: torch.compile(f, backend=wrap(copying, **options)))
    assert_close(found, outcome(lambda f: f))
    return report


@pytest.mark.parametrize(
    "program",
    [
        write_after_a_break,
        write_through_results,
        hook_on_features,
        gradient_penalty,
        hook_on_a_weight_without_a_gradient,
        update_a_static_tensor,
        pytest.param(checkpointed, marks=CHECKPOINTING),
        computed_weight,
    ],
)
def test_it_stays_on_the_backend(program):
    report = compare(program)
    assert report.calls_on_backend and not report.calls_without_backend


@pytest.mark.parametrize("reads_graph", [False, pytest.param(True, marks=since(5))])
@pytest.mark.parametrize(
    "program",
    [
        pytest.param(checkpointed_dropout, marks=CHECKPOINTING),
        write_into_aliased_results,
        write_at_a_computed_place,
        write_through_an_argument,
        training_with_a_hidden_effect,
    ],
)
def test_what_cannot_be_made_again_needs_the_weights_as_inputs(program, reads_graph):
    report = compare(program, reads_graph=reads_graph)
    assert bool(report.calls_without_backend) != reads_graph


@pytest.mark.parametrize("program", [hook_in_the_graph, optimizer_step])
def test_effects_reach_the_model_with_or_without_the_backend(program):
    assert set(compare(program).calls_without_backend) <= {"lost-writes", "lost-gradients"}


def test_results_with_eagers_history_have_the_backends_values():
    def adding_one(gm, examples):
        own = copy.deepcopy(gm)
        return lambda *args: [result + 1 for result in own(*args)]

    net = Net()
    results = torch.compile(with_features, backend=wrap(adding_one))(net, X)
    assert_close(results, [result + 1 for result in with_features(net, X)])
    assert torch.autograd.grad(results[1].sum(), net.fc.bias)[0].any()
