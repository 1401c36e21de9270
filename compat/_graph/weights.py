"""Turn weights that arrive as inputs into `get_attr` nodes on the very same tensors."""

from __future__ import annotations

from torch import fx

from .layout import Layout
from .names import Members


def attach(graph: fx.Graph, nodes: dict[str, fx.Node], layout: Layout, members: Members) -> None:
    kept = set(layout.order)
    pending = {nodes[name]: weight for name, weight in layout.weights.items() if name not in kept}
    for user in list(graph.nodes) if pending else ():
        for placeholder in user.all_input_nodes:
            if weight := pending.pop(placeholder, None):
                target = members.add(id(weight.tensor), weight.tensor, weight.source, weight.path)
                with graph.inserting_before(user):
                    node = graph.create_node("get_attr", target, name=target.lower())
                node.meta = {k: v for k, v in placeholder.meta.items() if k != "grapharg"}
                placeholder.replace_all_uses_with(node)
