"""The dictionaries in which a backend's graph module and its layers keep the model's tensors.

They keep `gm.to(...)` and its like from converting the model, whenever the backend calls that.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..._base import static
from ..._dynamo.layer_copies import tensors_of

# The method of a module in which `Module.to` and its like convert its parameters.
_CONVERTING = "_apply"


class WeightStore(dict[str, Any]):
    """A store that keeps `Module.to` away from the model's tensors. Its copies are plain dicts."""

    # It only serves to leave the backend early, before a call that could not be made again.
    was_copied = False

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(super().items())

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, Any]:
        self.was_copied = True
        for weight in self.values():
            # torch refuses to copy a computed weight, such as `functional_call` may put in.
            if isinstance(weight, torch.Tensor) and not weight.is_leaf:
                memo.setdefault(id(weight), weight.detach().clone().requires_grad_())
        return {name: copy.deepcopy(value, memo) for name, value in dict.items(self)}

    def items(self) -> Any:
        if not is_dynamo_compiling() and sys._getframe(1).f_code.co_name == _CONVERTING:
            return self._items_to_convert()
        return dict.items(self)

    def _items_to_convert(self) -> Iterator[tuple[str, object]]:
        """Yield a twin of each parameter, and keep it if the caller has converted its data."""
        for name, weight in list(super().items()):
            if not isinstance(weight, nn.Parameter):
                yield name, weight
                continue
            twin = nn.Parameter(weight.detach(), weight.requires_grad)
            yield name, twin
            if _memory_of(twin) != _memory_of(weight):
                self[name] = twin


def install_stores(gm: nn.Module, layer_copies: Iterable[nn.Module]) -> list[WeightStore]:
    """Give the graph module and compat's copies of layers such stores, and return those."""
    stores = []
    for module in [gm, *(part for layer in layer_copies for part in layer.modules())]:
        for kind in static.TENSOR_STORES:
            if vars(module)[kind]:
                stores.append(WeightStore(vars(module)[kind]))
                vars(module)[kind] = stores[-1]
    return stores


@contextlib.contextmanager
def keeping_intact(gm: nn.Module, weights: Iterable[torch.Tensor]) -> Iterator[None]:
    """Undo a backend's `weight.data = ...` and `requires_grad_`. Its graph keeps the new data.

    New data of the same kind stays if there is another thread, which may have loaded a checkpoint.
    """
    parameters = [weight for weight in weights if isinstance(weight, nn.Parameter)]
    saved = [(weight, weight.data, weight.requires_grad) for weight in parameters]
    try:
        yield
    finally:
        for weight, data, requires_grad in saved:
            is_converted = _kind_of(weight) != _kind_of(data)
            has_new_data = _memory_of(weight) != _memory_of(data)
            if is_converted or (has_new_data and threading.active_count() == 1):
                _replace(gm, weight, nn.Parameter(weight.data, weight.requires_grad))
                weight.data = data
            if weight.requires_grad != requires_grad:
                weight.requires_grad_(requires_grad)


def _replace(gm: nn.Module, old: nn.Parameter, new: nn.Parameter) -> None:
    for name, tensor in tensors_of(gm):
        if tensor is old:
            holder, _, attribute = name.rpartition(".")
            setattr(gm.get_submodule(holder), attribute, new)


def _kind_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what changes if a tensor is converted."""
    kind = tensor.dtype, tensor.device, tensor.layout
    if tensor.layout is not torch.strided or tensor.is_nested:
        return kind
    return *kind, tensor.shape, tensor.stride()


def _memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return what changes if a tensor is given other data."""
    has_address = tensor.layout is torch.strided and not tensor.is_nested
    return _kind_of(tensor), has_address and tensor.data_ptr()
