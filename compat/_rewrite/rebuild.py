"""Build the backend's graph module. Dynamo reads its own again later, so that is never edited."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import fx, nn

from .._dynamo import graphs
from .draft import TRANSLATED, Draft, ModelState, Topic
from .layout import Layout

# The key of `node.meta` under which a placeholder has its `Input`.
INPUT = "compat_input"


class Rebuilt(NamedTuple):
    gm: fx.GraphModule
    # Its copy of each layer, with the layer's key in the layout.
    layer_copies: tuple[tuple[int, nn.Module], ...] = ()


class RewriteFailed(Exception):
    """One rewrite has a fault, which is the cause of this exception."""

    def __init__(self, topic: Topic) -> None:
        super().__init__(topic)
        self.topic = topic


@contextlib.contextmanager
def blaming(topic: Topic) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RewriteFailed(topic) from error


def rebuild(gm: fx.GraphModule, layout: Layout, held: ModelState) -> Rebuilt:
    if layout.keeps_graph:
        return Rebuilt(gm)
    draft = _copy_in_order(gm, layout, held)
    for rewrite in layout.rewrites:
        with blaming(rewrite.topic):
            rewrite.apply(draft)
            draft.graph.lint()
    for name in layout.inputs.keys() - layout.order:
        draft.graph.erase_node(draft.nodes[name])  # Fails if a rewrite has left a user behind.
        draft.nodes[name].meta.clear()  # The graph remembers the node, and this refers to a weight.
    result = graphs.new_module(gm, draft.graph, draft.members, draft.member_ranks)
    result.meta.update(draft.meta)
    if draft.translated:
        result.meta[TRANSLATED] = draft.translated
    copies = {key: draft.members[name].value for key, name in draft.names.items()}
    return Rebuilt(result, tuple((k, v) for k, v in copies.items() if isinstance(v, nn.Module)))


def _copy_in_order(gm: fx.GraphModule, layout: Layout, held: ModelState) -> Draft:
    """Inputs that are to be dropped come after the others."""
    graph = fx.Graph()
    old = {node.name: node for node in gm.graph.nodes}
    nodes: dict[str, fx.Node] = {}
    for name in dict.fromkeys([*layout.order, *layout.inputs, *old]):
        renamed = layout.renamed.get(name)
        nodes[name] = graphs.copy_node(graph, old[name], lambda n: nodes[n.name], renamed)
    for name in layout.order:
        nodes[name].meta[INPUT] = layout.inputs[name]
    return Draft(gm, graph, nodes, held)
