"""The dynamic tensors and integers that Dynamo has traced and left out of the graph's inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from .._base.paths import Key, NumberKey
from .._base.static import MISSING, is_a
from .examples import (
    Dimension,
    dimension_reader,
    dimensions,
    example_of,
    expression,
    is_plain_tensor,
    is_symbol,
)
from .frame import Frame
from .inputs import GraphInput, describe_inputs
from .sources import Locator, Source, dimension_source
from .tracing import current_context

if TYPE_CHECKING:
    from sympy import Symbol


class Traced(NamedTuple):
    """A tensor or an integer for which Dynamo has made symbols."""

    source: Source
    # The fake tensor, or the symbolic integer.
    example: Any


def symbolic_values(frame: Frame | None, locate: Locator) -> dict[Key, Traced]:
    """Return all that Dynamo has made symbols for, whether it passes it or not."""
    by_key: dict[Key, Traced] = {}
    if frame is None:
        return by_key
    for tracked in frame.symbolic_fakes:
        location = locate(tracked.source)
        if location.value is not MISSING and dimensions(tracked.fake):
            is_number = isinstance(tracked.fake, torch.SymInt)
            key = NumberKey(str(location.path)) if is_number else id(location.value)
            by_key[key] = Traced(tracked.source, tracked.fake)
    return by_key


def traced_dimensions(
    traced: Mapping[Key, Traced], inputs: Sequence[GraphInput]
) -> dict[Key, list[Dimension]]:
    """Return the symbols of all that Dynamo looked at, dropped inputs included."""
    by_key = {}
    if any(given.role in ("size", "int") for given in inputs):
        named = (given for given in inputs if given.role in ("tensor", "array", "int"))
        by_key = {given.key: dimensions(example_of(given.node)) for given in named}
    return by_key | {key: dimensions(value.example) for key, value in traced.items()}


def symbols_kept_apart(dropped: Iterable[Traced]) -> set[Hashable]:
    """Return the symbols of these tensors that this torch equates with others, and 2.3 did not.

    For `y.reshape(n, -1)`, 2.3 guarded all axes in one conjunction, from which it learnt nothing.
    This torch guards that `n` divides the number of elements, and then each axis by itself.
    """
    apart: set[Hashable] = set()
    for _, example in dropped:
        for dimension in dimensions(example):
            symbol: Symbol = dimension.first_symbol
            if dimension.kind == "SIZE" and is_symbol(dimension.expression):
                guards = (guard.expr for guard in example.fake_mode.shape_env.guards)
                first = next((guard for guard in guards if guard.has(symbol)), None)
                remainder = first.args[0] if first is not None and first.args else None
                if type(remainder).__name__.endswith("Mod") and remainder.args[1] == symbol:  # type: ignore[union-attr]
                    apart.add(symbol)
    return apart


def keeping_apart(
    symbols: set[Hashable], inputs: Sequence[GraphInput], by_key: dict[Key, list[Dimension]]
) -> list[GraphInput]:
    """Let these symbols stand for themselves, in the returned inputs and in `by_key`."""
    for found in by_key.values():
        for index, dimension in enumerate(found):
            if dimension.first_symbol in symbols:
                found[index] = dimension._replace(expression=dimension.first_symbol)
    own = {
        given: [d.first_symbol for d in dimensions(given.value)]
        for given in inputs
        if given.role == "size"
    }
    return [
        dataclasses.replace(given, size=own[given][0])
        if symbols.intersection(own.get(given, ()))
        else given
        for given in inputs
    ]


def as_inputs(
    dropped: Iterable[Traced], inputs: Sequence[GraphInput], locate: Locator
) -> list[GraphInput]:
    """Return an input for each of these values, and for each size that only they have.

    Their placeholders are like Dynamo's own, and are in a graph of their own.
    """
    graph = fx.Graph()
    passed: set[Hashable] = {expression(size.value) for size in inputs if size.role == "size"}
    # The placeholders refer to their real tensors only weakly.
    tensors = []
    for source, example in dropped:
        if isinstance(example, torch.SymInt):
            _add_placeholder(graph, source, example, example)
            continue
        tensors.append(locate(source).value)
        # The result must not depend on it, not even for a gradient of None.
        _add_placeholder(graph, source, _detached(example), tensors[-1])
        for kind, axis, _, symbol in dimensions(example):
            if kind != "BASE" and is_symbol(symbol) and symbol not in passed:
                passed.add(symbol)
                size = dimension_reader(kind, axis)(example)
                _add_placeholder(graph, dimension_source(source, kind, axis), size, size)
    return describe_inputs(graph, locate)


def can_be_passed(value: Traced, locate: Locator) -> bool:
    """Tell whether it is an integer, or a tensor for which a stand-in can be made."""
    is_tensor = is_a(locate(value.source).value, torch.Tensor) and is_plain_tensor(value.example)
    return is_tensor or isinstance(value.example, torch.SymInt)


def give_symbols(example: torch.Tensor, traced: torch.Tensor) -> None:
    """Have AOTAutograd give an example input the symbols that Dynamo gave the traced tensor."""
    contexts = current_context().tensor_to_context
    contexts[example] = contexts[traced]


def _detached(fake: Any) -> torch.Tensor:
    with fake.fake_mode:
        detached: torch.Tensor = fake.detach()
    return detached


def _add_placeholder(graph: fx.Graph, source: Source, example: object, value: object) -> None:
    is_tensor = isinstance(example, torch.Tensor)
    node = graph.placeholder(
        f"restored_{len(graph.nodes)}", torch.Tensor if is_tensor else torch.SymInt
    )
    fake: Any = example if is_tensor else None
    argument = torch._dynamo.variables.builder.GraphArg(source, value, False, fake, is_tensor)
    node.meta.update(example_value=example, grapharg=argument)
    node._dynamo_source = source  # type: ignore[attr-defined]
