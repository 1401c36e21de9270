"""Build the backend's graph module. Dynamo reads its own again later, so that is never edited."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from torch import fx

from .._dynamo import graphs
from .._dynamo.inputs import placeholders
from .draft import TRANSLATED, Draft, Holdings, Topic
from .layout import Layout

# The key of `node.meta` under which a placeholder has its `Input`.
INPUT = "compat_input"
_SIZE_ALIAS = re.compile(r"(s\d+) = (s\d+)\n")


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


def rebuild(gm: fx.GraphModule, layout: Layout, held: Holdings) -> fx.GraphModule:
    if layout.keeps_graph:
        return gm
    draft = _copy_in_order(gm, layout, held)
    for rewrite in layout.rewrites:
        with blaming(rewrite.topic):
            rewrite.apply(draft)
            draft.graph.lint()
    for name in layout.inputs.keys() - layout.order:
        draft.graph.erase_node(draft.nodes[name])  # Fails if a rewrite has left a user behind.
        draft.nodes[name].meta.clear()  # The graph remembers the node, and this refers to a weight.
    _keep_sizes_apart(draft.graph)
    result = graphs.new_module(gm, draft.graph, draft.members, draft.member_ranks)
    result.meta.update(draft.meta)
    if draft.translated:
        result.meta[TRANSLATED] = draft.translated
    return result


def _copy_in_order(gm: fx.GraphModule, layout: Layout, held: Holdings) -> Draft:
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


def _keep_sizes_apart(graph: fx.Graph) -> None:
    """A size's node is named after its symbol, which may be another size's target.

    FX would then write `s1 = s0` ahead of `s0 = s1`, and both would have the first one's value.
    """
    renamed = [node for node in placeholders(graph) if node.name != node.target]
    targets = {node.target for node in renamed}
    if any(node.name in targets for node in renamed):
        graph.on_generate_code(lambda _: _assign_at_once)


def _assign_at_once(body: list[str]) -> list[str]:
    pairs = [found.groups() for line in body if (found := _SIZE_ALIAS.fullmatch(line))]
    if not pairs:
        return body
    names, targets = (", ".join(side) for side in zip(*pairs, strict=True))
    return [f"{names} = {targets}\n", *(line for line in body if not _SIZE_ALIAS.fullmatch(line))]
