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
from ..._dynamo.operators import qualified_name
from ..._dynamo.release import RELEASE
from ..._options import Options
from ..._order.result import Analysis
from ..editor import GraphEditor, ModelState
from .decisions import Decisions

# These keep none of their operands for the backward pass.
_SAVE_NOTHING = ("add", "iadd", "sub", "isub", "neg", "cat", "stack", "sum", "mean")


def plan(analysis: Analysis, options: Options, decisions: Decisions) -> None:
    """Plan the translation, if any operator is spelled otherwise than on 2.3."""
    if options.order == "native" or RELEASE.is_reference:
        return
    mirrored = analysis.walked.walk.mirrored if analysis.walked and analysis.is_whole else {}
    if mirrored or has_work(analysis.gm):
        by_name = {node.name: written for node, written in mirrored.items()}
        decisions.rewrites.append(TranslateOperators(by_name))


@dataclass(frozen=True)
class TranslateOperators:
    name: ClassVar[str] = "operators"
    # The comparisons that Dynamo has turned around, each with the operator that the code used.
    mirrored: Mapping[str, fx.node.Target] = field(default_factory=dict)

    def apply(self, editor: GraphEditor) -> None:
        for original in _translatable(editor.original.graph):
            node = editor.nodes[original.name]
            # A missing node was folded into a layer.
            if not is_erased(node) and node.target is original.target:
                new_name = qualified_name(node)
                editor.note_translation(new_name, _translate(node))
        for name, written in self.mirrored.items():
            node = editor.nodes[name]
            if not is_erased(node) and node.op == "call_function":
                new_name = qualified_name(node)
                node.target = written
                node.args = node.args[::-1]
                editor.note_translation(new_name, f"{qualified_name(node)} with the number first")
        for user in list(editor.graph.nodes):
            for reader, subgraph in editor.subgraphs(user):
                if has_work(subgraph):
                    editor.rewrite_subgraph(reader, subgraph, TranslateOperators(), ModelState())


def has_work(gm: fx.GraphModule) -> bool:
    """Tell whether the graph or one of its subgraphs has a node to translate."""
    graphs = (part.graph for part in gm.modules() if isinstance(part, fx.GraphModule))
    return any(map(_translatable, graphs))


def _translatable(graph: fx.Graph) -> list[fx.Node]:
    """Return the nodes that can be spelled as before with no change to any result."""
    nodes = []
    effects = None
    for node in graph.nodes:
        if qualified_name(node) == operators.DATA:
            effects = effects or Effects(graph)
            if _is_like_detach(node, effects):
                nodes.append(node)
        elif operators.old_spelling(node) or _is_dead(node) or _is_fused_update(node):
            nodes.append(node)
    return nodes


def _translate(node: fx.Node) -> str:
    """Respell or erase the node, and return what it has become."""
    if qualified_name(node) == operators.FMA:
        return _unfuse(node)
    if call := operators.old_spelling(node):
        node.op, node.target, node.args = call
        return qualified_name(node)
    node.graph.erase_node(node)
    return "nothing"


def _is_dead(node: fx.Node) -> bool:
    """Tell whether the node is an unused `_log_api_usage_once`, or an unused `x.is_nested`."""
    is_question = node.target is getattr and "is_nested" in node.args[1:2]
    return not node.users and (is_question or qualified_name(node) == operators.USAGE_LOG)


def _is_fused_update(node: fx.Node) -> bool:
    """Tell whether it is the `fma` in `a.copy_(fma(b * c, v, a))`, made of `a.addcmul_(b, c)`.

    The same goes for `addcdiv_`.
    """
    if qualified_name(node) != operators.FMA or len(node.users) != 1:
        return False
    term, _, total = node.args
    is_term_adjacent = isinstance(term, fx.Node) and len(term.users) == 1 and term.next is node
    if not is_term_adjacent or node.prev.target not in (torch.mul, torch.div) or node.prev.kwargs:
        return False
    return node.next.target == "copy_" and node.next.args == (total, node)


def _unfuse(fma: fx.Node) -> str:
    """Restore `addcmul_`, or the `div`, `mul` and `add_` of `addcdiv_`. Return the last's name."""
    term = fma.prev
    update = fma.next
    (_, value, total) = fma.args
    if term.target is torch.mul and not isinstance(value, fx.Node):
        update.target = "addcmul_"
        update.args = (total, *term.args)
        update.kwargs = {"value": value}
        fma.graph.erase_node(fma)
        fma.graph.erase_node(term)
    else:
        fma.target = torch.mul
        fma.args = (term, value)
        update.target = "add_"
        fma.meta["example_value"] = example_of(term)
    return qualified_name(update)


def _is_like_detach(node: fx.Node, effects: Effects) -> bool:
    """Tell whether `detach` can stand for this `.data`.

    `detach` shares its tensor's version counter, by which autograd notices changes in place. So the
    two differ if the memory can be changed, here or by the caller, while autograd keeps either of
    them for the backward pass.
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
    return qualified_name(user).rpartition(".")[2] not in _SAVE_NOTHING
