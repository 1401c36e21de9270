"""Take the pieces of a split by splitting again, where AOTAutograd now slices.

When a tensor has been changed in place, AOTAutograd takes each of its views again. For a piece of a
split, 2.3 repeated the split, and later releases take a slice. Only Dynamo's graph tells which
slices those are.
"""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

import torch
from torch import fx, nn

from .._base.code import Code
from .._dynamo.aten import graphs as aten
from .._dynamo.examples import example_of, was_written
from .rewriting import Context, Outcome, Slice, inline

_SPLITS = ("split", "chunk", torch.split, torch.chunk)
# The calls for which torch 2.3 made a slice too.
_SLICING = (operator.getitem, operator.setitem, "narrow", torch.narrow)


def pieces_of(module: nn.Module) -> dict[Slice, Code]:
    """Map each slice that equals a piece of a split to a function that repeats the split."""
    pieces: dict[Slice, Code] = {}
    for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
        if node.target not in _SPLITS or len(node.args) < 2 or not example_of(node):
            continue
        whole = example_of(node.all_input_nodes[0])
        axis = [*node.args[2:], node.kwargs.get("dim", 0)][0]
        if not was_written(whole) or type(axis) is not int:
            continue
        axis %= whole.dim()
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


def slice_to_split(node: fx.Node, context: Context) -> Outcome:
    """Replace a slice by the piece of a split that has the same axis and bounds."""
    bounds: Any = node.args[1:]
    if not context.pieces or aten.caller_of(node) in _SLICING or node in context.differentiated:
        return Outcome.UNRELATED
    shape = aten.value_of(node.args[0]).shape
    if list(map(type, bounds)) != [int] * 3 or node.kwargs or type(shape[bounds[0]]) is not int:
        return Outcome.UNRELATED
    axis, start, stop = bounds
    take = context.pieces.get(Slice(shape[axis], axis % len(shape), start, min(stop, shape[axis])))
    return inline(node, take, context) if take else Outcome.UNRELATED
