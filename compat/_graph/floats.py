"""Make constants of the numbers that torch 2.3 did not pass as inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from .._dynamo.describe import is_scalar
from .layout import Layout, Use


def evaluate(graph: fx.Graph, floats: dict[str, float], others: dict[str, Any]) -> dict[str, Any]:
    """The given constants, and the value of each node that computes a number from them alone."""
    known = dict(others)
    for node in graph.nodes if floats or others else ():
        operands = node.all_input_nodes
        if node.op == "call_method" and node.target == "item" and operands[0].name in floats:
            known[node.name] = floats[operands[0].name]
        elif (
            node.op == "call_function"
            and operands
            and all(n.name in known and type(known[n.name]) is not Use for n in operands)
            and is_scalar(node)
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: known[n.name])
            known[node.name] = node.target(*args, **kwargs)
    return known


def substitute(graph: fx.Graph, nodes: dict[str, fx.Node], layout: Layout) -> None:
    for name, value in layout.constants.items():
        _replace(nodes[name], nodes[value.name] if type(value) is Use else value)
        if name not in layout.inputs:
            graph.erase_node(nodes[name])
    # A subgraph may take the tensor in which Dynamo passes a float, and read the number itself.
    for name, value in layout.floats.items():
        for user in list(nodes[name].users):
            with graph.inserting_before(user):
                tensor = graph.call_function(torch.full, ((), value), {"dtype": torch.float64})
            tensor.meta["example_value"] = nodes[name].meta.get("example_value")
            user.replace_input_with(nodes[name], tensor)


def _replace(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        args, kwargs = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = args, kwargs
