"""One model's code, and how long it lives.

A specialisation is dropped when a module that has one of its weights dies. A weight that was only
replaced is harder: the code holds it, so no weak reference tells when the user lets go of it, and
`functional_call` puts weights back. So during each full garbage collection, such a specialisation
is held by the replaced weight alone, and they are freed together or not at all.
"""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from .._base import static
from .._base.code import Code
from .._dynamo.saved_inputs import SymbolReader
from .._dynamo.stub import Stub
from .._rewrite.adapter import Adapter
from .._rewrite.layout import Layout, Part
from .._rewrite.rebuild import LayerCopy, Rebuilt
from . import collecting
from .copies import CopyWatch
from .hooks import HookMonitor
from .limits import Verdict
from .model import Model, is_temporary

# The most sets of sizes for which a specialisation remembers the code that its stub selected.
MAX_REMEMBERED_SIZES = 1024
_FULL_COLLECTION = 2
_ANCHOR = "_compat_specialisations"


class Key(NamedTuple):
    # The weights, layers and floats that the graph does not hold, because they keep changing.
    demoted: frozenset[Part]
    # An id or a value for each part that the graph holds, and the owner's id for a demoted part.
    identities: tuple[object, ...]


class Store:
    """The references that a cache has to its specialisations."""

    def __init__(self) -> None:
        self.by_key = weakref.WeakValueDictionary[Key, Specialisation]()
        self.kept: set[Specialisation] = set()
        # By the id of the first weight: the fast path of the specialisation that ran last.
        self.fast_paths: dict[int, Adapter] = {}


class Specialisation:
    """The backend's code for one key. It holds the weights, so their ids stay unique."""

    def __init__(
        self,
        store: Store,
        key: Key,
        layout: Layout,
        model: Model,
        verdict: Verdict,
        hook_monitor: HookMonitor,
    ) -> None:
        self._store, self.key, self.layout = store, key, layout
        self.problems, self.histories = verdict.problems, verdict.histories
        self.weights = [model.state.weights[name] for name in layout.held_weights]
        self.first_weight_id = id(self.weights[0]) if layout.weights else 0
        # The traced model has no stub, since its guards are the trace's own.
        self.stub: Stub | None = None
        # By the values of the symbols that the backend has guarded.
        self.codes: dict[tuple[object, ...], Code] = {}
        self.fast_path: Adapter | None = None
        self.hook_monitor = hook_monitor
        # None unless the backend's code may have copies of the weights.
        self.copy_watch: CopyWatch | None = None
        # Every symbol of the trace, if the backend has taken their values for constants.
        self.baked_symbols: Sequence[SymbolReader] = ()
        self.uncompiled: Rebuilt | None = None
        self.layer_copies: tuple[LayerCopy, ...] = ()

        locations = [model.locate(source) for source in layout.held_weights.values()]
        self._places = [location.weak_place() for location in locations]
        needed: list[object] = [location.nearest_module for location in locations]
        needed += [
            model.owners.get(p) for p in key.demoted if not is_temporary(model.owners.get(p))
        ]
        needed += [
            model.state.layers[k] for k, layer in layout.layers.items() if layer.has_user_code
        ]
        if layout.attributes:  # The fast path then holds every module below these.
            needed += {id(owner): owner for owner in model.owners.values()}.values()
        drop = functools.partial(_drop, weakref.ref(self))
        self._lifelines = [weakref.ref(value, drop) for value in needed if value is not None]
        if layout.floats:
            self.histories[0].keep(functools.partial(_evict, weakref.ref(self)))
        store.by_key[key] = self
        store.kept.add(self)
        _alive.add(self)
        if _around_collection not in gc.callbacks:
            gc.callbacks.append(_around_collection)

    @property
    def is_kept(self) -> bool:
        return self._store.by_key.get(self.key) is self

    def guarded_values(self, args: Sequence[object]) -> tuple[object, ...]:
        readers = self.baked_symbols or (self.stub.symbol_readers if self.stub else ())
        return tuple([read(args[position]) for position, read in readers])

    def remembered_code(self, args: Sequence[object]) -> Code | None:
        return self.codes.get(self.guarded_values(args))

    def remember(self, args: Sequence[object], code: Code) -> None:
        """Cache the code by its sizes, so that later calls can skip a stub that guards no more."""
        if len(self.codes) >= MAX_REMEMBERED_SIZES:
            self.codes.clear()
        if self.baked_symbols or (self.stub and self.stub.guards_only_symbols):
            self.codes[self.guarded_values(args)] = code

    def first_code(self) -> Code:
        return next(iter(self.codes.values()))

    def run_trial_call(self, args: Sequence[object]) -> object:
        """Run the trial call of `verify_correctness`, and leave the real weights as they were."""
        saved = [(weight.data, weight.data.clone()) for weight in self.weights]
        try:
            results = self.first_code()(*self.layout.pick(args))
            return fx.node.map_aggregate(results, lambda r: r.clone() if torch.is_tensor(r) else r)
        finally:
            for weight, values in saved:
                weight.copy_(values)

    def let_go(self, for_good: bool) -> None:
        """End the cache's strong references to this specialisation."""
        self._store.kept.discard(self)
        if self._store.fast_paths.get(self.first_weight_id) is self.fast_path:
            self._store.fast_paths.pop(self.first_weight_id, None)
        if for_good and self.is_kept:
            self._store.by_key.pop(self.key, None)

    def anchor_to_replaced_weight(self, turn: int) -> bool:
        """Make a replaced weight the only owner of this object. Return False if there is none."""
        places = zip(self.weights, self._places, strict=True)
        replaced = [w for w, (module, name) in places if static.stored(module(), name) is not w]
        # The user may still hold some replaced weights, so each collection tries another one.
        if replaced:
            vars(replaced[turn % len(replaced)]).setdefault(_ANCHOR, []).append(self)
            self.let_go(for_good=False)
        return bool(replaced)

    def return_to_cache(self) -> None:
        if self.is_kept:
            self._store.kept.add(self)
        for weight in self.weights:
            vars(weight).pop(_ANCHOR, None)


_alive = weakref.WeakSet[Specialisation]()
_anchored = weakref.WeakSet[Specialisation]()


def _evict(reference: weakref.ref[Specialisation]) -> None:
    if specialisation := reference():
        specialisation.let_go(for_good=True)


def _drop(reference: weakref.ref[Specialisation], _: object) -> None:
    """Drop the specialisation of a model that has died, and see to it that its weights go too."""
    specialisation = reference()
    if specialisation is not None and specialisation.is_kept:
        specialisation.let_go(for_good=True)
        collecting.note_dropped(specialisation.weights)
        del specialisation
        collecting.collect_if_large()


def _around_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop":
        while _anchored:
            _anchored.pop().return_to_cache()
    elif info["generation"] == _FULL_COLLECTION:
        turn = gc.get_stats()[_FULL_COLLECTION]["collections"]
        _anchored.update(entry for entry in list(_alive) if entry.anchor_to_replaced_weight(turn))
