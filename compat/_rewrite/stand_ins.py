"""Make a stand-in for an input that Dynamo does not pass, from the sizes of those that it does.

Saved `aot_compile` code names these classes, so they stay here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import sympy
import torch
from torch import fx

from .._dynamo.examples import dimension_reader, dimensions, example_of, expression, hint, is_symbol


class Place(NamedTuple):
    """Where a symbol's value is among some arguments."""

    position: int
    kind: str
    axis: int | None

    def read(self, args: Sequence[object]) -> int:
        return int(hint(dimension_reader(self.kind, self.axis)(args[self.position])))


def symbol_places(nodes: Sequence[fx.Node]) -> dict[sympy.Symbol, Place]:
    """Return for each symbol the first place at which one of these placeholders has it."""
    places: dict[sympy.Symbol, Place] = {}
    for position, node in enumerate(nodes):
        for kind, axis, _, symbol in dimensions(example_of(node)):
            if kind != "BASE" and is_symbol(symbol):
                places.setdefault(symbol, Place(position, kind, axis))
    return places


@dataclass(frozen=True)
class StandIn:
    """The recipe for an integer, or for a tensor whose values nothing reads."""

    # The integer, or the tensor's sizes and then its strides.
    formulas: tuple[sympy.Expr, ...]
    # Where among Dynamo's arguments their symbols are. Any other keeps its traced value.
    places: Mapping[sympy.Symbol, Place]
    dtype: torch.dtype | None = None
    device: torch.device | None = None

    @classmethod
    def like(
        cls, example: torch.Tensor | torch.SymInt, places: Mapping[sympy.Symbol, Place]
    ) -> StandIn:
        """Return the recipe for a fake tensor or a symbolic integer."""
        numbers: list[object] = [example]
        if isinstance(example, torch.Tensor):
            numbers = [*example.shape, *example.stride()]
        traced = {expression(n): sympy.Integer(hint(n) or 0) for n in numbers}
        unknown = {s: value for s, value in traced.items() if is_symbol(s) and s not in places}
        formulas = [sympy.sympify(expression(number)).xreplace(unknown) for number in numbers]
        formulas = [
            formula if formula.free_symbols <= places.keys() else traced[expression(number)]
            for formula, number in zip(formulas, numbers, strict=True)
        ]
        used = {symbol: places[symbol] for formula in formulas for symbol in formula.free_symbols}
        if isinstance(example, torch.Tensor):
            return cls(tuple(formulas), used, example.dtype, example.device)
        return cls(tuple(formulas), used)

    def __call__(self, args: Sequence[object]) -> object:
        """Return the stand-in for a call to which Dynamo has given these arguments."""
        values = {symbol: sympy.Integer(place.read(args)) for symbol, place in self.places.items()}
        numbers = [int(formula.xreplace(values)) for formula in self.formulas]
        if self.dtype is None:
            return numbers[0]
        rank = len(numbers) // 2
        sizes = numbers[:rank]
        strides = numbers[rank:]
        template = torch.empty_strided(sizes, strides, dtype=self.dtype, device="meta")
        # Under deterministic algorithms `torch.empty` fills its memory. A bare storage is never
        # touched, so the system does not commit it.
        memory = torch.UntypedStorage(template.untyped_storage().nbytes(), device=self.device)
        return torch.empty(0, dtype=self.dtype, device=self.device).set_(memory, 0, sizes, strides)
