"""A tensor that is only measured, or an integer that is only tested, is an input as on 2.3."""

import threading

import pytest
import torch
import torch.nn.functional as F
from support import Chain, Counter, check, needs_setting, python, since
from torch import nn

import compat
from compat.backend import wrap


def stored_first(x, n):
    limit = n
    return x + 1 if limit > 2 else x


def asserted(x, y):
    assert x.shape[0] != y.shape[0]
    return y + 1


def run(fn, calls, backend=None, **options):
    """Return the names and the arguments that the backend's code got in the last call."""
    ran = []

    def noting(gm, examples):
        names = [node.target for node in gm.graph.nodes if node.op == "placeholder"]
        code = backend(gm, examples) if backend else gm
        return lambda *args: ran.append((" ".join(names), args)) or code(*args)

    wrapped = wrap(noting, strict=True, **options)
    for args in calls:
        check(fn, wrapped, *args)
    assert len(ran) == len(calls)
    return ran[-1]


BATCHES = [(torch.randn(rows, 4), torch.randn(rows + 5, 4)) for rows in (2, 3, 4)]


@pytest.mark.parametrize(
    ("fn", "names"),
    [
        (lambda x, y: y * x.size(0), "s0 L_x_ s1 L_y_"),
        (lambda x, y: y * x.size(1), "s1 L_y_"),
        (lambda x, y: y * x.shape[1], "s0 L_x_ s1 L_y_"),
        (lambda x, y: y * len(x), "s0 L_x_ s1 L_y_"),
        (lambda x, y: y * x.dim() * x.stride(0), "s1 L_y_"),
        (lambda x, y: (y + 1, x.shape), "s0 L_y_ s1 L_x_"),
        (lambda x, y: F.interpolate(y[None, None], size=x.shape[-2:]), "s0 L_y_ s1 L_x_"),
        (asserted, "s0 L_x_ s1 L_y_"),
    ],
)
def test_a_tensor_is_an_input_if_a_dynamic_size_of_it_is_read(fn, names):
    received, args = run(fn, BATCHES)
    assert received == names
    if "L_x_" in names:
        assert args[names.split().index("L_x_")].equal(BATCHES[-1][0])


@since(5)
def test_a_size_that_only_a_reshape_has_equated_stays_an_input():
    calls = [[torch.randn(rows, 4) for _ in range(3)] for rows in (2, 3)]
    names, _ = run(lambda x, y, z: y.reshape(x.size(0), -1) - z, calls)
    assert names == "s0 L_y_ s1 L_x_ L_z_"


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x, n: x + 1 if n > 2 else x, [7]),
        (lambda x, n: x + 1 if max(n, 2) > 2 else x, [7]),
        (stored_first, [7]),
        (lambda x, n: x + 1 if n else x, []),
    ],
)
def test_an_integer_is_an_input_if_it_is_an_operand(fn, expected):
    _, args = run(fn, [(torch.ones(3), n) for n in (5, 6, 7)])
    assert [arg for arg in args if isinstance(arg, int)] == expected


class Measuring(Chain):
    def forward(self, x, y):
        return super().forward(y) * x.size(0)


@since(5)
@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_no_gradient_reaches_it_in_any_model(name):
    counter, leaf = Counter(name), torch.ones(9, 4, requires_grad=True)
    backend, reached = wrap(counter, strict=True), []
    for model in (Measuring(nn.Linear(4, 4)), Measuring(nn.Linear(4, 4))):
        for rows in (2, 3, 4):
            (x := leaf[:rows].exp()).register_hook(reached.append)
            result = torch.compile(model, backend=backend)(x, y := torch.ones(7, 4))
            torch.testing.assert_close(result, model(x, y))
            result.sum().backward()
    assert (reached, leaf.grad, counter.calls) == ([], None, 6)


@since(5)
def test_it_may_share_memory_with_an_input_that_is_written():
    def fn(x, y):
        return y.add_(1) * x.size(0)

    compiled = torch.compile(fn, backend=wrap("aot_eager", strict=True), dynamic=True)
    for rows in (5, 6):
        y = torch.zeros(rows, 4)
        torch.testing.assert_close(compiled(y[:3], y), torch.full((rows, 4), 3.0))


@since(5)
def test_it_gets_a_stand_in_where_the_frame_is_out_of_reach():
    def in_a_thread(gm, examples):
        code = inner(gm, examples)

        def call(*args):
            thread = threading.Thread(target=lambda: results.append(code(*args)))
            thread.start()
            thread.join()
            return results.pop()

        return call

    def noting(gm, examples):
        return lambda *args: seen.extend(args[1:2]) or gm(*args)

    results, seen, inner = [], [], wrap(noting, strict=True)
    for x, y in BATCHES:
        check(lambda x, y: y * x.size(0), in_a_thread, x.double(), y, dynamic=None)
    assert (seen[-1].shape, seen[-1].stride(), seen[-1].dtype) == ((4, 4), (4, 1), torch.float64)


@since(5)
def test_it_has_no_position_of_torchs_in_a_report():
    compiled = torch.compile(lambda x, y: y * x.size(0), backend=wrap("eager"), dynamic=True)
    (graph,) = compat.explain(compiled, *BATCHES[0]).graphs
    assert [row.path for row in graph.rows if row.torch_position is None][:1] == ["x"]


SAVED = """
import sys, torch
from compat.backend import wrap
from torch._dynamo.backends.common import aot_autograd

def fn(x, y):
    return y * x.size(0)

def sorting(gm, examples):
    nodes = [node for node in gm.graph.nodes if node.op == "placeholder"]
    print(*(node.target for node in nodes))
    nodes[0].prepend(nodes[-1])
    gm.recompile()
    return torch._dynamo.lookup_backend("inductor")(gm, [examples[-1], *examples[:-1]])

compiled = torch.compile(fn, backend=wrap(sorting), fullgraph=True, dynamic=True)
compiled.aot_compile(((torch.ones(3), torch.ones(5)), {})).save_compiled_function(sys.argv[1])
with open(sys.argv[1], "rb") as file:
    print(torch.compiler.load_compiled_function(file)(torch.ones(7), torch.ones(2)).tolist())
"""


@since(13)
@pytest.mark.slow
@needs_setting("enable_aot_compile")
def test_saved_code_restores_it_and_follows_edited_placeholders(tmp_path):
    (script := tmp_path / "saved.py").write_text(SAVED)
    lines = python(script, tmp_path / "code.bin").splitlines()
    assert lines == ["s0 L_x_ s1 L_y_", "[7.0, 7.0]"]
