"""Build the backend's graph module. Dynamo reads its own again later, so that is never edited."""

from __future__ import annotations

from torch import fx

from .._dynamo import graphs
from . import floats, layers, names, permute, weights
from .layout import Layout


def rebuild(gm: fx.GraphModule, layout: Layout) -> fx.GraphModule:
    if layout.keeps_graph:
        return gm
    graph, nodes = permute.copy_in_order(gm.graph, layout)
    members = names.Members(gm)
    floats.substitute(graph, nodes, layout, members)
    layers.fold(graph, nodes, layout, members)
    weights.attach(graph, nodes, layout, members)
    permute.drop_inputs(graph, nodes, layout)
    names.restore_module_stacks(graph, layout)
    result = graphs.new_module(gm, graph, members.added)
    graph.lint()
    return result
