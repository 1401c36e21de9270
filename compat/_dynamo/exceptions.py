"""Tell compat's own failures from the exceptions that must reach Dynamo or the user.

compat reads torch's private state, which any release may move. A few boundaries each catch every
exception, ask `is_ours`, and then fall back.
"""

from __future__ import annotations

from .._base.boundary import came_from_outside
from ..errors import CompatError, CompatWarning


def is_restart(error: BaseException) -> bool:
    """Tell whether the exception asks Dynamo to trace the frame again, or to skip it."""
    return any(cls.__name__ in ("RestartAnalysis", "SkipFrame") for cls in type(error).__mro__)


def is_ours(error: Exception) -> bool:
    """Tell whether a caught exception is a failure of compat's own code."""
    if isinstance(error, (CompatError, CompatWarning)) or is_restart(error):
        return False
    return not came_from_outside(error)
