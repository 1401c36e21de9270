"""Dynamo's registry of backends, and the attributes by which Dynamo marks callables."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch

from .._base import static
from .._base.boundary import call_outside
from .inductor import INDUCTOR
from .release import since

# Dynamo looks these up on a backend. It takes `backend_ctx_ctor` from the instance's dict alone.
HOOKS = ("reset", "compiler_name", "get_compiler_config", "_dynamo_backend_init")
INSTANCE_HOOKS = ("backend_ctx_ctor",)
# Where Dynamo's own wrappers keep the backend.
_INNER_BACKEND = (
    "_torchdynamo_orig_backend",
    "_torchdynamo_orig_callable",
    "compiler_fn",
    "backend_compile_fn",
)
_TORCHS_BACKENDS = ("torch._dynamo.backends.", "torch._inductor.", "torch._functorch.")


def registered_names() -> list[str]:
    # 2.3 leaves out entry points that it has not loaded.
    installed = importlib.metadata.entry_points(group="torch_dynamo_backends").names
    return sorted({*torch.compiler.list_backends(exclude_tags=()), *installed})


def registered(name: str) -> object:
    """Return the backend that is registered under this name."""
    if name == "inductor":
        return INDUCTOR.load()
    lookup = torch._dynamo.lookup_backend
    try:  # This may import the vendor's package, whose errors are the user's to see.
        return call_outside(lookup, name)
    except AssertionError:
        # An entry point that registers itself on import, as OpenVINO's does, is refused as a
        # duplicate. It is registered by then.
        return call_outside(lookup, name)


def is_torchs_own(backend: object) -> bool:
    """Tell whether the backend or compiler comes with torch."""
    is_inductor = static.class_attribute(type(backend), "compiler_name") == "inductor"
    return is_inductor or static.module_name(backend).startswith(_TORCHS_BACKENDS)


def compilers_of(backend: object) -> list[object]:
    """Return the forward and inference compilers of a result of `aot_autograd`, or else none."""
    keywords = static.instance_dict(backend).get("kwargs")
    if not isinstance(keywords, dict) or "fw_compiler" not in keywords:
        return []
    return list(filter(None, [keywords["fw_compiler"], keywords.get("inference_compiler")]))


def is_stateless(backend: object) -> bool:
    """Tell whether it is a result of `aot_autograd`, which on 2.3 was its own deep copy."""
    return static.from_torch(backend) and type(backend).__name__ == "AotAutograd"


def is_compiled(function: object) -> bool:
    """Tell whether it is a result of `torch.compile`, or a module that was compiled in place."""
    marks = ("_torchdynamo_orig_callable", "_orig_mod", "_compiled_call_impl")
    return any(getattr(function, name, None) is not None for name in marks)


def takes_a_backend(function: object) -> bool:
    """Tell whether it is one of torch's functions that compile with a given backend."""
    is_method = static.is_a(function, types.MethodType)
    if is_method and function.__func__ is torch.nn.Module.compile:  # type: ignore[attr-defined]
        return True
    is_compile = function is torch.compile or function is torch.compiler.compile
    return is_compile or takes_the_backend_first(function)


def takes_the_backend_first(function: object) -> bool:
    return function is torch._dynamo.optimize or function is torch._dynamo.optimize_assert


def registers_a_backend(function: object) -> bool:
    """Tell whether it is `register_backend`, or a `partial` of it."""
    if static.is_a(function, functools.partial):
        function = static.stored(function, "func")
    return function is torch._dynamo.register_backend


def is_registry_frame(frame: types.FrameType) -> bool:
    """Tell whether the frame runs the code by which Dynamo looks up a backend's name."""
    return frame.f_globals.get("__name__") == "torch._dynamo.backends.registry"


def is_loaded(name: str) -> bool:
    """Tell whether a backend has been registered under this name, and not only an entry point."""
    module: Any = torch._dynamo.backends.registry
    return name in (module._COMPILER_FNS if since(5) else module._BACKENDS)


def defining_modules(backend: object) -> list[str]:
    """Return the Python modules that define a backend, or its compilers if it has any."""
    if static.is_a(backend, functools.partial):
        return defining_modules(static.stored(backend, "func"))
    if static.is_a(backend, types.MethodType):
        return defining_modules(static.stored(backend, "__func__"))
    if compilers := compilers_of(backend):
        return [module for compiler in compilers for module in defining_modules(compiler)]
    return [static.module_name(backend)]


def after_each_compilation(function: Callable[[types.CodeType, object], None]) -> None:
    """Have Dynamo call the function with each code that it has compiled, and with its backend.

    This is a hook for bytecode, since `torch.compiler.reset` removes Dynamo's other callbacks.
    """

    def call_with_backend(code: types.CodeType, new_code: types.CodeType) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        dynamos = (
            f for f in frames if f.f_globals.get("__name__") == "torch._dynamo.convert_frame"
        )
        backend = next(filter(None, (f.f_locals.get("compiler_fn") for f in dynamos)), None)
        function(code, _inside_dynamos_wrappers(backend))

    torch._dynamo.convert_frame.register_bytecode_hook(call_with_backend)


def _inside_dynamos_wrappers(backend: object) -> object:
    holder = getattr(backend, "__self__", backend)  # DDP's splitter is a bound method.
    if static.from_torch(holder):
        for name in _INNER_BACKEND:
            if name in static.instance_dict(holder):
                return _inside_dynamos_wrappers(getattr(holder, name))
    return backend
