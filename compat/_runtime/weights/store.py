"""The dictionaries in which a backend's graph module and its layers keep the model's tensors.

Every read of a parameter or a buffer goes through one, so that is where compat sees it.
"""

from __future__ import annotations

import contextvars
import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._dynamo.execution.dispatch import is_in_backward
from ..._dynamo.modules import is_converting
from ...errors import CompatError

_FETCHED_IN_BACKWARD = (
    "The backend's code reads a weight again in the backward pass, and that weight differs from "
    "call to call, so the gradients would be wrong. Use wrap(..., weights='inputs')."
)


@dataclass(eq=False, slots=True)
class Slot:
    """One place at which a graph module or one of its layers holds a tensor of the model."""

    # The tensor's name in the layout.
    name: str
    tensor: torch.Tensor
    # What the store holds in the place of a tensor that each call brings along.
    stand_in: torch.Tensor | None = None
    was_copied: bool = False
    was_fetched_in_backward: bool = False


class Listener(NamedTuple):
    """How the running call hears of fetches and of deep copies, and the tensors that it brings."""

    note_fetch: Callable[[Slot], object]
    note_copy: Callable[[Slot], object]
    tensors: Mapping[str, torch.Tensor]


LISTENER = contextvars.ContextVar[Listener | None]("compat fetches", default=None)
# Every fetch of a weight runs these two, so they are looked up once.
_listener, _get = LISTENER.get, dict.__getitem__


class WeightStore(dict[str, Any]):
    """A store that keeps `Module.to` away from the model's tensors. Its copies are plain dicts."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(super().items())

    def items(self) -> Any:
        if not is_dynamo_compiling() and is_converting(sys._getframe(1)):
            return self._items_to_convert()
        return dict.items(self)

    def _items_to_convert(self) -> Iterator[tuple[str, Any]]:
        """Yield a twin of each parameter, and keep it if the caller has converted its data."""
        for name, weight in list(super().items()):
            if not isinstance(weight, nn.Parameter):
                yield name, weight
                continue
            twin = nn.Parameter(weight.detach(), weight.requires_grad)
            yield name, twin
            if memory_of(twin) != memory_of(weight):
                self[name] = twin


class WatchedStore(WeightStore):
    """A store that also tells the running call of each fetch, and gives it its own tensors."""

    __slots__ = ("slots",)
    slots: dict[str, Slot]

    def __getitem__(self, name: str) -> Any:
        if is_dynamo_compiling():  # The backend has Dynamo trace its graph again.
            return dict.__getitem__(self, name)
        value, slot = _get(self, name), self.slots.get(name)
        if slot is None or (value is not slot.tensor and value is not slot.stand_in):
            return value
        listener = _listener()
        if listener is None:
            _note_fetch_between_calls(slot)
            return value
        listener[0](slot)
        return listener[2].get(slot.name, value) if listener[2] else value

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, Any]:
        contents, listener = dict.copy(self), _listener()
        for name, slot in self.slots.items():
            slot.was_copied = True
            if listener and (
                contents.get(name) is slot.tensor or contents.get(name, 0) is slot.stand_in
            ):
                listener.note_copy(slot)
                contents[name] = listener.tensors.get(slot.name, contents[name])
        for name in self.slots.keys() & contents.keys():
            # torch refuses to copy a computed weight, such as `functional_call` may put in.
            if isinstance(weight := contents[name], torch.Tensor) and not weight.is_leaf:
                memo.setdefault(id(weight), weight.detach().clone().requires_grad_())
        return {name: copy.deepcopy(value, memo) for name, value in contents.items()}


def _note_fetch_between_calls(slot: Slot) -> None:
    """Note code that runs its graph again in the backward pass, as checkpointing does."""
    if is_in_backward():
        slot.was_fetched_in_backward = True
        if slot.stand_in is not None:
            raise CompatError(_FETCHED_IN_BACKWARD)


def memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what changes if a tensor is given other data."""
    kind = tensor.dtype, tensor.device, tensor.layout
    if tensor.layout is not torch.strided or tensor.is_nested:
        return kind
    return *kind, tensor.data_ptr(), tensor.shape, tensor.stride()
