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
    sharing: dict[frozenset[int], list[fx.Node]] = {}
    replaceable = {}
    for node in graph.nodes:
        earlier = sharing.setdefault(memory_of(node), [])
        twin = _out_of_place(node.target) if memory_of(node) else None
        is_local = all(alias.op == "call_function" for alias in earlier)
        last_use = max((positions[user] for alias in earlier for user in alias.users), default=0)
        if twin and earlier and is_local and last_use <= positions[node]:
            replaceable[node] = twin
        earlier.append(node)
    for node, twin in replaceable.items():
        inline(node, lambda *args, twin=twin, **kwargs: twin(*args, **kwargs), context)


def _out_of_place(target: object) -> aten.Operator | None:
    """Return the operator that computes what this one writes into its first argument, or None."""
    packet, _, overload = aten.name_of(target).partition(".")
    if not packet.endswith("_") or torch.Tag.inplace_view in getattr(target, "tags", ()):
        return None
    twin = aten.operator_named(f"{packet[:-1]}.{overload}")
    return twin if twin and aten.signature_of(twin) == aten.signature_of(target) else None
