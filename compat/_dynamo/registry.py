"""Dynamo's registry of backends, and the attributes by which Dynamo marks callables."""

from __future__ import annotations

import importlib.metadata

import torch

from .._base import static
from .._base.boundary import call_outside
from .inductor import INDUCTOR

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
