"""Sizes are read from tensors, as the code spelled it, and no two share a name."""

import copy
import json
import operator

import pytest
import torch
from support import TORCH, Spy, check, either_backend, tensors
from torch import nn

import compat.testing
from compat.backend import inputs, wrap

close = torch.testing.assert_close


def reshaping(x, y):
    rows = y.size(0) + x.size(1) + x.size(0)
    return x.reshape(x.size()[:-1] + (1, -1)) / rows + y.sum()  # noqa: RUF005


def size_inputs(gm):
    nodes = [node for node in gm.graph.nodes if node.op == "placeholder"]
    return [node for node, item in zip(nodes, inputs(gm), strict=True) if item.kind == "size"]


def test_sizes_are_read_from_tensors(spy):
    for x, y in [tensors(2, 3, 4), (torch.randn(6, 2), torch.randn(5, 7))]:
        check(reshaping, wrap(spy), x, y, dynamic=True)
        check(reshaping, wrap(spy), x.repeat(2, 3), y.repeat(2, 3), dynamic=True)
    assert spy.names[2::3] == ["L_y_", "L_x_"]
    assert set(spy.targets("call_function")) <= {operator.add, operator.truediv, operator.getitem}
    if TORCH > (2, 3):
        assert not any(node.users for node in size_inputs(spy.graphs[-1]))


def test_a_size_is_read_from_the_tensor_that_the_code_asked(spy):
    def fn(x):
        y = x.sin()
        return x / y.size(0)

    check(fn, wrap(spy), torch.randn(3), dynamic=True)
    (read,) = (node for node in spy.graphs[0].graph.nodes if node.target == "size")
    assert read.args[0].target == "sin"


@either_backend
def test_a_size_that_is_read_before_a_change_of_shape(name):
    def fn(x):
        y = x.clone()
        rows = y.size(0)
        y.t_()
        return y * rows + y.size(0)

    for shape in ((3, 5), (4, 7)):
        check(fn, wrap(name), torch.randn(shape), dynamic=True)


def test_a_symbol_finds_its_placeholder_by_name(spy):
    check(reshaping, wrap(spy), torch.randn(6, 2), torch.randn(5, 7), dynamic=True)
    nodes = [node for node in spy.graphs[0].graph.nodes if node.op == "placeholder"]
    names = [str(size) for size in nodes[2].meta["example_value"].shape]
    assert (nodes[2].target, names) == ("L_y_", [node.name for node in nodes[:2]])


def copy_node_by_node(gm):
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    return torch.fx.GraphModule(gm, graph)


def crossed_before_2_8(x, y, z):
    return torch.addmm(x, y, z).sum() * y.size(1) + x.size(1) * 100 + x.size(0) * 1000


def crossed_from_2_8(data, y, z):
    """A symbol is a hash of the variable's name, and that of `data.size(0)` is `s1`."""
    return data.sum() + data.size(0) * 100 + data.size(1) * 1000


@pytest.mark.parametrize("fn", [crossed_before_2_8, crossed_from_2_8])
@pytest.mark.parametrize("key", ["name", "target"])
@pytest.mark.parametrize("finish", [lambda gm: gm, copy.deepcopy, copy_node_by_node])
def test_no_size_has_the_name_of_another_ones_symbol(fn, key, finish):
    def backend(gm, example_inputs):
        given = {getattr(node, key): node for node in size_inputs(gm)}
        for node in gm.graph.nodes:
            if node.target == "size" and str(node.meta["example_value"]) in given:
                node.replace_all_uses_with(given[str(node.meta["example_value"])])
        gm.recompile()
        return finish(gm)

    for a, b, c in ((3, 4, 5), (8, 7, 6)):
        args = torch.ones(a, b), torch.ones(a, c), torch.ones(c, b)
        check(fn, wrap(backend), *args, dynamic=True)


def test_a_recording_with_2_3s_names_for_those_sizes_verifies_and_pins(tmp_path, spy):
    path, args = tmp_path / "sizes.json", (torch.ones(3, 4), torch.ones(3, 5), torch.ones(5, 4))
    with compat.testing.record(path):
        for fn in (crossed_before_2_8, crossed_from_2_8):
            check(fn, wrap(Spy()), *args, dynamic=True)
    recording = json.loads(path.read_text())
    for graph in recording["graphs"]:
        for number, item in enumerate(i for i in graph["inputs"] if i["kind"] == "size"):
            item["name"] = f"s{number}"
    path.write_text(json.dumps(recording))
    with compat.testing.verify(path):
        for fn in (crossed_before_2_8, crossed_from_2_8):
            check(fn, wrap(spy, order="signature", pins=path, strict=True), *args, dynamic=True)


def calls(gm):
    """Return each call's target and its constant arguments."""
    return [
        (getattr(n.target, "__name__", n.target), *(a for a in n.args if type(a) in (int, float)))
        for n in gm.graph.nodes
        if n.op.startswith("call")
    ]


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x * x.shape[0], [("size",), ("getitem", 0)]),
        (lambda x: x * x.size()[-1], [("size",), ("getitem", 1)]),
        (lambda x: x * x.size(0), [("size", 0)]),
        (lambda x: x * x.size(-1), [("size", -1)]),
        (lambda x: x * len(x), [("size", 0)]),
        (lambda x: x.view(x.size(1), x.shape[0]), [("size", 1), ("size",), ("getitem", 0)]),
    ],
)
def test_a_size_is_read_as_the_code_spelled_it(spy, fn, expected):
    check(fn, wrap(spy), torch.ones(3, 4), dynamic=True)
    assert calls(spy.graphs[0])[:-1] == expected


@pytest.mark.parametrize(
    "name", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_sizes_need_not_be_inputs(name):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x, y):
            return self.fc(x).reshape(x.size(0) * 2, 2) / y.size(0) + y.sum()

    def backend(gm, example_inputs):
        given.append([item.path for item in inputs(gm)])
        assert all(map(torch.is_tensor, example_inputs))
        return torch._dynamo.lookup_backend(name)(gm, example_inputs)

    given = []
    for model in (Net(), Net()):
        compiled = torch.compile(model, backend=wrap(backend, sizes="tensors"), dynamic=True)
        for rows in (3, 6):
            args = torch.randn(rows, 4), torch.randn(rows + 2)
            results = compiled(*args), model(*args)
            close(*results)
            close(*(torch.autograd.grad(one.sum(), model.fc.weight) for one in results))
    assert given == [["x", "y"]] * 2


def test_an_integer_that_no_tensor_holds_stays_an_input(spy):
    for n in (3, 5):
        check(
            lambda x, n: x * n * len(x),
            wrap(spy, sizes="tensors"),
            torch.ones(n + 4),
            n,
            dynamic=True,
        )
    assert spy.names == ["L_x_", "L_n_"]


def test_sizes_from_tensors_are_recorded_and_pinned(tmp_path, spy):
    path, args = tmp_path / "sizes.json", (torch.randn(6, 2), torch.randn(5, 7))
    with compat.testing.record(path):
        check(reshaping, wrap(Spy(), sizes="tensors"), *args, dynamic=True)
    with compat.testing.verify(path):
        pinned = wrap(spy, sizes="tensors", order="signature", pins=path, strict=True)
        check(reshaping, pinned, *args, dynamic=True)
    assert spy.names == ["L_y_", "L_x_"]
