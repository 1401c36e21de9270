"""Make example inputs from a later call's arguments, as Dynamo made them from the first call's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from ..examples import SYMBOLIC, dimension_reader, dimensions, example_of, float_symbol, is_symbol
from ..execution.fakes import any_fake
from ..inputs import placeholders
from .symbols import SymbolCopier, detached_like

if TYPE_CHECKING:
    import sympy
    from torch._guards import TracingContext
    from torch._subclasses.fake_tensor import FakeTensorMode


class SymbolReader(NamedTuple):
    """The position of the argument that has a symbol's value, and a function that reads it."""

    position: int
    read: Callable[[Any], float]


class SavedInputs:
    """What Dynamo knows of a graph's inputs while it calls the backend. It holds no real tensor."""

    def __init__(self, nodes: Sequence[fx.Node], examples: Sequence[object]) -> None:
        context: Any = torch._guards.TracingContext.get()
        self.shape_env = context.fake_mode.shape_env
        self._fakes = list(map(example_of, nodes))
        self._arguments = [_without_example(node.meta.get("grapharg")) for node in nodes]
        # By position. DDP's splitter gives fake tensors in the place of real ones.
        self._symbolic_examples: dict[int, object] = {}
        self._contexts: dict[int, object] = {}
        self.symbols: dict[sympy.Symbol, SymbolReader] = {}
        for position, (fake, example) in enumerate(zip(self._fakes, examples, strict=True)):
            if isinstance(example, SYMBOLIC):
                self._symbolic_examples[position] = example
            elif type(example) is torch._subclasses.FakeTensor:
                # Its `grad_fn` would lead to the traced weights.
                self._symbolic_examples[position] = detached_like(example, example)
            elif isinstance(example, torch.Tensor) and example in context.tensor_to_context:
                self._contexts[position] = context.tensor_to_context[example]
            for kind, axis, *symbols in dimensions(fake):
                if kind != "BASE":
                    reader = SymbolReader(position, dimension_reader(kind, axis))
                    for symbol in filter(is_symbol, symbols):
                        self.symbols.setdefault(symbol, reader)
            if (symbol := float_symbol(fake)) is not None:
                self.symbols[symbol] = SymbolReader(position, methodcaller("item"))

    def symbol_values(self, args: Sequence[object]) -> dict[sympy.Symbol, float]:
        return {symbol: read(args[position]) for symbol, (position, read) in self.symbols.items()}

    def copy_symbols(
        self, args: Sequence[object], fake_mode: FakeTensorMode | None
    ) -> SymbolCopier:
        """Give the compilation under way the trace's symbols, with their values in `args`."""
        if any_fake(list(self._symbolic_examples.values())):
            fake_mode = torch._guards.TracingContext.get().fake_mode
        return SymbolCopier(self.shape_env, fake_mode, self.symbol_values(args))

    def renew(
        self,
        args: Sequence[Any],
        copier: SymbolCopier,
        gm: fx.GraphModule,
        positions: Sequence[int],
    ) -> list[object]:
        """Fit a new graph to the compilation under way, and return its example inputs.

        `positions` says where among Dynamo's `args` each of its inputs is.
        """
        context: TracingContext = torch._guards.TracingContext.get()
        fake_mode = copier.fake_mode
        if self.shape_env.var_to_range:
            copier.renew_examples(gm)
        if getattr(gm, "shape_env", None) is not None:
            gm.shape_env = fake_mode.shape_env
        examples = []
        for node, position in zip(placeholders(gm.graph), positions, strict=True):
            example = args[position]
            dtype = getattr(example_of(node), "dtype", None)
            if isinstance(example, torch.Tensor) and dtype not in (None, example.dtype):
                example = example.to(dtype)  # A float that the graph takes in single precision.
            elif position in self._symbolic_examples:
                example = copier.example(self._symbolic_examples[position])
            elif position in self._contexts:
                old = self._contexts[position], self._fakes[position]
                context.tensor_to_context[example] = copier.symbolic_context(*old, example)
                if self.shape_env.var_to_range:
                    _make_fake(node, example, fake_mode, context.tensor_to_context[example])
            if argument := copy.copy(self._arguments[position]):
                argument._example = example
                node.meta["grapharg"] = argument
                if argument.fake_tensor is not None:
                    argument.fake_tensor = example_of(node)
            examples.append(example)
        return examples


def _make_fake(
    node: fx.Node, tensor: torch.Tensor, fake_mode: FakeTensorMode, symbolic_context: Any
) -> None:
    """Give a placeholder the fake tensor that AOTAutograd will also make of the real one."""
    source = symbolic_context.tensor_source
    fake = fake_mode.from_tensor(tensor, source=source, symbolic_context=symbolic_context)
    if fake.layout is torch.strided:
        # A stride that happens to equal a size is taken to be that size. Comparing guards that.
        for inferred, traced in zip(fake.stride(), example_of(node).stride(), strict=True):
            if getattr(getattr(traced, "node", None), "shape_env", None) is fake_mode.shape_env:
                bool(inferred == traced)
    node.meta["example_value"] = fake


def _without_example(argument: Any) -> Any:
    """Return a copy of Dynamo's record of an input, without its reference to the real tensor."""
    if argument is None:
        return None
    argument = copy.copy(argument)
    argument._example = argument.example_strong_ref = None
    return argument
