"""Decide which of a model's weights, layers and floats change too often for a graph to hold."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from .._problems import Problem
from .._rewrite.layout import Layout, Part
from .model import Model, identities, is_temporary

# A weight or a layer is no longer held once another has taken its place so many times.
MAX_REPLACEMENTS = 3
# The floats that change are no longer held once a model has had so many specialisations.
MAX_SPECIALISATIONS = 32

_NOT_FOUND = Problem(
    "foreign-weights",
    "weights stay inputs, because the graph is called with others than it was compiled for, and "
    "not by the compiled function. Pass weights='inputs' to accept that",
    is_strict=False,
)


@dataclass
class _History:
    """How one model has changed from each of its specialisations to the next."""

    identities: dict[Part, object] = field(default_factory=dict)
    replacements: collections.Counter[Part] = field(default_factory=collections.Counter)
    specialisations: int = 0


class Limits:
    def __init__(self, layout: Layout, takes_floats: bool) -> None:
        self._layout, self._takes_floats = layout, takes_floats
        self._histories: Any = WeakIdKeyDictionary()

    def count(self, model: Model) -> tuple[frozenset[Part], list[Problem]]:
        """Count a new specialisation. Return the parts that it must not hold, and why."""
        main_owner = next(iter(model.owners.values()), self)
        main_history = self._histories.setdefault(main_owner, _History())
        main_history.specialisations += 1
        released: set[Part] = set()
        problems: dict[str, Problem] = {}
        for part, identity in identities(model.state, self._layout).items():
            is_float = part in model.state.floats
            owner = main_owner if is_float else model.owners.get(part, self)
            history = self._histories.setdefault(owner, _History())
            history.replacements[part] += history.identities.get(part, identity) != identity
            history.identities[part] = identity
            if is_float:
                if history.replacements[part] and history.specialisations > MAX_SPECIALISATIONS:
                    released.add(part)
                    problems.setdefault("float", self._too_many_values(str(part)))
            elif len(model.state.layers) < len(self._layout.layers):
                released.add(part)
                problems["weight"] = _NOT_FOUND
            elif is_temporary(owner):
                released.add(part)
            elif history.replacements[part] >= MAX_REPLACEMENTS:
                released.add(part)
                problems.setdefault("weight", self._replaced_too_often(part, model))
        return frozenset(released), list(problems.values())

    def _too_many_values(self, name: str) -> Problem:
        outcome = (
            "it is now an input" if self._takes_floats else "further ones run without the backend"
        )
        return Problem(
            "changing-float",
            f"{self._layout.inputs[name].path} has had {MAX_SPECIALISATIONS} values, each compiled "
            f"as a constant, so {outcome}. Pass it as a tensor, or pass floats='inputs'",
            is_strict=False,
        )

    def _replaced_too_often(self, part: Part, model: Model) -> Problem:
        if isinstance(part, int):
            name = type(model.state.layers[part]).__name__
            text = f"a {name} stays inlined, because it keeps being replaced by another layer"
            return Problem(
                "replaced-layer",
                f"{text}. Pass weights='attributes' to accept that",
                is_strict=False,
            )
        return Problem(
            "replaced-weight",
            f"{self._layout.inputs[part].path} stays an input, because it keeps being replaced by "
            "another tensor. Update it in place, or pass weights='inputs'",
            is_strict=model.locate(self._layout.weights[part]).is_owned,
        )
