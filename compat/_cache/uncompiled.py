"""Run a call without the backend, and say why."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .._base.code import Call
from .._dynamo import cuda
from .._dynamo.fakes import is_being_traced
from .._dynamo.modules import has_global_hooks
from .._problems import Problem
from .._rewrite import adapter
from .._rewrite.rebuild import rebuild
from . import hooks
from .model import Model
from .specialisation import Specialisation
from .trace import SharedTrace

HOOKED = (
    "a layer has a hook that the trace did not see, and the backend's code does not call that "
    "layer. Set torch._dynamo.config.skip_nnmodule_hook_guards = False to have hooks traced"
)
LOSES_WRITES = (
    "the graph updates the model's tensors, and the backend's code updates copies of them. Put the "
    "model into evaluation mode, or pass weights='inputs'"
)
BEING_TRACED = "the compiled code is itself being traced. Make one ordinary call first"
DECLINED = "Dynamo has not compiled it, as at its recompile limit. See TORCH_LOGS=recompiles"
_GLOBAL_HOOK = "the backend would trace a global hook. Make one call without the hook"
_CAPTURING = "a CUDA graph is being captured. Make one call before capturing"
# The number of sets of sizes for which one model is compiled, by a backend that fixes them.
MAX_BAKED_SIZES = 64
_TOO_MANY_SIZES = (
    f"the backend takes sizes for constants, and has been called for {MAX_BAKED_SIZES} sets of "
    "them. Pad the inputs to fewer sizes, or lower the graph with compat.aot.aot_autograd"
)


def problem(reason: str) -> Problem:
    return Problem("no-backend", f"a call runs without the backend, because {reason}")


def obstacle_to_compiling(specialisation: Specialisation) -> str | None:
    """Return why the backend cannot be called now, or None if it can."""
    if is_being_traced():
        return BEING_TRACED
    if cuda.is_capturing_cuda_graph():
        return _CAPTURING
    if specialisation.layout.layers and has_global_hooks():
        return _GLOBAL_HOOK
    if specialisation.baked_symbols and len(specialisation.codes) >= MAX_BAKED_SIZES:
        return _TOO_MANY_SIZES
    return None


def call_of_graph(
    trace: SharedTrace, specialisation: Specialisation, model: Model, args: Sequence[object]
) -> Call:
    """Return a call of the graph itself. It runs the hooks that the model's layers have now."""
    if not model.hooked_layers and not trace.layout.attributes:
        return functools.partial(trace.gm.forward, *args)
    rebuilt = specialisation.uncompiled or rebuild(trace.gm, trace.layout, model.state)
    if not specialisation.key.demoted:
        specialisation.uncompiled = rebuilt
    code = adapter.with_dynamos_outputs(rebuilt.gm.forward, trace.layout)
    run = functools.partial(code, *trace.layout.pick(args))
    return hooks.with_layers(run, rebuilt.layer_copies, model.hooked_layers)
