"""Give a custom `torch.compile` backend what torch 2.3 gave it. See `compat.backend`.

Importing this package does not import torch, because pytest loads its plugin in every run.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from ._report import Report

__all__ = ["Report", "explain"]
__version__ = "1.0.0"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `fn` once, and report what a wrapped backend receives for each of its graphs.

    A function or module that is already compiled keeps its backend and options. Any other gets
    the defaults of `wrap`. Dynamo's caches are reset first, so that every graph is seen.
    """
    import torch

    from ._dynamo.backends import is_compiled
    from ._observe import watching
    from .backend import wrap
    from .errors import BackendError

    if not callable(fn):
        raise BackendError(f"Cannot explain {fn!r}. Pass a function or module, then its arguments.")
    with watching() as seen:
        (fn if is_compiled(fn) else torch.compile(fn, backend=wrap("eager")))(*args, **kwargs)
    return Report(tuple(report for _, report in seen))


def __getattr__(name: str) -> Any:
    if name in ("backend", "errors", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
