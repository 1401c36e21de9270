"""Give placeholders the names that torch 2.3 gave them."""

from __future__ import annotations

from collections.abc import Sequence

from ..._dynamo.examples import dimensions, example_of, is_symbol
from ..._dynamo.graphs import PlaceholderName
from ..._options import Options
from ..._order.declaration import Declaration
from ..._order.result import AnalysedInput
from .. import names
from .order import keeps_its_place


def placeholder_names(
    declaration: Declaration, inputs: Sequence[AnalysedInput], options: Options
) -> dict[str, PlaceholderName]:
    """Return the new target and node name of each placeholder that gets one, by its old name."""
    targets = {}
    for graph_input in inputs:
        had_a_name = graph_input.role in ("tensor", "array", "int")
        if graph_input.size_name:
            targets[graph_input] = graph_input.size_name
        elif graph_input.path and had_a_name and not keeps_its_place(graph_input, options):
            targets[graph_input] = names.placeholder_name(declaration.naming_path(graph_input.path))
    # A size's node is named after its symbol, by which a backend finds it.
    symbols = {size: _symbol_name(size) for size in targets if size.size_name}
    in_use = {str(d.expression) for given in inputs for d in dimensions(example_of(given.node))}
    in_use.update(symbols.values())
    if any(targets[size] != symbol and targets[size] in in_use for size, symbol in symbols.items()):
        targets |= symbols  # A copy of the graph would mistake one size for the other.
    taken = {str(given.node.target) for given in inputs if given not in targets}
    renamed = {}
    for graph_input, wanted in targets.items():
        taken.add(target := names.unused_name(wanted, taken))
        node = graph_input.node
        name = symbols.get(graph_input, target.lower())
        if target != node.target or (graph_input.size_name and name != node.name):
            renamed[node.name] = PlaceholderName(target, name)
    return renamed


def _symbol_name(size: AnalysedInput) -> str:
    return str(size.size) if is_symbol(size.size) else size.node.name
