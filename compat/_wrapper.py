"""The object that Dynamo gets in a backend's place.

It is a plain object, with wrapt at work inside it. Dynamo must never see a proxy: one equals its
target, so Dynamo would reuse the bare backend's code, and a `__getattr__` crashes some releases.
"""

from __future__ import annotations

import copy
import difflib
import pkgutil
import sys
import threading
import types
import weakref
from typing import Any

import wrapt
from torch import fx

from ._base import static
from ._base.boundary import attempt, call_outside
from ._base.function import TracedFunction
from ._base.problem import as_problem
from ._base.reporter import Reporter
from ._dynamo import registry
from ._options import Options
from ._runtime.compiler import Compiler
from .errors import BackendError, OptionError

# A new wrapper for each `wrap(b)` would make Dynamo compile again, until it gives up.
_wrappers: weakref.WeakValueDictionary[object, Backend] = weakref.WeakValueDictionary()
_lock = threading.RLock()


class _Forwarded:
    """An attribute that a wrapper has whenever its backend has it, also from a later moment on."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Backend | None, owner: type | None = None) -> object:
        if wrapper is None:
            raise AttributeError(self._name)
        return getattr(wrapper.__wrapped__, self._name)


class Backend:
    """A backend that receives what torch 2.3 gave it. The original is `__wrapped__`."""

    __name__: str
    __qualname__: str
    # The name by which the backend was given, if it was.
    _reference: str | None = None

    def __init__(self, backend: Any, options: Options) -> None:
        self.__wrapped__ = backend
        self._options = options
        self._compiler = Compiler(backend, options)
        self._intercepted = wrapt.FunctionWrapper(backend, self._compiler)
        self.__name__ = getattr(backend, "__name__", type(backend).__name__)
        self.__qualname__ = getattr(backend, "__qualname__", self.__name__)
        for name in ("__module__", "__doc__"):
            if hasattr(backend, name):
                setattr(self, name, getattr(backend, name))
        for name in registry.INSTANCE_HOOKS:
            if name in static.instance_dict(backend):
                setattr(self, name, getattr(backend, name))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._intercepted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Backend:
        """Bind a decorated method as it would have been bound, and wrap it again."""
        if not hasattr(type(self.__wrapped__), "__get__"):
            return self
        return wrapper_for(self._intercepted.__get__(instance, owner).__wrapped__, self._options)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is Backend
            and self._options == other._options
            and bool(self.__wrapped__ == other.__wrapped__)
        )

    def __hash__(self) -> int:
        return hash((self.__name__, self._options.order))

    def __reduce__(self) -> str | tuple[object, ...]:
        if self._reference:
            return wrapper_for, (self._reference, self._options)
        if self._is_importable():
            return self.__qualname__
        return wrapper_for, (self.__wrapped__, self._options)

    def __deepcopy__(self, memo: dict[int, object]) -> Backend:
        """Copy only a backend that has state, since an unequal copy compiles again."""
        if self._reference or registry.is_stateless(self.__wrapped__) or self._is_importable():
            return self
        return wrapper_for(copy.deepcopy(self.__wrapped__, memo), self._options)

    def _is_importable(self) -> bool:
        """Tell whether this wrapper is a decorated function that pickle can find by name."""
        target: object = sys.modules.get(self.__module__)
        for name in self.__qualname__.split("."):
            target = getattr(target, name, None)
        return target is self

    def __repr__(self) -> str:
        return f"wrap({self.__qualname__})"


for _hook in registry.HOOKS:
    setattr(Backend, _hook, _Forwarded(_hook))


def wrapper_for(backend: Any, options: Options) -> Backend:
    """Return the one wrapper for this backend, or backend's name, and these options."""
    if isinstance(backend, str):
        named = wrapper_for(_resolve_or_fall_back(backend, options), options)
        named._reference = backend
        return named
    if type(backend) is Backend:
        options = options.over(backend._options)
        backend = backend.__wrapped__
    if not callable(backend) and not isinstance(backend, (classmethod, staticmethod)):
        raise BackendError(
            f"Cannot wrap {backend!r}, which is not callable. Pass a backend such as "
            "`def backend(gm, example_inputs)`, a registered name or 'package.module:attribute'."
        )
    # Each access to a method makes a new object.
    parts = (
        (backend.__func__, backend.__self__) if type(backend) is types.MethodType else (backend,)
    )
    key = (*map(id, parts), options)
    with _lock:
        wrapper = _wrappers.get(key)
        if wrapper is None:
            wrapper = _wrappers[key] = Backend(backend, options)
    return wrapper


def _resolve_or_fall_back(name: str, options: Options) -> object:
    """Return the named backend. If compat cannot look it up, warn and return an eager one."""

    def run_eagerly(fault: Exception) -> object:
        problem = as_problem(fault, "look up the backend", "Its graphs run without it")
        reporter = Reporter(options.accept, options.strict)
        reporter.report(TracedFunction(None, "?", 0, f"wrap({name!r})"), [problem])
        return _run_eagerly

    return attempt(lambda: _resolve(name), run_eagerly)


def _run_eagerly(gm: fx.GraphModule, example_inputs: object, **options: object) -> object:
    return gm.forward


def _resolve(name: str) -> object:
    """Return the backend with this registered name or import path."""
    known = registry.registered_names()
    if name in known:
        return registry.registered(name)
    if ":" not in name:
        near = difflib.get_close_matches(name, known)
        hint = (
            f"Did you mean {' or '.join(map(repr, near))}?"
            if near
            else f"Known: {', '.join(known)}."
        )
        raise OptionError(
            f"No backend is registered as {name!r}. {hint} For another, import the module that "
            "registers it first, or write 'package.module:attribute'."
        )
    try:
        return call_outside(pkgutil.resolve_name, name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OptionError(
            f"Cannot load the backend {name!r}: {error}. Write it as 'package.module:attribute', "
            "and check that the package is installed."
        ) from error
