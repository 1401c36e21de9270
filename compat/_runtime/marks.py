"""Mark a graph whose text a backend has already seen with other weights.

A backend may cache its code by `gm.code`, in which the weights do not show. It would then run a
further model, or an updated one, with the weights of the first.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
import xxhash
from torch import fx

from .weights.digest import Snapshot, content_digest


class Marks:
    """Remembers with which weights one backend has got each graph."""

    def __init__(self) -> None:
        # By a graph's operations, a digest of its first weights.
        self._first_weights: dict[int, int] = {}
        # By their values, the identities of the weights that have been marked.
        self._owners: dict[str, list[int]] = {}

    def note_graph(self, gm: fx.GraphModule, snapshot: Snapshot) -> bool:
        """Note a graph with these weights, and return whether it first came with other ones."""
        operations = tuple((node.op, _name_of(node)) for node in gm.graph.nodes)
        weights = hash((_identity(snapshot.weights), repr(snapshot.digests)))
        return self._first_weights.setdefault(hash(operations), weights) != weights

    def mark_for(self, weights: Mapping[str, torch.Tensor]) -> str:
        """Return a mark that only these weights get. It is the same in another process."""
        values = content_digest(weights)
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
        put_mark(gm, content_digest(weights))


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _identity(weights: Mapping[str, torch.Tensor]) -> int:
    return hash(tuple(map(id, weights.values())))
