"""Generate the closure that reorders Dynamo's arguments for the backend's code, and its results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._base.code import Code
from .._dynamo import aot_compile, graphs
from .editor import ModelState
from .layout import Layout

# Takes Dynamo's arguments as one tuple.
Adapter = Callable[[Sequence[object]], object]
# Python builds a longer call item by item, and `itemgetter` is then faster.
MAX_SPELLED_OUT = 30


def plain_adapter(compiled: Code, layout: Layout) -> Code:
    """Return the function for Dynamo to call, where the graph holds nothing of a model."""
    if aot_compile.will_be_saved(compiled):
        return aot_compile.serializable(compiled, layout.positions, layout.result_positions)
    if layout.output_positions:
        compiled = with_dynamos_outputs(compiled, layout)
    # Dynamo reads `.training` of a module that it is given, and a frozen one has none.
    is_frozen = isinstance(compiled, torch.nn.Module) and not hasattr(compiled, "training")
    if layout.keeps_arguments and not is_frozen:
        return compiled
    return _generate(
        ["def reorder(*a):"], layout, {"compiled": graphs.without_lazy_forward(compiled)}
    )


def with_dynamos_outputs(compiled: Code, layout: Layout) -> Code:
    """Return code that takes the backend's arguments, and returns results in Dynamo's order."""
    compiled = graphs.without_lazy_forward(compiled)
    if not layout.output_positions:
        return compiled
    pick = operator.itemgetter(*layout.result_positions)
    return lambda *args: pick(compiled(*args))


def checking_adapter(
    layout: Layout,
    state: ModelState,
    checks: Sequence[Callable[[], bool]],
    code: Code | None,
    find_code: Callable[[Sequence[object]], Code | None],
    otherwise: Adapter,
) -> Adapter:
    """Return an adapter that runs the backend's code for calls with these weights and floats.

    It calls `otherwise` for any other call, and also if one of the `checks` returns true. If `code`
    is None, it asks `find_code` at each call.
    """
    scope: dict[str, object] = dict(compiled=code, find_code=find_code, otherwise=otherwise)
    differences = []
    for name in layout.weights:
        position, weight = layout.given_positions[name], state.weights[name]
        scope[f"expected{position}"] = weight
        differences.append(f"a[{position}] is not expected{position}")
    for name, value in state.floats.items():
        position = layout.given_positions[name]
        if value == 0 or math.isnan(value):  # 0.0 equals -0.0, and nan equals nothing.
            differences.append(f"str(a[{position}].item()) != '{value}'")
        else:
            scope[f"expected{position}"] = value
            differences.append(f"a[{position}].item() != expected{position}")
    for number, check in enumerate(checks):
        scope[f"check{number}"] = check
        differences.append(f"check{number}()")
    if code is None:
        differences.append("(compiled := find_code(a)) is None")
    lines = ["def reorder(a):", f"    if {' or '.join(differences) or False}: return otherwise(a)"]
    return _generate(lines, layout, scope)


def _generate(lines: list[str], layout: Layout, scope: dict[str, Any]) -> Code:
    """Generate a function from these lines, ending in the call of `compiled`.

    Generated code is measurably faster than a generic closure.
    """
    picked = ", ".join(f"a[{position}]" for position in layout.positions)
    if len(layout.positions) > MAX_SPELLED_OUT:
        picked, scope["pick"] = "*pick(a)", operator.itemgetter(*layout.positions)
    source = "\n".join([*lines, f"    return compiled({picked})"])
    exec(compile(source, "<compat adapter>", "exec"), scope)
    reorder: Code = scope.pop("reorder")
    return reorder
