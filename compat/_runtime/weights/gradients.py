"""Read a call's autograd history, and give results a new one where theirs leads to copies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._base.boundary import call_outside
from ..._dynamo.execution.dispatch import leaves_of
from ...errors import CompatError

# By its `grad_fn`, the id of each tensor at which reading a history stops.
Ends = Mapping[object, int]


def ends_at(values: Iterable[object]) -> Ends:
    """Return the places at which the histories of these values begin."""
    tensors = (value for value in values if isinstance(value, Tensor))
    return {tensor.grad_fn: id(tensor) for tensor in tensors if tensor.grad_fn is not None}


def leaves_behind(results: Iterable[object], ends: Ends) -> set[int]:
    """Return the ids of the leaf tensors, and of the ends, that the results' gradients reach."""
    reached = set()
    pending = []
    for result in results:
        tensors = [result] if isinstance(result, Tensor) else tensors_in(result)
        for tensor in tensors:
            if tensor.grad_fn is not None:
                pending.append(tensor.grad_fn)
            elif tensor.requires_grad:
                reached.add(id(tensor))
    seen: set[object] = set(pending)
    for function in pending:
        if function in ends:
            reached.add(ends[function])
            continue
        edges = function.next_functions
        if not edges and hasattr(function, "variable"):
            reached.add(id(function.variable))
        for earlier, _ in edges:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return reached


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensor, or those in nested lists and tuples."""
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


@torch.enable_grad()
def recomputed(value: Tensor, compute: Callable[..., Tensor], operands: Sequence[object]) -> Tensor:
    """Return the value, with a backward pass that runs `compute` on the operands."""
    # Saving the operands runs the user's hooks, which checkpointing ends with an exception.
    result: Tensor = call_outside(_Recomputed.apply, (compute, value.detach()), *operands)
    return result


def refused(message: str, operands: Sequence[object], results: Sequence[object]) -> list[object]:
    """Return the results, with a backward pass that raises CompatError."""

    def refuse(*operands: object) -> Tensor:
        raise CompatError(message)

    refusing = list(results)
    for position, result in enumerate(results):
        if isinstance(result, Tensor) and result.requires_grad:
            refusing[position] = recomputed(result, refuse, operands)
    return refusing


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *operands: object) -> Tensor:
        ctx.compute, value = call
        ctx.numbers = [None if isinstance(item, Tensor) else item for item in operands]
        ctx.save_for_backward(*(item if isinstance(item, Tensor) else None for item in operands))  # type: ignore[arg-type]
        # Zeros for an unused result would give nan, or a gradient where eager gives none.
        ctx.set_materialize_grads(False)
        return value  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each view keeps one operand's gradient apart from the others', and from its hooks.
            operands = [
                number if tensor is None else tensor.view_as(tensor)
                for number, tensor in zip(ctx.numbers, ctx.saved_tensors, strict=True)
            ]
            result = ctx.compute(*operands)
        if not result.requires_grad:
            return (None,) * len(ctx.needs_input_grad)
        pairs = zip(operands, ctx.needs_input_grad[1:], strict=True)
        needed = [operand for operand, needs in pairs if needs]
        found = iter(
            torch.autograd.grad(
                result, needed, gradient, create_graph=is_differentiated, allow_unused=True
            )
        )
        return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)
