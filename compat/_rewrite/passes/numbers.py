"""Make constants of the numbers that torch 2.3 did not pass as inputs."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import fx

from ..._dynamo.examples import example_of, is_scalar
from ..._dynamo.inputs import placeholders
from ..._dynamo.operators import OUT_OF_PLACE, name_of
from ..draft import Draft, ModelState, Topic, replace_uses


@dataclass(frozen=True)
class SubstituteNumbers:
    """The floats are the draft's own."""

    topic: ClassVar[Topic] = "numbers"
    integers: Mapping[str, int] = field(default_factory=dict)
    # Size inputs that equal another, which stays.
    repeats: Mapping[str, str] = field(default_factory=dict)

    def apply(self, draft: Draft) -> None:
        for name, first in self.repeats.items():
            draft.nodes[name].replace_all_uses_with(draft.nodes[first])
        for name, value in evaluate(draft.original.graph, draft.held.floats, self.integers).items():
            node = draft.nodes[name]
            _substitute(node, value)
            if node.op != "placeholder":
                draft.graph.erase_node(node)
        _pass_on_tensors(draft)


def evaluate(
    graph: fx.Graph, floats: Mapping[str, float], integers: Mapping[str, int]
) -> dict[str, float]:
    """The given integers, and the value of each node that computes a number from constants."""
    known: dict[str, float] = dict(integers)
    for node in graph.nodes:
        operands = node.all_input_nodes
        if node.op == "call_method" and node.target == "item" and operands[0].name in floats:
            known[node.name] = floats[operands[0].name]
        elif (
            node.op == "call_function"
            and (operands or name_of(node).startswith(("operator.", "math.")))
            and all(operand.name in known for operand in operands)
            and is_scalar(node)
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: known[n.name])
            known[node.name] = node.target(*args, **kwargs)
    return known


def _substitute(node: fx.Node, value: float) -> None:
    for user in node.users:
        if user.target in OUT_OF_PLACE and user.args[0] is node:  # FX would write `0 += x`.
            user.target = OUT_OF_PLACE[user.target]
    if str(value).startswith("-"):
        for user in [u for u in node.users if u.target is operator.pow and u.args[0] is node]:
            # FX would write `-2.0 ** x`, which Python reads as `-(2.0 ** x)`.
            with node.graph.inserting_before(user):
                base = node.graph.call_function(operator.neg, (-value,))
            base.meta["example_value"] = value
            user.update_arg(0, base)
    replace_uses(node, value)


def _pass_on_tensors(draft: Draft) -> None:
    """A higher-order operator may take the tensor in which Dynamo passes a float."""
    floats = {draft.nodes[name]: value for name, value in draft.held.floats.items()}
    for user in dict.fromkeys(user for node in floats for user in node.users):
        _specialise_subgraphs(user, floats, draft)
        for node in floats.keys() & user.all_input_nodes:
            with draft.graph.inserting_before(user):
                tensor = draft.graph.call_function(
                    torch.full, ((), floats[node]), {"dtype": torch.float64, "device": "cpu"}
                )
            tensor.meta["example_value"] = example_of(node)
            user.replace_input_with(node, tensor)


def _specialise_subgraphs(user: fx.Node, floats: dict[fx.Node, float], draft: Draft) -> None:
    """Replace the operator's subgraphs with copies in which the floats are constants too."""
    operands: list[object] = []
    fx.node.map_aggregate(user.args, operands.append)  # type: ignore[arg-type]
    for holder, body in draft.subgraphs(user):
        # Dynamo adds a closed-over value to the end of both lists, and names them alike.
        pairs = zip(placeholders(body.graph)[::-1], operands[::-1], strict=False)
        inner = {
            parameter.name: floats[operand]
            for parameter, operand in pairs
            if isinstance(operand, fx.Node)
            and operand in floats
            and parameter.name.startswith(operand.name)
        }
        draft.rewrite_subgraph(holder, body, SubstituteNumbers(), ModelState(floats=inner))
