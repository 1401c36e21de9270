"""Empty Dynamo's caches safely."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from .release import RELEASE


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
