"""Give the node of an `autograd.Function` the operands and the result that it had on torch 2.3.

2.3 passed the arguments of `apply` as they were written, constants included. Later releases pass
only tensors, in an order of their own, and wrap a single result in a tuple. The keywords that they
have added must stay, because torch's operator reads them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import fx

from ..._dynamo.examples import example_of, is_unpacking
from ..._dynamo.graphs import is_erased, output_node
from ..._dynamo.inputs import placeholders
from ..._dynamo.operators import qualified_name
from ..._options import Options
from ..._order.layers.matching import Operand
from ..._order.result import Analysis
from ..._order.walk.result import FunctionCall
from ..editor import GraphEditor, ModelState
from .decisions import Decisions

# The operands come after the forward and the backward subgraph.
_FIRST_OPERAND = 2


class Argument(NamedTuple):
    """One argument of `apply`: this torch's operand at a position, or else a constant."""

    position: int | None
    constant: object = None


class FunctionChange(NamedTuple):
    # None if the operands stay as they are.
    arguments: tuple[Argument, ...] | None
    unwraps_result: bool


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan a change for each call that the walk has seen and that differs from 2.3's."""
    if options.order == "native" or not (analysis.walked and analysis.is_whole):
        return
    changes = {}
    for node, call in analysis.walked.walk.function_calls.items():
        change = FunctionChange(_arguments(node, call), call.returns_tensor and _can_unwrap(node))
        if any(change):
            changes[node.name] = change
    if changes:
        decisions.rewrites.append(RestoreFunctionCalls(changes))


def _can_unwrap(node: fx.Node) -> bool:
    """Tell whether the result is a tuple of one that neither torch nor the graph needs as such."""
    example = example_of(node)
    # Any other keyword, such as `non_differentiable_idx`, points into the tuple.
    is_marked = any(value for key, value in node.kwargs.items() if key != "saved_for_backward_idx")
    is_single = isinstance(example, tuple) and len(example) == 1
    return is_single and not is_marked and all(map(is_unpacking, node.users))


def _arguments(node: fx.Node, call: FunctionCall) -> tuple[Argument, ...] | None:
    """Return 2.3's operands, or None if this torch's are the same or cannot be matched to them."""
    operands = list(node.args[_FIRST_OPERAND:])
    tensors = [argument.node for argument in call.args if isinstance(argument, Operand)]
    if len(tensors) != len(operands) or len({*tensors} & {*operands}) != len(operands):
        return None  # It closes over a tensor, or gets a size or one tensor twice.
    arguments = tuple(
        Argument(operands.index(argument.node))
        if isinstance(argument, Operand)
        else Argument(None, argument)
        for argument in call.args
    )
    is_same = [argument.position for argument in arguments] == list(range(len(operands)))
    return None if is_same else arguments


@dataclass(frozen=True)
class RestoreFunctionCalls:
    name: ClassVar[str] = "autograd functions"
    changes: Mapping[str, FunctionChange]

    def apply(self, editor: GraphEditor) -> None:
        for name, change in self.changes.items():
            node = editor.nodes[name]
            original = next(old for old in editor.original.graph.nodes if old.name == name)
            # A constant may have replaced an operand, or a folded layer the whole call.
            if is_erased(node) or node.target is not original.target:
                continue
            forward, backward = editor.subgraphs(node)
            editor.rewrite_subgraph(*forward, _RestoreForward(change), ModelState())
            if change.arguments is not None:
                editor.rewrite_subgraph(*backward, _RestoreBackward(change.arguments), ModelState())
                _pass_arguments(node, change.arguments)
            if change.unwraps_result:
                _unwrap_result(node, editor)
            editor.note_translation(qualified_name(node), "its earlier operands and result")


def _pass_arguments(node: fx.Node, arguments: tuple[Argument, ...]) -> None:
    operands = node.args[_FIRST_OPERAND:]
    passed: list[Any] = [constant if at is None else operands[at] for at, constant in arguments]
    node.args = (*node.args[:_FIRST_OPERAND], *passed)
    if "args_tensor_mask" in node.kwargs:  # torch passes on as many operands as it has true flags.
        node.update_kwarg("args_tensor_mask", [True] * len(passed))


def _unwrap_result(node: fx.Node, editor: GraphEditor) -> None:
    node.meta["example_value"] = example_of(node)[0]
    items = list(node.users)
    for item in items:
        item.replace_all_uses_with(node)
        editor.graph.erase_node(item)
    editor.nodes.update({name: node for name, old in editor.nodes.items() if old in items})


@dataclass(frozen=True)
class _RestoreForward:
    """Gives the forward subgraph a placeholder for each argument, and a bare result."""

    name: ClassVar[str] = RestoreFunctionCalls.name
    change: FunctionChange

    def apply(self, editor: GraphEditor) -> None:
        arguments = self.change.arguments or ()
        count = sum(argument.position is not None for argument in arguments)
        given = placeholders(editor.graph)
        given = given[len(given) - count :]  # Some releases have the context ahead of these.
        first_statement = editor.first_statement()
        for index, (position, constant) in enumerate(arguments):
            if position is not None:
                first_statement.prepend(given[position])
                continue
            with editor.graph.inserting_before(first_statement):
                editor.graph.placeholder(f"constant_{index}").meta["example_value"] = constant
        if self.change.unwraps_result:
            returned: Any = output_node(editor.graph).args[0]
            (result,), saved = returned
            output_node(editor.graph).args = ((result, saved),)


@dataclass(frozen=True)
class _RestoreBackward:
    """Has the backward subgraph return a gradient, or None, for each argument."""

    name: ClassVar[str] = RestoreFunctionCalls.name
    arguments: tuple[Argument, ...]

    def apply(self, editor: GraphEditor) -> None:
        returned: Any = output_node(editor.graph).args[0]
        gradients = returned if isinstance(returned, (tuple, list)) else [returned]
        restored = tuple(None if at is None else gradients[at] for at, _ in self.arguments)
        output_node(editor.graph).args = (restored,)
