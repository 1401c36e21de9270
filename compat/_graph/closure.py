"""The function that Dynamo calls, which hands the backend's code its own arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._dynamo import backends, graphs
from .layout import Layout

# Python builds a longer call item by item, and `itemgetter` is then faster.
MAX_SPELLED_OUT = 30


def enclose(
    compiled: Callable[..., Any], layout: Layout, otherwise: Callable[..., Any]
) -> Callable[..., Any]:
    """`otherwise` serves a call with other weights or floats than the compiled code holds.

    Guards keep such calls away, but precompile caching and guard filters drop guards.
    """
    positions = {name: position for position, name in enumerate(layout.inputs)}
    if backends.will_be_saved(compiled):
        return backends.serializable(compiled, layout.pick(range(len(positions))))
    # Dynamo reads `.training` of a module that it is given, and a frozen one has none.
    is_frozen = isinstance(compiled, torch.nn.Module) and not hasattr(compiled, "training")
    if layout.keeps_arguments and not is_frozen:
        return compiled

    # Written out for this graph, because a general function is measurably slower. The source holds
    # nothing but positions and floats.
    scope: dict[str, Any] = {"compiled": graphs.ready(compiled), "otherwise": otherwise}
    if len(layout.order) <= MAX_SPELLED_OUT:
        variable = {name: f"a{position}" for name, position in positions.items()}
        given = ", ".join(variable.values())
        picked = ", ".join(variable[name] for name in layout.order)
    else:
        variable = {name: f"a[{position}]" for name, position in positions.items()}
        given, picked = "*a", "*pick(a)"
        scope["pick"] = operator.itemgetter(*layout.pick(range(len(positions))))
    differences = []
    for name, weight in layout.weights.items():
        scope[f"w{positions[name]}"] = weight.tensor
        differences.append(f"{variable[name]} is not w{positions[name]}")
    for name, value in layout.floats.items():
        number = f"{variable[name]}.item()"
        # 0.0 equals -0.0, also to Dynamo's guard.
        differences.append(f"{number} != {value!r}" if value else f"str({number}) != '{value!r}'")
    lines = [f"def reorder({given}):"]
    if differences:
        lines.append(f"    if {' or '.join(differences)}: return otherwise({given})")
    lines.append(f"    return compiled({picked})")
    exec(compile("\n".join(lines), "<compat closure>", "exec"), scope)
    return scope.pop("reorder")  # type: ignore[no-any-return]


def rehearse(compiled: Callable[..., Any], layout: Layout, args: tuple[Any, ...]) -> Any:
    """A trial call with copies of the weights, which must leave the real ones as they were."""
    before = [
        (weight.tensor.data, weight.tensor.data.clone()) for weight in layout.weights.values()
    ]
    try:
        results = compiled(*layout.pick(args))
        return tree_map_only(torch.Tensor, torch.clone, results)
    finally:
        for tensor, values in before:
            tensor.copy_(values)
