"""Decide which numbers become constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from .._analysis.result import AnalysedInput, Analysis
from .._dynamo import guards
from .._dynamo.examples import expression, hint
from .._options import Options
from .._rewrite.passes.numbers import SubstituteNumbers, evaluate
from .._walk.rules import is_fixed_integer
from .problems import Problem

# Each value that is fixed costs one of Dynamo's eight traces, after which it runs eagerly.
MAX_FIXED_VALUES = 3


@dataclass(frozen=True)
class Numbers:
    rewrite: SubstituteNumbers = field(default_factory=SubstituteNumbers)
    floats: tuple[AnalysedInput, ...] = ()
    # The symbols that must be guarded, and their values by path.
    symbols: tuple[torch.SymInt, ...] = ()
    values: Mapping[str, Hashable] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()
    has_work: bool = False

    @property
    def dropped(self) -> set[str]:
        floats = (one.node.name for one in self.floats)
        return {*floats, *self.rewrite.integers, *self.rewrite.repeats}


def plan_numbers(
    analysis: Analysis, options: Options, of_layers: frozenset[str], fixed: frozenset[Hashable]
) -> Numbers:
    """`of_layers` names the floats that restored layers read. `fixed` has weights' symbols."""
    assert analysis.frame is not None
    history = guards.history_of(analysis.frame)
    integers: dict[str, int] = {}
    repeats: dict[str, str] = {}
    first: dict[Hashable, str] = {}
    floats, symbols, values, problems = [], [], {}, []
    for one in analysis.inputs:
        name, path = one.node.name, one.record.path
        if one.role == "float" and (options.floats == "constants" or name in of_layers):
            floats.append(one)
        elif one.role == "size" and options.order != "native":
            # 2.3 passed each size once, and none that had turned out to be fixed.
            value = expression(one.value)
            if type(value) is int or value in fixed:
                integers[name] = hint(one.value)
            elif first.setdefault(value, name) != name:
                repeats[name] = first[value]
        elif one.role == "int" and options.floats == "constants" and _was_constant(one):
            if history.others(path, hint(one.value)) < MAX_FIXED_VALUES:
                integers[name] = values[path] = hint(one.value)
                symbols.append(one.value)
            else:
                text = f"{path} stays an input, because it keeps changing. Make it a tensor"
                problems.append(Problem(f"{text}, or pass floats='inputs'", is_strict=False))
    rewrite = SubstituteNumbers(integers, repeats)
    # A float that Dynamo has made a constant itself leaves its arithmetic in the graph.
    is_left = options.floats == "constants" and evaluate(analysis.gm.graph, {}, {})
    has_work = bool(floats or integers or repeats or (is_left and options.order != "native"))
    return Numbers(rewrite, tuple(floats), tuple(symbols), values, tuple(problems), has_work)


def _was_constant(one: AnalysedInput) -> bool:
    value, path = hint(one.value), one.location.path
    return value is not None and path is not None and is_fixed_integer(value, path, one.owned)


def steady_floats(analysis: Analysis, options: Options) -> list[AnalysedInput]:
    """Floats that Dynamo should trace as constants itself, which spares every call their cost.

    Dynamo then guards them. So one that has had another value is left to the adapter, and so is
    zero, whose sign no guard sees.
    """
    floats = [one for one in analysis.inputs if one.role == "float"]
    if not (floats and options.floats == "constants" and analysis.frame and analysis.can_guard):
        return []
    if not analysis.is_whole or not guards.may_restart():
        return []
    history = guards.history_of(analysis.frame)
    if any(history.others(one.record.path, one.value) for one in floats):
        return []
    return [one for one in floats if abs(one.value) > 0 and guards.can_specialise(one.node)]
