"""One attempt at walking a frame."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple, Protocol

from torch import fx

from .._base.paths import Key
from .._layers.matching import LayerCall, Operand
from .cursor import Cursor
from .decode import Program
from .heap import Heap
from .result import Doubt, SizeRead, Trace, WalkResult
from .values import Cell, Exhausted, Keywords, Tensor, Value

# docs/convention.md compares these with a real model.
MAX_STEPS = 5_000_000
MAX_DEPTH = 100


class Branch(NamedTuple):
    code: CodeType
    line: int
    operation: int


class Activation(Protocol):
    """One running call of a function."""

    code: CodeType
    cells: dict[str, Cell]

    @property
    def line(self) -> int: ...

    @property
    def upcoming_index(self) -> int | None: ...


@dataclass
class Effort:
    """What the attempts on one frame share."""

    steps: int = 0
    programs: dict[CodeType, Program] = field(default_factory=dict)


@dataclass
class Choices:
    # Whether to jump, at each branch that the walk cannot decide.
    jumps: dict[Branch, bool]
    # Those of them that came while the order was still open.
    early: set[Branch] = field(default_factory=set)


@dataclass
class Findings:
    """What will become the `WalkResult`, which explains the fields."""

    loads: dict[int, tuple[int, fx.Node | None]] = field(default_factory=dict)
    size_reads: list[SizeRead] = field(default_factory=list)
    mirrored: dict[fx.Node, fx.node.Target] = field(default_factory=dict)
    calls: list[LayerCall] = field(default_factory=list)
    operands: dict[fx.Node, tuple[Operand, ...]] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    measured: set[Key] = field(default_factory=set)
    doubt: Doubt | None = None
    completed: bool = False

    def note_use(self, nodes: Sequence[fx.Node], operands: Sequence[Tensor]) -> None:
        """An operation, which has made these nodes, takes these tensors."""
        for tensor in operands:
            if tensor.origin and tensor.load:
                key = id(tensor.origin.live)
                if key not in self.loads or tensor.load[0] < self.loads[key][0]:
                    self.loads[key] = tensor.load
        if any(tensor.via is not None for tensor in operands):
            written = tuple(Operand(tensor.node, tensor.via) for tensor in operands)
            self.operands.update(dict.fromkeys(nodes, written))


Caller = Callable[["Walk", Value, Sequence[Value], Keywords], Value]


class Walk:
    """The context that every part of the walk is given."""

    def __init__(
        self, trace: Trace, effort: Effort, jumps: Mapping[Branch, bool], caller: Caller
    ) -> None:
        self.trace, self.effort, self._caller = trace, effort, caller
        # `cursor` follows the subgraph of a higher-order operator while the walk is in one.
        self.cursor = self._outermost = outermost = Cursor(trace.frame.graph, trace.regions)
        self.heap = Heap(trace, lambda: outermost.latest)
        self.found = Findings()
        self.choices = Choices(dict(jumps))
        self.frames: list[Activation] = []

    @property
    def in_subgraph(self) -> bool:
        return self.cursor is not self._outermost

    def call(self, callee: Value, args: Sequence[Value], kwargs: Keywords | None = None) -> Value:
        """Any call may lead to any other, so the function for it is passed in, not imported."""
        return self._caller(self, callee, args, kwargs or {})

    def tick(self) -> None:
        self.effort.steps += 1
        if self.effort.steps > MAX_STEPS:
            raise Exhausted(f"it takes more than {MAX_STEPS:,} steps")

    def enter(self, frame: Activation) -> None:
        if len(self.frames) >= MAX_DEPTH:
            raise Exhausted(f"its calls nest more than {MAX_DEPTH} deep")
        self.frames.append(frame)

    def choose(self, branch: Branch) -> bool:
        if not self.heap.touches.keys() >= self.trace.movable:
            self.choices.early.add(branch)
        return self.choices.jumps.setdefault(branch, False)

    def suspect(self, reason: str, certain: int | None = None) -> None:
        """From here on, or after so many touches, the order is not certain."""
        code = self.frames[-1].code if self.frames else self.trace.frame.code
        line = self.frames[-1].line if self.frames else code.co_firstlineno
        certain = len(self.heap.touches) if certain is None else certain
        self.found.doubt = self.found.doubt or Doubt(reason, code, line, certain)

    def result(self) -> WalkResult:
        found = self.found
        loads = sorted(found.loads.items(), key=lambda item: item[1][0])
        return WalkResult(
            dict(self.heap.touches),
            {key: after for key, (_, after) in loads},
            tuple(found.size_reads),
            dict(found.mirrored),
            tuple(found.calls),
            dict(found.operands),
            frozenset(found.changed),
            frozenset(found.measured),
            found.doubt,
            found.completed,
        )
