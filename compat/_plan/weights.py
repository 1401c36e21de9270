"""Decide which tensors the graph holds itself, and in which order it reads them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from .._analysis.result import AnalysedInput, Analysis
from .._dynamo import guards
from .._dynamo.examples import example_of, hint
from .._dynamo.graphs import attribute_of, source_of
from .._dynamo.inputs import is_marked_dynamic
from .._dynamo.modules import is_sharded
from .._dynamo.release import RELEASE
from .._rewrite.passes.weights import AttachWeights, Weight
from .numbers import MAX_FIXED_VALUES
from .problems import Problem


@dataclass(frozen=True)
class Weights:
    # The inputs that the graph will hold, and those that 2.3's graph held and this one cannot.
    held: tuple[AnalysedInput, ...] = ()
    changing: frozenset[AnalysedInput] = frozenset()
    # 2.3's attributes had fixed sizes: the symbols to guard, and the shapes by path.
    symbols: tuple[torch.SymInt, ...] = ()
    shapes: Mapping[str, Hashable] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()


def choose_weights(analysis: Analysis) -> Weights:
    assert analysis.frame is not None and analysis.walk is not None
    history = guards.history_of(analysis.frame)
    tensors = [one for one in analysis.inputs if one.role == "tensor" and one.location.path]
    # Dynamo raises if a size that the user has marked turns out to be fixed.
    may_fix = not any(is_marked_dynamic(one.value) for one in tensors)
    held, changing, symbols, shapes, problems = [], set(), [], {}, []
    replaced = replaced_by_the_code(analysis)
    for one in (one for one in tensors if one.owned):
        path = one.record.path
        sizes = [size for size in example_of(one.node).shape if isinstance(size, torch.SymInt)]
        sizes = [size for size in sizes if type(hint(size)) is int]
        if one in replaced:
            changing.add(one)
        elif sizes and history.count_others(path, one.value.shape) >= MAX_FIXED_VALUES - 1:
            changing.add(one)
            shapes[path] = "any"
            text = f"{path} stays an input, because its size keeps changing. Pass weights='inputs'"
            problems.append(Problem(f"{text} to accept that", is_strict=False))
        else:
            held.append(one)
            if sizes and may_fix:
                symbols += sizes
                shapes[path] = one.value.shape
    return Weights(tuple(held), frozenset(changing), tuple(symbols), shapes, tuple(problems))


def replaced_by_the_code(analysis: Analysis) -> frozenset[AnalysedInput]:
    """Return the weights in whose place the compiled code, or FSDP, puts another at each call."""
    changed = analysis.walk.changed if analysis.walk else ()
    return frozenset(
        weight
        for weight in analysis.inputs
        if weight.role == "tensor" and weight.owned and weight.location.path
        if weight.key in changed or is_sharded(weight.location.owner)
    )


def attach(
    analysis: Analysis, held: Sequence[AnalysedInput], written: frozenset[fx.Node]
) -> AttachWeights | None:
    """None if Dynamo's own `get_attr` nodes are all there are, and are as on 2.3."""
    assert analysis.walk is not None
    gm, loads = analysis.gm, analysis.walk.loads
    found = [(one.key, one.node, one.source) for one in held]
    for node in gm.graph.nodes:
        if node.op == "get_attr" and isinstance(
            tensor := attribute_of(gm, node.target), torch.Tensor
        ):
            found.append((id(tensor), node, source_of(gm, node.target)))
    # What the walk did not see being used follows the rest, which leaves it at its first use.
    ranks: dict[object, int] = {key: rank for rank, key in enumerate(loads)}
    ordered = sorted(found, key=lambda entry: ranks.get(entry[0], len(ranks)))
    weights = []
    for key, node, source in ordered:
        path = analysis.paths.get(key)
        if path is None or (node.op == "get_attr" and (RELEASE.keeps_weights or source is None)):
            named = None
        else:
            named = analysis.declaration.naming(path)
        after = loads.get(key) if isinstance(key, int) and analysis.is_whole else None
        is_placed = key in ranks
        weights.append(
            Weight(
                node.name, source, named, is_placed, after.name if after else None, node in written
            )
        )
    if ordered == found and not any(weight.path for weight in weights):
        return None
    return AttachWeights(tuple(weights))
