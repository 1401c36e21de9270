"""Name modules and weights in the graph's metadata as torch 2.3 did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from ..._base import static
from ..._base.paths import AccessPath
from ..._dynamo.graphs import ORIGINAL_NAMES
from ..._dynamo.modules import module_id
from ..._options import Options
from ..._order.result import Analysis
from ..editor import GraphEditor
from ..names import flat_name, member_name
from .decisions import Decisions


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan to restore the metadata of a graph that holds weights or layers."""
    if analysis.walked is None or not (decisions.weights or decisions.layers):
        return
    paths = {}
    original_names = {}
    for value in analysis.walked.walk.realised.values():
        if value.path and static.is_a(value.live, nn.Module):
            path = paths[id(value.live)] = analysis.declaration.naming_path(value.path)
            if path.base is None and path.step == "local":
                for name, _ in (*value.live.named_parameters(), *value.live.named_buffers()):
                    original_names[flat_name(f"{path.source()}.{name}")] = name
    modules = (value.live for value in analysis.walked.walk.realised.values())
    is_training = any(m.training for m in modules if static.is_a(m, nn.Module))
    decisions.rewrites.append(RestoreMetadata(paths, original_names, is_training))


@dataclass(frozen=True)
class RestoreMetadata:
    name: ClassVar[str] = "metadata"
    # By the id of the module that was traced.
    paths: Mapping[int, AccessPath]
    # The dotted name of each weight of a module in a variable, by its flat name.
    original_names: Mapping[str, str]
    # One of the modules is in training mode.
    is_training: bool

    def apply(self, editor: GraphEditor) -> None:
        """Key each `nn_module_stack` by the modules' names, where this torch uses their ids."""
        names = {key: (member_name(path), path.source()) for key, path in self.paths.items()}
        for node in editor.graph.nodes:
            stack = {}
            for key, (source, cls) in node.meta.get("nn_module_stack", {}).items():
                name, source = names.get(module_id(key), (key, source))
                stack[name] = source, cls
            if stack:
                node.meta["nn_module_stack"] = stack
        editor.is_training = self.is_training
        known = editor.original.meta.get(ORIGINAL_NAMES, {})
        editor.meta[ORIGINAL_NAMES] = {**known, **self.original_names}
