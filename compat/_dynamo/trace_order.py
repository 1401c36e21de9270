"""Undo `canonicalize_output_graph_node_order`, which sorts a graph's nodes (pytorch#181781).

The walk follows the nodes in the order in which the code ran, and torch 2.3 listed the weights so.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from .frame import Frame
from .graphs import output_node


def restore_trace_order(frame: Frame, gm: fx.GraphModule) -> None:
    """Put the operations back into the order in which Dynamo traced them.

    This edits Dynamo's own graph, which is safe because its placeholders and outputs stay.
    """
    is_sorted = getattr(torch._dynamo.config, "canonicalize_output_graph_node_order", False)
    if not is_sorted or frame.output is None:
        return
    variables: Any = frame.output.root_tracer.tracked_proxyable_vt
    ranks: dict[str, int] = {}
    for variable in variables:
        node = variable.as_proxy().node
        if not node._erased:
            ranks.setdefault(node.name, len(ranks))
    # A copy or a part of Dynamo's graph has the same names.
    for graph in {frame.graph, gm.graph}:
        _sort(graph, ranks)
        if graph.owning_module is not None:
            graph.owning_module.recompile()


def _sort(graph: fx.Graph, ranks: Mapping[str, int]) -> None:
    """Sort the calls by rank. One with an effect has kept its place, and is passed by no other."""
    from torch.fx.passes.canonicalize import _is_safe_to_reorder

    calls = [node for node in graph.nodes if node.op.startswith("call")]
    # A node without a rank, such as one that gives a tuple, comes just before its first user.
    keys: dict[fx.Node, int] = {}
    for node in reversed(calls):
        users = [keys[user] for user in node.users if user in keys]
        keys[node] = min([ranks.get(node.name, len(ranks)), *users])
    end = output_node(graph)
    for may_move, run in itertools.groupby(calls, _is_safe_to_reorder):
        nodes = list(run)
        if may_move:
            nodes.sort(key=keys.__getitem__)
        for node in nodes:
            end.prepend(node)
