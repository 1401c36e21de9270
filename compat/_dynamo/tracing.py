"""Dynamo's tracing context, which describes the compilation under way."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch

from .release import since

if TYPE_CHECKING:
    from torch._subclasses.fake_tensor import FakeTensorMode


def is_compiling() -> bool:
    """Tell whether Dynamo is compiling in this thread."""
    return torch._guards.TracingContext.try_get() is not None


def is_verifying() -> bool:
    """Tell whether this is the call that `verify_correctness` makes while Dynamo compiles."""
    return torch._dynamo.config.verify_correctness and is_compiling()


def has_used_aot_autograd() -> bool:
    """Tell whether the backend has run AOTAutograd in the compilation under way."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and (context.params_flat, context.fw_metadata) != (None, None)


def forget_tensors(context: Any, *other_fake_modes: FakeTensorMode) -> None:
    """Drop a compilation's weak references to real tensors, for which `swap_tensors` raises.

    The table of storages must be left alone: emptying it revives dead ones, and crashes torch 2.8.
    """
    context.tensor_to_context.clear()
    for fake_mode in (context.fake_mode, *other_fake_modes):
        converter = fake_mode.fake_tensor_converter.meta_converter
        if since(4):
            converter.describer.lookup_tensor.clear()


def free_tensors(backend: Any) -> None:
    """Forget the tensors where Dynamo would for the bare backend: if that is a registered one."""
    if not since(11) or torch._dynamo.config.invalidate_compile_context_weakrefs is not None:
        return
    from torch._dynamo.backends.registry import _is_registered_backend

    if _is_registered_backend(backend) or getattr(backend, "compiler_name", "") == "inductor":
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        forget_tensors(output.tracing_context, output._old_fake_mode)


def current_context() -> Any:
    """Return the tracing context of this thread, or None."""
    return torch._guards.TracingContext.try_get()


def using_context(context: object) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that makes this the tracing context. None hides Dynamo's."""
    return torch._guards.tracing(context)  # type: ignore[arg-type]


def tensors_passed_by_aot_autograd() -> list[object]:
    """Return the weights that AOTAutograd's code will read at each call. Freezing leaves None."""
    context = current_context()
    return [] if context is None else list(context.params_flat or ())
