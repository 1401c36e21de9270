"""Give a graph the numbers that keep changing as tensors, which no backend takes for constants."""

from __future__ import annotations

import operator

import torch
from torch import fx

from .._dynamo.examples import example_of
from .._dynamo.execution.fakes import inferring

# With a tensor of no dimensions these compute what they do with a float, if that is on the right.
_EXACT = (operator.add, operator.sub, operator.mul, operator.truediv)
_EXACT_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def tensor_dtype(placeholder: fx.Node) -> torch.dtype | None:
    """Return the type of a tensor that can stand in each use of a float input, or None."""
    if any(user.target != "item" for user in placeholder.users):
        return None
    uses = [(item, user) for item in placeholder.users for user in item.users]
    if not all(_takes_a_tensor(user, item) for item, user in uses):
        return None
    is_double = any(example_of(user).dtype is torch.float64 for _, user in uses)
    return torch.float64 if is_double else torch.float32


def _takes_a_tensor(user: fx.Node, number: fx.Node) -> bool:
    # A float on the left of `/` multiplies a reciprocal, which rounds otherwise.
    allowed = _EXACT[:3] if user.args[:1] == (number,) else _EXACT + _EXACT_IN_PLACE
    others = [example_of(operand) for operand in user.all_input_nodes if operand is not number]
    if user.target not in allowed or len(others) != 1 or not isinstance(others[0], torch.Tensor):
        return False
    # Only then does the other operand alone decide the type of the result.
    return others[0].is_floating_point() and others[0].dim() > 0


def use_as_tensor(placeholder: fx.Node, dtype: torch.dtype) -> None:
    """Let the users of a float input take the tensor itself, which then has this type."""
    for item in list(placeholder.users):
        for user in list(item.users):
            # On the left it would first be rounded to half precision. Python swaps a float too.
            if user.target is operator.mul and user.args[0] is item:
                user.args = user.args[::-1]
        item.replace_all_uses_with(placeholder)
        item.graph.erase_node(item)
    with inferring(example_of(placeholder)):
        placeholder.meta["example_value"] = torch.empty((), dtype=dtype, device="cpu")
