"""Dynamo's registry of backends, and what Dynamo expects of a backend and its result."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo

from .frame import ahead_of_time_caller

# Dynamo looks these up on a backend. It takes `backend_ctx_ctor` from the instance's dict alone.
HOOKS = ("reset", "compiler_name", "get_compiler_config", "_dynamo_backend_init")
INSTANCE_HOOKS = ("backend_ctx_ctor",)


def registered_names() -> list[str]:
    # 2.3 leaves out entry points that it has not loaded.
    installed = importlib.metadata.entry_points(group="torch_dynamo_backends").names
    return sorted({*torch._dynamo.list_backends(exclude_tags=()), *installed})


def registered(name: str) -> Any:
    if name == "inductor":
        return INDUCTOR
    try:
        return torch._dynamo.lookup_backend(name)
    except AssertionError:
        # An entry point that registers itself on import, as OpenVINO's does, is refused as a
        # duplicate. It is registered by then.
        return torch._dynamo.lookup_backend(name)


class _Inductor:
    """Inductor as `torch.compile` runs it. The registered function knows no `mode`."""

    __name__ = compiler_name = "inductor"

    def __call__(
        self, gm: Any, example_inputs: Any, mode: Any = None, options: Any = None, **kwargs: Any
    ) -> Any:
        self._last = torch._TorchCompileInductorWrapper(mode, options, None)
        return self._last(gm, example_inputs, **kwargs)

    def reset(self) -> None:
        if hasattr(self, "_last"):
            self._last.reset()


INDUCTOR = _Inductor()


def is_compiled(function: Any) -> bool:
    """It is the result of `torch.compile`, or a module whose `compile()` was called."""
    marks = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(function, name, None) is not None for name in marks)


def is_compiling() -> bool:
    return torch._guards.TracingContext.try_get() is not None


def is_verifying() -> bool:
    """Under `verify_correctness`, Dynamo calls the result once while it is still compiling."""
    return torch._dynamo.config.verify_correctness and is_compiling()


def outside_tracing() -> contextlib.AbstractContextManager[Any]:
    return torch._guards.tracing(None)


def will_be_saved(compiled: Any) -> bool:
    """`aot_compile` is the caller, and could save this result of the bare backend's."""
    can = hasattr(compiled, "serialize") or hasattr(compiled, "serialize_compile_artifacts")
    return can and ahead_of_time_caller() is not None


def serializable(compiled: Callable[..., Any], order: list[int]) -> Callable[..., Any]:
    from .saving import Reordered

    return Reordered(compiled, order)
