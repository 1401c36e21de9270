"""Make again the results that are views of a weight, where the backend's are views of its copy.

The code after a graph break, or the caller, may write into the model through such a view.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set

import torch
from torch import fx

from ..._dynamo.examples import example_of, is_scalar, storages
from ..._dynamo.graphs import outputs_of
from ..._dynamo.inputs import placeholders


class WeightViews:
    """The results of Dynamo's graph that share their memory with a weight."""

    def __init__(
        self, gm: fx.GraphModule, weights: Mapping[str, object], written: Set[int]
    ) -> None:
        """Take the weights' examples by name, and the storages that the graph writes into."""
        self._gm = gm
        memory = storages(list(weights.values()))
        self._results = {
            position: node
            for position, node in enumerate(outputs_of(gm.graph))
            if isinstance(node, fx.Node) and storages(example_of(node)) & memory
        }
        returned = storages(list(map(example_of, self._results.values())))
        self.names = frozenset(name for name in weights if storages(weights[name]) & returned)
        needed = set(self._results.values())
        for node in reversed(gm.graph.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        self._steps = [node for node in gm.graph.nodes if node in needed]
        # Making them takes only views and arithmetic on sizes, which have no effect.
        self.can_be_made = all(
            (node.op == "placeholder" or is_scalar(node) or storages(example_of(node)) & memory)
            and not storages(example_of(node)) & written
            for node in self._steps
        )

    def are_among(self, results: Sequence[object], operands: Sequence[object]) -> bool:
        """Tell whether the results already have their memory from these arguments and weights."""
        memory = storages(operands)
        return all(storages(results[position]) & memory for position in self._results)

    def put_into(
        self, results: Sequence[object], args: Sequence[object], weights: Mapping[str, torch.Tensor]
    ) -> Sequence[object]:
        """Return the results with views of these weights. `args` are those of Dynamo's graph."""
        interpreter = fx.Interpreter(self._gm)
        values = interpreter.env = dict(zip(placeholders(self._gm.graph), args, strict=False))
        for node in self._steps:
            if node.name in weights:
                values[node] = weights[node.name]
            elif node not in values:
                has_gradient = getattr(example_of(node), "grad_fn", None) is not None
                with torch.set_grad_enabled(has_gradient):
                    values[node] = interpreter.run_node(node)
        made = {position: values[node] for position, node in self._results.items()}
        return tuple(made.get(position, result) for position, result in enumerate(results))
