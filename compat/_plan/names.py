"""Give placeholders and metadata the names that torch 2.3 gave them."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from .._analysis.result import AnalysedInput, Analysis
from .._base import static
from .._dynamo.examples import dimensions, example_of, expression, is_symbol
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
    # A size's node is named after its symbol, by which a backend finds it.
    symbols = {one: _symbol_name(one) for one in wanted if one.size_name}
    in_use = {str(d.expression) for one in inputs for d in dimensions(example_of(one.node))}
    in_use.update(symbols.values())
    if any(wanted[size] != symbol and wanted[size] in in_use for size, symbol in symbols.items()):
        wanted |= symbols  # A copy of the graph would mistake one size for the other.
    taken = {str(one.node.target) for one in inputs if one not in wanted}
    renamed = {}
    for one, target in wanted.items():
        taken.add(target := names.unused(target, taken))
        name = symbols.get(one, target.lower())
        if target != one.node.target or (one.size_name and name != one.node.name):
            renamed[one.node.name] = target, name
    return renamed


def _symbol_name(size: AnalysedInput) -> str:
    symbol = expression(size.value)
    return str(symbol) if is_symbol(symbol) else size.node.name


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
