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


def twin_of(layer: nn.Module, convert: Convert = lambda tensor: tensor) -> nn.Module:
    """A part that is held twice is copied twice, as AOTAutograd cannot restore a shared one."""
    state = {name: _copy(value, convert, _MAX_DEPTH) for name, value in vars(layer).items()}
    state["_modules"] = {
        name: None if child is None else twin_of(child, convert)
        for name, child in layer._modules.items()
    }
    for store in ("_parameters", "_buffers"):
        state[store] = {name: _copy(one, convert, 0) for name, one in vars(layer)[store].items()}
    # Hooks stay with the user's layer. Many are methods of the model, and would keep it alive.
    state.update({name: collections.OrderedDict() for name in _HOOK_STORES})
    state.pop("_compiled_call_impl", None)  # `layer.compile()` has bound it to the original.
    twin = object.__new__(type(layer))
    vars(twin).update(state)
    return twin


def is_setting(value: Any) -> bool:
    """It is a container that is small enough to be copied and compared."""
    return type(value) in _CONTAINERS and len(value) <= MAX_ITEMS


def _copy(value: Any, convert: Convert, depth: int) -> object:
    if not depth or not is_setting(value):
        return convert(value) if static.is_a(value, torch.Tensor) else value
    if not value or type(value) is set:
        return type(value)(value)
    if isinstance(value, dict):
        return type(value)({key: _copy(item, convert, depth - 1) for key, item in value.items()})
    return type(value)(_copy(item, convert, depth - 1) for item in value)


def tensors_of(layer: nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Every parameter, buffer and plain tensor attribute in the layer, with its dotted name."""
    return [
        (f"{prefix}.{name}".lstrip("."), value)
        for prefix, module in layer.named_modules(remove_duplicate=False)
        for store in (module._parameters, module._buffers, vars(module))
        for name, value in store.items()
        if value is not None and static.is_a(value, torch.Tensor)
    ]


def register_plain_tensors(twin: nn.Module, used: Container[int]) -> None:
    """Make buffers of these plain attributes. AOTAutograd finds no other tensor in a layer."""
    for module in twin.modules():
        for name in [name for name, value in vars(module).items() if id(value) in used]:
            module._buffers[name] = vars(module).pop(name)
            module._non_persistent_buffers_set.add(name)
