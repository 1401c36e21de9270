"""Make constants of the numbers that torch 2.3 did not pass as inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from .._dynamo.describe import example_of, is_scalar, placeholders
from .._dynamo.graphs import new_module
from .layout import Layout, Use
from .names import Members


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


def substitute(
    graph: fx.Graph, nodes: dict[str, fx.Node], layout: Layout, members: Members
) -> None:
    for name, value in layout.constants.items():
        _replace(nodes[name], nodes[value.name] if type(value) is Use else value)
        if nodes[name].op != "placeholder":
            graph.erase_node(nodes[name])
    # A higher-order operator may take the tensor in which Dynamo passes a float.
    floats = {nodes[name]: value for name, value in layout.floats.items()}
    for user in dict.fromkeys(user for node in floats for user in node.users):
        _specialise_subgraphs(user, floats, members)
        for node in floats.keys() & user.all_input_nodes:
            with graph.inserting_before(user):
                tensor = graph.call_function(
                    torch.full, ((), floats[node]), {"dtype": torch.float64}
                )
            tensor.meta["example_value"] = example_of(node)
            user.replace_input_with(node, tensor)


def _replace(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        args, kwargs = fx.map_arg((user.args, user.kwargs), lambda n: value if n is node else n)
        user.args, user.kwargs = args, kwargs


def _specialise_subgraphs(user: fx.Node, floats: dict[fx.Node, float], members: Members) -> None:
    """Replace the operator's subgraphs with copies in which the floats are constants too."""
    operands: list[Any] = []
    fx.node.map_aggregate(user.args, operands.append)  # type: ignore[arg-type]
    for holder in user.all_input_nodes:
        body = members.existing(holder)
        if not isinstance(body, fx.GraphModule) or len(holder.users) > 1:
            continue
        # Dynamo adds a closed-over value to the end of both lists, and names them alike.
        inner = {
            parameter.name: floats[operand]
            for parameter, operand in zip(
                placeholders(body.graph)[::-1], operands[::-1], strict=False
            )
            if operand in floats and parameter.name.startswith(operand.name)
        }
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        graph.output(graph.graph_copy(body.graph, copies))
        layout = Layout({}, [], "native", constants=evaluate(body.graph, inner, {}), floats=inner)
        nested = Members(body)
        substitute(graph, {old.name: new for old, new in copies.items()}, layout, nested)
        members.replace(holder, new_module(body, graph, nested.added))
