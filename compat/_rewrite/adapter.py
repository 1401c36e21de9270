"""Generate the closure that reorders Dynamo's arguments for the backend's code, and its results."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import torch

from .._base.changes import Usage
from .._base.code import Code, generate
from .._dynamo import graphs
from .editor import ModelState
from .layout import Layout

# Takes Dynamo's arguments as one tuple.
Adapter = Callable[[Sequence[object]], object]
# Python builds a longer call item by item, and `itemgetter` is then faster.
MAX_SPELLED_OUT = 30


def plain_adapter(compiled: Code, positions: Sequence[int], layout: Layout) -> Code:
    """Return the function for Dynamo to call, where the graph holds nothing of a model.

    `positions` says where among Dynamo's arguments each of the code's is.
    """
    keeps_all = list(positions) == list(range(len(layout.inputs))) and not layout.output_positions
    # Dynamo reads `.training` of a module that it is given, and a frozen one has none.
    is_frozen = isinstance(compiled, torch.nn.Module) and not hasattr(compiled, "training")
    if keeps_all and not is_frozen and not layout.restored:
        return compiled
    return _reordering("*a", compiled, positions, layout)


def tuple_adapter(compiled: Code, positions: Sequence[int], layout: Layout) -> Adapter:
    """Return a function that does what `plain_adapter`'s does, with the arguments as one tuple."""
    return _reordering("a", compiled, positions, layout)


def _reordering(parameter: str, compiled: Code, positions: Sequence[int], layout: Layout) -> Code:
    scope: dict[str, object] = {"compiled": graphs.without_lazy_forward(compiled)}
    picked = {position: f"a[{position}]" for position in positions}
    for name, dtype in layout.number_dtypes.items():
        if (position := layout.given_positions[name]) in picked:
            scope[f"dtype{position}"] = dtype
            picked[position] += f".to(dtype{position})"
    result = f"compiled({', '.join(picked[position] for position in positions)})"
    if len(positions) > MAX_SPELLED_OUT and not layout.number_dtypes:
        result = "compiled(*pick(a))"
        scope["pick"] = operator.itemgetter(*positions)
    if layout.output_positions:
        result = f"sort({result})"
        scope["sort"] = operator.itemgetter(*layout.result_positions)
    return generate(f"def reorder({parameter}):\n    return {result}", scope)


def checking_adapter(
    layout: Layout,
    state: ModelState,
    checks: Sequence[Callable[[], bool]],
    usages: Sequence[Usage],
    code: Adapter | None,
    find_code: Callable[[Sequence[object]], Adapter | None],
    otherwise: Adapter,
) -> Adapter:
    """Return an adapter that counts and runs the calls that have these weights and numbers.

    It calls `otherwise` for any other call, and also if one of the `checks` returns true. If `code`
    is None, it asks `find_code` at each call.
    """
    scope: dict[str, object] = dict(
        compiled=code, find_code=find_code, otherwise=otherwise, usages=usages
    )
    differences = []
    for name in layout.weights:
        position = layout.given_positions[name]
        weight = state.weights[name]
        scope[f"expected{position}"] = weight
        differences.append(f"a[{position}] is not expected{position}")
        if name in layout.resized_weights:
            differences.append(f"a[{position}].shape != {tuple(weight.shape)}")
    for name in layout.numbers:
        position = layout.given_positions[name]
        value = state.numbers[name]
        given = f"a[{position}]" if type(value) is int else f"a[{position}].item()"
        if value == 0 or math.isnan(value):  # 0.0 equals -0.0, and nan equals nothing.
            differences.append(f"str({given}) != '{value}'")
        else:
            scope[f"expected{position}"] = value
            differences.append(f"{given} != expected{position}")
    for number, check in enumerate(checks):
        scope[f"check{number}"] = check
        differences.append(f"check{number}()")
    if code is None:
        differences.append("(compiled := find_code(a)) is None")
    # One statement each is faster than a chain of `or`, whose jumps are long.
    tests = "\n".join(f"    if {difference}: return otherwise(a)" for difference in differences)
    source = f"""def reorder(a):
{tests}
    for usage in usages: usage.calls += 1
    return compiled(a)"""
    return generate(source, scope)
