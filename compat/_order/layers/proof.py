"""Establish that calling a layer does what its inlined nodes do.

Both run on the same fake tensors. They are equivalent if they come to the same operators on the
same operands, and if every value that leaves the nodes is a part of the layer's result.
Two quicker proofs are tried first: `replay` for a small layer, and meta tensors for a large one.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from ..._base import static
from ..._dynamo.examples import example_of
from ..._dynamo.execution.fakes import MetaLog, NoFastPath, OperatorLog, as_meta, faking, fits_meta
from ..._dynamo.layer_copies import copy_layer, settings_of
from .regions import Region
from .replay import Replay, Values, can_replay

logger = logging.getLogger("compat.proof")
_NODES_OF_A_LARGE_LAYER = 40
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The nodes of a layer's tensors, by the tensor's id.
Weights = Mapping[int, fx.Node]


@dataclass(frozen=True)
class Proof:
    # The layer's result, on fake tensors.
    result: object
    # By position in the region, the indices that lead to a node's value in that result.
    parts: Mapping[int, tuple[int, ...]]


@dataclass(frozen=True)
class _Attempt:
    """One way to run a layer and its nodes."""

    allows_fast_path: bool
    on_meta: bool = False
    by_replay: bool = False

    def alias(self, example: torch.Tensor) -> torch.Tensor:
        """Return a tensor to run on, so that work in place leaves Dynamo's example as it is."""
        if self.by_replay:  # Nothing runs.
            return example
        alias: torch.Tensor = as_meta(example) if self.on_meta else example.detach()
        return alias


class _Refused(Exception):
    """The layer or its nodes cannot run on these arguments."""


class Prover:
    def __init__(self, constants: Mapping[str, float]) -> None:
        self._constants = constants
        self._proofs: dict[str, Proof | None] = {}

    def prove(self, region: Region, call: Arguments, weights: Weights) -> Proof | None:
        """Return a proof that this call of the region's layer does what its nodes do, or None."""
        signature = self._signature(region, call, weights)
        if signature not in self._proofs:
            attempts = [_Attempt(allows_fast_path=True), _Attempt(allows_fast_path=False)]
            if _is_large_and_plain(region):
                attempts.insert(0, _Attempt(allows_fast_path=False, on_meta=True))
            elif can_replay(region.nodes):
                attempts.insert(0, _Attempt(allows_fast_path=False, by_replay=True))
            proofs = (self._try(region, call, weights, attempt) for attempt in attempts)
            self._proofs[signature] = next(filter(None, proofs), None)
        return self._proofs[signature]

    def _try(
        self, region: Region, call: Arguments, weights: Weights, attempt: _Attempt
    ) -> Proof | None:
        try:
            return self._compare(region, call, weights, attempt)
        except (AttributeError, ImportError):  # Not from the layer's run: torch has moved a name.
            raise
        except Exception:
            logger.debug("%s refused %s", type(region.layer).__name__, call, exc_info=True)
            return None

    def _signature(self, region: Region, call: Arguments, weights: Weights) -> str:
        """Return a cache key for the proof, so that a model's repeated layers share one."""
        numbers: dict[fx.Node, object] = {node: index for index, node in enumerate(region.nodes)}
        tensors: dict[int, int] = {}

        def spell(value: object) -> Any:
            if isinstance(value, fx.Node):
                if value not in numbers:
                    example = self._constants.get(value.name, example_of(value))
                    # Two nodes may stand for one tensor, which makes them interchangeable.
                    tensor_number = tensors.setdefault(id(example), len(tensors))
                    numbers[value] = len(numbers), tensor_number, spell(example)
                return "%", numbers[value]
            if isinstance(value, torch.Tensor):
                node = weights.get(id(value))
                return (
                    spell(node) if node else (type(value), value.shape, value.dtype, value.device)
                )
            return value if static.module_name(value) in ("builtins", "torch") else id(value)

        steps = [(node.target, node.args, node.kwargs) for node in region.nodes]
        state = [
            (type(module), module._parameters, module._buffers, settings_of(module))
            for module in region.layer.modules()
        ]
        everything: Any = call, steps, state, region.autocasts
        return repr(map_aggregate(everything, spell))

    def _compare(
        self, region: Region, call: Arguments, weights: Weights, attempt: _Attempt
    ) -> Proof | None:
        """Run the layer and its nodes, and return a proof if they did the same."""
        operands: list[fx.Node] = []
        fx.map_arg((call, [node.all_input_nodes for node in region.nodes]), operands.append)
        inside = set(region.nodes)
        examples = {node: example_of(node) for node in operands if node not in inside}
        tensors = {id(e): e for e in examples.values() if isinstance(e, torch.Tensor)}
        if not tensors:
            return None
        if attempt.on_meta:
            context: contextlib.AbstractContextManager[None] = torch.no_grad()
        else:
            context = faking(next(iter(tensors.values())), region.autocasts)
        with context:
            aliases = {key: attempt.alias(tensor) for key, tensor in tensors.items()}
            values: Values = {
                node: self._constants.get(node.name, aliases.get(id(example), example))
                for node, example in examples.items()
            }
            fake_weights: dict[int, torch.Tensor] = {}

            def to_fake(real: torch.Tensor) -> torch.Tensor:
                if id(real) not in fake_weights and weights.get(id(real)) in values:
                    fake_weights[id(real)] = values[weights[id(real)]]
                elif id(real) not in fake_weights:
                    device = "meta" if attempt.on_meta else real.device
                    fake_weights[id(real)] = torch.empty(
                        real.shape, dtype=real.dtype, device=device
                    )
                return fake_weights[id(real)]

            layer = copy_layer(region.layer, to_fake)
            args, kwargs = fx.map_arg(call, values.__getitem__)
            forward = functools.partial(layer.forward, *args, **kwargs)
            if attempt.by_replay:
                return _prove_by_replay(forward, region, values)
            inputs = [*aliases.values(), *fake_weights.values()]
            return _prove_by_operators(forward, region, values, inputs, attempt)


def _prove_by_replay(forward: Callable[[], object], region: Region, values: Values) -> Proof | None:
    """Return a proof if the layer calls the nodes' functions, in order and with their arguments."""
    replay = Replay(region.nodes, values)
    with replay, _refusing():
        result = forward()
    if replay.pending or not isinstance(result, torch.Tensor):
        return None
    positions = [index for index, node in enumerate(region.nodes) if values[node] is result]
    return Proof(result, dict.fromkeys(positions, ())) if positions else None


def _prove_by_operators(
    forward: Callable[[], object],
    region: Region,
    values: Values,
    inputs: list[torch.Tensor],
    attempt: _Attempt,
) -> Proof | None:
    """Return a proof if the layer and its nodes run the same operators on the same operands."""
    mode = contextlib.nullcontext() if attempt.allows_fast_path else NoFastPath()
    new_log = MetaLog if attempt.on_meta else OperatorLog
    with mode, new_log(inputs).recording() as layer_log, _refusing():
        result = forward()
    with mode, new_log(inputs).recording() as nodes_log, _refusing():
        for node in region.nodes:
            values[node] = _run(node, values)
    if layer_log.operators != nodes_log.operators:
        return None
    # A part of a tuple that has no node would stay in the graph as a meta tensor.
    if attempt.on_meta and isinstance(result, tuple):
        return None
    parts = {}
    for position, node in enumerate(region.nodes):
        for indices, part in _parts(result):
            if layer_log.number(part) == nodes_log.number(values[node]):
                parts[position] = indices
    return Proof(result, parts)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """Turn any exception into `_Refused`, since a call with wrong arguments may raise anything."""
    try:
        yield
    except Exception as error:
        raise _Refused from error


def _is_large_and_plain(region: Region) -> bool:
    """Tell whether a layer is large, and runs only torch's code on plain tensors of fixed sizes."""
    if len(region.nodes) < _NODES_OF_A_LARGE_LAYER or region.autocasts:
        return False
    operands = {operand for node in region.nodes for operand in node.all_input_nodes}
    modules = list(region.layer.modules())
    functions = [value for module in modules for value in vars(module).values() if callable(value)]
    examples = map(example_of, operands.difference(region.nodes))
    return all(map(static.from_torch, [*modules, *functions])) and all(map(fits_meta, examples))


def _run(node: fx.Node, values: Values) -> object:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _parts(
    result: object, indices: tuple[int, ...] = ()
) -> Iterator[tuple[tuple[int, ...], object]]:
    """Yield each tensor and tuple in a result, with the indices that lead to it."""
    if isinstance(result, (torch.Tensor, tuple)):
        yield indices, result
    for index, item in enumerate(result if isinstance(result, tuple) else ()):
        yield from _parts(item, (*indices, index))
