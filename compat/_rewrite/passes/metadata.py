"""Name modules and weights in the graph's metadata as torch 2.3 did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from ..._base.paths import AccessPath
from ..._dynamo.graphs import ORIGINAL_NAMES
from ..._dynamo.modules import module_id
from ..draft import Draft, Topic
from ..names import member_name


@dataclass(frozen=True)
class RestoreMetadata:
    topic: ClassVar[Topic] = "metadata"
    # By the id of the module that was traced.
    paths: Mapping[int, AccessPath]
    # The dotted name of each weight of a module in a variable, by its flat name.
    original_names: Mapping[str, str]

    def apply(self, draft: Draft) -> None:
        """`nn_module_stack` is keyed by the modules' ids now, and was by their names."""
        spelled: dict[str, tuple[str, str]] = {}
        for node in draft.graph.nodes:
            stack: dict[str, tuple[str, type[nn.Module]]] = {}
            for key, (source, cls) in node.meta.get("nn_module_stack", {}).items():
                if key not in spelled:
                    path = self.paths.get(module_id(key))
                    spelled[key] = (member_name(path), path.source()) if path else (key, source)
                stack[spelled[key][0]] = spelled[key][1], cls
            if stack:
                node.meta["nn_module_stack"] = stack
        known = draft.original.meta.get(ORIGINAL_NAMES, {})
        draft.meta[ORIGINAL_NAMES] = {**known, **self.original_names}
