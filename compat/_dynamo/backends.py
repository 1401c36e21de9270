"""Dynamo's registry of backends, and what Dynamo expects of a backend and its result."""

from __future__ import annotations

import contextlib
import importlib.metadata
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo
import torch._dynamo.backends.common

from .frame import ahead_of_time_caller
from .release import RELEASE

# What a backend returns.
Code = Callable[..., Any]

# Dynamo looks these up on a backend. It takes `backend_ctx_ctor` from the instance's dict alone.
HOOKS = ("reset", "compiler_name", "get_compiler_config", "_dynamo_backend_init")
INSTANCE_HOOKS = ("backend_ctx_ctor",)


def registered_names() -> list[str]:
    # 2.3 leaves out entry points that it has not loaded.
    installed = importlib.metadata.entry_points(group="torch_dynamo_backends").names
    return sorted({*torch._dynamo.list_backends(exclude_tags=()), *installed})


def registered(name: str) -> object:
    """Return the backend that is registered under this name."""
    if name == "inductor":
        return INDUCTOR
    try:
        return torch._dynamo.lookup_backend(name)
    except AssertionError:
        # An entry point that registers itself on import, as OpenVINO's does, is refused as a
        # duplicate. It is registered by then.
        return torch._dynamo.lookup_backend(name)


class _Inductor:
    """Runs inductor as `torch.compile` does. The registered function knows no `mode`."""

    __name__ = compiler_name = "inductor"

    def __init__(self) -> None:
        # One of torch's own wrappers for each different setting. Each resets only what it uses.
        self._wrappers: list[Any] = []

    def __call__(
        self,
        gm: object,
        example_inputs: object,
        mode: Any = None,
        options: Any = None,
        **keywords: Any,
    ) -> object:
        name_argument = [keywords.pop("name")] if "name" in keywords else []
        inductor = torch._TorchCompileInductorWrapper(mode, options, None, *name_argument)
        if inductor not in self._wrappers:
            self._wrappers.append(inductor)
        return inductor(gm, example_inputs, **keywords)

    def reset(self) -> None:
        for inductor in self._wrappers:
            inductor.reset()

    def __reduce__(self) -> str:
        return "INDUCTOR"


INDUCTOR = _Inductor()


def is_stateless(backend: object) -> bool:
    """Tell whether it is a result of `aot_autograd`, which on 2.3 was its own deep copy."""
    return type(backend) is getattr(torch._dynamo.backends.common, "AotAutograd", None)


def is_compiled(function: object) -> bool:
    """Tell whether it is a result of `torch.compile`, or a module that was compiled in place."""
    marks = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(function, name, None) is not None for name in marks)


def reset_dynamo() -> None:
    """Empty Dynamo's caches, so that functions that are already compiled get traced again.

    Where cache entries borrow their backend, only Dynamo's table of backends keeps it alive, and a
    reset empties that. An entry that such a function makes afterwards would outlive the backend,
    and crash the process at the next lookup. So the backends that are still in use go back in.
    """
    table = torch._dynamo.eval_frame.cached_backends if RELEASE.borrows_backends else {}
    in_use = _weak_copy(table)
    torch.compiler.reset()
    table.update(in_use)


def _weak_copy(table: dict[int, Any]) -> weakref.WeakValueDictionary[int, Any]:
    copy: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
    for key, value in table.items():
        with contextlib.suppress(TypeError):  # None stands for no backend.
            copy[key] = value
    return copy


def is_compiling() -> bool:
    """Tell whether Dynamo is compiling in this thread."""
    return torch._guards.TracingContext.try_get() is not None


def is_verifying() -> bool:
    """Tell whether this is the call that `verify_correctness` makes while Dynamo compiles."""
    return torch._dynamo.config.verify_correctness and is_compiling()


def is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def has_used_aot_autograd() -> bool:
    """Tell whether the backend has run AOTAutograd in the compilation under way."""
    context = torch._guards.TracingContext.try_get()
    return context is not None and (context.params_flat, context.fw_metadata) != (None, None)


def forget_tensors(context: Any, *other_fake_modes: Any) -> None:
    """Drop a compilation's weak references to real tensors, for which `swap_tensors` raises.

    The table of storages must be left alone: emptying it revives dead ones, and crashes torch 2.8.
    """
    context.tensor_to_context.clear()
    for fake_mode in (context.fake_mode, *other_fake_modes):
        converter = fake_mode.fake_tensor_converter.meta_converter
        if hasattr(converter, "describer"):
            converter.describer.lookup_tensor.clear()


def release_tensors(backend: Any) -> None:
    """Forget the tensors where Dynamo would for the bare backend: if that is a registered one."""
    if getattr(torch._dynamo.config, "invalidate_compile_context_weakrefs", False) is not None:
        return
    from torch._dynamo.backends.registry import _is_registered_backend

    if _is_registered_backend(backend) or getattr(backend, "compiler_name", "") == "inductor":
        output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
        forget_tensors(output.tracing_context, getattr(output, "_old_fake_mode", output.fake_mode))


def outside_tracing() -> contextlib.AbstractContextManager[object]:
    """Return a context manager that hides Dynamo's tracing context."""
    return torch._guards.tracing(None)


def will_be_saved(compiled: object) -> bool:
    """Tell whether `aot_compile` is the caller, and could save this code by itself."""
    is_serializable = hasattr(compiled, "serialize") or hasattr(
        compiled, "serialize_compile_artifacts"
    )
    return is_serializable and ahead_of_time_caller() is not None


def serializable(compiled: Code, order: list[int], result_order: list[int]) -> Code:
    """Return code that `aot_compile` can save, and that picks arguments and results so."""
    from .saving import Reordered

    return Reordered(compiled, order, result_order)
