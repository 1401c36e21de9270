"""Notice a backend that has traced a dynamic graph again, with its present sizes as constants."""

from __future__ import annotations

import gc
from typing import Any

import torch
from torch import fx

from .aten.graphs import value_of
from .examples import SYMBOLIC
from .inputs import placeholders
from .stub.shared_state import count_traced_operators
from .tracing import current_context, has_used_aot_autograd


class SizeWatch:
    """Made just before a backend is called on a dynamic graph."""

    def __init__(self) -> None:
        self._operator_count = count_traced_operators()

    def were_baked_in(self) -> bool:
        """Tell whether the backend has used `make_fx` other than with Dynamo's symbols.

        Such a trace has constants for sizes, and Dynamo has no guard on them.
        """
        if count_traced_operators() == self._operator_count or has_used_aot_autograd():
            return False
        shape_env = current_context().fake_mode.shape_env
        graphs = (item for item in gc.get_referrers(fx.Graph) if type(item) is fx.Graph)
        return not any(_has_symbolic_tensors(graph, shape_env) for graph in graphs)


def _has_symbolic_tensors(graph: fx.Graph, shape_env: object) -> bool:
    """Tell whether `make_fx` has traced the graph on tensors whose sizes are these symbols."""
    values = map(value_of, placeholders(graph) if "_root" in vars(graph) else ())
    sizes: Any = (size for v in values if isinstance(v, torch.Tensor) for size in v.shape)
    return any(isinstance(size, SYMBOLIC) and size.node.shape_env is shape_env for size in sizes)
