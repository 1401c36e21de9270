"""`compat.diagnose` finds out by trial what a backend relies on."""

import copy

import pytest
import torch
from support import interpreting, since
from torch import fx, nn
from torch.jit._trace import trace

import compat
from compat.backend import wrap


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, y):
        return self.fc(x) - y


@torch.no_grad()
def program(backend):
    torch.manual_seed(0)
    compiled = torch.compile(Net(), backend=backend)
    return [compiled(*torch.randn(2, 3, 4)) for _ in range(2)]


def tracing(gm, examples):
    return trace(gm, examples, check_trace=False)


def copying(gm, examples):
    return copy.deepcopy(gm).forward


def in_bfloat16(gm, examples):
    private = copy.deepcopy(gm).to(torch.bfloat16)
    return lambda *args: [result.float() for result in private(*(arg.bfloat16() for arg in args))]


def table_of_layers(gm, examples):
    if any(getattr(node.target, "__name__", "") == "linear" for node in gm.graph.nodes):
        raise NotImplementedError("linear")
    return interpreting(gm, examples)


def last_input_is_subtracted(gm, examples):
    """It follows the graph, but for the position of one input."""

    def run(*args):
        class Device(fx.Interpreter):
            def call_function(self, target, operands, keywords):
                is_sub = target.__name__ == "sub"
                return operands[0] - args[-1] if is_sub else target(*operands, **keywords)

        return Device(gm).run(*args)

    return run


@since(5)
@pytest.mark.parametrize(
    ("backend", "needs", "options"),
    [
        (interpreting, set(), dict(reads_graph=True, watch_weights=False)),
        pytest.param(
            tracing, set(), dict(reads_graph=True, watch_weights=False), marks=pytest.mark.slow
        ),
        (copying, set(), dict(reads_graph=True)),
        (in_bfloat16, set(), dict(reads_graph=True)),
        (table_of_layers, {"layers", "weights"}, dict(watch_weights=False)),
        (last_input_is_subtracted, {"order"}, dict(watch_weights=False)),
    ],
)
def test_what_a_backend_needs(backend, needs, options):
    diagnosis = compat.diagnose(backend, program)
    assert (set(diagnosis.needs), diagnosis.options) == (needs, options)
    torch.compiler.reset()
    torch.testing.assert_close(
        program(wrap(backend, **options)), program("eager"), atol=0.05, rtol=0.05
    )


def test_the_users_model_is_left_alone():
    model, args = Net(), torch.randn(2, 3, 4)
    before = copy.deepcopy(model.state_dict())
    compat.diagnose(interpreting, lambda backend: torch.compile(model, backend=backend)(*args))
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_backend_that_is_wrong_with_everything_restored_gets_no_advice():
    diagnosis = compat.diagnose(lambda gm, examples: lambda *args: (args[0] + 100,), program)
    assert diagnosis.options == {}
    assert "eager" in str(diagnosis)


def test_a_backend_that_converts_its_graph_is_not_told_that_it_reads_the_weights():
    def converting(gm, examples):
        gm.double()
        return lambda *args: [result.float() for result in gm(*(arg.double() for arg in args))]

    assert "watch_weights" not in compat.diagnose(converting, program).options


def test_a_program_that_changes_its_own_results_gets_no_advice():
    calls = []
    diagnosis = compat.diagnose("eager", lambda b: calls.append(b) or program(b)[0] * len(calls))
    assert diagnosis.options == {} and "other results the second time" in str(diagnosis)


@since(5)
def test_a_graph_that_dynamo_runs_without_the_backend_counts_as_a_need():
    def backend(gm, example_inputs):
        if any(isinstance(example, torch.nn.Parameter) for example in example_inputs):
            raise NotImplementedError("weights as inputs")
        return gm.forward

    def program(backend):
        with torch._dynamo.config.patch(suppress_errors=True):
            x = torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(4))
            layer = torch.nn.Linear(4, 4)
            return torch.compile(lambda x: layer(x), backend=backend)(x)

    diagnosis = compat.diagnose(backend, program)
    assert diagnosis.needs == ("weights",) and "runs without the backend" in str(diagnosis)
