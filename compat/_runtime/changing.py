"""Record the values that each call of a trace brings, and tell which of them keep changing."""

from __future__ import annotations

import weakref
from collections.abc import Mapping

from torch import nn

from .._base import static
from .._base.changes import Change, Usage
from .._dynamo import modules
from .._rewrite.layout import Part
from .model import Model, Replicas
from .trace import SharedTrace
from .weights.digest import digests

# By part, the record of its owner. That for None serves the numbers.
Usages = Mapping[Part | None, Usage]


class _Identity:
    """Equals another only while both refer to one living object."""

    def __init__(self, value: object) -> None:
        self._reference = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        value = self._reference()
        return isinstance(other, _Identity) and value is not None and value is other._reference()


class Recorder:
    """Writes one trace's values into the history of its function."""

    def __init__(self, trace: SharedTrace) -> None:
        self._trace = trace
        self._layout = trace.layout
        self._paths = trace.finder.paths
        # The updates of all the weights count as one value, which traces with like weights share.
        self._weights_key = " ".join(self._paths[name] for name in trace.layout.held_weights)

    def usages(self, model: Model) -> Usages:
        """Return the record of each part's owner, and start one for an owner that is new."""
        history = self._trace.history
        by_owner: dict[int, Usage] = {}
        by_part: dict[Part | None, Usage] = {}
        for part, owner in model.owners.items():
            if id(owner) not in by_owner:
                is_container = static.is_a(owner, nn.Module) and modules.is_container(owner)  # type: ignore[arg-type]
                path = self._trace.finder.owner_paths[part]
                by_owner[id(owner)] = history.usage_of(owner, path, is_container)
            by_part[part] = by_owner[id(owner)]
        first = next(iter(by_owner.values()), None)
        by_part[None] = first or history.usage_of(history, "", False)
        return by_part

    def record(self, model: Model, updated: frozenset[str], backs_off: bool) -> dict[Part, Change]:
        """Note a call's values, which no code has as constants. Return those that keep changing.

        `updated` names the weights that have changed in place since the last such code was made.
        With `backs_off`, each return of a weight to a constant doubles the calls that it needs to
        settle.
        """
        usages = self.usages(model)
        changing: dict[Part, Change] = {}
        changing |= self._record_updates(model, usages[None], updated, backs_off)
        changing |= self._record_identities(model, usages, backs_off)
        for name, number in model.state.numbers.items():
            change = Change.INTEGER if type(number) is int else Change.FLOAT
            # As text, 0.0 differs from -0.0 and nan equals itself.
            run = usages[None].note(change, self._layout.inputs[name].path, str(number))
            if run.keeps_changing:
                changing[name] = change
        return changing

    def _record_updates(
        self, model: Model, usage: Usage, updated: frozenset[str], backs_off: bool
    ) -> dict[Part, Change]:
        run = usage.run_of(Change.UPDATED, self._weights_key, None)
        paths = {self._paths[name] for name in updated}
        if run.has_kept_changing and not paths <= run.paths:
            # Code for each further weight in turn would take long to end.
            unwritten = model.state.weights.keys() - self._trace.facts.written_weights
            paths = {self._paths[name] for name in unwritten}
        run.paths |= paths
        weights = {n: w for n, w in model.state.weights.items() if self._paths[n] in run.paths}
        if updated or (run.keeps_changing and usage.is_due(run)):
            contents = digests({self._paths[name]: weight for name, weight in weights.items()})
            usage.note(Change.UPDATED, self._weights_key, contents, backs_off)
        return dict.fromkeys(weights, Change.UPDATED) if run.keeps_changing else {}

    def _record_identities(
        self, model: Model, usages: Usages, backs_off: bool
    ) -> dict[Part, Change]:
        layout = self._layout
        parts: dict[Part, object] = {n: model.state.weights[n] for n in layout.varying_weights}
        for key, layer in model.state.layers.items():
            if layout.layers[key].has_user_code:
                parts[key] = layer
        changing = {}
        for part, value in parts.items():
            usage = usages.get(part, usages[None])
            if usage.passing_as:
                changing[part] = usage.passing_as
                continue
            path = self._paths[part]
            # Once no code holds the old value, a new one may get its id.
            is_replica = model.owners.get(part) is Replicas
            is_unheld = is_replica or usage.keeps_changing(Change.REPLACED, path)
            identity: object = _Identity(value) if is_unheld else id(value)
            if part in layout.resized_weights:
                identity = identity, model.state.weights[str(part)].shape
            if usage.note(Change.REPLACED, path, identity, backs_off).keeps_changing:
                changing[part] = Change.REPLACED
        return changing
