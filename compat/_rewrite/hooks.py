"""Run the forward hooks that a layer gets after it was compiled, as a `call_module` node did.

A guard for each layer would make Dynamo notice them, but would add a fifth to the cost of a call.
"""

from __future__ import annotations

import functools
import weakref

from torch import fx, nn

from .._dynamo.modules import FORWARD_HOOKS, HOOK_FLAGS
from .twins import original_of


class LaterHooks:
    """Links the twins that a graph calls to their layers, and keeps no layer alive."""

    def __init__(self, gm: fx.GraphModule) -> None:
        targets = {str(node.target) for node in gm.graph.nodes if node.op == "call_module"}
        twins = [twin for target in targets for twin in gm.get_submodule(target).modules()]
        pairs = [(twin, layer) for twin in twins if (layer := original_of(twin)) is not None]
        self._links = [(twin, weakref.ref(layer)) for twin, layer in pairs]
        # If any of these has an item, `follow` must be called.
        self.stores = tuple(vars(layer)[name] for _, layer in pairs for name in FORWARD_HOOKS)

    def follow(self) -> None:
        for twin, reference in self._links:
            layer = reference()
            state = {} if layer is None else vars(layer)
            for name in FORWARD_HOOKS:
                for key in state.get(name, ()):
                    vars(twin)[name][key] = functools.partial(_run, reference, name, key)
            for name in HOOK_FLAGS:
                vars(twin)[name].update(state.get(name, ()))


def _run(
    reference: weakref.ref[nn.Module], store: str, key: int, twin: nn.Module, *args: object
) -> object:
    """The hook is given the user's own layer, and may have been removed since."""
    layer = reference()
    hook = None if layer is None else vars(layer)[store].get(key)
    return hook(layer, *args) if hook else None
