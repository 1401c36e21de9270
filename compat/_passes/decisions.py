"""What the passes decide about a graph, and what a later pass needs to know of an earlier one."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import fx

from .._analysis.result import AnalysedInput
from .._problems import Problem
from .._rewrite.editor import Rewrite
from .._rewrite.layout import HeldLayer

# Each value that a guard fixes costs a whole trace, so an input gets only this many.
MAX_FIXED_VALUES = 3


@dataclass
class Decisions:
    rewrites: list[Rewrite] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    # By name, the placeholders that the backend does not get, and what a report says of each.
    removed_inputs: dict[str, str] = field(default_factory=dict)

    # What the graph holds of the model. A layer's key is the id of the one that was traced.
    weights: list[AnalysedInput] = field(default_factory=list)
    floats: list[AnalysedInput] = field(default_factory=list)
    layers: dict[int, HeldLayer] = field(default_factory=dict)
    # The weights that cannot be held, because their size keeps changing.
    resized_weights: set[AnalysedInput] = field(default_factory=set)
    # For each weight that a folded layer has and the graph changes in place, that layer's key.
    written_weights: dict[fx.Node, int] = field(default_factory=dict)
    # The nodes that a folded call of `forward` replaces, but for each call's last.
    inside_forward_calls: set[str] = field(default_factory=set)

    # The symbols for Dynamo to guard, and the values that this fixes, by path.
    fixed_symbols: list[torch.SymInt] = field(default_factory=list)
    fixed_values: dict[str, Hashable] = field(default_factory=dict)
