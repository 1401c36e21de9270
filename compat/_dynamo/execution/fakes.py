"""Run torch code on fake tensors, and log the ATen operators that it dispatches."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._base.code import Code
from ..aten.graphs import Operator
from ..examples import expression
from .dispatch import Keywords, intercepting


@contextlib.contextmanager
def faking(example: torch.Tensor, autocasts: Sequence[tuple[Any, ...]]) -> Iterator[None]:
    """Enter the example's fake mode, in which nothing that runs leaves a guard behind."""
    from torch._dispatch.python import enable_python_dispatcher

    mode: Any = torch._subclasses.fake_tensor.maybe_get_fake_mode(example)
    with contextlib.ExitStack() as stack:
        for manager in (mode, enable_python_dispatcher(), torch.no_grad()):
            stack.enter_context(manager)
        stack.enter_context(mode.shape_env.suppress_guards())
        stack.enter_context(mode.shape_env.ignore_fresh_unbacked_symbols())
        for arguments in autocasts:
            stack.enter_context(torch.autocast(*arguments))
        # Autocast would remember a cast weight, and a second run would then do less.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


@contextlib.contextmanager
def inferring(example: torch.Tensor) -> Iterator[None]:
    """Enter the example's fake mode, to compute the example of a new node."""
    with faking(example, ()), torch.set_grad_enabled(example.requires_grad):
        yield


@functools.cache
def default_rms_epsilon(dtype: torch.dtype, device: torch.device) -> float:
    """Return what `rms_norm` adds by default. Releases differ on that for half precision."""
    if dtype.itemsize >= torch.float32.itemsize:
        return torch.finfo(dtype).eps
    with torch.utils._python_dispatch._disable_current_modes():
        probe = torch.full((1,), 2**-10, dtype=dtype, device=device)
        # The probe's square is well above single precision's epsilon, and well below its own.
        uses_single = torch.rms_norm(probe, (1,)).item() > 0.5
    return torch.finfo(torch.float32 if uses_single else dtype).eps


def any_fake(values: Sequence[object]) -> bool:
    return any(
        isinstance(value, torch.Tensor) and torch._subclasses.fake_tensor.is_fake(value)
        for value in values
    )


def is_being_traced() -> bool:
    """Tell whether the running code is being recorded, by TorchScript, make_fx or a fake mode."""
    keys = torch._C._TorchDispatchModeKey
    has_mode = any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))
    return has_mode or torch._C._is_tracing()


def is_capturing_cuda_graph() -> bool:
    """Tell whether the running code is being captured, and so must not wait for the device."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def without_subclass_code() -> contextlib.AbstractContextManager[object]:
    """Return a context in which no subclass's `__torch_function__` runs."""
    manager: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunctionSubclass()
    return manager


class NoFastPath(torch.overrides.TorchFunctionMode):
    """A mode that does nothing. Attention layers leave their fused path under any mode."""

    def __torch_function__(
        self, func: Code, types: object, args: Sequence[object] = (), kwargs: Keywords | None = None
    ) -> object:
        return func(*args, **(kwargs or {}))


class OperatorLog:
    """Logs the operators that run, with each tensor replaced by a number."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        self.operators: list[object] = []
        self._numbers: dict[int, tuple[object, object]] = {}
        self._count = itertools.count()
        self.number(given)

    def number(self, value: object) -> object:
        """Return the value with each tensor numbered by its first appearance."""
        if value is None or type(value) in (int, bool, float):
            return value
        if isinstance(value, torch.Tensor):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = f"%{next(self._count)}", value
            return self._numbers[id(value)][0]
        if isinstance(value, (tuple, list)):
            return [self.number(item) for item in value]
        return expression(value)

    def run(self, func: Operator, args: Sequence[object], kwargs: Keywords) -> object:
        """Return the operator's result."""
        return func(*args, **kwargs)

    @contextlib.contextmanager
    def recording(self) -> Iterator[OperatorLog]:
        """Log the operators that run in the block."""
        with intercepting(self._log):
            yield self

    def _log(self, func: Operator, args: Sequence[object], kwargs: Keywords) -> object:
        result = self.run(func, args, kwargs)
        if func is torch.ops.aten.clone.default and kwargs:
            # Under Dynamo, attention adds a `contiguous()` to match the strides of its fused path.
            self._numbers[id(result)] = self.number(args[0]), result
        elif result is None or isinstance(result, (torch.Tensor, tuple, list)):
            self.operators.append((func, self.number([args, list(kwargs.items()), result])))
        return result


class MetaLog(OperatorLog):
    """An operator log for meta tensors, which are several times faster than fake ones.

    It works out a result only once for each kind of call.
    """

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


def as_meta(value: object) -> Any:
    """Return the value with each tensor replaced by a new meta tensor like it."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.utils._pytree.tree_map_only(torch.Tensor, as_meta, value)


def fits_meta(example: object) -> bool:
    """Tell whether the example is a plain fake tensor with fixed sizes."""
    if type(example) is not torch._subclasses.FakeTensor or example.layout is not torch.strided:
        return False
    return all(type(size) is int for size in (*example.shape, *example.stride()))
