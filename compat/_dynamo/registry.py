"""Dynamo's registry of backends, and the attributes by which Dynamo marks callables."""

from __future__ import annotations

import functools
import importlib.metadata
import types

import torch
import wrapt

from .._base import static
from .._base.boundary import call_outside
from .._base.code import Code
from .inductor import INDUCTOR
from .release import since

# Dynamo looks these up on a backend. It takes `backend_ctx_ctor` from the instance's dict alone.
HOOKS = ("reset", "compiler_name", "get_compiler_config", "_dynamo_backend_init")
INSTANCE_HOOKS = ("backend_ctx_ctor",)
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
    return function is torch.compile or takes_the_backend_first(function)


def takes_the_backend_first(function: object) -> bool:
    return function is torch._dynamo.optimize or function is torch._dynamo.optimize_assert


def registers_a_backend(function: object) -> bool:
    """Tell whether it is `register_backend`, or a `partial` of it."""
    if static.is_a(function, functools.partial):
        function = static.stored(function, "func")
    return function is torch._dynamo.register_backend


def load_through(entry_point: importlib.metadata.EntryPoint, convert: Code) -> None:
    """Have Dynamo register `convert(backend)` when it loads the entry point."""
    registry, name = torch._dynamo.backends.registry, entry_point.name

    def register_once_imported(_: object) -> None:
        if name not in torch.compiler.list_backends(exclude_tags=()):
            registry.register_backend(convert(entry_point.load()), name)

    def load() -> object:
        backend = entry_point.load()
        # If the package has just registered the name itself, Dynamo would refuse it as a duplicate.
        return registry._COMPILER_FNS.pop(name, None) or convert(backend)

    if since(5):  # The registry holds each entry point until its name is looked up.
        registry._discover_entrypoint_backends()
        registry._BACKENDS[name] = types.SimpleNamespace(load=load)  # type: ignore[assignment]
    else:
        wrapt.register_post_import_hook(register_once_imported, entry_point.module)
