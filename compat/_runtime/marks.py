"""Mark a graph whose text a backend has already seen with other weights or layers.

A backend may cache its code by `gm.code`, which shows neither the weights nor a layer's class and
settings. It would then run a further model, or a changed one, with the code of the first.
"""

from __future__ import annotations

import types
import weakref
from collections.abc import Mapping

import torch
import xxhash
from torch import fx

from .._base import static
from .._dynamo.layer_copies import settings_of, tensors_of
from .weights.digest import Snapshot, content_digest

_PLAIN_VALUES = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)
_DEFINITIONS = (type, types.FunctionType, types.BuiltinFunctionType)


class Marks:
    """Remembers with which weights and layers one backend has got each graph."""

    def __init__(self) -> None:
        # By a graph's operations, a hash of the weights and layers that it first came with.
        self._first_states: dict[int, int] = {}
        # By their values, the identities of the weights that have been marked.
        self._owners: dict[str, list[int]] = {}

    def note_graph(self, gm: fx.GraphModule, snapshot: Snapshot) -> bool:
        """Note a graph with these weights, and return whether it first came in another state."""
        operations = tuple((node.op, _name_of(node)) for node in gm.graph.nodes)
        state = hash((_identity(snapshot.weights), repr(snapshot.digests), _hidden_settings(gm)))
        return self._first_states.setdefault(hash(operations), state) != state

    def mark_for(self, gm: fx.GraphModule, weights: Mapping[str, torch.Tensor]) -> str:
        """Return a mark that only these weights and layers get, also in another process."""
        values = _digest_of(gm, weights)
        # Two models that are equal now must not share code that reads the weights of one.
        owners = self._owners.setdefault(values, [])
        if _identity(weights) not in owners:
            owners.append(_identity(weights))
        return xxhash.xxh3_64_hexdigest(f"{values} {owners.index(_identity(weights))}".encode())


def put_mark(gm: fx.GraphModule, mark: str) -> None:
    """Add the mark to the name of the first node that reads a weight or calls a layer."""
    for node in gm.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            node.name = f"{node.name}_{mark}"
            gm.recompile()
            return


def mark_with_own_weights(gm: fx.GraphModule) -> None:
    """Mark a graph of Dynamo's with the values of the weights that it holds, as on torch 2.4."""
    weights = dict([*gm.named_parameters(), *gm.named_buffers()])
    if weights:
        put_mark(gm, _digest_of(gm, weights))


def _digest_of(gm: fx.GraphModule, weights: Mapping[str, torch.Tensor]) -> str:
    return xxhash.xxh3_128_hexdigest(f"{content_digest(weights)} {_hidden_settings(gm)}".encode())


def _hidden_settings(gm: fx.GraphModule) -> str:
    """Describe the classes and settings of the graph's layers, and which weights are trained."""
    layers = [
        (type(module), settings_of(module))
        for module in gm.modules()
        if not isinstance(module, fx.GraphModule)
    ]
    trained = [weight.requires_grad for _, weight in tensors_of(gm)]
    return repr((_spelled(layers), trained))


def _spelled(value: object) -> object:
    """Return a value whose `repr` runs no code of the user's, and differs if the setting does."""
    if type(value) in (list, tuple):
        return [_spelled(item) for _, item in static.entries(value)]
    if type(value) in _PLAIN_VALUES:
        return value
    if static.is_a(value, torch.Tensor, weakref.ref):  # A weight, which has its own digest.
        return None
    if static.is_a(value, *_DEFINITIONS) and static.from_torch(value):
        return static.module_name(value), value.__qualname__  # type: ignore[attr-defined]
    return id(value)


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _identity(weights: Mapping[str, torch.Tensor]) -> int:
    return hash(tuple(map(id, weights.values())))
