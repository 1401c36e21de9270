"""Find out what Dynamo's graph does with a model's weights, for a backend that may copy them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from ..._dynamo.effects import Effects, enables_gradients, has_hidden_effects
from ..._dynamo.examples import example_of, is_scalar, storages
from ..._dynamo.graphs import attribute_of, outputs_of
from ..._dynamo.inputs import placeholders
from ..._rewrite.layout import Layout
from .gradients import leaves_behind, tensors_in
from .views import WeightViews


@dataclass(frozen=True)
class GraphFacts:
    """What a trace does with its operands. Weights go by their names in the layout."""

    gm: fx.GraphModule
    layout: Layout
    written_weights: frozenset[str]
    # The positions of Dynamo's other arguments that it changes in place.
    written_inputs: tuple[int, ...]
    differentiated_weights: frozenset[str]
    # The weights inside layers that Dynamo's graph calls. It does not show which get a gradient.
    layer_weights: frozenset[str]
    # The counts of batches of such layers in evaluation mode, which nothing reads.
    unread_weights: frozenset[str]
    # It has effects that cannot be undone, or calls code whose effects it does not show.
    has_hidden_effects: bool
    enables_gradients: bool
    # To autograd, it is as good as one operator with one result.
    has_one_end: bool
    views: WeightViews

    @classmethod
    def of(cls, gm: fx.GraphModule, layout: Layout) -> GraphFacts:
        nodes = {node.name: node for node in gm.graph.nodes}
        effects, inputs = Effects(gm.graph), placeholders(gm.graph)
        examples = {name: example_of(nodes[name]) for name in layout.held_weights if name in nodes}
        written = {name for name in examples if storages(examples[name]) & effects.written}
        written_inputs = [
            position
            for position, node in enumerate(inputs)
            if storages(example_of(node)) & effects.written
            and (node.name not in written or node.name in layout.order)
        ]
        results = [example_of(node) for node in outputs_of(gm.graph) if isinstance(node, fx.Node)]
        operands = [*map(example_of, inputs), *examples.values()]
        results += [example_of(inputs[position]) for position in written_inputs]
        leaves = leaves_behind(results, operands)
        in_layers = frozenset(layout.attributes.keys() - nodes.keys())
        statistics = {name for name in in_layers if _is_statistic(gm, name)}
        updated = {name for name in statistics if _holder(gm, name).training}
        return cls(
            gm,
            layout,
            frozenset(written | updated),
            tuple(written_inputs),
            frozenset(name for name in examples if id(examples[name]) in leaves),
            in_layers,
            frozenset(n for n in statistics - updated if n.endswith("num_batches_tracked")),
            has_hidden_effects(gm) or not effects.reshaped.isdisjoint(map(id, operands)),
            enables_gradients(gm),
            _has_one_end(outputs_of(gm.graph), operands),
            WeightViews(gm, examples, effects.written),
        )

    @property
    def has_effects(self) -> bool:
        return bool(self.written_weights or self.written_inputs or self.has_hidden_effects)

    def may_differentiate(self, is_grad_enabled: bool) -> bool:
        """Tell whether a call that begins in this mode may give results that have gradients."""
        return is_grad_enabled or self.enables_gradients or bool(self.differentiated_weights)

    def misses_gradients(
        self, results: object, args: Sequence[object], weights: Mapping[str, torch.Tensor]
    ) -> bool:
        """Tell whether the results have gradients, but not for each weight that should get one."""
        if not any(result.requires_grad for result in tensors_in(results)):
            return False
        operands = [*args, *weights.values()]
        given = [arg for at, arg in enumerate(operands) if at not in self.written_inputs]
        reached = leaves_behind(results, given)
        unreached = {name for name, weight in weights.items() if id(weight) not in reached}
        if unreached & self.differentiated_weights:
            return True
        # A layer's weight may need no gradient, so only one for an unknown tensor shows a copy.
        has_unknown_leaf = not reached <= set(map(id, operands))
        in_layers = unreached & self.layer_weights
        return has_unknown_leaf and any(weights[name].requires_grad for name in in_layers)

    def run_graph(self, *operands: object) -> object:
        """Run Dynamo's graph on its arguments, followed by the layout's `attributes`."""
        count = len(operands) - len(self.layout.attributes)
        args = self.layout.without_restored(operands[:count])
        if not self.layout.attributes:
            return self.gm.forward(*args)
        targets = {node.name: node.target for node in self.gm.graph.nodes}
        traced = (attribute_of(self.gm, targets.get(n, n)) for n in self.layout.attributes)
        replacements = dict(zip(map(id, traced), operands[count:], strict=True))
        return copy.deepcopy(self.gm, replacements).forward(*args)


def _has_one_end(outputs: Sequence[object], operands: Sequence[object]) -> bool:
    """Tell whether one result has a gradient, and is a new tensor that all operands' go through."""
    nodes = [node for node in outputs if isinstance(node, fx.Node)]
    ends = [node for node in nodes if any(t.requires_grad for t in tensors_in(example_of(node)))]
    if len(ends) != 1:
        return False
    end = example_of(ends[0])
    is_used = any(user.op != "output" and not is_scalar(user) for user in ends[0].users)
    others = [*operands, *(example_of(node) for node in nodes if node is not ends[0])]
    differentiable = {id(tensor) for tensor in tensors_in(list(operands)) if tensor.requires_grad}
    is_new = not is_used and not end.is_leaf and not storages(end) & storages(others)
    return is_new and differentiable <= leaves_behind(end, operands)


def _holder(gm: fx.GraphModule, dotted_name: str) -> torch.nn.Module:
    return gm.get_submodule(dotted_name.rpartition(".")[0])


def _is_statistic(gm: fx.GraphModule, dotted_name: str) -> bool:
    """Tell whether it is a buffer that a normalisation layer updates in training."""
    layer, name = _holder(gm, dotted_name), dotted_name.rpartition(".")[2]
    is_buffer = name in dict(layer.named_buffers(recurse=False))
    return is_buffer and bool(getattr(layer, "track_running_stats", False))
