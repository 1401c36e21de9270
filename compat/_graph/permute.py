"""Copy a graph with its placeholders in the layout's order."""

from __future__ import annotations

from torch import fx

from .._dynamo.graphs import copy_node
from .layout import Layout

INPUT = "compat_input"


def copy_in_order(original: fx.Graph, layout: Layout) -> tuple[fx.Graph, dict[str, fx.Node]]:
    """The copy, and its nodes by their names in the original. Inputs to be dropped come last."""
    graph = fx.Graph()
    old = {node.name: node for node in original.nodes}
    nodes: dict[str, fx.Node] = {}
    for name in dict.fromkeys([*layout.order, *layout.inputs, *old]):
        nodes[name] = copy_node(graph, old[name], lambda n: nodes[n.name], layout.renamed.get(name))
    for name in layout.order:
        nodes[name].meta[INPUT] = layout.inputs[name]
    return graph, nodes


def drop_inputs(graph: fx.Graph, nodes: dict[str, fx.Node], layout: Layout) -> None:
    """Erasing fails if a rewrite has left a user behind."""
    for name in layout.inputs.keys() - layout.order:
        graph.erase_node(nodes[name])
