"""Supply the inputs that torch 2.3 passed though only their sizes or a test of them mattered."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch
from torch import fx

from .._base.code import Code
from .._dynamo.dropped import give_symbols
from .._dynamo.effects import Effects
from .._dynamo.examples import example_of, storages
from .._dynamo.frame import FrameFinder
from .._dynamo.inputs import GraphInput, placeholders
from .._dynamo.sources import NOT_FOUND, follower
from .stand_ins import StandIn, symbol_places


class RestoredInputs:
    """Reads those inputs from the running call's variables, or else makes stand-ins for them."""

    def __init__(self, graph: fx.Graph, inputs: Sequence[GraphInput], code: CodeType) -> None:
        given = symbol_places(placeholders(graph))
        own = symbol_places([restored.node for restored in inputs])
        examples = [example_of(restored.node) for restored in inputs]
        self.stand_ins = [StandIn.like(example, given) for example in examples]
        self._shared_symbols = [(given[s], own[s]) for s in own if s in given]
        self._frames = FrameFinder(code)
        self._follow = follower([restored.source for restored in inputs])
        # AOTAutograd refuses a dynamic input that shares its memory with one that is written.
        written = Effects(graph).written
        self._aliases_written_input = any(storages(example) & written for example in examples)

    def examples(self, inputs: Sequence[GraphInput], given: Sequence[object]) -> list[object]:
        """Return the example inputs for the traced call, for which Dynamo has `given` its own."""
        examples = []
        for restored, stand_in in zip(inputs, self.stand_ins, strict=True):
            example: Any = restored.value
            if restored.role == "tensor":
                example = stand_in(given) if self._aliases_written_input else example.detach()
                give_symbols(example, restored.value)
            examples.append(example)
        return examples

    def values(self, args: Sequence[object]) -> list[object]:
        """Return the inputs for the running call, to which Dynamo has given these arguments."""
        values = None if self._aliases_written_input else self._from_variables(args)
        return values or [stand_in(args) for stand_in in self.stand_ins]

    def added_to(self, code: Code) -> Code:
        """Return a function that calls the code with Dynamo's arguments, followed by these."""
        return lambda *args: code(*args, *self.values(args))

    def _from_variables(self, args: Sequence[object]) -> list[object] | None:
        try:
            values = self._frames.call_with_variables(self._follow)
        except NOT_FOUND:
            return None
        # An outer backend may call the code with other sizes than the function was given.
        if any(given.read(args) != own.read(values) for given, own in self._shared_symbols):
            return None
        return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]
