"""Find the pieces that a graph of Dynamo's splits tensors into.

When a tensor has been changed in place, AOTAutograd takes each of its views again. For a piece of a
split, 2.3 repeated the split, and later releases take a slice. Only Dynamo's graph tells which
slices those are.
"""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .._dynamo.examples import example_of, was_written

_SPLITS = ("split", "chunk", torch.split, torch.chunk)


class Slice(NamedTuple):
    # The size of the whole tensor along the axis.
    length: int
    axis: int
    start: int
    stop: int


class Piece(NamedTuple):
    """Item `number` of `tensor.split(sizes, axis)`."""

    sizes: int | list[int]
    axis: int
    number: int

    def take(self, tensor: torch.Tensor, *_: object) -> torch.Tensor:
        return torch.split(tensor, self.sizes, self.axis)[self.number]


def pieces_of(module: nn.Module) -> dict[Slice, Piece]:
    """Return the pieces of tensors that are changed in place, by the slice that each equals."""
    pieces = {}
    for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
        if node.target not in _SPLITS or len(node.args) < 2 or not example_of(node):
            continue
        whole = example_of(node.all_input_nodes[0])
        axis: Any = [*node.args[2:], node.kwargs.get("dim", 0)][0]
        if not was_written(whole) or type(axis) is not int:
            continue
        sizes = [part.shape[axis] for part in example_of(node)]
        if all(type(size) is int for size in sizes):
            written = sizes[0] if type(node.args[1]) is int else sizes
            for number, stop in enumerate(itertools.accumulate(sizes)):
                key = Slice(sum(sizes), axis % whole.dim(), stop - sizes[number], stop)
                pieces[key] = Piece(written, axis, number)
    return pieces
