"""Give each `:` in an index the slice that torch 2.3 made for it, which patterns may expect."""

from __future__ import annotations

import sys

import torch
from torch import fx

from .._dynamo.examples import example_of, is_plain_tensor
from .rewriting import Outcome

Item = int | slice | None


def call_with_whole_slices(node: fx.Node) -> Outcome:
    """Point a `getitem` in Dynamo's graph at a version that makes a node for each slice."""
    tensor, index = node.args
    example = example_of(tensor) if isinstance(tensor, fx.Node) else None
    if not is_plain_tensor(example) or not isinstance(index, tuple):
        return Outcome.UNRELATED
    # A slice's gradient is a copy of the whole tensor, which would slow the backward pass down.
    if not all(map(_is_constant, index)) or slice(None) not in index or example.requires_grad:  # type: ignore[union-attr]
        return Outcome.UNRELATED
    node.target = _index_by_steps
    return Outcome.DONE


def _is_constant(item: object) -> bool:
    if isinstance(item, slice):
        return all(part is None or type(part) is int for part in (item.start, item.stop, item.step))
    return item is None or item is Ellipsis or type(item) is int


def _index_by_steps(tensor: torch.Tensor, index: tuple[Item, ...]) -> torch.Tensor:
    """Apply the items of a basic index one by one."""
    skipped_axes = tensor.dim() - sum(isinstance(item, (int, slice)) for item in index)
    axis = 0
    for item in index:
        if isinstance(item, int):
            tensor = tensor.select(axis, item)
        elif isinstance(item, slice):
            stop = sys.maxsize if item.stop is None else item.stop
            tensor = torch.ops.aten.slice.Tensor(
                tensor, axis, item.start or 0, stop, item.step or 1
            )
            axis += 1
        elif item is None:
            tensor = tensor.unsqueeze(axis)
            axis += 1
        else:
            axis += skipped_axes
    return tensor
