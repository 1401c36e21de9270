"""Give the model its gradients where the backend's code differentiates copies of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.boundary import call_outside
from ..._base.code import Code
from ..._dynamo.examples import storages
from ..._dynamo.execution.dispatch import autocast_settings, leaves_of
from ...errors import CompatError
from .digest import digests

_UPDATED_TOO_EARLY = (
    "A weight has been updated between the forward and the backward pass. The backend has copied "
    "the weights, so compat needs their earlier values. Use wrap(..., weights='inputs')."
)


def leaves_behind(results: object, inputs: Iterable[object] = ()) -> set[int]:
    """Return the ids of the leaf tensors, and of the inputs, that the results' gradients reach."""
    ends = {tensor.grad_fn: id(tensor) for tensor in tensors_in(list(inputs)) if tensor.grad_fn}
    tensors = [tensor for tensor in tensors_in(results) if tensor.requires_grad]
    reached = {id(tensor) for tensor in tensors if tensor.grad_fn is None}
    pending = list(dict.fromkeys(tensor.grad_fn for tensor in tensors if tensor.grad_fn))
    seen = set(pending)
    for function in pending:
        if function in ends:
            reached.add(ends[function])
        elif hasattr(function, "variable"):
            reached.add(id(function.variable))
        else:
            new = {other for other, _ in function.next_functions if other} - seen
            seen |= new
            pending += new
    return reached


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensor, or those in nested lists and tuples."""
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, Tensor)]


@torch.enable_grad()
def recomputed(
    graph: Code, args: Sequence[object], results: Sequence[object], is_grad_enabled: bool
) -> Sequence[object]:
    """Return the results, with a backward pass that runs `graph` on `args` again, in that mode.

    The graph must have no effect and draw no random number.
    """
    # The caller may change an input before the backward pass, where eager would not have saved it.
    kept = [
        arg.clone() if isinstance(arg, Tensor) and not isinstance(arg, nn.Parameter) else arg
        for arg in args
    ]
    weights = {str(n): arg for n, arg in enumerate(args) if isinstance(arg, nn.Parameter)}
    before = digests(weights)
    autocasts = autocast_settings({"cpu", *(tensor.device.type for tensor in tensors_in(args))})

    def run_again(*operands: object) -> object:
        if digests(weights) != before:
            raise CompatError(_UPDATED_TOO_EARLY)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
            for device_type, keywords in autocasts.items():
                stack.enter_context(torch.autocast(device_type, **keywords))
            return graph(*operands)

    return _tied(run_again, kept, results)


def with_eager_history(
    graph: Code, args: Sequence[object], results: Sequence[object], is_grad_enabled: bool
) -> Sequence[object]:
    """Return tensors with the results' values, and the history and views that `graph` gives now.

    This is exact where `recomputed` is not, and costs a run even if no backward pass follows.
    """
    with torch.set_grad_enabled(is_grad_enabled):
        eager_results: Sequence[object] = call_outside(graph, *args)
    operands = storages(list(args))
    for eager, result in zip(eager_results, results, strict=True):
        if _is_writable(eager) and not storages(eager) & operands:
            eager.data.copy_(result.detach())  # type: ignore[attr-defined]
    return eager_results


def _is_writable(value: Any) -> bool:
    """Tell whether it is a plain tensor with a place in memory for each element."""
    is_plain = type(value) is Tensor and value.layout is torch.strided and not value.is_nested
    return is_plain and not value.is_inference() and 0 not in value.stride()


@torch.enable_grad()
def refused(message: str, args: Sequence[object], results: Sequence[object]) -> Sequence[object]:
    """Return the results, with a backward pass that raises CompatError."""

    def refuse(*operands: object) -> object:
        raise CompatError(message)

    return _tied(refuse, args, results)


def _tied(graph: Code, args: Sequence[object], results: Sequence[object]) -> Sequence[object]:
    positions = [n for n, r in enumerate(results) if isinstance(r, Tensor) and r.requires_grad]
    values = [result.detach() for result in tensors_in([results[n] for n in positions])]
    tied = _Recomputed.apply((graph, positions, values), *args)
    by_position = dict(zip(positions, tied, strict=True))
    return tuple(by_position.get(position, result) for position, result in enumerate(results))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *args: object) -> tuple[Tensor, ...]:
        ctx.graph, ctx.positions, values = call
        ctx.numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))  # type: ignore[arg-type]
        # Zeros for an unused result would give nan, or a gradient where eager gives none.
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad():
            # Each view keeps one argument's gradient apart from the others', and from its hooks.
            args = [
                number if tensor is None else tensor.view_as(tensor)
                for number, tensor in zip(ctx.numbers, ctx.saved_tensors, strict=True)
            ]
            results = ctx.graph(*args)
        used = {
            position: gradient
            for position, gradient in zip(ctx.positions, gradients, strict=True)
            if gradient is not None and results[position].requires_grad
        }
        if not used:
            return (None,) * len(ctx.needs_input_grad)
        needed = [arg for arg, needs in zip(args, ctx.needs_input_grad[1:], strict=True) if needs]
        found = iter(
            torch.autograd.grad(
                [results[position] for position in used],
                needed,
                list(used.values()),
                create_graph=is_differentiated,
                allow_unused=True,
            )
        )
        return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)
