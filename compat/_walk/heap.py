"""The walk's own view of live objects. Only `rules` decides when one is touched."""

from __future__ import annotations

import collections
import enum
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import fx, nn

from .._base import static
from .._base.paths import AccessPath, Key, NumberKey, attribute_path, item_path
from .._base.static import MISSING, is_a
from .._dynamo.examples import example_of
from .._dynamo.modules import is_sharded
from .result import Trace
from .values import CONSTANTS, Cell, Loaded, Object, Tensor, Value

_FIXED = (type, enum.Enum, types.FunctionType, type(len), types.MethodDescriptorType)
_ITERATORS = {type(iter(())), type(iter([])), type(iter(range(0)))}
# Constants that are, or hold, integers that may be inputs.
_WAITING = (int, torch.Size, range)


class Heap:
    def __init__(self, trace: Trace, latest_node: Callable[[], fx.Node | None]) -> None:
        self._trace, self._latest_node = trace, latest_node
        self.touches: dict[Key, Loaded] = {}
        # What the walked code has assigned to globals, and the cells of live closures by id.
        self.globals: dict[tuple[int, str], Value] = {}
        self.cells: dict[int, Cell] = {}
        self._known: dict[int, tuple[object, Value]] = {}
        self._loads = itertools.count()

    def load(self, live: Any, path: AccessPath | None = None, owned: bool = False) -> Value:
        """A live value, untouched."""
        if type(live) in CONSTANTS and (type(live) not in _WAITING or path is None):
            constant: Value = live
            return constant
        return Loaded(live, path, owned)

    def adopt(self, live: object, path: AccessPath | None = None) -> Value:
        """A live class or function, ready for use."""
        return self.touch(self.load(live, path))

    def touch(self, value: Value) -> Value:
        if not isinstance(value, Loaded):
            return value
        if type(value.live) is int:
            self.touches.setdefault(NumberKey(str(value.path)), value)
            return value.live
        if id(value.live) not in self._known:
            self._known[id(value.live)] = value.live, self._open(value)
        known = self._known[id(value.live)][1]
        if isinstance(known, Object) and value.path and id(value.live) in self.touches:
            known.path = value.path  # A module's members are named by the latest way to it.
        return known

    def touch_anew(self, value: Value) -> Value:
        """The same, but a tensor counts as loaded here, and will again at its next touch."""
        if not isinstance(value, Loaded) or not is_a(value.live, torch.Tensor):
            return self.touch(value)
        tensor: Tensor = self._open(value)
        return tensor

    def tensors(self, values: Iterable[Value]) -> Iterator[Tensor]:
        """Touch the values and their items, depth first, as far as the caller iterates."""
        for value in values:
            value = self.touch(value)
            if isinstance(value, Object):
                value = value.content
            if isinstance(value, Tensor):
                yield value
            elif isinstance(value, (list, tuple)):
                yield from self.tensors(value)
            elif isinstance(value, dict):
                yield from self.tensors(value.values())
            elif isinstance(value, slice):
                yield from self.tensors((value.start, value.stop, value.step))

    def is_constant(self, value: Value) -> bool:
        """Touches the value and its items as far as it takes to tell."""
        value = self.touch(value)
        if isinstance(value, Object):
            if static.field_names(value.cls) or value.cls is torch.Size:
                return self.is_constant(value.content)
            return static.inherits(value.cls, *_FIXED) or static.home(value.cls) == "torch._ops"
        if isinstance(value, (list, tuple, dict)):
            return all(map(self.is_constant, value.values() if isinstance(value, dict) else value))
        return type(value) in CONSTANTS or type(value) is slice

    def settle(self, value: Value) -> Any:
        """The value with nothing untouched left in it."""
        value = self.touch(value)
        if isinstance(value, Object) and value.content is not MISSING:
            value = value.content
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.settle, value))
        if isinstance(value, dict):
            return {key: self.settle(item) for key, item in value.items()}
        return value

    def _open(self, loaded: Loaded) -> Any:
        live, cls, path = loaded.live, type(loaded.live), loaded.path
        if is_a(live, torch.Tensor) or (static.home(cls) == "numpy" and hasattr(cls, "__array__")):
            self.touches.setdefault(id(live), loaded)
            node = self._trace.inputs.get(id(live))
            load = next(self._loads), self._latest_node()
            return Tensor(node, live if node is None else example_of(node), loaded, load=load)
        if cls in (slice, range):
            names = ("start", "stop", "step")
            parts = [
                self.load(getattr(live, n), attribute_path(path, n), loaded.owned) for n in names
            ]
            return cls(*map(self.touch, parts))
        if cls in (set, frozenset):
            return cls(map(self.adopt, live))
        if cls in _ITERATORS:  # `__reduce__` shows what is left without consuming it.
            _, (sequence,), *start = live.__reduce__()
            left = sequence[start[0] or 0 :] if start else sequence
            # 2.3 touched all of an iterator's items with it.
            items: Any = (
                left if type(left) is range else self.touch(Loaded(left, path, loaded.owned))
            )
            return iter(list(map(self.touch, items)))
        content = self._content(loaded)
        if cls in (list, tuple, dict, collections.deque):
            return content
        if static.output_fields(live):  # `DataClassVariable.wrap` touched every field.
            content = {name: self.touch(item) for name, item in content.items()}
        owned = loaded.owned
        if is_a(live, nn.Module):
            self.touches[id(live)] = loaded
            owned = not is_sharded(live)
        return Object(cls, live, path, owned, content)

    def _content(self, loaded: Loaded) -> Any:
        live, path = loaded.live, loaded.path
        for base in (str, int, float):
            if is_a(live, base):
                return base.__getnewargs__(live)[0]
        items = {
            self.settle(self.load(key)): self.load(
                item, path and item_path(path, live, key), loaded.owned
            )
            for key, item in static.entries(live)
        }
        if is_a(live, dict):
            return items
        if is_a(live, collections.deque):
            return collections.deque(items.values(), static.stored(live, "maxlen"))
        return next((base(items.values()) for base in (list, tuple) if is_a(live, base)), MISSING)
