"""Find the model that a running call uses. Dynamo passes its weights, but not its layers."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from torch import nn

from .._base import static
from .._dynamo import modules
from .._dynamo.frame import FrameFinder
from .._dynamo.release import RELEASE
from .._dynamo.sources import NOT_FOUND, Locator, Source, follower, variable_of
from .._rewrite.editor import ModelState
from .._rewrite.layout import Layout, Part
from ..errors import CompatError

UNKNOWN_WEIGHTS = (
    "Under torch._dynamo.config.install_free_tensors, a graph runs other models with the weights "
    "of the first, and here compat cannot check which weights a call has. Turn that setting off."
)


@dataclass(frozen=True)
class Model:
    """The model of one call. Unless the compiled function is the caller, it has no layers."""

    state: ModelState
    locate: Locator = field(default_factory=lambda: Locator({}, {}))
    # The outermost module, or else the optimizer or other object, that has each weight or layer.
    owners: Mapping[Part, object] = field(default_factory=dict)
    # The layers that the graph calls and that have a hook now.
    hooked_layers: Mapping[int, nn.Module] = field(default_factory=dict)
    # The values of `ModelFinder.identifying_ids` for this model.
    identifying_ids: Sequence[int] = ()


class ModelFinder:
    """Follows Dynamo's sources through the variables of the compiled function's frame."""

    def __init__(self, layout: Layout, locate: Locator, code: CodeType, traced: ModelState) -> None:
        self._layout = layout
        self._integers = {name for name, value in traced.numbers.items() if type(value) is int}
        # On torch 2.4 a trace serves one model, whose weights Dynamo's graph keeps in any case.
        self._only_model: ModelState | None = None
        if RELEASE.keeps_weights:
            layers_alive = weakref.WeakValueDictionary(traced.layers)
            self._only_model = ModelState(traced.weights, {}, layers_alive)
        self._guarded = {
            n: traced.weights[n] for n in layout.attributes if n not in layout.unguarded
        }
        self._slow_frames = FrameFinder(code)
        self._fast_frames = FrameFinder(code)
        layers = {key: layer.source for key, layer in layout.layers.items()}
        parts: list[tuple[Part, Source]] = [*layout.varying_weights.items(), *layers.items()]
        owners = {part: locate.owner_source(source) for part, source in parts}
        self._owner_sources = {part: owner for part, owner in owners.items() if owner is not None}
        # The names by which the history knows each part and its owner.
        self.paths = {p: str(locate(s).path) for p, s in [*parts, *layout.attributes.items()]}
        self.owner_paths = {part: str(locate(s).path) for part, s in self._owner_sources.items()}
        # Calls that agree in their weights and in these objects are taken to have the same layers.
        identifying = list(dict.fromkeys(self._owner_sources.values()))
        for layer in layout.layers.values():
            if layer.has_user_code or not (
                layout.unguarded or layer.inputs & layout.weights.keys()
            ):
                identifying.append(layer.source)
        identifying += dict.fromkeys(map(variable_of, layout.unguarded.values()))
        self._follow_attributes = follower(list(layout.unguarded.values()))
        self._follow_identifying = follower(identifying)
        self._follow_layers = follower(list(layers.values()))
        self._follow_owners = follower(list(self._owner_sources.values()))

    def traced_model(self, state: ModelState, locate: Locator) -> Model:
        """Return the model that Dynamo is tracing."""
        owners = {part: _as_owner(locate(s).value) for part, s in self._owner_sources.items()}
        return Model(state, locate, owners)

    def identifying_ids(self) -> Sequence[int]:
        """Return the ids of this call's owning modules, and of layers that no weight identifies."""
        try:
            return list(map(id, self._fast_frames.call_with_variables(self._follow_identifying)))
        except NOT_FOUND:
            return ()

    def model(self, args: Sequence[Any]) -> Model:
        """Return the model of the running call, to which Dynamo has given these arguments."""
        layout = self._layout
        weights = {name: args[layout.given_positions[name]] for name in layout.weights}
        weights |= self._guarded
        given = {name: args[layout.given_positions[name]] for name in layout.numbers}
        numbers = {n: value if n in self._integers else value.item() for n, value in given.items()}
        try:
            scopes = self._slow_frames.call_with_variables(lambda local, glob: (dict(local), glob))
        except LookupError as error:
            return self._model_out_of_reach(weights, numbers, error)
        try:
            layers = dict(zip(layout.layers, self._follow_layers(*scopes), strict=True))
            found = map(_as_owner, self._follow_owners(*scopes))
            owners = dict(zip(self._owner_sources, found, strict=True))
            weights.update(zip(layout.unguarded, self._follow_attributes(*scopes), strict=True))
        except NOT_FOUND as error:
            return self._model_out_of_reach(weights, numbers, error)
        is_global = modules.has_global_hooks()
        hooked_layers = {
            key: layer
            for key, layer in layers.items()
            if layout.layers[key].is_called and (is_global or modules.has_hooks_inside(layer))
        }
        ids = list(map(id, self._follow_identifying(*scopes)))
        return Model(
            ModelState(weights, numbers, layers), Locator(*scopes), owners, hooked_layers, ids
        )

    def _model_out_of_reach(
        self, weights: dict[str, Any], numbers: dict[str, Any], error: Exception
    ) -> Model:
        """Return what the arguments alone tell of a model that the frame does not lead to."""
        if traced := self._only_model:
            return Model(ModelState({**traced.weights, **weights}, numbers, dict(traced.layers)))
        if self._layout.unguarded:
            raise CompatError(UNKNOWN_WEIGHTS) from error
        return Model(ModelState(weights, numbers))


class Replicas:
    """Stands in for every replica, as the owner of its weights."""


def _as_owner(value: Any) -> object:
    """Return the object by which to count how often this owner's weights are replaced.

    Data parallelism makes new replicas at each step. Taken for further models, they would be
    compiled without end.
    """
    return Replicas if static.is_a(value, nn.Module) and modules.is_replica(value) else value


def identities(state: ModelState, layout: Layout) -> dict[Part, object]:
    """Return an identity for each weight, layer and number: its id, or a number's value."""
    by_part: dict[Part, object] = {name: id(weight) for name, weight in state.weights.items()}
    by_part.update({n: (by_part[n], state.weights[n].shape) for n in layout.resized_weights})
    # As text, 0.0 differs from -0.0 and nan equals itself.
    by_part.update({name: str(value) for name, value in state.numbers.items()})
    for key, layer in layout.layers.items():
        # For torch's own layers, Dynamo's guards cover everything that the copy uses.
        if layer.has_user_code:
            by_part[key] = id(state.layers.get(key))
    return by_part


def is_temporary(owner: Any) -> bool:
    """Tell whether the compiled function has made this owner, and so makes one at every call."""
    return static.is_a(owner, nn.Module) and modules.is_made_in_this_call(owner)
