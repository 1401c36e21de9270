"""A backend may erase, reorder and replace its placeholders, because Dynamo reads them again."""

import copy

import pytest
import torch
from support import Chain, Spy, check, slow
from torch import fx, nn

from compat.backend import wrap
from compat.testing import record


def placeholders(gm):
    return [node for node in gm.graph.nodes if node.op == "placeholder"]


def erase_unused(gm):
    for node in placeholders(gm):
        if not node.users:
            gm.graph.erase_node(node)


def sort_by_name(gm):
    body = next(node for node in gm.graph.nodes if node.op != "placeholder")
    for node in sorted(placeholders(gm), key=lambda node: node.target):
        body.prepend(node)


def replace_the_last(gm):
    first, *_, last = placeholders(gm)
    with gm.graph.inserting_before(first):
        new = gm.graph.placeholder("fresh")
    new.meta = last.meta
    last.replace_all_uses_with(new)
    gm.graph.erase_node(last)


class Net(Chain):
    def forward(self, y, x):
        return super().forward(y) - x


def run(backend):
    for program in (Net(nn.Linear(4, 4)), Net(nn.Linear(4, 4)), lambda y, x: y * 2 - x):
        for rows in (2, 3, 4):
            check(program, backend, torch.randn(rows, 4), torch.randn(rows, 4))


@pytest.mark.parametrize("is_pinned", [False, *slow(True)])
@pytest.mark.parametrize("edit", [erase_unused, sort_by_name, replace_the_last])
def test_the_code_gets_the_inputs_that_its_graph_has_kept(edit, is_pinned, tmp_path):
    def backend(gm, example_inputs):
        edit(gm)
        gm.recompile()
        return lambda *args: fx.Interpreter(gm).run(*args)

    if is_pinned:
        with record(tmp_path / "pins.json"):
            run(wrap(Spy()))
    run(wrap(backend, strict=True, pins=tmp_path if is_pinned else None))


def test_edits_of_a_copy_that_an_outer_backend_has_made_are_not_followed():
    @wrap
    def inner(gm, example_inputs):
        is_used = [bool(node.users) for node in placeholders(gm)]
        erase_unused(gm)
        gm.recompile()
        return lambda *args: gm(*(arg for arg, used in zip(args, is_used, strict=True) if used))

    def outer(gm, example_inputs):
        graph = fx.Graph()
        graph.output(graph.graph_copy(gm.graph, {}))
        return inner(fx.GraphModule(copy.copy(gm), graph), example_inputs)

    check(lambda y, x: y * 2 - x, outer, torch.randn(3), torch.randn(3), dynamic=True)
