"""Give placeholders and metadata the names that torch 2.3 gave them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from .._analysis.result import AnalysedInput, Analysis
from .._base import static
from .._dynamo.examples import expression, is_symbol
from .._rewrite import names
from .._rewrite.passes.metadata import RestoreMetadata


def placeholder_names(
    analysis: Analysis, inputs: Sequence[AnalysedInput], extra: set[AnalysedInput]
) -> dict[str, tuple[str, str]]:
    """By node, a new target and name. `extra` are the inputs that 2.3 did not have."""
    wanted = {}
    for one in inputs:
        if one.size_name:
            wanted[one] = one.size_name
        elif one.path and one.role in ("tensor", "array", "int") and one not in extra:
            wanted[one] = names.placeholder_name(analysis.declaration.naming(one.path))
    taken = {str(one.node.target) for one in inputs if one not in wanted}
    renamed = {}
    for one, target in wanted.items():
        taken.add(target := names.unused(target, taken))
        name = target.lower()
        if one.size_name:  # A backend finds a size's placeholder by the symbol's name.
            name = str(expression(one.value)) if is_symbol(expression(one.value)) else one.node.name
        if target != one.node.target or (one.size_name and name != one.node.name):
            renamed[one.node.name] = target, name
    return renamed


def metadata(analysis: Analysis) -> RestoreMetadata:
    assert analysis.walk is not None
    paths, original = {}, {}
    for touch in analysis.walk.touches.values():
        if touch.path and static.is_a(touch.live, nn.Module):
            path = paths[id(touch.live)] = analysis.declaration.naming(touch.path)
            if path.base is None and path.step == "local":
                for name, _ in (*touch.live.named_parameters(), *touch.live.named_buffers()):
                    flat = names.flat_name(f"{path.source()}.{name}")
                    original[flat] = name
    return RestoreMetadata(paths, original)
