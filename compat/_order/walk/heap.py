"""The walk's own view of live objects.

As in Dynamo, a value is lazy until something realises it. Only `rules` decides when that is.
"""

from __future__ import annotations

import collections
import enum
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import fx, nn

from ..._base import static
from ..._base.paths import AccessPath, Key, NumberKey, attribute_path, item_path
from ..._base.static import MISSING, is_a
from ..._dynamo.examples import example_of
from ..._dynamo.modules import is_sharded
from .result import Trace
from .values import CONSTANTS, Cell, Load, Loaded, Object, Tensor, Value

_CONSTANT_CLASSES = (type, enum.Enum, types.FunctionType, type(len), types.MethodDescriptorType)
_ITERATORS = {type(iter(())), type(iter([])), type(iter(range(0)))}
# Constants that are, or hold, integers that may be inputs.
_MAY_BE_INPUTS = (int, torch.Size, range)
Tracked = TypeVar("Tracked")


class Heap:
    def __init__(self, trace: Trace, latest_node: Callable[[], fx.Node | None]) -> None:
        self._trace = trace
        self._latest_node = latest_node
        self.realised: dict[Key, Loaded] = {}
        # What the walked code has assigned to globals, and the cells of live closures by id.
        self.globals: dict[tuple[int, str], Cell] = {}
        self.cells: dict[int, Cell] = {}
        # What the walked code has assigned to each live tensor's attributes, by the tensor's id.
        self.tensor_attributes: dict[int, dict[str, Value]] = {}
        # By id and in the order in which they were met: the values whose changes 2.3 repeated after
        # the graph. `created` has the ids of those that the walked code has made.
        self.tracked: dict[int, object] = {}
        self.created: set[int] = set()
        # The walk's value by a live one's id. Those are kept too, so that their ids stay their own.
        self.values: dict[int, Value] = {}
        self._live_values: list[object] = []
        self._loads = itertools.count()

    def load(self, live: Any, path: AccessPath | None = None, is_owned: bool = False) -> Value:
        """Return a live value as a lazy one. A constant stands for itself."""
        if type(live) in CONSTANTS and (type(live) not in _MAY_BE_INPUTS or path is None):
            constant: Value = live
            return constant
        return Loaded(live, path, is_owned)

    def track(self, value: Tracked, is_created: bool = False) -> Tracked:
        """Note a value that the code may change, and return it. Mirrors `SideEffects`."""
        self.tracked[id(value)] = value
        if is_created:
            self.created.add(id(value))
        return value

    def assign_global(self, namespace: dict[str, object], name: str, value: Value) -> None:
        if (id(namespace), name) not in self.globals:
            self.globals[id(namespace), name] = self.track(Cell())
        self.globals[id(namespace), name].value = value

    def load_realised(self, live: object, path: AccessPath | None = None) -> Value:
        """Return the walk's value for a live class or function."""
        return self.realise(self.load(live, path))

    def realise(self, value: Value) -> Value:
        """Return the walk's value for a lazy one, and note the first time for each."""
        if not isinstance(value, Loaded):
            return value
        if type(value.live) is int:
            self.realised.setdefault(NumberKey(str(value.path)), value)
            return value.live
        if id(value.live) not in self.values:
            self._live_values.append(value.live)
            self.values[id(value.live)] = self.track(self._convert(value))
        known = self.values[id(value.live)]
        if isinstance(known, Object) and value.path and id(value.live) in self.realised:
            known.path = value.path  # A module's members are named by the latest way to it.
        return known

    def realise_anew(self, value: Value) -> Value:
        """Realise a value. A tensor counts as loaded here, however often it was before."""
        if not isinstance(value, Loaded) or not is_a(value.live, torch.Tensor):
            return self.realise(value)
        tensor: Tensor = self._convert(value)
        return tensor

    def tensors(self, values: Iterable[Value]) -> Iterator[Tensor]:
        """Touch the values and their items, depth first, as far as the caller iterates."""
        for value in values:
            value = self.realise(value)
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
        """Tell whether the value is a constant, realising as many items as that takes."""
        value = self.realise(value)
        if isinstance(value, Object):
            if static.field_names(value.cls) or value.cls is torch.Size:
                return self.is_constant(value.content)
            return (
                static.inherits(value.cls, *_CONSTANT_CLASSES)
                or static.module_name(value.cls) == "torch._ops"
            )
        if isinstance(value, (list, tuple, dict)):
            return all(map(self.is_constant, value.values() if isinstance(value, dict) else value))
        return type(value) in CONSTANTS or type(value) is slice

    def realise_deeply(self, value: Value) -> Any:
        """Return the value with nothing lazy left in it."""
        value = self.realise(value)
        if isinstance(value, Object) and value.content is not MISSING:
            value = value.content
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.realise_deeply, value))
        if isinstance(value, dict):
            return {key: self.realise_deeply(item) for key, item in value.items()}
        return value

    def _convert(self, loaded: Loaded) -> Any:
        """Return a new value of the walk's for a live one."""
        live = loaded.live
        cls = type(loaded.live)
        path = loaded.path
        if is_a(live, torch.Tensor) or (
            static.module_name(cls) == "numpy" and hasattr(cls, "__array__")
        ):
            if self.realised.setdefault(id(live), loaded) is loaded:
                self.track(self.tensor_attributes.setdefault(id(live), {}))
            node = self._trace.inputs.get(id(live))
            load = Load(next(self._loads), self._latest_node())
            return Tensor(node, live if node is None else example_of(node), loaded, load=load)
        if cls in (slice, range):
            names = ("start", "stop", "step")
            parts = [
                self.load(getattr(live, n), attribute_path(path, n), loaded.is_owned) for n in names
            ]
            return cls(*map(self.realise, parts))
        if cls in (set, frozenset):
            return cls(map(self.load_realised, live))
        if cls in _ITERATORS:  # `__reduce__` shows what is left without consuming it.
            _, (sequence,), *start = live.__reduce__()
            left = sequence[start[0] or 0 :] if start else sequence
            # 2.3 realised all of an iterator's items with it.
            items: Any = (
                left if type(left) is range else self.realise(Loaded(left, path, loaded.is_owned))
            )
            return iter(list(map(self.realise, items)))
        content = self._content(loaded)
        if cls in (list, tuple, dict, collections.deque):
            return content
        if static.output_fields(live):  # `DataClassVariable.wrap` realised every field.
            content = {name: self.realise(item) for name, item in content.items()}
        is_owned = loaded.is_owned
        if is_a(live, nn.Module):
            self.realised[id(live)] = loaded
            is_owned = not is_sharded(live)
        return Object(cls, live, path, is_owned, content)

    def _content(self, loaded: Loaded) -> Any:
        """Return a copy of the list, tuple, dict or constant that the live value is."""
        live = loaded.live
        path = loaded.path
        for base in (str, int, float):
            if is_a(live, base):
                return base.__getnewargs__(live)[0]
        items = {
            self.realise_deeply(self.load(key)): self.load(
                item, path and item_path(path, live, key, position), loaded.is_owned
            )
            for position, (key, item) in enumerate(static.entries(live))
        }
        if is_a(live, dict):
            return items
        if is_a(live, collections.deque):
            return collections.deque(items.values(), static.stored(live, "maxlen"))
        return next((base(items.values()) for base in (list, tuple) if is_a(live, base)), MISSING)
