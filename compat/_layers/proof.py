"""Establish that calling a layer does what its inlined nodes do.

Both run on the same fake tensors. They are equivalent if they come to the same operators on the
same operands, and if every value that leaves the nodes is a part of the layer's result.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from .._base import static
from .._dynamo.examples import example_of
from .._dynamo.fakes import MetaLog, NoFastPath, OperatorLog, as_meta, faking, fits_meta
from .._rewrite.twins import is_setting, twin_of
from .regions import Region

logger = logging.getLogger("compat.proof")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}
# From so many nodes on, a proof is first tried on meta tensors, which are faster than fake ones.
_LARGE = 40
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The nodes of a layer's tensors, by the tensor's id.
Weights = Mapping[int, fx.Node]


@dataclass(frozen=True)
class Proof:
    # The layer's result, on fake tensors.
    result: object
    # By position in the region, the indices that lead to a node's value in that result.
    parts: Mapping[int, tuple[int, ...]]


class Prover:
    def __init__(self, constants: Mapping[str, float]) -> None:
        self._constants = constants
        self._known: dict[str, Proof | None] = {}

    def prove(self, region: Region, call: Arguments, weights: Weights) -> Proof | None:
        signature = self._signature(region, call, weights)
        if signature not in self._known:
            attempts: list[tuple[object, bool]] = [(contextlib.nullcontext(), False)]
            attempts.append((NoFastPath(), False))
            if _is_large_and_plain(region):
                attempts.insert(0, (NoFastPath(), True))
            proofs = (self._try(region, call, weights, *attempt) for attempt in attempts)
            self._known[signature] = next(filter(None, proofs), None)
        return self._known[signature]

    def _try(
        self, region: Region, call: Arguments, weights: Weights, mode: Any, on_meta: bool
    ) -> Proof | None:
        try:
            return self._compare(region, call, weights, mode, on_meta)
        except Exception:  # Wrong arguments may raise anything.
            logger.debug("%s refused %s", type(region.layer).__name__, call, exc_info=True)
            return None

    def _signature(self, region: Region, call: Arguments, weights: Weights) -> str:
        """All that a proof rests on, so that one proof serves a model's repeated layers."""
        numbers: dict[fx.Node, object] = {node: index for index, node in enumerate(region.nodes)}
        tensors: dict[int, int] = {}

        def spell(value: object) -> Any:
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
            return value if static.home(value) in ("builtins", "torch") else id(value)

        steps = [(node.target, node.args, node.kwargs) for node in region.nodes]
        state = [(type(m), m._parameters, m._buffers, _settings(m)) for m in region.layer.modules()]
        everything: Any = call, steps, state, region.autocasts
        return repr(map_aggregate(everything, spell))

    def _compare(
        self, region: Region, call: Arguments, weights: Weights, mode: Any, on_meta: bool
    ) -> Proof | None:
        outside: list[fx.Node] = []
        fx.map_arg((call, [node.all_input_nodes for node in region.nodes]), outside.append)
        inside = set(region.nodes)
        examples = {node: example_of(node) for node in outside if node not in inside}
        tensors = {id(e): e for e in examples.values() if isinstance(e, torch.Tensor)}
        log = functools.partial(MetaLog, results={}) if on_meta else OperatorLog
        with torch.no_grad() if on_meta else faking(next(iter(tensors.values())), region.autocasts):
            # Aliases, so that work in place leaves Dynamo's own examples as they are.
            aliases = {
                key: as_meta(one) if on_meta else one.detach() for key, one in tensors.items()
            }
            values: dict[fx.Node, Any] = {
                node: self._constants.get(node.name, aliases.get(id(example), example))
                for node, example in examples.items()
            }
            held: dict[int, torch.Tensor] = {}

            def fake(real: torch.Tensor) -> torch.Tensor:
                if id(real) not in held and weights.get(id(real)) in values:
                    held[id(real)] = values[weights[id(real)]]
                elif id(real) not in held:
                    device = "meta" if on_meta else real.device
                    held[id(real)] = torch.empty(real.shape, dtype=real.dtype, device=device)
                return held[id(real)]

            layer = twin_of(region.layer, fake)
            args, kwargs = fx.map_arg(call, values.__getitem__)
            given = [*aliases.values(), *held.values()]
            with mode, log(given) as called:
                result = layer.forward(*args, **kwargs)
            with mode, log(given) as inlined:
                for node in region.nodes:
                    values[node] = _run(node, values)
        # A part of a tuple that has no node would stay in the graph as a meta tensor.
        if called.operators != inlined.operators or (on_meta and isinstance(result, tuple)):
            return None
        parts = [(called.number(part), indices) for indices, part in _parts(result)]
        numbered = (inlined.number(values[node]) for node in region.nodes)
        pairs = itertools.product(enumerate(numbered), parts)
        return Proof(result, {at: indices for (at, mine), (part, indices) in pairs if mine == part})


def _is_large_and_plain(region: Region) -> bool:
    """It runs only torch's own code, on ordinary tensors with fixed sizes."""
    if len(region.nodes) < _LARGE or region.autocasts:
        return False
    operands = {operand for node in region.nodes for operand in node.all_input_nodes}
    modules = list(region.layer.modules())
    code = [*modules, *(value for m in modules for value in vars(m).values() if callable(value))]
    examples = map(example_of, operands.difference(region.nodes))
    return all(map(static.from_torch, code)) and all(map(fits_meta, examples))


def _settings(module: nn.Module) -> list[tuple[str, object]]:
    """A large container stands by its id, as it is not copied either."""
    own = vars(module).items()
    return [(name, _abridged(value, 4)) for name, value in own if name not in _BOOKKEEPING]


def _abridged(value: Any, depth: int) -> object:
    if not static.is_a(value, list, tuple, set, dict):
        return value
    if not depth or not (is_setting(value) or type(value) is torch.Size):
        return id(value)
    items = value.items() if isinstance(value, dict) else value
    return [_abridged(item, depth - 1) for item in items]


def _run(node: fx.Node, values: Mapping[fx.Node, Any]) -> object:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _parts(
    result: object, indices: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], object]]:
    if isinstance(result, (torch.Tensor, tuple)):
        yield indices, result
    for index, item in enumerate(result if isinstance(result, tuple) else ()):
        yield from _parts(item, (*indices, index))
