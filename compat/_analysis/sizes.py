"""Place and name dynamic sizes as torch 2.3 did: each just before the first tensor that has it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from .._base.paths import Key
from .._dynamo.examples import Dimension, expression
from .._dynamo.inputs import GraphInput

Placed = TypeVar("Placed", bound=GraphInput)


class Size(NamedTuple):
    name: str
    # The first tensor that has this size, and where it has it.
    holder: Key
    dimension: Dimension


def place_sizes(
    keys: Iterable[Key], inputs: Sequence[Placed], dimensions: Mapping[Key, list[Dimension]]
) -> tuple[list[Placed], dict[Placed, Size]]:
    """The inputs in the order of their keys, with the sizes among them.

    The keys may include values that are no inputs. They had sizes too, which used up numbers.
    """
    by_key = {one.key: one for one in inputs if one.role != "size"}
    # Of several inputs for one size, the first is the one that stays.
    unplaced = {expression(one.value): one for one in inputs[::-1] if one.role == "size"}
    order: list[Placed] = []
    sizes: dict[Placed, Size] = {}
    numbers: dict[Hashable, int] = {}
    for key in keys:
        for dimension in dimensions.get(key, ()):
            number = numbers.setdefault(dimension.created, len(numbers))
            if dimension.what not in ("VALUE", "BASE") and (
                size := unplaced.pop(dimension.expression, None)
            ):
                order.append(size)
                sizes[size] = Size(f"s{number}", key, dimension)
        if key in by_key:
            order.append(by_key[key])
    placed = set(order)
    return order + [one for one in inputs if one not in placed], sizes
