"""Spell operators as torch 2.3 did, in the graph and in its subgraphs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from ..._dynamo import operators
from ..._dynamo.effects import Effects
from ..._dynamo.examples import example_of, storages
from ..._dynamo.graphs import is_erased
from ..draft import Draft, Holdings, Topic

# These keep none of their operands for the backward pass.
_SAVE_NOTHING = ("add", "iadd", "sub", "isub", "neg", "cat", "stack", "sum", "mean", "setitem")


@dataclass(frozen=True)
class TranslateOperators:
    topic: ClassVar[Topic] = "operators"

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
        for user in list(draft.graph.nodes):
            for holder, body in draft.subgraphs(user):
                if has_work(body):
                    draft.rewrite_subgraph(holder, body, self, Holdings())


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
            elif memory & effects.shared and _may_save(user):
                return False
    return True


def _may_save(user: fx.Node) -> bool:
    results = (
        example_of(user) if isinstance(example_of(user), (tuple, list)) else [example_of(user)]
    )
    is_recorded = any(getattr(result, "requires_grad", False) for result in results)
    return is_recorded and operators.name_of(user).rpartition(".")[2] not in _SAVE_NOTHING
