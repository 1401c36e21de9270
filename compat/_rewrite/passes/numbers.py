"""Make constants of the numbers that torch 2.3 did not pass as inputs."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import fx

from ..._base.changes import ChangeHistory
from ..._dynamo import floats, guards
from ..._dynamo.constants import constant_nodes
from ..._dynamo.examples import example_of, expression, hint, is_scalar
from ..._dynamo.inputs import placeholders
from ..._dynamo.operators import OUT_OF_PLACE
from ..._options import Options
from ..._order.result import AnalysedInput, Analysis
from ..._order.walk.rules import is_fixed_integer
from ..editor import GraphEditor, ModelState, replace_uses
from .decisions import Decisions

# Passing a float costs about as much as one small operation. With more operations than this for
# each float, the gain from constants is not worth doubling the time to trace.
MAX_OPERATIONS_PER_FLOAT = 4


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan to replace float and integer inputs by constants, and to pass each size once."""
    if analysis.guardable is None:
        return
    history = guards.history_of(analysis.guardable.frame)
    wants_constants = options.floats == "constants"
    restores_sizes = options.order != "native"
    read_by_layers = {name for layer in decisions.layers.values() for name in layer.inputs}
    fixed_sizes = set(map(expression, decisions.fixed_symbols))
    integers: dict[str, int] = {}
    repeats: dict[str, str] = {}
    first_sizes: dict[Hashable, AnalysedInput] = {}
    for number in analysis.inputs:
        name = number.node.name
        path = number.record.path
        if number.role == "float" and (wants_constants or name in read_by_layers):
            decisions.numbers.append(number)
            decisions.removed_inputs[name] = "a constant"
            if history.was_guarded(path):  # An earlier trace has it as a constant.
                decisions.fixed_values[path] = number.value
        elif number.role == "size" and restores_sizes:
            # 2.3 passed each size once, and none that had turned out to be fixed.
            size = number.size
            if type(size) is int or size in fixed_sizes:
                integers[name] = hint(number.value)
            elif (first := first_sizes.setdefault(size, number)) is not number:
                repeats[name] = first.node.name
                decisions.removed_inputs[name] = f"same as {first.record.path}"
        elif number.role == "int" and wants_constants and _was_constant(number, history):
            if history.may_guard(path, hint(number.value)):
                integers[name] = decisions.fixed_values[path] = hint(number.value)
                decisions.fixed_symbols.append(number.value)
            else:  # The cache makes it a constant, as it does a float.
                decisions.fixed_values[path] = "any"
                decisions.numbers.append(number)
                decisions.removed_inputs[name] = "a constant"
        elif number.role == "int" and history.was_guarded(path):
            decisions.fixed_values[path] = "any"
    for loaded in analysis.guardable.walk.realised.values():
        if type(loaded.live) is int:
            history.note_integer(str(loaded.path), loaded.live)
    decisions.removed_inputs |= {name: f"constant {value!r}" for name, value in integers.items()}
    # A float that Dynamo has made a constant itself leaves its arithmetic in the graph.
    has_leftovers = wants_constants and restores_sizes and constant_nodes(analysis.gm.graph, {}, {})
    if decisions.numbers or integers or repeats or has_leftovers:
        decisions.rewrites.append(SubstituteNumbers(integers, repeats))


def _was_constant(integer: AnalysedInput, history: ChangeHistory) -> bool:
    value = hint(integer.value)
    path = integer.location.path
    if value is None or path is None:
        return False
    # 2.3 did not count 0 and 1 among the values that make an integer dynamic.
    is_new = floats.is_static_by_default() and history.is_first_past_one(str(path), value)
    return is_new or is_fixed_integer(value, path, integer.is_owned)


def restart_if_worth_it(analysis: Analysis, options: Options) -> None:
    """Have Dynamo trace again with constant floats, if passing them dominates a call's cost.

    Dynamo then guards them. So a float that has had another value is left to the cache, and so is
    zero, whose sign no guard sees.
    """
    inputs = [graph_input for graph_input in analysis.inputs if graph_input.role == "float"]
    if not inputs or options.floats != "constants" or analysis.guardable is None:
        return
    history = guards.history_of(analysis.guardable.frame)
    if any(history.count_other_guarded(number.record.path, number.value) for number in inputs):
        return
    steady = [n for n in inputs if abs(n.value) > 0 and floats.can_specialise(n.node)]
    calls = [node for node in analysis.gm.graph.nodes if node.op.startswith("call")]
    operations = sum(not is_scalar(node) for node in calls)
    if steady and len(steady) * MAX_OPERATIONS_PER_FLOAT >= operations and floats.may_restart():
        for number in steady:
            history.note_guarded(number.record.path, number.value)
        floats.restart_with_constants(number.node for number in steady)


@dataclass(frozen=True)
class SubstituteNumbers:
    """Replaces float and integer inputs by constants. Those that no guard fixes are the model's."""

    name: ClassVar[str] = "numbers"
    integers: Mapping[str, int] = field(default_factory=dict)
    # For each size input that equals an earlier one, that one.
    repeats: Mapping[str, str] = field(default_factory=dict)

    def apply(self, editor: GraphEditor) -> None:
        for name, first in self.repeats.items():
            editor.nodes[name].replace_all_uses_with(editor.nodes[first])
        numbers = editor.state.numbers.items()
        floats = {name: value for name, value in numbers if type(value) is float}
        integers = {name: value for name, value in numbers if type(value) is int}
        constants = constant_nodes(editor.original.graph, floats, {**self.integers, **integers})
        for name, value in constants.items():
            node = editor.nodes[name]
            _substitute(node, value)
            if node.op != "placeholder":
                editor.graph.erase_node(node)
        _replace_float_tensors(editor, floats)


def _substitute(node: fx.Node, value: float) -> None:
    """Replace the node's uses by a constant, in forms that FX writes correctly."""
    for user in list(node.users):
        is_left_operand = bool(user.args) and user.args[0] is node
        if is_left_operand and user.target in OUT_OF_PLACE:  # FX would write `0 += x`.
            user.target = OUT_OF_PLACE[user.target]
        if is_left_operand and user.target is operator.pow and str(value).startswith("-"):
            # FX would write `-2.0 ** x`, which Python reads as `-(2.0 ** x)`.
            with node.graph.inserting_before(user):
                base = node.graph.call_function(operator.neg, (-value,))
            base.meta["example_value"] = value
            user.update_arg(0, base)
    replace_uses(node, value)


def _replace_float_tensors(editor: GraphEditor, floats: Mapping[str, float]) -> None:
    """Give a constant tensor to each higher-order operator that takes a wrapped float."""
    values = {editor.nodes[name]: value for name, value in floats.items()}
    for user in dict.fromkeys(user for node in values for user in node.users):
        _specialise_subgraphs(user, values, editor)
        for node in values.keys() & user.all_input_nodes:
            with editor.graph.inserting_before(user):
                options: dict[str, fx.node.Argument] = {"dtype": torch.float64, "device": "cpu"}
                tensor = editor.graph.call_function(torch.full, ((), values[node]), options)
            tensor.meta["example_value"] = example_of(node)
            user.replace_input_with(node, tensor)


def _specialise_subgraphs(user: fx.Node, values: dict[fx.Node, float], editor: GraphEditor) -> None:
    """Replace the operator's subgraphs with copies in which the floats are constants too."""
    operands: list[object] = []
    fx.node.map_aggregate(user.args, operands.append)  # type: ignore[arg-type]
    for reader, subgraph in editor.subgraphs(user):
        # Dynamo adds a closed-over value to the end of both lists, and names them alike.
        pairs = zip(placeholders(subgraph.graph)[::-1], operands[::-1], strict=False)
        inner_values = {
            parameter.name: values[operand]
            for parameter, operand in pairs
            if isinstance(operand, fx.Node)
            and operand in values
            and parameter.name.startswith(operand.name)
        }
        editor.rewrite_subgraph(
            reader, subgraph, SubstituteNumbers(), ModelState(numbers=inner_values)
        )
