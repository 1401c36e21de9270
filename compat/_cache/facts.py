"""Find out what Dynamo's graph does with a model's weights, for a backend that may copy them."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from .._dynamo.effects import Effects, has_hidden_effects, needs_own_dispatch
from .._dynamo.examples import example_of, storages
from .._dynamo.graphs import attribute_of, outputs_of
from .._dynamo.inputs import placeholders
from .._rewrite.layer_copies import tensors_of
from .._rewrite.layout import Layout
from .gradients import leaves_behind


@dataclass(frozen=True)
class GraphFacts:
    """What a trace does with its operands: Dynamo's arguments, followed by the `kept_weights`.

    A weight is named by its position among the operands.
    """

    gm: fx.GraphModule
    # Dynamo does not pass every weight. Its graph holds them on torch 2.4, and under
    # `install_free_tensors`. These are the tensors that it holds, and this model's in their place.
    traced_weights: Sequence[torch.Tensor]
    kept_weights: Sequence[torch.Tensor]
    written_weights: Sequence[int]
    differentiated_weights: Sequence[int]
    # The weights inside layers that Dynamo's graph calls. It does not show which get a gradient.
    layer_weights: Sequence[int]
    # It overwrites an input that is no weight, or calls code whose effects it does not show.
    has_other_effects: bool
    # It has an operator that cannot run while a trial watches.
    bars_trial: bool

    @classmethod
    def of(
        cls, gm: fx.GraphModule, layout: Layout, model_weights: Mapping[str, torch.Tensor]
    ) -> GraphFacts:
        """Return the facts for the model that has these weights, by their nodes' names."""
        readers = [node for node in gm.graph.nodes if node.op == "get_attr"]
        reader_of = {id(attribute_of(gm, node.target)): node for node in readers}
        traced = _held_tensors(gm) if layout.keeps_weights or layout.attributes else []
        positions = {id(tensor): n for n, tensor in enumerate(traced, len(layout.inputs))}
        examples = [example_of(node) for node in placeholders(gm.graph)]
        # A weight inside a layer has no node, and so no example.
        examples += [example_of(reader_of[key]) if key in reader_of else None for key in positions]
        weights = {layout.given_positions[name] for name in layout.weights} | {*positions.values()}
        memory = Effects(gm.graph).written
        written = {n for n, example in enumerate(examples) if storages(example) & memory}
        statistics = set(map(id, _running_statistics(gm)))
        written |= {position for key, position in positions.items() if key in statistics}
        results = [example_of(node) for node in outputs_of(gm.graph) if isinstance(node, fx.Node)]
        leaves = leaves_behind(results, examples)
        own = {
            key: model_weights[node.name]
            for key, node in reader_of.items()
            if node.name in layout.attributes
        }
        return cls(
            gm,
            traced,
            [own.get(id(tensor), tensor) for tensor in traced],
            sorted(written & weights),
            [position for position in weights if id(examples[position]) in leaves],
            [position for key, position in positions.items() if key not in reader_of],
            bool(written - weights) or has_hidden_effects(gm),
            needs_own_dispatch(gm),
        )

    def run_graph(self, *operands: object) -> object:
        """Run Dynamo's graph on these operands, without changing the graph or its layers."""
        if not self.traced_weights:
            return self.gm.forward(*operands)
        count = len(operands) - len(self.traced_weights)
        replacements = dict(zip(map(id, self.traced_weights), operands[count:], strict=True))
        return copy.deepcopy(self.gm, replacements).forward(*operands[:count])


def _held_tensors(gm: fx.GraphModule) -> list[torch.Tensor]:
    """Return the tensors that the graph holds, each once.

    A layer's count of batches is left out. Evaluation does not read it, so it would look copied.
    """
    tensors = (t for name, t in tensors_of(gm) if not name.endswith(".num_batches_tracked"))
    return list({id(tensor): tensor for tensor in tensors}.values())


def _running_statistics(gm: fx.GraphModule) -> list[torch.Tensor]:
    """Return the buffers that the graph's normalisation layers update."""
    layers = (layer for layer in gm.modules() if getattr(layer, "track_running_stats", False))
    return [buffer for layer in layers if layer.training for buffer in layer.buffers()]
