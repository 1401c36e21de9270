"""The reasons for which a single call runs without the backend."""

from __future__ import annotations

import enum

import torch

from .._base.changes import LIMITS, Change
from .._base.problem import Problem


class Obstacle(enum.Enum):
    """Each value is the cause by which reports count such calls."""

    HOOK = "hook"
    GLOBAL_HOOK = "global-hook"
    LOST_WRITES = "lost-writes"
    LOST_GRADIENTS = "lost-gradients"
    TOO_MANY_SIZES = "too-many-sizes"
    BEING_TRACED = "being-traced"
    CUDA_GRAPH = "cuda-graph"
    BACKEND_ERROR = "backend-error"
    DECLINED = "recompile-limit"
    STANCE = "stance"


READS_GRAPH = "if the backend reads its graph, pass reads_graph=True"
_REASONS_AND_REMEDIES = {
    Obstacle.HOOK: (
        "a layer has a hook that the trace did not see, and the backend's code does not call that "
        "layer",
        "set torch._dynamo.config.skip_nnmodule_hook_guards = False to have hooks traced",
    ),
    Obstacle.GLOBAL_HOOK: (
        "the backend would trace a global hook",
        "make one call without the hook",
    ),
    Obstacle.LOST_WRITES: (
        "the graph updates the model's tensors, and the backend's code updates copies of them",
        READS_GRAPH,
    ),
    Obstacle.LOST_GRADIENTS: (
        "the gradients would go to the backend's copies of the weights, and the graph cannot be "
        "run a second time to get them",
        READS_GRAPH,
    ),
    Obstacle.TOO_MANY_SIZES: (
        "the backend takes sizes for constants, and has been called for "
        f"{LIMITS[Change.SIZES]} sets of them",
        "pad the inputs to fewer sizes",
    ),
    Obstacle.BEING_TRACED: (
        "the compiled code is itself being traced",
        "make one ordinary call first",
    ),
    Obstacle.CUDA_GRAPH: ("a CUDA graph is being captured", "make one call before capturing"),
    Obstacle.BACKEND_ERROR: (
        "the backend raised {} for this model",
        "turn torch._dynamo.config.suppress_errors off to see where",
    ),
    Obstacle.DECLINED: (
        "Dynamo has not compiled it, as at its recompile limit",
        "see TORCH_LOGS=recompiles",
    ),
    Obstacle.STANCE: ("the compiler's stance forbids compiling", "set the default stance"),
}


def problem_for(obstacle: Obstacle, detail: str = "") -> Problem:
    """Return the problem that tells the user of an obstacle."""
    reason, remedy = _REASONS_AND_REMEDIES[obstacle]
    text = f"a call runs without the backend, because {reason.format(detail)}"
    return Problem("no-backend", text, remedy, cause=obstacle.value)


def is_capturing_cuda_graph() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
