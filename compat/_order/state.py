"""One attempt at walking a frame: the values met so far, and what they tell about 2.3's graph."""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from .. import _static
from .._dynamo.describe import example_of
from .._dynamo.frame import Frame
from .._dynamo.regions import Layers, Region, is_sharded
from .._paths import Path, item_path
from .._static import MISSING, is_a
from .cursor import Cursor
from .values import Cell, Exhausted, Lazy, Object, Tensor

# docs/convention.md compares these with a real model.
MAX_STEPS = 5_000_000
MAX_DEPTH = 100

CONSTANTS = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes}
CONSTANTS |= {range, types.CodeType, torch.Size, torch.dtype, torch.device, torch.layout}
CONSTANTS |= {torch.memory_format, torch.finfo, torch.iinfo}
# Whether to jump, by code, line and operation.
Choices = dict[tuple[types.CodeType, int, int], bool]
_FIXED = (type, enum.Enum, types.FunctionType, type(len), types.MethodDescriptorType)
_ITERATORS = {type(iter(())), type(iter([])), type(iter(range(0)))}


@dataclass(eq=False)
class LayerCall:
    """A call that 2.3 made a `call_module` node of. Its arguments are the walk's values."""

    layer: nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    # None for a layer that left no node. It then follows `after`, and `users` take its result.
    region: Region | None = None
    after: fx.Node | None = None
    users: list[fx.Node] = field(default_factory=list)


@dataclass
class Task:
    """What every attempt starts from."""

    frame: Frame
    inputs: dict[Hashable, fx.Node]
    # The keys of the inputs that 2.3 had too, as far as Dynamo's own account tells.
    movable: set[Hashable]
    layers: Layers
    regions: list[Region]
    # The result of a call with several nodes, as nested tuples of nodes or examples. Or None.
    result_of: Callable[[LayerCall], Any]
    # The ids of the modules that the frame is known to assign to.
    assigned: set[int] = field(default_factory=set)
    steps: int = 0
    programs: dict[types.CodeType, Any] = field(default_factory=dict)


class Walk:
    def __init__(self, task: Task, choices: Choices) -> None:
        self.task = task
        self.cursor = Cursor(task.frame.graph, task.regions)
        # The first touch of each tensor and module, by id, and of each integer, by path.
        self.touched: dict[Hashable, Lazy] = {}
        self.calls: list[LayerCall] = []
        # The ids of modules that the code assigns to, and of the tensors that it replaces.
        self.changed: set[int] = set()
        # The keys of tensors whose size the code reads, and of integers that it computes with.
        self.measured: set[Hashable] = set()
        # The way taken at each branch that the walk cannot decide.
        self.choices = dict(choices)
        # Those of them that came while the order was still open.
        self.early: set[Hashable] = set()
        # Why the order may be wrong, where that showed, and how many touches came before.
        self.doubt: tuple[str, types.CodeType, int, int] | None = None
        self.completed = False
        self.globals: dict[tuple[int, str], Any] = {}
        self.cells: dict[int, Cell] = {}
        self.frames: list[Any] = []
        self.in_subgraph = False
        self._known: dict[int, tuple[Any, Any]] = {}

    @property
    def depth(self) -> int:
        return len(self.frames)

    def tick(self) -> None:
        self.task.steps += 1
        if self.task.steps > MAX_STEPS:
            raise Exhausted(f"it takes more than {MAX_STEPS:,} steps")

    def enter(self, frame: Any) -> None:
        if self.depth >= MAX_DEPTH:
            raise Exhausted(f"its calls nest more than {MAX_DEPTH} deep")
        self.frames.append(frame)

    def choose(self, branch: tuple[types.CodeType, int, int]) -> bool:
        if not self.touched.keys() >= self.task.movable:
            self.early.add(branch)
        return self.choices.setdefault(branch, False)

    def suspect(self, reason: str, since: int | None = None) -> None:
        """From here on, or from touch number `since`, the order is not certain."""
        code = self.frames[-1].code if self.frames else self.task.frame.code
        line = self.frames[-1].line if self.frames else code.co_firstlineno
        since = len(self.touched) if since is None else since
        self.doubt = self.doubt or (reason, code, line, since)

    def load(self, live: Any, path: Path | None = None, owned: bool = False) -> Any:
        """A live value, untouched. Integers and shapes wait too, as they may be inputs."""
        if type(live) in CONSTANTS and (type(live) not in (int, torch.Size) or path is None):
            return live
        return Lazy(live, path, owned)

    def adopt(self, live: Any, path: Path | None = None) -> Any:
        """A live class or function, ready for use."""
        return self.touch(self.load(live, path))

    def touch(self, value: Any) -> Any:
        if type(value) is not Lazy:
            return value
        if type(value.live) is int:
            self.touched.setdefault(str(value.path), value)
            return value.live
        if id(value.live) not in self._known:
            self._known[id(value.live)] = value.live, self._open(value)
        known = self._known[id(value.live)][1]
        if type(known) is Object and value.path and id(value.live) in self.touched:
            known.path = value.path  # A module's members are named by the latest way to it.
        return known

    def tensors(self, values: Iterable[Any]) -> Iterator[Tensor]:
        """Touch the values and their items, depth first, as far as the caller iterates."""
        for value in values:
            value = self.touch(value)
            if type(value) is Object:
                value = value.content
            if type(value) is Tensor:
                yield value
            elif type(value) in (list, tuple):
                yield from self.tensors(value)
            elif type(value) is dict:
                yield from self.tensors(value.values())
            elif type(value) is slice:
                yield from self.tensors((value.start, value.stop, value.step))

    def is_constant(self, value: Any) -> bool:
        """Touches the value and its items as far as it takes to tell."""
        value = self.touch(value)
        if type(value) is Object:
            if _static.field_names(value.cls) or value.cls is torch.Size:
                return self.is_constant(value.content)
            return _static.inherits(value.cls, *_FIXED) or _static.home(value.cls) == "torch._ops"
        if type(value) in (list, tuple, dict):
            return all(map(self.is_constant, value.values() if type(value) is dict else value))
        return type(value) in CONSTANTS or type(value) is slice

    def settle(self, value: Any) -> Any:
        """The value with nothing untouched left in it."""
        value = self.touch(value)
        if type(value) is Object and value.content is not MISSING:
            value = value.content
        if type(value) in (list, tuple):
            return type(value)(map(self.settle, value))
        if type(value) is dict:
            return {key: self.settle(item) for key, item in value.items()}
        return value

    def _open(self, lazy: Lazy) -> Any:
        live, cls = lazy.live, type(lazy.live)
        if is_a(live, torch.Tensor) or (_static.home(cls) == "numpy" and hasattr(cls, "__array__")):
            self.touched[id(live)] = lazy
            node = self.task.inputs.get(id(live))
            return Tensor(node, live if node is None else example_of(node), lazy)
        if cls is slice:
            parts = [
                self.load(getattr(live, n), lazy.path and Path(lazy.path, "attr", n), lazy.owned)
                for n in ("start", "stop", "step")
            ]
            return slice(*map(self.touch, parts))
        if cls in (set, frozenset):
            return cls(map(self.adopt, live))
        if cls in _ITERATORS:  # `__reduce__` shows what is left without consuming it.
            _, (sequence,), *start = live.__reduce__()
            left = sequence[start[0] or 0 :] if start else sequence
            # 2.3 touched all of an iterator's items with it.
            return iter(list(map(self.touch, self.touch(self.load(left, lazy.path, lazy.owned)))))
        content = self._content(lazy)
        if cls in (list, tuple, dict, collections.deque):
            return content
        owned = lazy.owned
        if is_a(live, nn.Module):
            self.touched[id(live)] = lazy
            owned = not is_sharded(live)
        return Object(cls, live, lazy.path, owned, content)

    def _content(self, lazy: Lazy) -> Any:
        live = lazy.live
        for base in (str, int, float):
            if is_a(live, base):
                return base.__getnewargs__(live)[0]
        items = {
            self.adopt(key): self.load(
                item, lazy.path and item_path(lazy.path, live, key), lazy.owned
            )
            for key, item in _static.entries(live)
        }
        if is_a(live, dict):
            return items
        if is_a(live, collections.deque):
            return collections.deque(items.values(), _static.stored(live, "maxlen"))
        return next((base(items.values()) for base in (list, tuple) if is_a(live, base)), MISSING)
