"""Apply the table of translations to one graph, and count what was translated and what stays."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from .._base.code import Code
from .._dynamo import graphs
from .._dynamo.aten import aot_autograd
from .._dynamo.aten import graphs as aten
from .._dynamo.effects import Effects
from .._dynamo.examples import example_of, storages
from .._dynamo.inputs import placeholders
from .._dynamo.operators import display_name
from . import attention, checks, members, reference, splits
from .joint import Sides
from .rewriting import Context, Outcome, Slice, inline
from .table import Translation, rows_by_target

ops = torch.ops.aten


class Translator:
    """Translates Dynamo's graph, and then the ATen graph that is traced from it."""

    def __init__(self, requested: aten.Table | None, is_make_fx: bool = False) -> None:
        self._is_make_fx = is_make_fx
        self._requested = aot_autograd.without_composites(requested or {})
        self._node_rows = rows_by_target("node")
        self._pieces: Mapping[Slice, Code] = {}
        self.writes_arguments = False
        self.translated = collections.Counter[str]()
        # For a report: each form that stays, and why.
        self.notes: dict[str, None] = {}
        self.tracing_table = self._complete_table()

    def _complete_table(self) -> aten.Table:
        """Return the user's decompositions, completed with those that 2.3 always applied."""
        table = dict(self._requested)
        for name, row in rows_by_target("default", "requested", "both").items():
            operator = aten.operator_named(str(name))
            is_default = operator not in table and row.mechanism != "requested"
            if self._is_make_fx and name in reference.PYTHON_COMPOSITES:
                is_default = False
            if operator and (is_default or members.may_replace(row, operator, table.get(operator))):
                table[operator] = functools.partial(self._decompose, row, operator)
        if self._is_make_fx:  # AOTAutograd does this by itself.
            batch_norm = ops.native_batch_norm.default
            table.setdefault(batch_norm, batch_norm.decompose)
        # A node rewrite makes the `view` instead, so that an output can still be edited in place.
        if members.is_torchs(table.get(ops._unsafe_view.default)):
            del table[ops._unsafe_view.default]
        return table

    def _decompose(
        self, row: Translation, operator: aten.Operator, /, *args: object, **kwargs: object
    ) -> object:
        assert row.function is not None
        result = NotImplemented
        if _is_on_device(row, args):
            with aten.sparing_dynamos_guards(args):
                result = row.function(*args, **kwargs)
        self._count(row, str(operator), Outcome.KEPT if result is NotImplemented else Outcome.DONE)
        return result

    def _count(self, row: Translation, name: str, outcome: Outcome) -> None:
        if outcome is Outcome.DONE:
            is_decomposition = row.mechanism not in ("call", "check", "node")
            becomes = "its decomposition" if is_decomposition else row.on_2_3.replace("`", "")
            self.translated[f"{name} to {becomes.partition('. ')[0]}"] += 1
        elif outcome is Outcome.KEPT:
            conditions = []
            if row.condition != "always":
                conditions.append(row.condition)
            if row.is_cpu_only:
                conditions.append("the tensors are on the CPU")
            exact = ", and ".join(conditions) or "the strides stay the same"
            self.notes[f"{row.today} stays, because translating it is exact only if {exact}"] = None

    def with_old_calls(self, module: Any) -> Any:
        """Return a copy of Dynamo's graph with its calls translated, or the module itself."""
        if not graphs.is_from_dynamo(module):
            return module
        aot_autograd.convert_numeric_tags(module)
        written = Effects(module.graph).written
        self._pieces = splits.pieces_of(module, written)
        arguments = storages([example_of(node) for node in placeholders(module.graph)])
        self.writes_arguments = not arguments.isdisjoint(written)
        rows = {id(target): row for target, row in rows_by_target("call").items()}
        graph = fx.Graph()
        copies = dict[fx.Node, fx.Node]()
        is_changed = False
        for node in module.graph.nodes:
            copies[node] = copy = graphs.copy_node(graph, node, copies.__getitem__, None)
            row = rows.get(id(node.target))
            if row and isinstance(example_of(node), torch.Tensor):
                outcome = self._apply(row, copy, [example_of(node)])
                is_changed |= outcome is Outcome.DONE
        if not is_changed:
            return module
        return graphs.new_module(module, graph, {}, graphs.member_ranks(module))

    def _apply(
        self, row: Translation, node: fx.Node, values: Iterable[object], *context: Context
    ) -> Outcome:
        assert row.function is not None
        name = display_name(node)
        outcome = row.function(node, *context) if _is_on_device(row, values) else Outcome.UNRELATED
        self._count(row, name, outcome)
        return outcome

    def rewrite_nodes(
        self, gm: fx.GraphModule, num_fwd_outputs: int | None = None, is_finished: bool = False
    ) -> None:
        """Translate an ATen graph and its subgraphs in place.

        A joint graph comes with its number of forward outputs. A graph that `is_finished` was not
        traced with `tracing_table`, so that is applied here.
        """
        differentiated = _differentiated(gm.graph, num_fwd_outputs)
        for part in gm.modules():
            if isinstance(part, fx.GraphModule):
                outputs = graphs.outputs_of(part.graph)[: num_fwd_outputs if part is gm else None]
                results = [output for output in outputs if isinstance(output, fx.Node)]
                context = Context(
                    self._requested, self.tracing_table, results, differentiated, self._pieces
                )
                for node in list(part.graph.nodes):
                    self._rewrite_node(node, context, is_finished)
                part.recompile()

    def _rewrite_node(self, node: fx.Node, context: Context, is_finished: bool) -> None:
        if node.op != "call_function" or graphs.is_erased(node):
            return
        if row := self._node_rows.get(aten.name_of(node.target)):
            self._apply(row, node, [aten.value_of(node)], context)
        elif is_finished and aten.is_aten_operator(node.target):
            self._decompose_node(node, context)
        added = list(context.added)
        context.added[:] = []
        for new in added:
            # These two may be a split, decomposed.
            if aten.name_of(new.target) not in ("slice.Tensor", "select.int"):
                self._rewrite_node(new, context, is_finished=False)

    def _decompose_node(self, node: fx.Node, context: Context) -> None:
        """Decompose a node of a finished graph, if torch 2.3 would not have kept it whole."""
        target: Code = node.target  # type: ignore[assignment]
        name = aten.name_of(target)
        if name == "_scaled_dot_product_flash_attention_for_cpu.default":
            attention.decompose_padded_kernel(node, context)
        elif name not in reference.PYTHON_COMPOSITES and reference.is_new(target):
            is_default = target in self.tracing_table and target not in self._requested
            if aten.is_composite(target) or is_default:
                inline(node, target, context, checks_layout=False)

    def split_off_checks(self, gm: fx.GraphModule) -> checks.Checks:
        """Return the graph without the checks of values that torch 2.3 did not make."""
        rows = rows_by_target("check")
        found = [node for node in gm.graph.nodes if aten.name_of(node.target) in rows]
        for node in filter(checks.is_check, found):
            self._count(rows[aten.name_of(node.target)], display_name(node), Outcome.DONE)
        return checks.split_off(gm)


def _is_on_device(row: Translation, values: Iterable[object]) -> bool:
    """Tell whether the row may be applied to tensors on the devices of these values."""
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return not row.is_cpu_only or all(tensor.device.type == "cpu" for tensor in tensors)


def _differentiated(graph: fx.Graph, num_fwd_outputs: int | None) -> dict[fx.Node, object]:
    """Pair backward nodes with forward operators, by the number that autograd gave to both."""
    if num_fwd_outputs is None:
        return {}
    sides = Sides(graph, num_fwd_outputs)
    operators = dict[object, object]()
    for node in filter(sides.forward.__contains__, sides.nodes):
        operators.setdefault(
            node.meta.get("seq_nr"), aten.packet_of(node.meta.get("original_aten"))
        )
    return {n: operators.get(n.meta.get("seq_nr")) for n in sides.nodes if n not in sides.forward}
