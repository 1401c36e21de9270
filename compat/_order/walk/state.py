"""One attempt at walking a frame."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple, Protocol

from torch import fx

from ..._base.paths import Key
from ..layers.matching import LayerCall, Operand
from .cursor import Cursor
from .decode import Program
from .heap import Heap
from .result import Doubt, FunctionCall, Output, SizeRead, Trace
from .values import Cell, Keywords, Load, OutOfBudget, Tensor, Value

# docs/convention.md compares these with a real model.
MAX_STEPS = 5_000_000
MAX_DEPTH = 100


class Branch(NamedTuple):
    """A conditional jump in the bytecode."""

    code: CodeType
    line: int
    next_index: int


class Activation(Protocol):
    """One running call of a function."""

    code: CodeType
    cells: dict[str, Cell]

    @property
    def line(self) -> int: ...

    @property
    def upcoming_index(self) -> int | None: ...


@dataclass
class SharedWork:
    """What the attempts on one frame share."""

    steps: int = 0
    programs: dict[CodeType, Program] = field(default_factory=dict)


@dataclass
class Choices:
    # Whether to jump, at each branch that the walk cannot decide.
    jumps: dict[Branch, bool]
    # Those of them that came before every input was realised, and so can change the order.
    early: set[Branch] = field(default_factory=set)


@dataclass
class WalkNotes:
    """The fields of the `WalkResult`, while the walk still adds to them."""

    loads: dict[int, Load] = field(default_factory=dict)
    size_reads: list[SizeRead] = field(default_factory=list)
    mirrored: dict[fx.Node, fx.node.Target] = field(default_factory=dict)
    calls: list[LayerCall] = field(default_factory=list)
    function_calls: dict[fx.Node, FunctionCall] = field(default_factory=dict)
    operands: dict[fx.Node, tuple[Operand, ...]] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    measured: set[Key] = field(default_factory=set)
    outputs: list[Output] = field(default_factory=list)
    variable_names: tuple[str, ...] = ()
    doubt: Doubt | None = None
    is_complete: bool = False
    repeats_function_operand: bool = False

    def note_use(self, nodes: Sequence[fx.Node], operands: Sequence[Tensor]) -> None:
        """Note that an operation, which has made these nodes, takes these tensors."""
        for tensor in operands:
            if tensor.origin and tensor.load:
                key = id(tensor.origin.live)
                if key not in self.loads or tensor.load.number < self.loads[key].number:
                    self.loads[key] = tensor.load
        if any(tensor.via is not None for tensor in operands):
            written = tuple(Operand(tensor.node, tensor.via) for tensor in operands)
            self.operands.update(dict.fromkeys(nodes, written))


Caller = Callable[["Walk", Value, Sequence[Value], Keywords], Value]


class Walk:
    """The context that every part of the walk is given."""

    def __init__(
        self, trace: Trace, shared_work: SharedWork, jumps: Mapping[Branch, bool], caller: Caller
    ) -> None:
        self.trace = trace
        self.shared_work = shared_work
        self._caller = caller
        # `cursor` follows the subgraph of a higher-order operator while the walk is in one.
        self.cursor = self._outermost = outermost = Cursor(trace.frame.graph, trace.regions)
        self.heap = Heap(trace, lambda: outermost.latest)
        self.findings = WalkNotes()
        self.choices = Choices(dict(jumps))
        self.frames: list[Activation] = []
        # All nodes are claimed, and the walk has come to the line of the graph break.
        self.is_near_break = False
        self.random_draws = 0

    @property
    def in_subgraph(self) -> bool:
        return self.cursor is not self._outermost

    def call(self, callee: Value, args: Sequence[Value], kwargs: Keywords | None = None) -> Value:
        """Call a value. Every part of the walk needs this, so it is passed in and not imported."""
        return self._caller(self, callee, args, kwargs or {})

    def count_step(self) -> None:
        self.shared_work.steps += 1
        if self.shared_work.steps > MAX_STEPS:
            raise OutOfBudget(f"it takes more than {MAX_STEPS:,} steps")

    def enter(self, frame: Activation) -> None:
        if len(self.frames) >= MAX_DEPTH:
            raise OutOfBudget(f"its calls nest more than {MAX_DEPTH} deep")
        self.frames.append(frame)

    def choose(self, branch: Branch) -> bool:
        """Return whether to jump at a branch whose condition the walk cannot compute."""
        if not self.heap.realised.keys() >= self.trace.movable:
            self.choices.early.add(branch)
        return self.choices.jumps.setdefault(branch, False)

    def note_measured(self, key: Key) -> None:
        """Note that the code reads this tensor's size, or computes with this integer."""
        # A read on the line of the graph break may come after the break, in the next graph.
        if key in self.trace.dropped and not self.is_near_break:
            self.findings.measured.add(key)

    def note_doubt(self, reason: str, certain_count: int | None = None) -> None:
        """Note that the order is uncertain from here on, or after so many realised values."""
        code = self.frames[-1].code if self.frames else self.trace.frame.code
        line = self.frames[-1].line if self.frames else code.co_firstlineno
        certain_count = len(self.heap.realised) if certain_count is None else certain_count
        self.findings.doubt = self.findings.doubt or Doubt(reason, code, line, certain_count)
