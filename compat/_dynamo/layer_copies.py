"""Copies of the user's layers, with the same tensors and nothing else in common.

AOTAutograd swaps a module's weights while it traces, and backends change modes and settings. None
of that may reach the model, which another thread may be running.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from .._base import static

# A larger or deeper container is the user's data, such as a vocabulary, and no setting of torch's.
MAX_ITEMS = 256
_MAX_DEPTH = 4
_CONTAINERS = (list, tuple, set, dict, collections.OrderedDict)
Convert = Callable[[torch.Tensor], torch.Tensor]
_HOOK_STORES = [name for name in vars(nn.Module()) if "_hooks" in name]
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {"_compiled_call_impl"}


def copy_layer(layer: nn.Module, convert: Convert = lambda tensor: tensor) -> nn.Module:
    """Return a copy of the layer without its hooks. `convert` gives each tensor's stand-in.

    A part that the layer has twice is copied twice, as AOTAutograd cannot restore a shared one.
    """
    state = {name: _copy(value, convert, _MAX_DEPTH) for name, value in vars(layer).items()}
    state["_modules"] = {
        name: None if child is None else copy_layer(child, convert)
        for name, child in layer._modules.items()
    }
    for store in ("_parameters", "_buffers"):
        state[store] = {
            name: _copy(tensor, convert, 0) for name, tensor in vars(layer)[store].items()
        }
    # Hooks stay with the user's layer. Many are methods of the model, and would keep it alive.
    state.update({name: collections.OrderedDict() for name in _HOOK_STORES})
    state.pop("_compiled_call_impl", None)  # `layer.compile()` has bound it to the original.
    layer_copy = object.__new__(type(layer))
    vars(layer_copy).update(state)
    return layer_copy


def is_setting(value: Any) -> bool:
    """Tell whether the value is a container that is small enough to copy and compare."""
    return type(value) in _CONTAINERS and len(value) <= MAX_ITEMS


def _copy(value: Any, convert: Convert, depth: int) -> object:
    if not depth or not is_setting(value):
        return convert(value) if static.is_a(value, torch.Tensor) else value
    if not value or type(value) is set:
        return type(value)(value)
    if isinstance(value, dict):
        return type(value)({key: _copy(item, convert, depth - 1) for key, item in value.items()})
    return type(value)(_copy(item, convert, depth - 1) for item in value)


def settings_of(module: nn.Module) -> list[tuple[str, object]]:
    """Return the module's own attributes, but for those that every module has."""
    attributes = vars(module).items()
    return [
        (name, _abridged(value, _MAX_DEPTH))
        for name, value in attributes
        if name not in _BOOKKEEPING
    ]


def _abridged(value: Any, depth: int) -> object:
    """Return the value with each large or deep container replaced by its id."""
    if not static.is_a(value, list, tuple, set, dict):
        return value
    if not depth or not (is_setting(value) or type(value) is torch.Size):
        return id(value)
    items = value.items() if isinstance(value, dict) else value
    return [_abridged(item, depth - 1) for item in items]


def tensors_of(layer: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return every parameter, buffer and plain tensor in the layer, with its dotted name."""
    return [
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, module in layer.named_modules(remove_duplicate=False)
        for store in (module._parameters, module._buffers, vars(module))
        for name, value in store.items()
        if value is not None and static.is_a(value, torch.Tensor)
    ]


def register_plain_tensors(layer_copy: nn.Module, tensor_ids: Container[int]) -> None:
    """Make buffers of these plain attributes. AOTAutograd finds no other tensor in a layer."""
    for module in layer_copy.modules():
        for name in [name for name, value in vars(module).items() if id(value) in tensor_ids]:
            module._buffers[name] = vars(module).pop(name)
            module._non_persistent_buffers_set.add(name)
