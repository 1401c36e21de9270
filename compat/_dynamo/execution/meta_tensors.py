"""Log operators on meta tensors, which is several times faster than on fake ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..aten.graphs import Operator
from .dispatch import Keywords
from .fakes import OperatorLog


class MetaLog(OperatorLog):
    """An operator log that works out a result only once for each kind of call."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__(given)
        self._results: dict[str, object] = {}

    def run(self, func: Operator, args: Sequence[object], kwargs: Keywords) -> object:
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = repr((id(func), _geometry([*args, *kwargs.items()])))
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        return as_meta(self._results[key])


def _geometry(value: object) -> object:
    """Return the value with each tensor replaced by its sizes, strides and dtype."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return list(map(_geometry, value)) if isinstance(value, (tuple, list)) else value


def as_meta(value: Any) -> Any:
    """Return the value with each tensor replaced by a new meta tensor like it."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.utils._pytree.tree_map_only(torch.Tensor, as_meta, value)


def fits_meta(example: object) -> bool:
    """Tell whether the example is a plain fake tensor with fixed sizes."""
    if type(example) is not torch._subclasses.FakeTensor or example.layout is not torch.strided:
        return False
    return all(type(size) is int for size in (*example.shape, *example.stride()))
