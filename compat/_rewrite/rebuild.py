"""Build the backend's graph module. Dynamo reads its own again later, so that is never edited."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .._dynamo import graphs
from . import changing_numbers
from .editor import TRANSLATED, GraphEditor, ModelState
from .layout import Layout

# The key of `node.meta` under which a placeholder has its `Input`.
INPUT = "compat_input"


class LayerCopy(NamedTuple):
    # The layer's key in the layout.
    key: int
    module: nn.Module


class Rebuilt(NamedTuple):
    gm: fx.GraphModule
    layer_copies: tuple[LayerCopy, ...] = ()
    # Each tensor of the model that the graph holds, by its name in the layout.
    tensors: Mapping[str, torch.Tensor] = MappingProxyType({})


class RewriteFailed(Exception):
    """The rewrite with this name has raised `error`."""

    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(name, error)
        self.name = name
        self.error = error

    def __str__(self) -> str:
        return f"{type(self.error).__name__}: {self.error}"


@contextlib.contextmanager
def blaming(rewrite_name: str) -> Iterator[None]:
    """Turn any exception into RewriteFailed for this rewrite."""
    try:
        yield
    except Exception as error:
        raise RewriteFailed(rewrite_name, error) from error


def rebuild(gm: fx.GraphModule, layout: Layout, model: ModelState) -> Rebuilt:
    """Return a graph module that follows the layout and holds this model's state."""
    if layout.keeps_graph:
        return Rebuilt(gm)
    editor = _copy_in_order(gm, layout, state := layout.held_part_of(model))
    for name in layout.attributes.keys() & editor.nodes.keys():
        member = graphs.Member(state.weights[name], layout.attributes[name])
        editor.members[str(editor.nodes[name].target)] = member
    for rewrite in layout.rewrites:
        with blaming(rewrite.name):
            rewrite.apply(editor)
            editor.graph.lint()
    for name, dtype in layout.number_dtypes.items():
        changing_numbers.use_as_tensor(editor.nodes[name], dtype)
    for name in layout.inputs.keys() - layout.order:
        editor.graph.erase_node(editor.nodes[name])  # Fails if a rewrite has left a user behind.
        editor.nodes[name].meta.clear()  # The graph remembers the node, which refers to a weight.
    if layout.output_positions:
        outputs = graphs.outputs_of(editor.graph)
        permuted: Any = tuple(outputs[position] for position in layout.output_positions)
        graphs.output_node(editor.graph).args = (permuted,)
        editor.note_translation("the order of outputs", "the earlier one")
    result = graphs.new_module(gm, editor.graph, editor.members, editor.member_ranks)
    result.meta.update(editor.meta)
    if editor.translations:
        result.meta[TRANSLATED] = editor.translations
    members = {key: editor.members[name].value for key, name in editor.member_names.items()}
    copies = (
        LayerCopy(key, value) for key, value in members.items() if isinstance(value, nn.Module)
    )
    layer_copies = tuple(copies)
    if not layer_copies:
        result.training = editor.is_training
    return Rebuilt(result, layer_copies, state.weights)


def _copy_in_order(gm: fx.GraphModule, layout: Layout, state: ModelState) -> GraphEditor:
    """Copy the graph, with the backend's inputs first and those to be removed behind them."""
    graph = fx.Graph()
    old_nodes = {node.name: node for node in (*gm.graph.nodes, *layout.restored)}
    nodes: dict[str, fx.Node] = {}
    for name in dict.fromkeys([*layout.order, *layout.inputs, *old_nodes]):
        new_name = layout.renamed.get(name)
        nodes[name] = graphs.copy_node(graph, old_nodes[name], lambda n: nodes[n.name], new_name)
    for name in layout.order:
        nodes[name].meta[INPUT] = layout.inputs[name]
    return GraphEditor(gm, graph, nodes, state)
