"""Run torch code on fake tensors, and write down the operators that it comes to."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, is_fake, maybe_get_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode

from .examples import expression


@contextlib.contextmanager
def faking(example: torch.Tensor, autocasts: Sequence[tuple[Any, ...]]) -> Iterator[None]:
    """The fake mode of the example, in which nothing that runs leaves a guard behind."""
    mode: Any = maybe_get_fake_mode(example)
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


def any_fake(values: Sequence[object]) -> bool:
    return any(isinstance(value, torch.Tensor) and is_fake(value) for value in values)


def is_being_traced() -> bool:
    """Tell whether the running code is being recorded, by TorchScript, make_fx or a fake mode."""
    keys = torch._C._TorchDispatchModeKey
    has_mode = any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))
    return has_mode or torch._C._is_tracing()


def without_subclass_code() -> contextlib.AbstractContextManager[object]:
    """Reading a tensor's attributes does not reach a subclass's `__torch_function__`."""
    manager: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunctionSubclass()
    return manager


class NoFastPath(torch.overrides.TorchFunctionMode):
    """Attention layers leave their fused path under any mode, as they may under Dynamo."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        return func(*args, **(kwargs or {}))


class OperatorLog(TorchDispatchMode):
    """The operators that run, with each tensor replaced by the order of its first appearance."""

    def __init__(self, given: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.operators: list[object] = []
        self._numbers: dict[int, tuple[object, object]] = {}
        self._count = itertools.count()
        self.number(given)

    def number(self, value: object) -> object:
        if value is None or type(value) in (int, bool, float):
            return value
        if isinstance(value, torch.Tensor):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = f"%{next(self._count)}", value
            return self._numbers[id(value)][0]
        if isinstance(value, (tuple, list)):
            return [self.number(item) for item in value]
        return expression(value)

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        result = self._run(func, args, kwargs)
        if func is torch.ops.aten.clone.default and kwargs:
            # Under Dynamo, attention adds a `contiguous()` to match the strides of its fused path.
            self._numbers[id(result)] = self.number(args[0]), result
        elif result is None or isinstance(result, (torch.Tensor, tuple, list)):
            self.operators.append((func, self.number([args, list(kwargs.items()), result])))
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> object:
        return func(*args, **kwargs)


class MetaLog(OperatorLog):
    """The same on meta tensors, working out each operator's result once for each kind of call."""

    def __init__(self, given: Sequence[torch.Tensor], results: dict[str, object]) -> None:
        super().__init__(given)
        self._results = results

    def _run(self, func: Any, args: Any, kwargs: Any) -> object:
        if func.is_view or func._schema.is_mutable:
            return func(*args, **kwargs)
        key = repr((id(func), _geometry([*args, *kwargs.items()])))
        if key not in self._results:
            self._results[key] = func(*args, **kwargs)
        return as_meta(self._results[key])


def _geometry(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return list(map(_geometry, value)) if isinstance(value, (tuple, list)) else value


def as_meta(value: Any) -> Any:
    """A new meta tensor like each of these."""
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return type(value)(map(as_meta, value)) if isinstance(value, (tuple, list)) else value


def fits_meta(example: object) -> bool:
    """It is a plain fake tensor with fixed sizes."""
    if type(example) is not FakeTensor or example.layout is not torch.strided:
        return False
    return all(type(size) is int for size in (*example.shape, *example.stride()))
