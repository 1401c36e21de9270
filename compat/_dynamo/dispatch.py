"""Intercept the ATen operators that a piece of code runs."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from .aten import Operator

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode

Keywords = Mapping[str, object]
# Takes an operator with its arguments and keywords, runs it, and returns its result.
Handler = Callable[[Operator, Sequence[object], Keywords], object]


@contextlib.contextmanager
def intercepting(handler: Handler) -> Iterator[None]:
    """Send each operator that this thread runs in the block through `handler`."""
    # Popping a mode that nothing else refers to crashes some releases, so keep it in a variable.
    mode = _mode_class()(handler)
    # Entering the mode would also set flags that keep all other threads from compiling.
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@functools.cache
def _mode_class() -> Callable[[Handler], TorchDispatchMode]:
    """Return the dispatch mode. Its base is private, so importing compat must not need it."""

    class Intercepting(torch.utils._python_dispatch.TorchDispatchMode):
        supports_higher_order_operators = True

        def __init__(self, handler: Handler) -> None:
            super().__init__()
            self.handler = handler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True

        def __torch_dispatch__(
            self,
            func: Operator,
            types: object,
            args: Sequence[object] = (),
            kwargs: Keywords | None = None,
        ) -> object:
            return self.handler(func, args, kwargs or {})

    return Intercepting


def storage_id(tensor: torch.Tensor) -> int:
    """Return an id for the memory of a real tensor. A subclass or a sparse tensor has its own."""
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    if is_dense and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return int(tensor.untyped_storage()._cdata)
    return id(tensor)


def version_reader() -> Callable[[torch.Tensor], int]:
    """Return the function that reads a tensor's count of changes in place."""
    return operator.attrgetter("_version")
