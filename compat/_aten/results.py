"""Adjust what a compiler's code returns, so that the user can edit each result in place."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .._base.code import Code, make_boxed_func
from .._dynamo.graphs import outputs_of
from .joint import NEEDS_A_COPY, memory_of
from .nodes import WAS_NO_VIEW

ops = torch.ops.aten
# Takes the graph's arguments as one list, which it may empty, and returns a new list.
BoxedCode = Callable[[list[Any]], list[Any]]


def boxed(function: BoxedCode) -> BoxedCode:
    """Mark the function as one that takes its arguments as a list."""
    vars(function)["_boxed_call"] = True
    return function


def as_boxed(code: Code) -> BoxedCode:
    """Return a compiler's code in the form that takes a list and returns a list."""
    call = code if getattr(code, "_boxed_call", False) else make_boxed_func(code)

    def run(args: list[object]) -> list[object]:
        results = call(args)
        return list(results) if isinstance(results, (tuple, list)) else [results]

    return boxed(run)


class Adjustments(NamedTuple):
    """The results that must not reach autograd as the compiler's code returns them."""

    # The positions of each tensor that a rewrite has made a view. Autograd refuses to edit a view.
    views: Sequence[Sequence[int]] = ()
    # The positions of each tensor that a rewrite has left sharing its memory with another result.
    copies: Sequence[Sequence[int]] = ()

    def around(self, code: BoxedCode) -> BoxedCode:
        def run(args: list[object]) -> list[object]:
            results = code(args)
            for groups, renew in ((self.views, _as_no_view), (self.copies, torch.clone)):
                for positions in groups:
                    tensor = renew(results[positions[0]])
                    for position in positions:
                        results[position] = tensor
            return results

        return boxed(run)


def _as_no_view(tensor: torch.Tensor) -> torch.Tensor:
    return ops._unsafe_view.default(tensor, tensor.shape)  # type: ignore[no-any-return]


def forward_adjustments(gm: fx.GraphModule, result_count: int | None) -> Adjustments:
    """Return the adjustments for a graph whose outputs after `result_count` are saved tensors."""
    outputs = outputs_of(gm.graph)
    positions = collections.defaultdict(list)
    for position, output in enumerate(outputs[:result_count]):
        if isinstance(output, fx.Node):
            positions[output].append(position)
    saved = outputs[len(outputs) if result_count is None else result_count :]
    saved_memory = frozenset().union(*map(memory_of, saved))
    views = []
    copies = []
    for node, group in positions.items():
        is_rewritten = node.meta.get(WAS_NO_VIEW) or node.meta.get(NEEDS_A_COPY)
        if is_rewritten and memory_of(node) & saved_memory:
            copies.append(group)
        elif node.meta.get(WAS_NO_VIEW):
            views.append(group)
    return Adjustments(views, copies)


def backward_adjustments(merged_gradients: Collection[int]) -> Adjustments:
    """Return the adjustments that give these gradients memory of their own."""
    return Adjustments(copies=[[position] for position in merged_gradients])
