"""Find out what Dynamo's graph does with a model's weights, for a backend that may copy them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from ..._base.boundary import call_outside
from ..._dynamo.effects import Effects, enables_gradients, has_hidden_effects
from ..._dynamo.examples import example_of, storages
from ..._dynamo.execution.dispatch import would_draw_numbers
from ..._dynamo.graphs import attribute_of, outputs_of
from ..._dynamo.inputs import placeholders
from ..._rewrite.layout import Layout
from .gradients import ends_at, leaves_behind, tensors_in
from .rerun import Rerun
from .views import WeightViews

Weights = Mapping[str, torch.Tensor]


class GraphFacts:
    """What a trace does with its operands. Weights go by their names in the layout."""

    def __init__(self, gm: fx.GraphModule, layout: Layout) -> None:
        self._gm = gm
        self._layout = layout
        self._effects = effects = Effects(gm.graph)
        nodes = {node.name: node for node in gm.graph.nodes}
        self._examples = {n: example_of(nodes[n]) for n in layout.held_weights if n in nodes}
        inputs = placeholders(gm.graph)
        operands = [*map(example_of, inputs), *self._examples.values()]
        # The weights inside layers that Dynamo's graph calls. It does not show what they get.
        self.layer_weights = frozenset(layout.attributes.keys() - nodes.keys())
        written = {n for n, weight in self._examples.items() if storages(weight) & effects.written}
        statistics = {name for name in self.layer_weights if _is_updated_statistic(gm, name)}
        self.written_weights = frozenset(written | statistics)
        # The positions of Dynamo's other arguments that it changes in place.
        self.written_inputs = [
            position
            for position, node in enumerate(inputs)
            if storages(example_of(node)) & effects.written
            and (node.name not in written or node.name in layout.order)
        ]
        self.has_writes = bool(self.written_weights or self.written_inputs)
        results = [example_of(node) for node in outputs_of(gm.graph) if isinstance(node, fx.Node)]
        results += [example_of(inputs[position]) for position in self.written_inputs]
        leaves = leaves_behind(results, ends_at(operands))
        self.differentiated_weights = frozenset(
            name for name, example in self._examples.items() if id(example) in leaves
        )
        # Some releases go on using the trace after these have been unfrozen.
        traced = {name: attribute_of(gm, name) for name in self.layer_weights} | self._examples
        self.frozen_weights = frozenset(
            name for name, weight in traced.items() if not getattr(weight, "requires_grad", False)
        )
        # It has effects that cannot be undone, or calls code whose effects it does not show.
        reshapes_an_operand = not effects.reshaped.isdisjoint(map(id, operands))
        self.has_hidden_effects = has_hidden_effects(gm) or reshapes_an_operand
        self._always_differentiates = enables_gradients(gm) or bool(self.differentiated_weights)

    @functools.cached_property
    def views(self) -> WeightViews:
        """Return the results that are views of a weight."""
        return WeightViews(self._gm, self._examples, self._effects.written)

    @functools.cached_property
    def rerun(self) -> Rerun:
        """Return the means to run Dynamo's graph in the place of the backend's code."""
        has_effects = self.has_writes or self.has_hidden_effects
        return Rerun(self._gm, self._layout, self._examples, self._effects.written, has_effects)

    def may_differentiate(self, is_grad_enabled: bool) -> bool:
        """Tell whether a call that begins in this mode may give results that have gradients."""
        return is_grad_enabled or self._always_differentiates

    def draws_numbers(self, weights: Weights, args: Sequence[object]) -> bool:
        """Tell whether the graph draws random numbers. This runs it on copies of all it writes."""
        written = self.written_tensors(weights, args)
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors_in(written)}
        own_weights = {name: copies.get(id(weight), weight) for name, weight in weights.items()}
        own_args = [copies.get(id(arg), arg) for arg in args]
        return would_draw_numbers(lambda: call_outside(self.rerun.run, own_weights, own_args))

    def written_tensors(self, weights: Weights, args: Sequence[object]) -> list[object]:
        """Return the weights and the arguments that one call changes in place."""
        positions = self._layout.given_positions
        written = [args[position] for position in self.written_inputs]
        for name in self.written_weights:
            written.append(weights[name] if name in weights else args[positions[name]])
        return written


def _is_updated_statistic(gm: fx.GraphModule, dotted_name: str) -> bool:
    """Tell whether it is a buffer that a normalisation layer in training mode updates."""
    layer_name, _, name = dotted_name.rpartition(".")
    layer = gm.get_submodule(layer_name)
    is_buffer = name in dict(layer.named_buffers(recurse=False))
    return is_buffer and layer.training and bool(getattr(layer, "track_running_stats", False))
