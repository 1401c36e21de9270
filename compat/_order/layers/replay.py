"""Check that a layer calls the very functions that its nodes call, without running any of them.

This is the quick proof for simple layers such as `Linear`. Each call that the layer makes is
compared with the next node, and is answered with that node's example.
"""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from ..._base.code import Code
from ..._dynamo.examples import example_of

_QUERIES: tuple[Code, ...] = (torch.Tensor.dim, torch.Tensor.size)
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
_signature = functools.cache(inspect.signature)


# The value of each node that has one so far.
Values = dict[fx.Node, Any]


class Mismatch(Exception):
    """The layer made a call that is not the next node's."""


class Replay(torch.overrides.TorchFunctionMode):
    """A mode that answers calls from `nodes`. It adds each answer to `values`."""

    def __init__(self, nodes: Sequence[fx.Node], values: Values) -> None:
        super().__init__()
        self.pending = collections.deque(nodes)
        self._values = values

    def __torch_function__(
        self,
        func: Code,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func in _QUERIES:
            return func(*args, **(kwargs or {}))
        if not self.pending or _function_of(self.pending[0]) is not func:
            raise Mismatch
        node = self.pending.popleft()
        expected = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if not _is_same(_bound(func, args, kwargs or {}), _bound(func, *expected)):
            raise Mismatch
        self._values[node] = example_of(node)
        return self._values[node]


def can_replay(nodes: Sequence[fx.Node]) -> bool:
    """Tell whether each node returns one tensor."""
    return all(isinstance(example_of(node), torch.Tensor) for node in nodes)


def _function_of(node: fx.Node) -> object:
    if isinstance(node.target, str):
        return getattr(torch.Tensor, node.target, None)
    return node.target


def _bound(func: Code, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
    """Return a call's arguments in one order. torch's Python functions pass theirs on by name."""
    if not inspect.isfunction(func):
        return [args, list(kwargs.items())]
    arguments = _signature(func).bind(*args, **kwargs)
    arguments.apply_defaults()
    return list(arguments.arguments.values())


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
        return len(first) == len(second) and all(map(_is_same, first, second))
    if type(first) in _CONSTANTS and type(first) is type(second):
        return first == second
    return first is second
