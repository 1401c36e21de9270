"""Spell operators as torch 2.3 did, in the graph and in its subgraphs."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import fx

from ..._dynamo import operators
from ..._dynamo.effects import Effects
from ..._dynamo.examples import example_of, storages
from ..._dynamo.graphs import is_erased
from ..draft import Draft, ModelState, Topic

# These keep none of their operands for the backward pass.
_SAVE_NOTHING = ("add", "iadd", "sub", "isub", "neg", "cat", "stack", "sum", "mean")


@dataclass(frozen=True)
class TranslateOperators:
    topic: ClassVar[Topic] = "operators"
    # The comparisons that Dynamo has turned around, each with the operator that the code used.
    mirrored: Mapping[str, fx.node.Target] = field(default_factory=dict)

    def apply(self, draft: Draft) -> None:
        for name in translatable(draft.original.graph):
            node = draft.nodes[name]
            if is_erased(node) or node.target is not draft.targets[name]:
                continue  # It was inside a layer.
            before, call = operators.name_of(node), operators.old_spelling(node)
            if before == operators.FMA:
                draft.note_translation(before, _unfuse(node))
            elif call is None:
                draft.graph.erase_node(node)
                draft.note_translation(before, "nothing")
            else:
                node.op, node.target, node.args = call
                draft.note_translation(before, operators.name_of(node))
        for name, written in self.mirrored.items():
            node = draft.nodes[name]
            if not is_erased(node) and node.op == "call_function":
                before = operators.name_of(node)
                node.target, node.args = written, node.args[::-1]
                draft.note_translation(before, f"{operators.name_of(node)} with the number first")
        for user in list(draft.graph.nodes):
            for holder, body in draft.subgraphs(user):
                if has_work(body):
                    draft.rewrite_subgraph(holder, body, TranslateOperators(), ModelState())


def has_work(gm: fx.GraphModule) -> bool:
    graphs = (part.graph for part in gm.modules() if isinstance(part, fx.GraphModule))
    return any(map(translatable, graphs))


def translatable(graph: fx.Graph) -> list[str]:
    """The names of the nodes that can be spelled as before with no change to any result."""
    found, effects = [], None
    for node in graph.nodes:
        name = operators.name_of(node)
        if name == operators.DATA:
            effects = effects or Effects(graph)
            if _is_like_detach(node, effects):
                found.append(node.name)
        elif operators.old_spelling(node) or _is_dead(node) or _is_fused_update(node):
            found.append(node.name)
    return found


def _is_dead(node: fx.Node) -> bool:
    """torch 2.5 also leaves a node for each time that attention asks for `is_nested`."""
    is_question = node.target is getattr and node.args[1] == "is_nested"
    return not node.users and (is_question or operators.name_of(node) == operators.USAGE_LOG)


def _is_fused_update(node: fx.Node) -> bool:
    """`a.addcmul_(b, c, value=v)` has become `a.copy_(fma(b * c, v, a))`, and so has `addcdiv_`."""
    if operators.name_of(node) != operators.FMA or len(node.users) != 1:
        return False
    term, _, total = node.args
    copy = node.next
    is_own = isinstance(term, fx.Node) and len(term.users) == 1 and term.next is node
    is_known = is_own and node.prev.target in (torch.mul, torch.div) and not node.prev.kwargs
    return is_known and copy.target == "copy_" and copy.args == (total, node)


def _unfuse(fma: fx.Node) -> str:
    """2.3 kept `addcmul_`, and made `div`, `mul` and `add_` of `addcdiv_`."""
    term, update, (_, value, total) = fma.prev, fma.next, fma.args
    if term.target is torch.mul and not isinstance(value, fx.Node):
        update.target, update.args = "addcmul_", (total, *term.args)
        update.kwargs = {"value": value}
        fma.graph.erase_node(fma)
        fma.graph.erase_node(term)
    else:
        fma.target, fma.args, update.target = torch.mul, (term, value), "add_"
        fma.meta["example_value"] = example_of(term)
    return operators.name_of(update)


def _is_like_detach(node: fx.Node, effects: Effects) -> bool:
    """`detach` shares its tensor's version counter, by which autograd notices changes in place.

    So the two differ if the memory can be changed, here or by the caller, while autograd keeps
    either of them for the backward pass.
    """
    memory = storages([example_of(node), example_of(node.all_input_nodes[0])])
    if memory & effects.written:
        return False
    aliases = [node]
    for alias in aliases:
        for user in alias.users:
            if user.op == "output":
                return False
            if memory & storages(example_of(user)):
                aliases.append(user)
            elif memory & effects.shared and _may_save(user, alias):
                return False
    return True


def _may_save(user: fx.Node, operand: fx.Node) -> bool:
    """Tell whether autograd may keep this operand of the node for the backward pass."""
    result = example_of(user)
    if result is None:  # It works in place, as `y[mask] = 0` does.
        result = [example_of(node) for node in user.all_input_nodes]
    results = result if isinstance(result, (tuple, list)) else [result]
    if not any(getattr(tensor, "requires_grad", False) for tensor in results):
        return False
    if user.target is operator.setitem:
        index: list[fx.Node] = []
        fx.map_arg(user.args[1], index.append)
        return operand in index
    return operators.name_of(user).rpartition(".")[2] not in _SAVE_NOTHING
