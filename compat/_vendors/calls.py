"""Change a redirected package's calls of torch: wrap its backends, and drop old keywords.

Only the call changes. The package still holds torch's own functions, and may patch them.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from .._base.code import Code
from .names import DROPPED_KEYWORDS, REPLACED, is_dropped
from .packages import Package


def adapted(package: Package, callee: Code) -> object:
    """Return the function to call in the place of this one."""
    if _is_left_alone():
        return callee
    from .. import aot

    if callee is aot.core_aten_decompositions:
        return _core_table_for_export
    if any(callee is getattr(aot, name) for name in REPLACED):
        return functools.partial(_call_compats_or_torchs, package, callee)
    return with_wrapped_backend(callee, functools.partial(wrapped, package))


def with_wrapped_backend(callee: Code, wrap_backend: Code) -> object:
    """Return the function, or if torch takes a backend through it, one that wraps that first."""
    if _is_left_alone():
        return callee
    from .._dynamo import registry

    if registry.takes_a_backend(callee):
        return functools.partial(_compile, wrap_backend, callee)
    if registry.registers_a_backend(callee):
        return functools.partial(_register, wrap_backend, callee)
    return callee


def _call_compats_or_torchs(
    package: Package, function: Code, /, *args: object, **kwargs: object
) -> Any:
    """Call a function of `compat.aot`, or torch's own if the arguments are a later release's."""
    from .._dynamo.aten.aot_autograd import torch_function

    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        package.note(f"keeps torch's {function.__name__} for a call, since compat's {error}")
        function = torch_function(function.__name__)
    return function(*args, **kwargs)


def with_old_keywords(callee: Code) -> Any:
    """Return a class or constructor that takes the keywords that it has lost."""
    lost = None if _is_left_alone() else _lost_keywords(callee)
    return functools.partial(_call_without, lost, callee) if lost else callee


def _is_left_alone() -> bool:
    """Tell whether the call cannot be one of torch's, or is being traced."""
    if "torch" not in sys.modules:
        return True
    import torch

    return torch.compiler.is_dynamo_compiling()


def wrapped(package: Package, backend: Any) -> object:
    """Return the package's backend wrapped, unless it is wrapped already or is torch's own."""
    from .._dynamo import registry
    from ..backend import Backend, wrap

    is_vendors = not registry.is_torchs_own(backend) or registry.compilers_of(backend)
    if not callable(backend) or type(backend) is Backend or not is_vendors:
        return backend
    result = wrap(backend, **package.options)  # type: ignore[call-overload]
    package.note(f"has its backend {result.__name__} wrapped")
    return result


def _compile(wrap_backend: Code, function: Code, /, *args: object, **kwargs: object) -> object:
    from .._dynamo import registry

    if "backend" in kwargs:
        kwargs["backend"] = wrap_backend(kwargs["backend"])
    elif args and registry.takes_the_backend_first(function):
        args = (wrap_backend(args[0]), *args[1:])
    return function(*args, **kwargs)


def _register(
    wrap_backend: Code,
    register: Code,
    /,
    compiler_fn: object = None,
    *args: object,
    **kwargs: object,
) -> object:
    """Register the backend wrapped. The package itself keeps the bare one."""
    if compiler_fn is None:
        return functools.partial(_register, wrap_backend, register(None, *args, **kwargs))
    register(wrap_backend(compiler_fn), *args, **kwargs)
    return compiler_fn


def _core_table_for_export() -> object:
    """Return 2.3's core table, and the entries that `run_decompositions` did not need then."""
    from .. import aot
    from .._dynamo.aten.aot_autograd import composite_decompositions

    return composite_decompositions() | aot.core_aten_decompositions()


def _lost_keywords(callee: object) -> set[str]:
    """Return the keywords to drop, if the call ends in a constructor that has lost any."""
    function = callee.__init__ if isinstance(callee, type) else callee  # type: ignore[misc]
    if not inspect.isfunction(function) and not inspect.ismethod(function):
        return set()
    owner = f"{function.__module__}.{function.__qualname__}".removesuffix(".__init__")
    dropped = {keyword for keyword in DROPPED_KEYWORDS if is_dropped(keyword, owner)}
    return dropped and dropped.difference(inspect.signature(function).parameters)


def _call_without(lost: set[str], function: Code, /, *args: object, **kwargs: object) -> object:
    return function(*args, **{name: kwargs[name] for name in kwargs if name not in lost})
