"""Write an exported program's operators out of place, as torch 2.3 exported them.

Later releases keep `add_` and its like (pytorch#147318).
"""

from __future__ import annotations

import torch
from torch import fx

from .._dynamo.aten import graphs as aten
from .joint import memory_of
from .rewriting import Context, inline


def remove_writes(graph: fx.Graph, context: Context) -> None:
    """Replace each write that nothing but its own result can show."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    # By memory: where its tensors so far are last used, and the memories that the caller can see.
    last_uses: dict[frozenset[int], int] = {}
    outside: set[frozenset[int]] = set()
    replaceable = {}
    for node, position in positions.items():
        memory = memory_of(node)
        twin = _out_of_place(node.target) if memory else None
        if twin and memory not in outside and last_uses.get(memory) == position:
            replaceable[node] = twin
        if node.op != "call_function":
            outside.add(memory)
        last_uses[memory] = max([last_uses.get(memory, 0), *map(positions.__getitem__, node.users)])
    for node, twin in replaceable.items():
        inline(node, lambda *args, twin=twin, **kwargs: twin(*args, **kwargs), context)


def _out_of_place(target: object) -> aten.Operator | None:
    """Return the operator that computes what this one writes into its first argument, or None."""
    packet, _, overload = aten.name_of(target).partition(".")
    if not packet.endswith("_") or torch.Tag.inplace_view in getattr(target, "tags", ()):
        return None
    twin = aten.operator_named(f"{packet[:-1]}.{overload}")
    return twin if twin and aten.signature_of(twin) == aten.signature_of(target) else None
