"""What goes into a walk, and what comes out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._base.paths import Key
from ..._dynamo.frame import Frame
from ..._dynamo.modules import Modules
from ..layers.matching import LayerCall, Matcher, Operand
from ..layers.regions import Region
from .values import Loaded

# A tensor's node, None for a tensor whose node the walk does not know, or an integer's value.
Output = fx.Node | int | None


@dataclass(frozen=True)
class Trace:
    """What Dynamo has made of a frame."""

    frame: Frame
    inputs: Mapping[Key, fx.Node]
    # The inputs that torch 2.3 passed too, judging by their sources.
    movable: frozenset[Key]
    modules: Modules
    regions: list[Region]
    matcher: Matcher
    # The examples of the dynamic tensors and integers that are no inputs.
    dropped: Mapping[Key, Any] = field(default_factory=dict)
    # The inputs that Dynamo makes itself: for `nn.Parameter`, and for each draw from `random`.
    made_parameters: Sequence[torch.Tensor] = ()
    random_values: Mapping[int, torch.Tensor] = field(default_factory=dict)
    # The ids of the modules that the frame is known to assign to.
    assigned: frozenset[int] = frozenset()


class Doubt(NamedTuple):
    """Why the order may not be 2.3's, and where that showed."""

    reason: str
    code: CodeType
    line: int
    # The number of values realised before the doubt arose. Their order is certain.
    certain_count: int


class SizeRead(NamedTuple):
    # Its node, or the id of a tensor that is no input.
    tensor: fx.Node | int
    axis: int
    # How it asked: with these arguments of `size`, or for the whole shape if there are none.
    args: tuple[int, ...]
    kwargs: Mapping[str, int]
    # The node that came last before the code asked.
    after: fx.Node | None


class FunctionCall(NamedTuple):
    """A call of an `autograd.Function`."""

    # Constants and `Operand`s.
    args: tuple[object, ...]
    returns_tensor: bool


@dataclass(frozen=True)
class WalkResult:
    # In order, each tensor, module and integer as it was first realised.
    realised: Mapping[Key, Loaded]
    # In the order of the loads that were used: a tensor's id, and the node that came last before.
    loads: Mapping[int, fx.Node | None]
    size_reads: tuple[SizeRead, ...]
    # The comparisons that have their number on the right, each with the code's own operator.
    mirrored: Mapping[fx.Node, fx.node.Target]
    calls: tuple[LayerCall, ...]
    function_calls: Mapping[fx.Node, FunctionCall]
    # For each node that takes the result of a call without nodes, all its operands as written.
    operands: Mapping[fx.Node, tuple[Operand, ...]]
    # The ids of the modules that the code assigns to, and of the tensors that it replaces.
    changed: frozenset[int]
    # The dropped tensors whose dynamic size is read, and the dropped integers that are operands.
    measured: frozenset[Key]
    # What 2.3 returned, in order and with repeats. Integers may also be constants.
    outputs: tuple[Output, ...]
    # The frame's variables, by their first assignment.
    variable_names: tuple[str, ...]
    # When the code met each object that it may change: by its id, and by each node stored in it.
    store_ranks: Mapping[int | fx.Node, int]
    doubt: Doubt | None
    is_complete: bool
    # An `autograd.Function` gets one tensor, which needs a gradient, in two places.
    repeats_function_operand: bool
