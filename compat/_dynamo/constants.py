"""Compute the numbers in a graph that depend on constants alone."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from .examples import is_scalar
from .operators import qualified_name


def constant_nodes(
    graph: fx.Graph, floats: Mapping[str, float], integers: Mapping[str, int]
) -> dict[str, float]:
    """Return the value of each node that has a constant one, given those of these placeholders."""
    values: dict[str, float] = dict(integers)
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op == "call_method" and node.target == "item" and operands[0].name in floats:
            values[node.name] = floats[operands[0].name]
        elif node.op == "call_method" and all(operand.name in values for operand in operands):
            # FX would write `5.bit_length()`, which Python cannot read.
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: values[n.name])
            values[node.name] = getattr(args[0], node.target)(*args[1:], **kwargs)
        elif (
            node.op == "call_function"
            and (operands or qualified_name(node).startswith(("operator.", "math.")))
            and all(operand.name in values for operand in operands)
            and is_scalar(node)
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: values[n.name])
            values[node.name] = node.target(*args, **kwargs)
    return values
