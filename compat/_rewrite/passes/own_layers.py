"""Give the graph copies of the layers that Dynamo's own graph calls, as it does on torch 2.4.

Dynamo neither passes nor guards their weights, so the cache looks them up at each call.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from ..._dynamo.graphs import Member, attribute_of, is_ddp_part, source_of
from ..._dynamo.layer_copies import copy_layer, tensors_of
from ..._dynamo.modules import has_hooks_inside, layer_key
from ..._dynamo.release import RELEASE
from ..._dynamo.sources import is_from_variable, prefixes
from ..._options import Options
from ..._order.layers.matching import has_user_code
from ..._order.result import Analysis
from ..editor import GraphEditor
from ..layout import HeldLayer
from .decisions import Decisions


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan a copy of each layer that has weights, and note where the model has those."""
    if not RELEASE.keeps_weights or analysis.guardable is None or is_ddp_part(analysis.gm):
        return
    gm = analysis.gm
    keys = {}
    for node in gm.graph.nodes:
        member = attribute_of(gm, node.target) if node.op in ("get_attr", "call_module") else None
        if not isinstance(member, nn.Module):
            continue
        names = [f"{node.target}.{name}" for name, _ in tensors_of(member)]
        sources = {name: source_of(gm, name) for name in names}
        sources = {name: source for name, source in sources.items() if is_from_variable(source)}
        decisions.attributes.update(sources)
        # A copy would lose the hooks, and a patched `forward` would still use the model's weights.
        if has_hooks_inside(member) or any("forward" in vars(part) for part in member.modules()):
            continue
        for source in prefixes(next(iter(sources.values()), None)):
            layer = analysis.locate(source).value
            if isinstance(layer, nn.Module) and layer_key(layer) == layer_key(member):
                keys[str(node.target)] = id(layer)
                is_called = node.op == "call_module"
                held = HeldLayer(source, frozenset(), is_called, has_user_code(layer))
                decisions.layers[id(layer)] = held
    if keys:
        decisions.rewrites.append(CopyLayers(keys))


@dataclass(frozen=True)
class CopyLayers:
    name: ClassVar[str] = "copies of layers"
    # By its target, the id of each layer that was traced.
    keys: Mapping[str, int]

    def apply(self, editor: GraphEditor) -> None:
        for target, key in self.keys.items():
            editor.members[target] = Member(copy_layer(editor.state.layers[key]))
            editor.member_names[key] = target
