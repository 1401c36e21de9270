"""Run Dynamo's graph in the backward pass, where the backend's gradients would go to its copies.

Each result that depends on a weight gets an `autograd.Function` of its own, whose inputs are the
operands and the earlier results that it depends on. So hooks on results work as they do in eager.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._base.boundary import call_outside
from ..._dynamo.examples import example_of, storages
from ..._dynamo.execution.dispatch import autocast_settings, would_draw_numbers
from ..._dynamo.graphs import attribute_of, outputs_of
from ..._dynamo.inputs import placeholders
from ..._rewrite.layout import Layout
from ...errors import CompatError
from . import gradients
from .digest import Snapshot
from .gradients import tensors_in

_UPDATED_TOO_EARLY = (
    "A weight has been updated between the forward and the backward pass. The backend has copied "
    "the weights, so compat needs their earlier values. Use wrap(..., weights='inputs')."
)
Weights = Mapping[str, Tensor]


class _Step(NamedTuple):
    """One result that needs a new history."""

    position: int
    # The positions of the operands, and of the other results, that its gradient reaches directly.
    operands: frozenset[int]
    earlier_results: tuple[int, ...]


class Rerun:
    """Runs Dynamo's graph. Its operands are Dynamo's arguments and the layout's `attributes`."""

    def __init__(
        self,
        gm: fx.GraphModule,
        layout: Layout,
        weight_examples: Mapping[str, object],
        written: Set[int],
        has_effects: bool,
    ) -> None:
        self._gm = gm
        self._layout = layout
        outputs = outputs_of(gm.graph)
        self._results = [example_of(o) if isinstance(o, fx.Node) else None for o in outputs]
        # A weight inside a layer that Dynamo's graph calls has no example.
        self._operands = [example_of(node) for node in layout.all_placeholders(gm)]
        self._operands += [weight_examples.get(name) for name in layout.attributes]
        self._weight_positions = {layout.given_positions[name] for name in layout.weights}
        self._weight_positions.update(range(len(layout.inputs), len(self._operands)))
        self._steps = self._find_steps()
        self._has_exact_steps = not has_effects and self._are_steps_exact(written)
        self._draws_numbers: bool | None = None

    def run(self, weights: Weights, args: Sequence[object]) -> object:
        """Run the graph now, for a call that has these weights and arguments."""
        operands = self._operands_of(weights, args)
        return self._module_for(operands).forward(*self._layout.without_restored(args))

    def try_out(self, weights: Weights, args: Sequence[object]) -> bool:
        """Return whether the backward pass can run the graph again with the same outcome.

        The first time, this runs the graph to see whether it draws random numbers.
        """
        if self._has_exact_steps and self._draws_numbers is None:
            run = functools.partial(call_outside, self.run, weights, args)
            self._draws_numbers = would_draw_numbers(run)
        return self._has_exact_steps and not self._draws_numbers

    @torch.enable_grad()
    def with_history(
        self,
        results: Sequence[Any],
        weights: Weights,
        args: Sequence[object],
        is_grad_enabled: bool,
        compared: Snapshot,
    ) -> list[object]:
        """Return the results, with a backward pass that runs the graph in the call's modes."""
        operands = self._operands_of(weights, args)
        # The caller may change an input before the backward pass, where eager has not saved it.
        for position, operand in enumerate(operands):
            if isinstance(operand, Tensor) and position not in self._weight_positions:
                operands[position] = operand.clone()
        autocasts = autocast_settings({"cpu", *(t.device.type for t in tensors_in(operands))})

        def compute(step: _Step, *values: object) -> Tensor:
            if compared.updated():
                raise CompatError(_UPDATED_TOO_EARLY)
            with _in_modes(is_grad_enabled, autocasts):
                return self._compute(step, values)

        tied = list(results)
        for step in self._steps:
            values = [
                item.detach() if isinstance(item, Tensor) and at not in step.operands else item
                for at, item in enumerate(operands)
            ]
            values += [tied[position].clone() for position in step.earlier_results]
            backward = functools.partial(compute, step)
            tied[step.position] = gradients.recomputed(results[step.position], backward, values)
        return tied

    def _compute(self, step: _Step, values: Sequence[object]) -> Tensor:
        """Compute one result from the operands, which are followed by its earlier results."""
        operands = values[: len(self._operands)]
        earlier = zip(step.earlier_results, values[len(operands) :], strict=True)
        by_example = {id(self._results[position]): value for position, value in earlier}
        nodes = (node for node in self._gm.graph.nodes if id(example_of(node)) in by_example)
        known = {node.name: by_example[id(example_of(node))] for node in nodes}
        gm = self._module_for(operands)
        given = {node: known[node.name] for node in gm.graph.nodes if node.name in known}
        given.update(zip(placeholders(gm.graph), operands, strict=False))
        results = fx.Interpreter(gm).run(initial_env=given, enable_io_processing=False)
        result: Tensor = results[step.position]
        return result

    def _operands_of(self, weights: Weights, args: Sequence[object]) -> list[object]:
        return [*args, *(weights[name] for name in self._layout.attributes)]

    def _module_for(self, operands: Sequence[object]) -> fx.GraphModule:
        """Return Dynamo's graph module, or a copy that holds these operands' attributes."""
        if not self._layout.attributes:
            return self._gm
        targets = {node.name: node.target for node in self._gm.graph.nodes}
        traced = (attribute_of(self._gm, targets.get(n, n)) for n in self._layout.attributes)
        replacements = zip(map(id, traced), operands[len(self._layout.inputs) :], strict=True)
        return copy.deepcopy(self._gm, dict(replacements))

    def _find_steps(self) -> list[_Step]:
        """Return a step for each result whose gradient reaches a weight, earlier results first."""
        hidden = {at for at in self._weight_positions if self._operands[at] is None}
        weight_ids = {id(self._operands[at]) for at in self._weight_positions}
        weight_memory = storages([self._operands[at] for at in self._weight_positions])
        ends = gradients.ends_at(self._operands)
        ranks: dict[int, int] = {}
        for node in self._gm.graph.nodes:
            ranks.setdefault(id(example_of(node)), len(ranks))
        computed = [
            position
            for position, result in enumerate(self._results)
            # `WeightViews` makes the views of weights again.
            if isinstance(result, Tensor) and result.grad_fn is not None
            if result.grad_fn not in ends and not storages(result) & weight_memory
        ]
        computed.sort(key=lambda position: ranks[id(self._results[position])])
        steps = []
        for count, position in enumerate(computed):
            result = self._results[position]
            if not hidden and weight_ids.isdisjoint(gradients.leaves_behind([result], ends)):
                continue
            earlier = {at: self._results[at] for at in computed[:count]}
            cut = {**ends, **gradients.ends_at(earlier.values())}
            leaves = gradients.leaves_behind([result], cut)
            operands = {at for at, operand in enumerate(self._operands) if id(operand) in leaves}
            used = tuple(at for at, example in earlier.items() if id(example) in leaves)
            steps.append(_Step(position, frozenset(operands | hidden), used))
        return steps

    def _are_steps_exact(self, written: Set[int]) -> bool:
        """Tell whether each step gives a tensor of its own, from results that nothing changes."""
        if any(isinstance(r, (list, tuple)) and tensors_in(r) for r in self._results):
            return False
        for step in self._steps:
            others = [r for position, r in enumerate(self._results) if position != step.position]
            if storages(self._results[step.position]) & storages([*others, *self._operands]):
                return False
            if storages([self._results[position] for position in step.earlier_results]) & written:
                return False
        return True


@contextlib.contextmanager
def _in_modes(is_grad_enabled: bool, autocasts: Mapping[str, Mapping[str, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(is_grad_enabled))
        for device_type, keywords in autocasts.items():
            stack.enter_context(torch.autocast(device_type, **keywords))
        yield
