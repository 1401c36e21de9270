"""Decide from which tensor each dynamic size is read."""

from __future__ import annotations

import collections
from collections.abc import Container, Hashable

from .._analysis.result import Analysis
from .._dynamo.effects import Effects
from .._dynamo.examples import dimensions, example_of, expression
from .._dynamo.operators import name_of
from .._rewrite.passes.sizes import NEW_ARITHMETIC, Read, ReadSizes

_METHODS = {"SIZE": "size", "STRIDE": "stride", "STORAGE_OFFSET": "storage_offset"}


def plan_sizes(analysis: Analysis, gone: Container[str]) -> tuple[ReadSizes | None, frozenset[str]]:
    """The rewrite, and the size inputs that nothing needs after it. `gone` are no inputs."""
    graph = analysis.gm.graph
    numbers = [one for one in analysis.inputs if one.role in ("size", "int")]
    sizes = [one for one in numbers if one.role == "size" and one.node.name not in gone]
    if not numbers:
        return None, frozenset()
    reshaped = Effects(graph).reshaped
    ranks = {key: rank for rank, key in enumerate(analysis.sequence)}
    tensors = [one for one in analysis.inputs if one.role == "tensor" and one.node.name not in gone]
    reads: dict[Hashable, list[Read]] = collections.defaultdict(list)
    for one in sorted(tensors, key=lambda one: ranks.get(one.key, len(ranks))):
        example = example_of(one.node)
        for what, axis, _, value in dimensions(example) if id(example) not in reshaped else ():
            if what in _METHODS and value not in reads:
                reads[value].append(
                    Read(one.node.name, _METHODS[what], axis, (axis,) if what == "STRIDE" else ())
                )
    readable = frozenset(one.node.name for one in sizes if expression(one.value) in reads)
    for tensor, axis, args, kwargs, after in (
        analysis.walk.size_reads if analysis.walk and analysis.is_whole else ()
    ):
        example = example_of(tensor)
        if tensor.graph is graph and id(example) not in reshaped and tensor.name not in gone:
            read = Read(
                tensor.name,
                "size",
                axis,
                args,
                tuple(kwargs.items()),
                after.name if after else None,
            )
            reads[expression(example.shape[axis])].append(read)
    is_used = any(one.node.users for one in numbers if one.role == "size")
    if not is_used and not any(name_of(node) in NEW_ARITHMETIC for node in graph.nodes):
        return None, readable
    frozen = {value: tuple(found) for value, found in reads.items()}
    return ReadSizes(frozen, frozenset(one.node.name for one in sizes)), readable
