"""Empty Dynamo's caches safely, and hear when one of them is full."""

from __future__ import annotations

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator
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
    copy: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
    for key, value in table.items():
        with contextlib.suppress(TypeError):  # None stands for no backend.
            copy[key] = value
    return copy


@contextlib.contextmanager
def hearing_of_limits(listener: Callable[[str], None]) -> Iterator[None]:
    """Tell the listener of each function that Dynamo gives up at its recompile limit.

    Dynamo only logs that. The listener gets its words for the function: `'name' (file:line)`.
    """

    def listen(record: logging.LogRecord) -> bool:
        if str(record.msg).startswith("torch._dynamo hit config."):
            listener(record.getMessage().partition("function: ")[2].partition("\n")[0])
        return record.levelno >= level

    logger = logging.getLogger("torch._dynamo.convert_frame")
    own_level = logger.level
    level = logger.getEffectiveLevel()
    logger.addFilter(listen)
    logger.setLevel(min(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(own_level)
        logger.removeFilter(listen)
