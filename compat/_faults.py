"""Tell compat's own failures from the exceptions that must reach the user unaltered.

compat reads torch's private state, which any release may move. A few boundaries each catch every
exception, ask `is_ours`, and then fall back. Nothing here uses a private name of torch's.
"""

from __future__ import annotations

import logging
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ._problems import Problem, ProblemName
from .errors import CompatError, CompatWarning

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def call_outside(
    function: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call code that is not compat's, such as the backend. No boundary catches what it raises."""
    return function(*args, **kwargs)


def is_restart(error: BaseException) -> bool:
    """Tell whether the exception asks Dynamo to trace the frame again, or to skip it."""
    return any(cls.__name__ in ("RestartAnalysis", "SkipFrame") for cls in type(error).__mro__)


def is_ours(error: Exception) -> bool:
    """Tell whether a caught exception is a failure of compat's own code."""
    if isinstance(error, (CompatError, CompatWarning)) or is_restart(error):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    return all(frame.f_code is not call_outside.__code__ for frame, _ in frames)


def as_problem(
    error: BaseException, task: str, outcome: str, name: ProblemName = "internal-fault"
) -> Problem:
    """Log a failure of compat's, and return the problem that tells the user of it."""
    logging.getLogger("compat").debug("compat failed to %s", task, exc_info=error)
    first_line = str(error).partition("\n")[0][:200]
    fault = f"{type(error).__name__}: {first_line}"
    text = (
        f"compat failed to {task} on torch {torch.__version__} ({fault}). {outcome}. This is a "
        "fault in dynamo-compat, or torch has moved a private name. Upgrade dynamo-compat or go "
        "back to an earlier torch, and please report this message with the output of "
        "`python -m compat`"
    )
    return Problem(name, text, fault=fault)
