"""Place and name dynamic sizes as torch 2.3 did: each just before the first tensor that has it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from .._base.paths import Key
from .._dynamo.examples import Dimension
from .._dynamo.inputs import GraphInput

InputType = TypeVar("InputType", bound=GraphInput)


class Size(NamedTuple):
    name: str
    # The first tensor that has this size, and where it has it.
    tensor_key: Key
    dimension: Dimension


@dataclass(frozen=True)
class Placement(Generic[InputType]):
    inputs: list[InputType]
    sizes: dict[InputType, Size]


def place_sizes(
    keys: Iterable[Key], inputs: Sequence[InputType], dimensions: Mapping[Key, list[Dimension]]
) -> Placement[InputType]:
    """Return the inputs in the order of their keys, with the sizes among them and named.

    The keys may include values that are no inputs. They had sizes too, which used up numbers.
    """
    by_key = {given.key: given for given in inputs if given.role != "size"}
    # Of several inputs for one size, the first is the one that stays.
    unplaced = {size.size: size for size in inputs[::-1] if size.role == "size"}
    order: list[InputType] = []
    sizes: dict[InputType, Size] = {}
    numbers: dict[Hashable, int] = {}
    for key in keys:
        for dimension in dimensions.get(key, ()):
            number = numbers.setdefault(dimension.first_symbol, len(numbers))
            if dimension.kind not in ("VALUE", "BASE") and dimension.expression in unplaced:
                order.append(size := unplaced.pop(dimension.expression))
                sizes[size] = Size(f"s{number}", key, dimension)
        if key in by_key:
            order.append(by_key[key])
    placed = set(order)
    return Placement(order + [given for given in inputs if given not in placed], sizes)
