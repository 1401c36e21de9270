"""Decide which numbers become constants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch

from .._analysis.result import AnalysedInput, Analysis
from .._dynamo import floats as dynamo_floats
from .._dynamo import guards
from .._dynamo.examples import expression, hint, is_scalar
from .._options import Options
from .._rewrite.passes.numbers import SubstituteNumbers, evaluate
from .._walk.rules import is_fixed_integer
from .problems import Problem

# Each value that is fixed costs a whole trace.
MAX_FIXED_VALUES = 3
# Passing a float costs about as much as one small operation. With more operations than this for
# each float, the gain from constants is not worth doubling the time to trace.
MAX_OPERATIONS_PER_FLOAT = 4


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
            if (
                path in history.values
            ):  # An earlier trace has it as a constant, at compat's request.
                values[path] = one.value
        elif one.role == "size" and options.order != "native":
            # 2.3 passed each size once, and none that had turned out to be fixed.
            value = expression(one.value)
            if type(value) is int or value in fixed:
                integers[name] = hint(one.value)
            elif first.setdefault(value, name) != name:
                repeats[name] = first[value]
        elif one.role == "int" and options.floats == "constants" and _was_constant(one):
            if history.count_others(path, hint(one.value)) < MAX_FIXED_VALUES:
                integers[name] = values[path] = hint(one.value)
                symbols.append(one.value)
            else:
                values[path] = "any"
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


def floats_worth_a_restart(analysis: Analysis, options: Options) -> list[AnalysedInput]:
    """Return the floats that Dynamo should trace again as constants, to spare calls their cost.

    Dynamo then guards them. So one that has had another value is left to the cache, and so is
    zero, whose sign no guard sees.
    """
    floats = [one for one in analysis.inputs if one.role == "float"]
    if not (floats and options.floats == "constants" and analysis.frame and analysis.can_guard):
        return []
    history = guards.history_of(analysis.frame)
    if any(history.count_others(one.record.path, one.value) for one in floats):
        return []
    steady = [
        one for one in floats if abs(one.value) > 0 and dynamo_floats.can_specialise(one.node)
    ]
    calls = [node for node in analysis.gm.graph.nodes if node.op.startswith("call")]
    operations = sum(not is_scalar(node) for node in calls)
    is_worth_it = len(steady) * MAX_OPERATIONS_PER_FLOAT >= operations
    return steady if is_worth_it and dynamo_floats.may_restart() else []
