"""Decide which of a model's weights, layers and floats change too often for a graph to hold."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from .._dynamo.guards import STEADY_CALLS
from .._problems import Problem
from .._rewrite.layout import Layout, Part
from .model import Model, identities, is_temporary

# A weight or a layer is no longer held once it has been replaced so often in quick succession.
MAX_REPLACEMENTS = 3
# The floats that change are no longer held after so many specialisations in quick succession.
# It is also the number of specialisations that are kept for one model.
MAX_SPECIALISATIONS = 32

_NOT_FOUND = Problem(
    "foreign-weights",
    "weights stay inputs, because the graph is called with others than it was compiled for, and "
    "not by the compiled function. Pass weights='inputs' if the backend can take them so",
)
_KEEPS_CHANGING = Problem(
    "changing-weights",
    "the backend is called again for each update of the weights, because its code was not seen to "
    "read them. If it does read the model's own tensors, pass watch_weights=False. If it copies "
    "them, pass weights='inputs' to train without compiling again",
)
_ATTRIBUTE_REPLACED = Problem(
    "changing-weights",
    "the backend is called again each time that a weight is replaced, because under "
    "install_free_tensors it cannot become an input. Update it in place, or turn that setting off",
)


@dataclass
class History:
    """How one model has changed since it last ran steadily."""

    identities: dict[Part, object] = field(default_factory=dict)
    replacements: collections.Counter[Part] = field(default_factory=collections.Counter)
    specialisations: int = 0
    # How often its code was compiled again because the weights had been updated.
    updates: int = 0
    # The calls since its latest specialisation. The fast path does not count them.
    calls: int = 0
    # For each of its specialisations, oldest first, the function that drops it.
    droppers: collections.deque[Callable[[], None]] = field(default_factory=collections.deque)

    @property
    def needs_counting(self) -> bool:
        """Tell whether it has changed lately, so that its calls must still be counted."""
        return self.calls < STEADY_CALLS and bool(self.updates or self.replacements.total())

    def start_specialisation(self) -> None:
        if self.calls >= STEADY_CALLS:
            self.replacements.clear()
            self.specialisations = self.updates = 0
        self.calls = 0

    def keep(self, drop: Callable[[], None]) -> None:
        """Register a new specialisation, and drop the oldest if the model has too many."""
        self.droppers.append(drop)
        if len(self.droppers) > MAX_SPECIALISATIONS + MAX_REPLACEMENTS:
            self.droppers.popleft()()


class Verdict(NamedTuple):
    # The parts that a new specialisation must take as inputs, and why.
    demoted: frozenset[Part]
    problems: list[Problem]
    # The histories of the model's owners. The first is that of its floats.
    histories: list[History]


class Limits:
    def __init__(self, layout: Layout, takes_floats: bool) -> None:
        self._layout, self._takes_floats = layout, takes_floats
        self._histories = WeakIdKeyDictionary()

    def count(self, model: Model, is_update: bool) -> Verdict:
        """Count a new specialisation, which `is_update` if it replaces code with stale weights."""
        owners = {id(owner): owner for owner in model.owners.values()} or {id(self): self}
        histories = [self._histories.setdefault(owner, History()) for owner in owners.values()]
        for history in histories:
            history.start_specialisation()
        main_history = histories[0]
        main_history.specialisations += not is_update
        main_history.updates += is_update
        demoted: set[Part] = set()
        problems: dict[str, Problem] = {}
        if main_history.updates >= MAX_REPLACEMENTS:
            problems["updates"] = _KEEPS_CHANGING
        for part, identity in identities(model.state, self._layout).items():
            is_float, owner = part in model.state.floats, model.owners.get(part, self)
            history = main_history if is_float else self._histories.setdefault(owner, History())
            history.replacements[part] += history.identities.get(part, identity) != identity
            history.identities[part] = identity
            if is_float:
                if history.replacements[part] and history.specialisations > MAX_SPECIALISATIONS:
                    demoted.add(part)
                    problems.setdefault("float", self._too_many_values(str(part)))
            elif part in self._layout.attributes:
                # Dynamo does not pass it, so it cannot be an input.
                if history.replacements[part] >= MAX_REPLACEMENTS:
                    problems["updates"] = _ATTRIBUTE_REPLACED
            elif len(model.state.layers) < len(self._layout.layers):
                demoted.add(part)
                problems["weight"] = _NOT_FOUND
            elif is_temporary(owner):
                demoted.add(part)
            elif history.replacements[part] >= MAX_REPLACEMENTS:
                demoted.add(part)
                problem = self._replaced_too_often(part, model)
                problems.setdefault(problem.name, problem)
        return Verdict(frozenset(demoted), list(problems.values()), histories)

    def _too_many_values(self, name: str) -> Problem:
        outcome = (
            "it is now an input" if self._takes_floats else "further ones run without the backend"
        )
        return Problem(
            "changing-float",
            f"{self._layout.inputs[name].path} has had {MAX_SPECIALISATIONS} values, each compiled "
            f"as a constant, so {outcome}. Pass it as a tensor, or pass floats='inputs'",
        )

    def _replaced_too_often(self, part: Part, model: Model) -> Problem:
        if isinstance(part, int):
            name = type(model.state.layers[part]).__name__
            text = f"a {name} stays inlined, because it keeps being replaced by another layer"
            return Problem(
                "replaced-layer",
                f"{text}. Pass weights='attributes' to accept that",
            )
        path = self._layout.inputs[part].path
        return Problem(
            "replaced-weight",
            f"{path} stays an input, because it keeps being replaced by "
            "another tensor. Update it in place, or pass weights='inputs'",
        )
