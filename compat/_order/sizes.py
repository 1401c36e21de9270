"""Place and name dynamic sizes as torch 2.3 did: each just before the first tensor that has it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from .._dynamo.describe import Dimension, Slot, expression


class Size(NamedTuple):
    name: str
    # The key of the first tensor that has this size, and where it has it.
    holder: Hashable
    dimension: Dimension


def place_sizes(
    keys: Iterable[Hashable], slots: list[Slot], dimensions: dict[Hashable, list[Dimension]]
) -> tuple[list[Slot], dict[Slot, Size]]:
    """The slots in the order of their keys, with the sizes among them.

    The keys may include values that are no inputs. They had sizes too, which used up numbers.
    """
    by_key = {slot.key: slot for slot in slots if slot.role != "size"}
    # Of several inputs for one size, the first is the one that stays.
    unplaced = {expression(slot.value): slot for slot in slots[::-1] if slot.role == "size"}
    order: list[Slot] = []
    sizes: dict[Slot, Size] = {}
    numbers: dict[object, int] = {}
    for key in keys:
        for dimension in dimensions.get(key, ()):
            number = numbers.setdefault(dimension.created, len(numbers))
            if dimension.what not in ("VALUE", "BASE") and (
                slot := unplaced.pop(dimension.expression, None)
            ):
                order.append(slot)
                sizes[slot] = Size(f"s{number}", key, dimension)
        if key in by_key:
            order.append(by_key[key])
    placed = set(order)
    return order + [slot for slot in slots if slot not in placed], sizes
