"""Intercept the ATen operators that a piece of code runs, and look below them at real tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
import torch.utils.checkpoint

from ..aten.graphs import Operator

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


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Run operators on real tensors, unseen by autograd, modes, transforms and subclasses."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch.no_grad(),
    ):
        yield


def without_torch_functions() -> contextlib.AbstractContextManager[object]:
    """Return a context in which no mode and no subclass sees the calls of a tensor's methods."""
    manager: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return manager


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor's values are in its own storage, where its strides say."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    is_special = tensor.is_nested or tensor.is_quantized or is_transformed(tensor)
    return tensor.layout is torch.strided and not is_special


def plain_parts(tensor: torch.Tensor) -> list[torch.Tensor] | None:
    """Return the strided tensors that hold all of a tensor's data, or None if those are unknown."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        nested = [plain_parts(part) for part in inner if isinstance(part, torch.Tensor)]
        return None if None in nested else [part for parts in nested for part in parts or ()]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None
    if is_transformed(tensor):
        return plain_parts(torch._C._functorch.get_unwrapped(tensor))
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.detach() if tensor.layout is torch.strided else tensor.to_dense()]


def is_transformed(tensor: torch.Tensor) -> bool:
    """Tell whether it is a wrapper that `vmap`, `grad` or another of `torch.func` has made."""
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def version_of(tensor: torch.Tensor) -> int | None:
    """Return a tensor's count of changes in place. One made in inference mode has none."""
    return None if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


def may_be_checkpointed() -> bool:
    """Tell whether the running code may be run a second time, and must then do just the same.

    Checkpointing runs it with hooks for saved tensors, or in an `autograd.Function` and then in
    the backward pass.
    """
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if is_in_function or torch._C._current_graph_task_id() != -1:
        return True
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("compat is looking for hooks"):
            return False
    except RuntimeError:
        return True


def would_draw_numbers(function: Callable[[], object]) -> bool:
    """Run the function with ones in the place of random numbers, and return whether it needs any.

    It runs to its end, so that it leaves each context, such as autocast, that it has entered.
    """
    draws = []

    def skip_draws(func: Operator, args: Sequence[object], kwargs: Keywords) -> object:
        if not _draws_numbers(func, args, kwargs):
            return func(*args, **kwargs)
        draws.append(func)
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            fakes = func(*args, **kwargs)
        if func._schema.name.endswith("_"):
            return args[0]
        return torch.utils._pytree.tree_map_only(torch.Tensor, _ones_like, fakes)

    try:
        with torch.no_grad(), intercepting(skip_draws):
            function()
    except Exception:
        if not draws:  # Otherwise the ones may be at fault.
            raise
    return bool(draws)


def _draws_numbers(func: Operator, args: Sequence[object], kwargs: Keywords) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
        return False
    given = {parameter.name: parameter.default_value for parameter in func._schema.arguments}
    given.update(zip(list(given), args, strict=False), **kwargs)
    # Attention, recurrent layers and dropout have that tag even if they draw nothing.
    switches = given.keys() & ("dropout_p", "dropout", "train", "training")
    return all(given[name] is None or given[name] for name in switches)


def _ones_like(fake: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(
        fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
    ).fill_(1)


def autocast_settings(device_types: Iterable[str]) -> dict[str, dict[str, object]]:
    """Return the keywords with which `torch.autocast` brings back each type's present state."""
    pairs = ((kind, torch.utils.checkpoint._get_autocast_kwargs(kind)[0]) for kind in device_types)
    return {kind: keywords for kind, keywords in pairs if keywords}


def leaves_of(value: object) -> list[object]:
    """Return the value, or all that nested lists, tuples and dictionaries hold."""
    return torch.utils._pytree.tree_leaves(value)
