"""Give the graph its weights as `get_attr` nodes, each where the code loaded the attribute.

A graph module lists its parameters in the order of these nodes, and AOTAutograd passes them so.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import fx, nn

from ..._base.paths import AccessPath, Key
from ..._dynamo import guards
from ..._dynamo.examples import example_of, hint
from ..._dynamo.graphs import Member, attribute_of, source_of
from ..._dynamo.inputs import is_marked_dynamic
from ..._dynamo.layer_copies import tensors_of
from ..._dynamo.release import RELEASE
from ..._dynamo.sources import Source
from ..._options import Options
from ..._order.result import Analysis
from ..editor import GraphEditor
from ..names import member_name
from .decisions import Decisions


def choose(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Choose the inputs that become attributes, and fix their sizes as torch 2.3 did."""
    if analysis.guardable is None or options.weights == "inputs":
        return
    history = guards.history_of(analysis.guardable.frame)
    tensors = [t for t in analysis.inputs if t.role == "tensor" and t.location.path]
    # Dynamo raises if a size that the user has marked turns out to be fixed.
    may_fix_sizes = not any(is_marked_dynamic(tensor.value) for tensor in tensors)
    for weight in tensors:
        if not weight.is_owned or weight.is_replaced:
            continue
        path = weight.record.path
        sizes = [size for size in example_of(weight.node).shape if isinstance(size, torch.SymInt)]
        sizes = [size for size in sizes if type(hint(size)) is int]
        decisions.weights.append(weight)
        decisions.removed_inputs[weight.node.name] = "unused"
        if sizes and not history.may_guard(path, weight.value.shape):
            decisions.resized_weights.add(weight)
            decisions.fixed_values[path] = "any"
        elif sizes and may_fix_sizes:
            decisions.fixed_symbols += sizes
            decisions.fixed_values[path] = weight.value.shape


class _Candidate(NamedTuple):
    """A tensor that needs a `get_attr` node: its placeholder, or the node that Dynamo gave it."""

    key: Key
    node: fx.Node
    source: Source


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan a `get_attr` node for each chosen weight, and move those that Dynamo made itself."""
    if analysis.guardable is None or options.weights == "inputs":
        return
    gm = analysis.gm
    loads = analysis.guardable.walk.loads
    chosen = [
        weight for weight in decisions.weights if weight.node.name in decisions.removed_inputs
    ]
    candidates = [_Candidate(weight.key, weight.node, weight.source) for weight in chosen]
    for node in gm.graph.nodes:
        if node.op == "get_attr" and torch.is_tensor(tensor := attribute_of(gm, node.target)):
            candidates.append(_Candidate(id(tensor), node, source_of(gm, node.target)))
    # A weight whose load the walk did not see is placed at its first use.
    ranks: dict[Key, int] = {key: rank for rank, key in enumerate(loads)}
    by_load = sorted(candidates, key=lambda candidate: ranks.get(candidate.key, len(ranks)))
    attributes = []
    for key, node, source in by_load:
        path = analysis.paths.get(key)
        keeps_name = node.op == "get_attr" and (RELEASE.keeps_weights or source is None)
        after = loads.get(key) if isinstance(key, int) and analysis.is_whole else None
        attributes.append(
            Attribute(
                node.name,
                source,
                analysis.declaration.naming_path(path) if path and not keeps_name else None,
                was_seen_loading=key in ranks,
                loaded_after=after.name if after else None,
                is_written=node in decisions.written_weights,
            )
        )
    if by_load != candidates or any(attribute.path for attribute in attributes):
        decisions.rewrites.append(AttachWeights(tuple(attributes)))


@dataclass(frozen=True)
class Attribute:
    # Its placeholder, or the `get_attr` node that Dynamo itself made.
    node_name: str
    source: Source
    # What its name is made from. None where Dynamo's name stays.
    path: AccessPath | None
    was_seen_loading: bool
    # The node that came last before the code loaded it.
    loaded_after: str | None
    # AOTAutograd fails on a tensor that is changed in place and that a module lists twice.
    is_written: bool


@dataclass(frozen=True)
class AttachWeights:
    name: ClassVar[str] = "weights"
    # In the order of loading.
    attributes: tuple[Attribute, ...]

    def apply(self, editor: GraphEditor) -> None:
        places = self._places(editor)
        for attribute, place in reversed(places.items()):
            old = editor.nodes[attribute.node_name]
            target = _target(attribute, editor)
            with editor.graph.inserting_before(place):
                node = editor.graph.create_node("get_attr", target, name=target.lower())
            node.meta = {key: value for key, value in old.meta.items() if key != "grapharg"}
            old.replace_all_uses_with(node)
        for attribute in places:
            if editor.nodes[attribute.node_name].op == "get_attr":
                editor.graph.erase_node(editor.nodes[attribute.node_name])

    def _places(self, editor: GraphEditor) -> dict[Attribute, fx.Node]:
        """Return the node ahead of which each used attribute is read, last attribute first."""
        positions = editor.positions()
        nodes = list(editor.graph.nodes)
        earliest = positions[editor.first_statement()]
        latest = len(nodes) - 1
        places = {}
        for attribute in reversed(self.attributes):
            old = editor.nodes[attribute.node_name]
            if old.users and (old.op == "get_attr" or attribute.node_name in editor.state.weights):
                position = min(positions[user] for user in old.users)
                if attribute.was_seen_loading:
                    after = editor.nearest_surviving(attribute.loaded_after)
                    wanted = max(earliest, positions[after] + 1) if after else earliest
                    position = latest = min(latest, wanted, position)
                places[attribute] = nodes[position]
        return places


def _target(attribute: Attribute, editor: GraphEditor) -> str:
    """Return the name under which the new module has this tensor, adding it if need be."""
    old = editor.nodes[attribute.node_name]
    if attribute.path is None:
        return str(old.target)
    if old.op == "get_attr" and old.target == member_name(attribute.path):
        return str(old.target)
    if attribute.node_name in editor.state.weights:
        tensor = editor.state.weights[attribute.node_name]
    else:
        tensor = attribute_of(editor.original, old.target)
    if attribute.is_written and (name := _name_inside_a_layer(editor, tensor)):
        return name
    return editor.add_member(id(tensor), Member(tensor, attribute.source), attribute.path)


def _name_inside_a_layer(editor: GraphEditor, tensor: object) -> str | None:
    """Return the dotted name under which one of the graph's layers has this tensor, if any."""
    for layer_name, (layer, _) in editor.members.items():
        if isinstance(layer, nn.Module):
            for name, layer_tensor in tensors_of(layer):
                if layer_tensor is tensor:
                    return f"{layer_name}.{name}"
    return None
