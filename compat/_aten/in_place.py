"""Write an exported program's operators out of place, as torch 2.3 exported them.

Later releases keep `add_` and its like (pytorch#147318).
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._dynamo.aten import graphs as aten
from .joint import memory_of
from .rewriting import Context, Outcome, erase_if_unused, inline

# For each view that a write may go through, the operator that puts the new part into the whole.
_SCATTERS = {"slice.Tensor": "slice_scatter", "select.int": "select_scatter"}


def remove_writes(graph: fx.Graph, context: Context) -> None:
    """Replace each write that only its result shows, or only the tensor whose slice it fills."""
    positions = {node: position for position, node in enumerate(graph.nodes)}
    last_uses = {node: max(map(positions.__getitem__, node.users), default=0) for node in positions}
    # By memory, its tensors that are still to be used. The caller can see the memories `outside`.
    live = collections.defaultdict[frozenset[int], list[fx.Node]](list)
    outside: set[frozenset[int]] = set()
    plain_writes = []
    partial_writes = []
    for node, position in positions.items():
        memory = memory_of(node)
        if not memory:
            continue
        if node.op != "call_function":
            outside.add(memory)
        if memory not in outside and _out_of_place(node.target):
            live[memory] = [tensor for tensor in live[memory] if last_uses[tensor] > position]
            if not live[memory]:
                plain_writes.append(node)
            elif not node.users and live[memory] == _slices_up_to_the_whole(node)[-1:]:
                partial_writes.append(node)
        live[memory].append(node)
    for node in partial_writes:
        _scatter(node, context)
    for node in plain_writes:
        twin: Any = _out_of_place(node.target)
        inline(node, lambda *args, twin=twin, **kwargs: twin(*args, **kwargs), context)


def _slices_up_to_the_whole(write: fx.Node) -> list[fx.Node]:
    """Return the written tensor, the one that it is a slice of, and so on."""
    tensors = write.all_input_nodes[:1]
    while aten.name_of(tensors[-1].target) in _SCATTERS:
        tensors.append(tensors[-1].all_input_nodes[0])
    return tensors


def _scatter(write: fx.Node, context: Context) -> None:
    """Replace a write into a slice by operators that make the whole tensor anew."""
    *slices, whole = tensors = _slices_up_to_the_whole(write)
    if not aten.value_of(whole).is_contiguous():  # Its elements might share their memory.
        return
    twin: Any = _out_of_place(write.target)
    scatters = [getattr(torch.ops.aten, _SCATTERS[aten.name_of(view.target)]) for view in slices]

    def updated(args: Sequence[Any], kwargs: Any, steps: Sequence[Any]) -> object:
        part = twin(*args, **kwargs).to(args[0].dtype)
        for scatter, (parent, *place) in zip(scatters, steps, strict=True):
            part = scatter(parent, part, *place)
        return part

    operands: Any = write.args, write.kwargs, [view.args for view in slices]
    with write.graph.inserting_after(write):
        result = write.graph.call_function(updated, operands)
    result.meta = write.meta | {"val": aten.value_of(whole)}
    for user in list(whole.users):
        if user > result:
            user.replace_input_with(whole, result)
    if inline(result, updated, context) is Outcome.DONE:
        write.graph.erase_node(write)
        erase_if_unused(tensors)
    else:
        result.replace_all_uses_with(whole)
        write.graph.erase_node(result)


def _out_of_place(target: object) -> aten.Operator | None:
    """Return the operator that computes what this one writes into its first argument, or None."""
    packet, _, overload = aten.name_of(target).partition(".")
    if not packet.endswith("_") or torch.Tag.inplace_view in getattr(target, "tags", ()):
        return None
    twin = aten.operator_named(f"{packet[:-1]}.{overload}")
    return twin if twin and aten.signature_of(twin) == aten.signature_of(target) else None
