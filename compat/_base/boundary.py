"""Mark the calls that leave compat, so that their exceptions reach the user unaltered."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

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
