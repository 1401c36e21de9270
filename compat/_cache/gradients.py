"""Give the model its gradients where the backend's code differentiates copies of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.code import Code
from ..errors import CompatError
from .trial import tensors_in

Surroundings = Callable[[], contextlib.AbstractContextManager[None]]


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


def save_surroundings(args: Sequence[object]) -> Surroundings:
    """Return a context manager that brings back the present random state and autocast settings."""
    devices = {tensor.device for tensor in tensors_in(args)} | {torch.device("cpu")}
    kinds = [kind for kind in {d.type for d in devices} if torch.amp.is_autocast_available(kind)]
    autocasts = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
    generators = random_generators(args)
    states = [generator.get_state() for generator in generators]

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for generator, state in zip(generators, states, strict=True):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for settings in autocasts:
                stack.enter_context(torch.autocast(*settings))
            yield

    return restored


def random_generators(args: Sequence[object]) -> list[torch.Generator]:
    """Return the default generators of the CPU and of the GPUs that these tensors are on."""
    indices = {tensor.device.index for tensor in tensors_in(args) if tensor.is_cuda}
    return [torch.default_generator, *(torch.cuda.default_generators[index] for index in indices)]


def with_gradients_of(
    graph: Code | None,
    args: Sequence[object],
    results: Sequence[object],
    surroundings: Surroundings,
) -> tuple[object, ...]:
    """Return the results, with a backward pass that runs Dynamo's `graph` on `args` again.

    Without a graph, which is for one that overwrites its inputs, the backward pass raises.
    """
    positions = [n for n, r in enumerate(results) if isinstance(r, Tensor) and r.requires_grad]
    values = [result.detach() for result in tensors_in([results[n] for n in positions])]
    tied = _Recomputed.apply((graph, positions, surroundings, values), *args)
    by_position = dict(zip(positions, tied, strict=True))
    return tuple(by_position.get(position, result) for position, result in enumerate(results))


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, *args: object) -> tuple[Tensor, ...]:
        ctx.graph, ctx.positions, ctx.surroundings, values = call
        ctx.numbers = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(arg if isinstance(arg, Tensor) else None for arg in args))  # type: ignore[arg-type]
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.graph is None:
            raise CompatError(
                "The backend has copied the model's weights, so they would get no gradients. To "
                "train with it, use wrap(..., weights='inputs')."
            )
        is_differentiated = torch.is_grad_enabled()
        with torch.enable_grad(), ctx.surroundings():
            # Each view keeps one argument's gradient apart from the others', and from its hooks.
            args = [
                number if tensor is None else tensor.view_as(tensor)
                for number, tensor in zip(ctx.numbers, ctx.saved_tensors, strict=True)
            ]
            results = ctx.graph(*args)
        needed = [arg for arg, needs in zip(args, ctx.needs_input_grad[1:], strict=True) if needs]
        outputs = [results[position] for position in ctx.positions]
        found = iter(
            torch.autograd.grad(
                outputs, needed, gradients, create_graph=is_differentiated, allow_unused=True
            )
        )
        return tuple(next(found) if needs else None for needs in ctx.needs_input_grad)
