"""The boundaries of `compat.aot`, at which a failure of compat's falls back to torch's own way."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import fx, nn

from .._base.boundary import attempt, is_ours
from .._base.code import Code, accepted_keywords
from .._base.problem import as_problem
from .._dynamo import tracing
from .._dynamo.aten.aot_autograd import MODULE_OF, Partitioned, torch_function
from .._dynamo.release import RELEASE
from .._runtime import origin
from .lowering import AotHooks, Partitioner
from .translator import Translator

Result = TypeVar("Result")
Keywords = dict[str, Any]
# Calls torch's `aot_autograd` or `aot_module_simplified` on a module, with these keywords.
Lowering = Callable[[Code, nn.Module, Keywords], Code]
_USED_BY_TORCH = ("functorch", "mpmath", "networkx", "numpy", "optree", "sympy", "torchgen")


def attempt_or_none(task: str, outcome: str, function: Callable[[], Result]) -> Result | None:
    """Return the function's result. If compat fails in it, warn and return None."""

    def warn(fault: Exception) -> None:
        origin.report_from_aot(as_problem(fault, task, outcome))

    return attempt(function, warn, _is_compats)


def lower(
    name: str, call: Lowering, module: nn.Module, args: Sequence[object], keywords: Keywords
) -> Code:
    """Lower a module for these example arguments, with the function of torch's that has this name.

    If that fails anywhere but in the user's code, torch lowers it again without compat. Only
    the compilation is repeated, and no call of the graph.
    """
    outcome = "The graph runs without the compilers"
    function = attempt_or_none(f"find {name}", outcome, functools.partial(torch_function, name))
    if function is None:
        return module.forward
    call_torch = functools.partial(call, function)

    def lower_as_torch_does(fault: Exception) -> Code:
        problem = as_problem(fault, "restore the ATen graphs", "The compilers get this torch's")
        # What is raised a second time is torch's or the model's, and no fault of compat's.
        with _tracing_context():
            partition_fn = _for_torch(keywords["partition_fn"])
            code = call_torch(module, keywords | {"partition_fn": partition_fn})
        origin.report_from_aot(problem)
        return code

    lower_as_on_2_3 = functools.partial(_lower_as_on_2_3, call_torch, module, args, keywords)
    return attempt(lower_as_on_2_3, lower_as_torch_does, _is_compats)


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

    def partition_as_torch_does(fault: Exception) -> Partitioned:
        problem = as_problem(fault, "partition a graph", "This torch chooses the saved tensors")
        torchs: Partitioner = getattr(sys.modules[MODULE_OF[name]], name)
        graphs = torchs(joint, inputs, **accepted_keywords(torchs, keywords))
        origin.report_from_aot(problem)
        return graphs

    return attempt(lambda: function(joint, inputs, keywords), partition_as_torch_does, _is_compats)


def _is_compats(error: Exception) -> bool:
    """Tell whether a failure may be compat's. One in code that torch has called back is not.

    That is a decomposition of the user's, or the model itself.
    """
    caller = own_package = __name__.partition(".")[0]
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "torch").partition(".")[0]
        if package in ("torch", own_package):
            caller = package
        elif caller == "torch" and package not in (*_USED_BY_TORCH, *sys.stdlib_module_names):
            return False
    return is_ours(error)
