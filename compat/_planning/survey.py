"""Gather what is known about a graph's inputs: from Dynamo, and from walking the frame."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from torch import fx, nn

from .. import _static
from .._dynamo.describe import Slot, describe, traced_dimensions
from .._dynamo.frame import current_frame
from .._dynamo.regions import Layers
from .._dynamo.release import RELEASE
from .._dynamo.sources import Locator, size_path
from .._order.rules import is_fixed_integer
from .._order.signature import Declaration
from .._order.sizes import Size, place_sizes
from .._order.state import Task, Walk
from .._order.walk import walk
from .._paths import Path
from .._records import Input, Kind, tensor_paths
from .folding import Folder
from .subject import Subject


class Survey:
    def __init__(self, gm: fx.GraphModule) -> None:
        self.graph = gm.graph
        self.frame = current_frame(gm)
        self.locate = Locator(self.frame)
        self.slots = describe(gm.graph, self.locate)
        self.declaration = Declaration(self.frame)
        has_symbols = any(slot.role in ("size", "int") for slot in self.slots)
        self.dimensions = (
            traced_dimensions(self.frame, self.slots, self.locate) if has_symbols else {}
        )

    @functools.cached_property
    def walk(self) -> Walk | None:
        """None where Dynamo's own order and paths are 2.3's, or there is no frame to walk."""
        frame = self.frame
        if frame is None or RELEASE.is_reference:
            return None
        slots = self.slots if frame.graph is self.graph else describe(frame.graph, self.locate)
        layers = Layers(frame)
        folder = self.folder if slots is self.slots else Folder(frame, frame.graph, slots)
        inputs = {slot.key: slot.node for slot in slots if slot.role in ("tensor", "int")}
        movable = {slot.key for slot in slots if slot.key in inputs and not slot.place.owned}
        regions = layers.regions(frame.graph)
        return walk(Task(frame, inputs, movable, layers, regions, folder.result_of))

    @functools.cached_property
    def folder(self) -> Folder:
        assert self.frame is not None
        return Folder(self.frame, self.graph, self.slots)

    def path(self, key: Hashable, otherwise: Path | None) -> Path | None:
        """The way by which 2.3 first reached a value."""
        first = self.walk and self.walk.touched.get(key)
        return first.path if first and first.path else otherwise

    def named(self, path: Path) -> Path:
        """The path from which 2.3 made a name. It compiled the user's own `forward` directly."""
        declared = self.declaration
        if _static.is_a(declared.target, nn.Module) and not _static.from_torch(declared.function):
            return declared.rebase(path)
        return path

    def is_owned(self, slot: Slot) -> bool:
        """2.3 did not pass it as an input, because it belongs to a module."""
        first = self.walk and self.walk.touched.get(slot.key)
        return first.owned if first else slot.place.owned

    def was_static(self, key: Hashable) -> bool:
        """2.3 gave this tensor or integer no symbol, whatever this release does."""
        first = self.walk and self.walk.touched.get(key)
        if first and first.path and type(first.live) is int:
            return is_fixed_integer(first.live, first.path, first.owned)
        return bool(first and first.owned)

    def first_use(self, slots: list[Slot]) -> list[Slot]:
        waiting = {slot.node: slot for slot in slots}
        operands = (operand for node in self.graph.nodes for operand in node.all_input_nodes)
        used = [waiting.pop(operand) for operand in operands if operand in waiting]
        return used + list(waiting.values())

    @functools.cached_property
    def sequence(self) -> list[Hashable]:
        """The keys of values in the order that 2.3 met them. First use places any other."""
        slots = [slot for slot in self.slots if slot.role != "size"]
        if RELEASE.is_reference:
            return [slot.key for slot in slots]
        touched = self.walk.touched if self.walk else {}
        ahead_of: dict[Hashable, list[Hashable]] = {}
        pending: list[Hashable] = []
        for slot in self.first_use(slots):
            if slot.key not in touched:
                pending.append(slot.key)
            elif self.walk and self.walk.completed:
                ahead_of[slot.key], pending = pending, []
        return [key for known in touched for key in (*ahead_of.get(known, ()), known)] + pending

    @functools.cached_property
    def sizes(self) -> dict[Slot, Size]:
        if RELEASE.is_reference or not self.dimensions:
            return {}
        keys = [key for key in self.sequence if not self.was_static(key)]
        return place_sizes(keys, self.slots, self.dimensions)[1]

    @functools.cached_property
    def inputs(self) -> dict[Slot, Input]:
        return {slot: Input(self._kind(slot), self._spelled(slot)) for slot in self.slots}

    def _kind(self, slot: Slot) -> Kind:
        path = self.path(slot.key, slot.place.path)
        if slot.role == "size":
            return "size"
        if path is None or slot.role == "other":
            return "other"
        if slot.role != "tensor":
            return "scalar"
        if self.is_owned(slot) or (slot.place.owned and path == slot.place.path):
            return "weight"
        if self.declaration.is_argument(path):
            return "argument"
        return "global" if path.chain()[0].step == "global" else "other"

    def _spelled(self, slot: Slot) -> str:
        path = self.path(slot.key, slot.place.path)
        if slot.role == "size" and slot.source is not None:
            holder, what, axis = self.locate.dimension(slot.source)
            if size := self.sizes.get(slot):
                holder, (what, axis, *_) = self.path(size.holder, holder), size.dimension
            path = size_path(holder and self.declaration.rebase(holder), what, axis)
        return str(self.declaration.rebase(path)) if path else slot.node.name

    @functools.cached_property
    def subject(self) -> Subject:
        frame, code, function = self.frame, self.declaration.code, self.declaration.function
        if frame is None or code is None:
            return Subject.guessed(self.graph)
        tensors = tensor_paths(self.inputs.values())
        paths = (self.inputs[slot].path for slot in self.first_use(self.slots))
        return Subject(
            code,
            (code.co_filename, code.co_firstlineno, code.co_name),
            _static.home(function) if function else str(frame.globals.get("__name__", "")),
            frame.written_code is not frame.code,
            tuple(path for path in paths if path in tensors),
        )

    def module_paths(self) -> dict[int, Path]:
        touched: dict[Any, Any] = self.walk.touched if self.walk else {}
        return {k: v.path for k, v in touched.items() if v.path and _static.is_a(v.live, nn.Module)}
