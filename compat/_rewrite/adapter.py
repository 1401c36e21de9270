"""The only way to a backend's code. It picks that code's arguments from Dynamo's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._dynamo import backends, graphs
from .._dynamo.backends import Code
from .draft import Holdings
from .layout import Layout

# Takes Dynamo's arguments as one tuple.
Adapter = Callable[[Sequence[Any]], Any]
# Python builds a longer call item by item, and `itemgetter` is then faster.
MAX_SPELLED_OUT = 30


def plain_adapter(compiled: Code, layout: Layout) -> Code:
    """For Dynamo to call, where the graph holds no weight or float."""
    if backends.will_be_saved(compiled):
        return backends.serializable(compiled, layout.pick(range(len(layout.inputs))))
    # Dynamo reads `.training` of a module that it is given, and a frozen one has none.
    is_frozen = isinstance(compiled, torch.nn.Module) and not hasattr(compiled, "training")
    if layout.keeps_arguments and not is_frozen:
        return compiled
    return _generate("*a", compiled, layout, "", {})


def adapter(compiled: Code, layout: Layout) -> Adapter:
    return _generate("a", compiled, layout, "", {})


def checking_adapter(
    compiled: Code, layout: Layout, held: Holdings, hooks: Sequence[object], otherwise: Adapter
) -> Adapter:
    """`otherwise` serves a call with other weights or floats than the code holds, or with hooks."""
    scope: dict[str, object] = {"otherwise": otherwise, "hooks": hooks}
    differences = ["any(hooks)"] if hooks else []
    for position, name in enumerate(layout.inputs):
        if name in held.weights:
            scope[f"held{position}"] = held.weights[name]
            differences.append(f"a[{position}] is not held{position}")
        elif name in held.floats:
            value = held.floats[name]
            if value == 0 or math.isnan(value):  # 0.0 equals -0.0, and nan equals nothing.
                differences.append(f"str(a[{position}].item()) != '{value}'")
            else:
                scope[f"held{position}"] = value
                differences.append(f"a[{position}].item() != held{position}")
    return _generate("a", compiled, layout, " or ".join(differences), scope)


def _generate(
    parameter: str, compiled: Code, layout: Layout, differs: str, scope: dict[str, Any]
) -> Code:
    """Written out for this graph, because a general function is measurably slower."""
    positions = layout.pick(range(len(layout.inputs)))
    scope["compiled"] = graphs.ready(compiled)
    picked = ", ".join(f"a[{position}]" for position in positions)
    if len(positions) > MAX_SPELLED_OUT:
        picked, scope["pick"] = "*pick(a)", operator.itemgetter(*positions)
    lines = [f"def reorder({parameter}):"]
    if differs:
        lines.append(f"    if {differs}: return otherwise(a)")
    lines.append(f"    return compiled({picked})")
    exec(compile("\n".join(lines), "<compat adapter>", "exec"), scope)
    reorder: Code = scope.pop("reorder")
    return reorder
