"""Find the model that a running call uses. Dynamo passes its weights, but not its layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn

from .._base import static
from .._dynamo import modules
from .._dynamo.frame import FrameFinder
from .._dynamo.sources import Locator, Source, SourceCode
from .._rewrite.draft import ModelState
from .._rewrite.layout import Layout, Part


@dataclass(frozen=True)
class Model:
    """The model of one call. Unless the compiled function is the caller, it has no layers."""

    state: ModelState
    locate: Locator = field(default_factory=lambda: Locator({}, {}))
    # The outermost module, or else the optimizer or other object, that has each weight or layer.
    owners: Mapping[Part, object] = field(default_factory=dict)
    # The layers that the graph calls and that have a hook now.
    hooked_layers: Mapping[int, nn.Module] = field(default_factory=dict)


class ModelFinder:
    """Follows Dynamo's sources through the variables of the compiled function's frame."""

    def __init__(self, layout: Layout, traced: ModelState, locate: Locator, code: CodeType) -> None:
        self._layout, self._frames = layout, FrameFinder(code)
        parts: dict[Part, Source] = dict(layout.weights.items())
        parts |= {key: layer.source for key, layer in layout.layers.items() if layer.has_user_code}
        owners = {part: locate.owner_source(source) for part, source in parts.items()}
        self._owner_sources = {part: owner for part, owner in owners.items() if owner is not None}
        # This runs at every call, so it is one generated function.
        program = SourceCode()
        self.layer_indices = {k: program.index(layer.source) for k, layer in layout.layers.items()}
        self.owner_indices = {p: program.index(source) for p, source in self._owner_sources.items()}
        called = {key: layer.source for key, layer in layout.layers.items() if layer.is_called}
        layers = {program.variable(source): traced.layers[key] for key, source in called.items()}
        self._follow_sources = program.function(*modules.hooks_test(layers))

    def traced_model(self, state: ModelState, locate: Locator) -> Model:
        """Return the model that Dynamo is tracing."""
        owners = {part: locate(source).value for part, source in self._owner_sources.items()}
        return Model(state, locate, owners)

    def objects(self) -> tuple[object, Sequence[Any]]:
        """Return whether a layer may have a hook, and the layers and owners at their indices."""
        try:
            return self._frames.call_with_variables(self._follow_sources)
        except (LookupError, AttributeError, TypeError):  # No frame, or a filter dropped a guard.
            return True, ()

    def model(self, args: Sequence[Any]) -> Model:
        """Return the model of the running call, to which Dynamo has given these arguments."""
        layout, (may_have_hooks, objects) = self._layout, self.objects()
        layers = {key: objects[index] for key, index in self.layer_indices.items() if objects}
        owners = {part: objects[index] for part, index in self.owner_indices.items() if objects}
        state = ModelState(
            {name: args[layout.given_positions[name]] for name in layout.weights},
            {name: args[layout.given_positions[name]].item() for name in layout.floats},
            layers,
        )
        hooked_layers = {
            key: layer
            for key, layer in (layers.items() if may_have_hooks else ())
            if layout.layers[key].is_called and modules.runs_hooks(layer)
        }
        return Model(state, Locator(*self._frames.variables()), owners, hooked_layers)


def identities(state: ModelState, layout: Layout) -> dict[Part, object]:
    """Return what tells each part of a model from another model's: an id, or a float's value."""
    found: dict[Part, object] = {name: id(weight) for name, weight in state.weights.items()}
    # As text, 0.0 differs from -0.0 and nan equals itself.
    found.update({name: str(value) for name, value in state.floats.items()})
    for key, layer in layout.layers.items():
        if layer.has_user_code:  # Of any other layer, Dynamo guards all that its copy uses.
            found[key] = id(state.layers.get(key))
    return found


def is_temporary(owner: Any) -> bool:
    """Tell whether the compiled function has made this owner, and so makes one at every call."""
    return static.is_a(owner, nn.Module) and modules.is_made_in_this_call(owner)
