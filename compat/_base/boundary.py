"""Tell compat's own failures from the exceptions that must reach Dynamo or the user.

compat reads torch's private state, which any release may move. So its work runs inside a few
calls of `attempt`, each of which has something safe to fall back to.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ..errors import CompatError, CompatWarning

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def call_outside(
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call code that is not compat's, such as the backend. No boundary catches what it raises."""
    return function(*args, **kwargs)


def came_from_outside(error: BaseException) -> bool:
    """Tell whether a caught exception has passed through `call_outside`."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is call_outside.__code__ for frame, _ in frames)


def is_restart(error: BaseException) -> bool:
    """Tell whether the exception asks Dynamo to trace the frame again, or to skip it."""
    return any(cls.__name__ in ("RestartAnalysis", "SkipFrame") for cls in type(error).__mro__)


def is_ours(error: Exception) -> bool:
    """Tell whether a caught exception is a failure of compat's own code."""
    if isinstance(error, (CompatError, CompatWarning)) or is_restart(error):
        return False
    return not came_from_outside(error)


def attempt(
    function: Callable[[], Result],
    fall_back: Callable[[Exception], Result],
    is_fault: Callable[[Exception], bool] = is_ours,
) -> Result:
    """Return the function's result, or that of `fall_back` if compat itself fails in it."""
    try:
        return function()
    except Exception as error:
        if not is_fault(error):
            raise
        fault = error
    try:  # Out here, what the fallback raises is not chained to the fault.
        return fall_back(fault)
    finally:
        del fault  # Its traceback refers to this frame, and to the model.
