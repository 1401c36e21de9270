"""Establish that calling a layer does what its inlined nodes do.

Both run on the same fake tensors. They are equivalent if they come to the same operators on the
same operands, and if every value that leaves the nodes is a part of the layer's result.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from .. import _static
from .._dynamo.describe import example_of
from .._dynamo.fakes import NoFastPath, Trace, faking
from .._dynamo.regions import Region

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}


@dataclass
class Proof:
    # The layer's result, on fake tensors.
    result: Any
    # By position in the region, the indices that lead to a node's value in that result.
    parts: dict[int, tuple[int, ...]]


def tensors_of(layer: nn.Module) -> dict[int, Any]:
    """Every parameter, buffer and plain tensor attribute in the layer, by id."""
    return {
        id(value): value
        for module in layer.modules()
        for store in (module._parameters, module._buffers, vars(module))
        for value in store.values()
        if _static.is_a(value, torch.Tensor)
    }


def _shell(layer: nn.Module, convert: Callable[[torch.Tensor], Any]) -> nn.Module:
    """A copy of the layer that holds converted tensors. Changes to it stay in it."""

    def copy(value: Any) -> Any:
        if _static.is_a(value, nn.Module):
            made = object.__new__(type(value))
            vars(made).update(copy(vars(value)))
            return made
        if type(value) is list:
            return [copy(item) for item in value]
        if _static.is_a(value, dict) and _static.home(value) in ("builtins", "collections"):
            return type(value)({key: copy(item) for key, item in value.items()})
        return convert(value) if _static.is_a(value, torch.Tensor) else value

    return copy(layer)  # type: ignore[no-any-return]


class Prover:
    def __init__(self, constants: dict[str, Any]) -> None:
        self._constants = constants
        self._known: dict[str, Proof | None] = {}

    def prove(self, region: Region, call: Any, weights: dict[int, fx.Node]) -> Proof | None:
        """`call` is (args, kwargs), with nodes. `weights` has the nodes of the layer's tensors."""
        signature = self._signature(region, call, weights)
        if signature not in self._known:
            self._known[signature] = None
            for mode in (contextlib.nullcontext, NoFastPath):
                with contextlib.suppress(Exception):  # Wrong arguments may raise anything.
                    self._known[signature] = self._compare(region, call, weights, mode())
                if self._known[signature]:
                    break
        return self._known[signature]

    def _signature(self, region: Region, call: Any, weights: dict[int, fx.Node]) -> str:
        """All that a proof rests on, so that one proof serves a model's repeated layers."""
        numbers: dict[Any, Any] = {node: index for index, node in enumerate(region.nodes)}
        tensors: dict[int, int] = {}

        def spell(value: Any) -> Any:
            if isinstance(value, fx.Node):
                if value not in numbers:
                    example = self._constants.get(value.name, example_of(value))
                    # Two nodes may stand for one tensor, which makes them interchangeable.
                    twin = tensors.setdefault(id(example), len(tensors))
                    numbers[value] = len(numbers), twin, spell(example)
                return "%", numbers[value]
            if isinstance(value, torch.Tensor):
                node = weights.get(id(value))
                return (
                    spell(node) if node else (type(value), value.shape, value.dtype, value.device)
                )
            return value if _static.home(value) in ("builtins", "torch") else id(value)

        steps = [(node.target, node.args, node.kwargs) for node in region.nodes]
        state = [
            (
                type(m),
                m._parameters,
                m._buffers,
                [i for i in vars(m).items() if i[0] not in _BOOKKEEPING],
            )
            for m in region.layer.modules()
        ]
        everything: Any = call, steps, state, region.autocasts
        return repr(map_aggregate(everything, spell))

    def _compare(
        self, region: Region, call: Any, weights: dict[int, fx.Node], mode: Any
    ) -> Proof | None:
        outside: list[fx.Node] = []
        fx.map_arg((call, [node.all_input_nodes for node in region.nodes]), outside.append)
        examples = {n: example_of(n) for n in outside if n not in region.nodes}
        tensors = {id(e): e for e in examples.values() if isinstance(e, torch.Tensor)}
        with faking(next(iter(tensors.values())), region.autocasts):
            # Aliases, so that work in place leaves Dynamo's own examples as they are.
            aliases = {key: example.detach() for key, example in tensors.items()}
            values = {
                node: self._constants.get(node.name, aliases.get(id(example), example))
                for node, example in examples.items()
            }
            held = {
                key: values.get(weights.get(key))  # type: ignore[arg-type]
                if weights.get(key) in values
                else torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                for key, tensor in tensors_of(region.layer).items()
            }
            layer = _shell(region.layer, lambda tensor: held[id(tensor)])
            args, kwargs = fx.map_arg(call, values.__getitem__)
            given: list[Any] = [*aliases.values(), *held.values()]
            with mode, Trace(given) as called:
                result = layer.forward(*args, **kwargs)
            with mode, Trace(given) as inlined:
                for node in region.nodes:
                    values[node] = _run(node, values)
        if called.operators != inlined.operators:
            return None
        parts = [(called.number(part), indices) for indices, part in _parts(result)]
        numbered = (inlined.number(values[node]) for node in region.nodes)
        pairs = itertools.product(enumerate(numbered), parts)
        return Proof(result, {at: indices for (at, mine), (part, indices) in pairs if mine == part})


def _run(node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _parts(result: Any, indices: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(result, (torch.Tensor, tuple)):
        yield indices, result
    for index, item in enumerate(result if isinstance(result, tuple) else ()):
        yield from _parts(item, (*indices, index))
