"""Turn a failure of compat's own into a problem that the user is told of."""

from __future__ import annotations

import logging

import torch

from .problem import Problem, ProblemName

_REMEDY = "upgrade dynamo-compat, and if that does not help, please report this message"


def as_problem(
    error: BaseException, task: str, outcome: str, name: ProblemName = "internal-fault"
) -> Problem:
    """Log a failure of compat's, and return the problem that tells the user of it."""
    logging.getLogger("compat").debug("compat failed to %s", task, exc_info=error)
    first_line = str(error).partition("\n")[0][:200]
    fault = f"{type(error).__name__}: {first_line}"
    text = (
        f"compat failed to {task} on torch {torch.__version__} ({fault}), which is a fault in "
        f"dynamo-compat unless torch has moved a private name. {outcome}"
    )
    return Problem(name, text, _REMEDY, fault=fault)
