"""Take the pieces of a split by splitting again, where AOTAutograd now slices.

When a tensor has been changed in place, AOTAutograd takes each of its views again. For a piece of a
split, 2.3 repeated the split, and later releases take a slice (pytorch#197358). Only Dynamo's graph
tells which slices those are.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Set
from typing import Any

import torch
from torch import fx

from .._base.code import Code
from .._dynamo.aten import graphs as aten
from .._dynamo.examples import example_of, storages
from .rewriting import Context, Outcome, Slice, inline

_SPLITS = ("split", "chunk", "split_with_sizes", torch.split, torch.chunk, torch.split_with_sizes)
_UNBINDS = ("unbind", torch.unbind)
# The calls for which torch 2.3 made a slice or a `select` too.
_SLICING = (operator.getitem, operator.setitem, "narrow", torch.narrow, "select", torch.select)


def pieces_of(module: fx.GraphModule, written_memory: Set[int]) -> dict[Slice, Code]:
    """Map each slice that equals a piece of a split to a function that repeats the split."""
    pieces: dict[Slice, Code] = {}
    for node in module.graph.nodes:
        if node.target not in _SPLITS + _UNBINDS or not example_of(node):
            continue
        whole = example_of(node.all_input_nodes[0])
        is_unbind = node.target in _UNBINDS
        axis = [*node.args[1 if is_unbind else 2 :], node.kwargs.get("dim", 0)][0]
        is_plain_call = type(axis) is int and (is_unbind or len(node.args) > 1)
        if not is_plain_call or written_memory.isdisjoint(storages(whole)):
            continue
        axis %= whole.dim()
        if is_unbind:
            for number in range(count := len(example_of(node))):
                pieces[Slice(count, axis, number, None)] = functools.partial(
                    _take_row, axis, number
                )
            continue
        sizes = [part.shape[axis] for part in example_of(node)]
        if all(type(size) is int and size > 0 for size in sizes):
            written = sizes[0] if type(node.args[1]) is int else sizes
            for number, stop in enumerate(itertools.accumulate(sizes)):
                key = Slice(sum(sizes), axis, stop - sizes[number], stop)
                pieces[key] = functools.partial(_take_piece, written, axis, number)
    return pieces


def _take_piece(
    sizes: int | list[int], axis: int, number: int, tensor: torch.Tensor, *_: object
) -> torch.Tensor:
    return torch.split(tensor, sizes, axis)[number]


def _take_row(axis: int, number: int, tensor: torch.Tensor, *_: object) -> torch.Tensor:
    return torch.unbind(tensor, axis)[number]


def slice_to_split(node: fx.Node, context: Context) -> Outcome:
    """Replace a slice or a `select` by the piece of a split that has the same axis and bounds."""
    bounds: Any = node.args[1:]
    if not context.pieces or aten.caller_of(node) in _SLICING or node in context.differentiated:
        return Outcome.UNRELATED
    shape = aten.value_of(node.args[0]).shape
    is_select = node.target is torch.ops.aten.select.int
    is_constant = list(map(type, bounds)) == [int] * (2 if is_select else 3)
    if not is_constant or node.kwargs or type(shape[bounds[0]]) is not int:
        return Outcome.UNRELATED
    axis, start = bounds[:2]
    stop = None if is_select else min(bounds[2], shape[axis])
    take = context.pieces.get(Slice(shape[axis], axis % len(shape), start, stop))
    return inline(node, take, context) if take else Outcome.UNRELATED
