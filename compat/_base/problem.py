"""Every reason for which compat warns, or runs a graph or a call without the backend."""

from __future__ import annotations

import enum
import logging
from types import CodeType
from typing import NamedTuple

READS_GRAPH = "if the backend reads its graph, pass reads_graph=True"


class _Row(NamedTuple):
    # What messages show and `accept=` takes. Users write these down, so none may change.
    name: str
    # A backend that takes its inputs or outputs by position could compute wrong numbers.
    changes_positions: bool = False
    # For "no-backend": what reports count such calls under, why they happen, and what to do.
    cause: str = ""
    because: str = ""
    remedy: str = ""


def _obstacle(cause: str, because: str, remedy: str) -> _Row:
    return _Row("no-backend", cause=cause, because=because, remedy=remedy)


class Reason(enum.Enum):
    """The kinds of problem. docs/differences.md lists them."""

    UNCERTAIN_ORDER = _Row("uncertain-order", changes_positions=True)
    UNCERTAIN_OUTPUTS = _Row("uncertain-outputs", changes_positions=True)
    MISSING_INPUT = _Row("missing-input", changes_positions=True)
    REPLACED_WEIGHT = _Row("replaced-weight", changes_positions=True)
    RESIZED_WEIGHT = _Row("resized-weight", changes_positions=True)
    FOREIGN_WEIGHTS = _Row("foreign-weights", changes_positions=True)
    LIFTED_INPUTS = _Row("lifted-inputs", changes_positions=True)
    CHANGING_INTEGER = _Row("changing-integer", changes_positions=True)
    COMPILED_AUTOGRAD = _Row("compiled-autograd", changes_positions=True)

    UNUSABLE_PIN = _Row("unusable-pin")
    INLINED_LAYER = _Row("inlined-layer")
    MISSING_IDENTITY = _Row("missing-identity")
    REPLACED_LAYER = _Row("replaced-layer")
    CHANGING_WEIGHTS = _Row("changing-weights")
    CHANGING_FLOAT = _Row("changing-float")
    COSTLY_CHECK = _Row("costly-check")
    NO_GUARDS = _Row("no-guards")
    WRAPPED_COMPILER = _Row("wrapped-compiler")
    BARE_BACKEND = _Row("bare-backend")
    INTERNAL_FAULT = _Row("internal-fault")

    HOOK = _obstacle(
        "hook",
        "a layer has a hook that the trace did not see, and the backend's code does not call that "
        "layer",
        "set torch._dynamo.config.skip_nnmodule_hook_guards = False to have hooks traced",
    )
    GLOBAL_HOOK = _obstacle(
        "global-hook", "the backend would trace a global hook", "make one call without the hook"
    )
    LOST_WRITES = _obstacle(
        "lost-writes",
        "the graph updates the model's tensors, and the backend's code updates copies of them",
        READS_GRAPH,
    )
    LOST_GRADIENTS = _obstacle(
        "lost-gradients",
        "the gradients would go to the backend's copies of the weights, and the graph cannot be "
        "run a second time to get them",
        READS_GRAPH,
    )
    REPEATED_OPERAND = _obstacle(
        "repeated-operand",
        "an autograd.Function gets one tensor twice, and this torch's graph would lose one of its "
        "two gradients",
        "pass x.view_as(x) for one of them",
    )
    TOO_MANY_SIZES = _obstacle(
        "too-many-sizes",
        "the backend takes sizes for constants, and has been called for {} sets of them",
        "pad the inputs to fewer sizes",
    )
    BEING_TRACED = _obstacle(
        "being-traced", "the compiled code is itself being traced", "make one ordinary call first"
    )
    CUDA_GRAPH = _obstacle(
        "cuda-graph", "a CUDA graph is being captured", "make one call before capturing"
    )
    BACKEND_ERROR = _obstacle(
        "backend-error",
        "the backend raised {} for this model",
        "turn torch._dynamo.config.suppress_errors off to see where",
    )
    DECLINED = _obstacle(
        "recompile-limit",
        "Dynamo has not compiled it, as at its recompile limit",
        "see TORCH_LOGS=recompiles",
    )
    STANCE = _obstacle(
        "stance", "the compiler's stance forbids compiling", "set the default stance"
    )


NAMES = frozenset(reason.value.name for reason in Reason)


class Problem(NamedTuple):
    """One difference from torch 2.3, which becomes a warning, or an error under `strict=True`."""

    reason: Reason
    # What has happened, and the one thing to do about it. Neither ends in a full stop.
    text: str
    remedy: str
    # The place in the user's code, if it is known.
    code: CodeType | None = None
    line: int = 0
    # If compat itself has failed: the exception's type and message.
    fault: str = ""
    # The cache has already decided whether the backend runs, and the text says so.
    is_decided: bool = False

    @property
    def name(self) -> str:
        """Return the name that `accept=` takes."""
        return self.reason.value.name

    @property
    def cause(self) -> str:
        """Return the word under which reports count the calls that this keeps from the backend."""
        return self.reason.value.cause or self.name

    @property
    def may_bar_backend(self) -> bool:
        """Tell whether a backend that binds by position must not get a graph with this problem."""
        return self.reason.value.changes_positions and not self.is_decided


def problem_for(obstacle: Reason, detail: object = "") -> Problem:
    """Return the problem that tells the user why a call runs without the backend."""
    because = obstacle.value.because.format(detail)
    text = f"a call runs without the backend, because {because}"
    return Problem(obstacle, text, obstacle.value.remedy)


def as_problem(
    error: BaseException, task: str, outcome: str, reason: Reason = Reason.INTERNAL_FAULT
) -> Problem:
    """Log a failure of compat's own, and return the problem that tells the user of it."""
    import torch  # `python -m compat run` reads this file, and leaves torch to the program.

    logging.getLogger("compat").debug("compat failed to %s", task, exc_info=error)
    fault = summary_of(error)
    text = (
        f"compat failed to {task} on torch {torch.__version__} ({fault}), which is a fault in "
        f"dynamo-compat unless torch has moved a private name. {outcome}"
    )
    remedy = "upgrade dynamo-compat, and if that does not help, please report this message"
    return Problem(reason, text, remedy, fault=fault)


def summary_of(error: BaseException) -> str:
    """Return an exception's type and the start of its message."""
    first_line = str(error).partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}"
