"""The boundaries of `compat.aot`, at which a failure of compat's falls back to torch's own way."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import fx, nn

from .._base.code import Code, accepted_keywords
from .._base.faults import as_problem
from .._dynamo import tracing
from .._dynamo.aten.aot_autograd import MODULE_OF, Partitioned, torch_function
from .._dynamo.exceptions import is_ours
from .._dynamo.release import RELEASE
from .._runtime import origin
from .lowering import AotHooks, Partitioner
from .translator import Translator

Result = TypeVar("Result")
Keywords = dict[str, Any]
# Calls torch's `aot_autograd` or `aot_module_simplified` on a module, with these keywords.
Lowering = Callable[[Code, nn.Module, Keywords], Code]
_USED_BY_TORCH = ("functorch", "mpmath", "networkx", "numpy", "optree", "sympy", "torchgen")


def attempt(task: str, outcome: str, function: Callable[[], Result]) -> Result | None:
    """Return the function's result. If compat fails in it, warn and return None."""
    try:
        return function()
    except Exception as error:
        if not _is_compats(error):
            raise
        problem = as_problem(error, task, outcome)
    origin.report_from_aot(problem)
    return None


def lower(
    name: str, call: Lowering, module: nn.Module, args: Sequence[object], keywords: Keywords
) -> Code:
    """Lower a module for these example arguments, with the function of torch's that has this name.

    If that fails anywhere but in the user's code, torch lowers it again without compat. Only
    the compilation is repeated, and no call of the graph.
    """
    outcome = "The graph runs without the compilers"
    function = attempt(f"find {name}", outcome, functools.partial(torch_function, name))
    if function is None:
        return module.forward
    try:
        return _lower_as_on_2_3(functools.partial(call, function), module, args, keywords)
    except Exception as error:
        if not _is_compats(error):
            raise
        problem = as_problem(error, "restore the ATen graphs", "The compilers get this torch's")
    # What is raised a second time is torch's or the model's, and no fault of compat's.
    with _tracing_context():
        partition_fn = _for_torch(keywords["partition_fn"])
        code = call(function, module, keywords | {"partition_fn": partition_fn})
    origin.report_from_aot(problem)
    return code


def _lower_as_on_2_3(
    call: Callable[[nn.Module, Keywords], Code],
    module: nn.Module,
    args: Sequence[object],
    keywords: Keywords,
) -> Code:
    translator = Translator(keywords["decompositions"])
    names = "fw_compiler", "bw_compiler", "inference_compiler", "partition_fn"
    hooks = AotHooks(origin.origin_of(module, args), translator, *map(keywords.get, names))  # type: ignore[arg-type]
    if not RELEASE.is_reference:
        module = translator.with_old_calls(module)
        keywords = keywords | {"decompositions": translator.tracing_table}
    with _tracing_context():
        return call(module, keywords | hooks.keywords())


def _tracing_context() -> contextlib.AbstractContextManager[object]:
    """Bring back the context that `isolate` hides. Without it, AOTAutograd fixes dynamic sizes."""
    hidden = origin.hidden_context()
    return tracing.using_context(hidden) if hidden else contextlib.nullcontext()


def _for_torch(partition_fn: Partitioner) -> Partitioner:
    """Return a partitioner that passes on only those of torch's later keywords that it declares."""
    return lambda joint, inputs, num_fwd_outputs, **later: partition_fn(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **accepted_keywords(partition_fn, later)
    )


def partition(
    function: Partitioner, name: str, joint: fx.GraphModule, inputs: object, keywords: Keywords
) -> Partitioned:
    """Split a joint graph with compat's function, or if that fails with torch's of this name."""
    try:
        return function(joint, inputs, keywords)
    except Exception as error:
        if not _is_compats(error):
            raise
        problem = as_problem(error, "partition a graph", "This torch chooses the saved tensors")
    torchs: Partitioner = getattr(sys.modules[MODULE_OF[name]], name)
    graphs = torchs(joint, inputs, **accepted_keywords(torchs, keywords))
    origin.report_from_aot(problem)
    return graphs


def _is_compats(error: Exception) -> bool:
    """Tell whether a failure may be compat's. One in code that torch has called back is not.

    That is a decomposition of the user's, or the model itself.
    """
    caller = "compat"
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        if package in ("torch", "compat"):
            caller = package
        elif caller == "torch" and package not in (*_USED_BY_TORCH, *sys.stdlib_module_names):
            return False
    return is_ours(error)
