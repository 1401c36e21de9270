"""What the passes decide about a graph, and what a later pass needs to know of an earlier one."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import fx

from ..._base.problem import Problem
from ..._dynamo.sources import Source
from ..._order.result import AnalysedInput
from ..editor import Rewrite
from ..layout import HeldLayer


@dataclass
class Decisions:
    rewrites: list[Rewrite] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # By name, the placeholders that the backend does not get, and what a report says of each.
    removed_inputs: dict[str, str] = field(default_factory=dict)

    # What the graph holds of the model. A layer's key is the id of the one that was traced.
    weights: list[AnalysedInput] = field(default_factory=list)
    numbers: list[AnalysedInput] = field(default_factory=list)
    layers: dict[int, HeldLayer] = field(default_factory=dict)
    # The weights that Dynamo's own graph holds, as `Layout.attributes` lists them.
    attributes: dict[str, Source] = field(default_factory=dict)
    # The weights whose sizes no guard fixes, because they have had too many.
    resized_weights: set[AnalysedInput] = field(default_factory=set)
    # For each weight that a folded layer has and the graph changes in place, that layer's key.
    written_weights: dict[fx.Node, int] = field(default_factory=dict)
    # The nodes that a folded call of `forward` replaces, but for each call's last.
    inside_forward_calls: set[str] = field(default_factory=set)

    # The symbols for Dynamo to guard, and the values that this fixes, by path.
    fixed_symbols: list[torch.SymInt] = field(default_factory=list)
    fixed_values: dict[str, Hashable] = field(default_factory=dict)
