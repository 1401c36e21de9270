"""One model's code, and how long it lives.

A specialisation is dropped when a module that has one of its weights dies. A weight that was only
replaced is harder: the code holds it, so no weak reference tells when the user lets go of it, and
`functional_call` puts weights back. So during each full garbage collection, such a specialisation
is held by the replaced weight alone, and they are freed together or not at all.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import fx

from .._base import static
from .._base.changes import LIMITS, Change, Usage
from .._base.problem import Reason
from .._dynamo.stub.function import Stub
from .._dynamo.stub.saved_inputs import SymbolReader
from .._rewrite.adapter import Adapter
from .._rewrite.layout import Layout, Part
from .._rewrite.rebuild import LayerCopy, Rebuilt
from .hooks import HookMonitor
from .model import Model
from .policy import Verdict
from .weights.backup import Backup
from .weights.checked import CheckedCode

# The most sets of sizes for which a specialisation remembers the code that its stub selected.
MAX_REMEMBERED_SIZES = 1024
# The most specialisations that are kept for one model's different numbers.
MAX_SETS_OF_NUMBERS = LIMITS[Change.FLOAT] + LIMITS[Change.REPLACED]
_FULL_COLLECTION = 2
# With this much to gain, a full collection is worth its tenth of a second.
_LARGE_BYTES = 2**26
_ANCHOR = "_compat_specialisations"


class Key(NamedTuple):
    # The weights, layers and numbers that are no constants of the graph.
    changing: frozenset[Part]
    # Why it runs without the backend, if it does.
    obstacle: Reason | None
    # An id or a value for each of the other parts.
    identities: tuple[object, ...]


@dataclass(slots=True)
class Countdown:
    """How many calls may still take a fast path, until the slow path opens it again."""

    left: int = 0

    def count_down(self) -> bool:
        """Count one call, and return True if it has to take the slow path."""
        self.left -= 1
        return self.left < 0


class Store:
    """The references that a cache has to its specialisations."""

    def __init__(self, slow_path: Adapter) -> None:
        self.by_key = weakref.WeakValueDictionary[Key, Specialisation]()
        self.kept: set[Specialisation] = set()
        self.retired: list[Specialisation] = []
        # By the id of the first weight: the fast path of the specialisation that ran last.
        self.fast_paths: dict[int, Adapter] = {}
        # What takes any other call: the slow path, or a fast path that needs no first weight.
        self.other_calls = self._slow_path = slow_path
        self._with_numbers = weakref.WeakKeyDictionary[Usage, list[weakref.ref[Specialisation]]]()

    def open_fast_path(self, specialisation: Specialisation, first_weight: str | None) -> None:
        if specialisation.fast_path is None:  # One of its modules has died meanwhile.
            return
        if first_weight is None or first_weight in specialisation.key.changing:
            self.other_calls = specialisation.fast_path
        else:
            self.fast_paths[id(specialisation.weights[0])] = specialisation.fast_path

    def close_fast_path(self, specialisation: Specialisation) -> None:
        first_id = id(specialisation.weights[0]) if specialisation.weights else 0
        if self.fast_paths.get(first_id) is specialisation.fast_path:
            self.fast_paths.pop(first_id, None)
        if self.other_calls is specialisation.fast_path:
            self.other_calls = self._slow_path

    def limit(self, specialisation: Specialisation, usage: Usage) -> None:
        """Count a new specialisation for a model's numbers, and drop the oldest of too many."""
        references = self._with_numbers.setdefault(usage, [])
        references.append(weakref.ref(specialisation))
        if len(references) > MAX_SETS_OF_NUMBERS and (oldest := references.pop(0)()):
            oldest.let_go(for_good=True)

    def drop_retired(self) -> frozenset[str]:
        """Drop the code that is of no more use. Return the weights whose updates caused that."""
        updated: set[str] = set()
        while self.retired:
            specialisation = self.retired.pop()
            updated |= specialisation.updated_weights or set()
            specialisation.let_go(for_good=True)
            _note_dropped(specialisation.weights)  # The old code has copies of them.
        return frozenset(updated)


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
        self._store = store
        self.key = key
        self.layout = layout
        self.problems = list(verdict.problems.values())
        self.obstacle = verdict.obstacle
        sources = layout.varying_weights
        self.weights = [model.state.weights[name] for name in sources]
        # The records of the owners whose calls it runs at present.
        self.usages: list[Usage] = []
        # The traced model has no stub, since its guards are the trace's own.
        self.stub: Stub | None = None
        # By the values of the symbols that the backend has guarded.
        self.codes: dict[tuple[object, ...], Adapter] = {}
        self.has_run = False
        self.fast_path: Adapter | None = None
        self.fast_calls = Countdown()
        self.hook_monitor = hook_monitor
        # None while its code is of use.
        self.updated_weights: frozenset[str] | None = None
        # Every symbol of the trace, if the backend has taken their values for constants.
        self.baked_symbols: Sequence[SymbolReader] = ()
        self.uncompiled: Rebuilt | None = None
        self.layer_copies: tuple[LayerCopy, ...] = ()
        # The graph modules that compat has built for the backend.
        self.graph_modules = weakref.WeakSet[fx.GraphModule]()

        locations = [model.locate(source) for source in sources.values()]
        self._places = [location.weak_place() for location in locations]
        needed: list[object] = [location.nearest_module for location in locations]
        needed += [
            model.state.layers[k] for k, layer in layout.layers.items() if layer.has_user_code
        ]
        if layout.unguarded:  # The fast path then holds every module below these.
            needed += {id(owner): owner for owner in model.owners.values()}.values()
        drop = functools.partial(_drop, weakref.ref(self))
        self._lifelines = [weakref.ref(value, drop) for value in needed if value is not None]
        store.by_key[key] = self
        store.kept.add(self)
        _alive.add(self)
        if _around_collection not in gc.callbacks:
            gc.callbacks.append(_around_collection)

    @property
    def is_usable(self) -> bool:
        return self.updated_weights is None

    def retire(self, updated_weights: frozenset[str] = frozenset()) -> None:
        """Have the next call drop this code, which is stale for these weights or of no use."""
        self.updated_weights = updated_weights
        self._store.retired.append(self)
        self._store.close_fast_path(self)

    def close_fast_path(self) -> None:
        self._store.close_fast_path(self)
        self.fast_path = None

    @property
    def is_kept(self) -> bool:
        return self._store.by_key.get(self.key) is self

    def guarded_values(self, args: Sequence[object]) -> tuple[object, ...]:
        readers = self.baked_symbols or (self.stub.symbol_readers if self.stub else ())
        return tuple([read(args[position]) for position, read in readers])

    def remembered_code(self, args: Sequence[object]) -> Adapter | None:
        return self.codes.get(self.guarded_values(args))

    def remember(self, args: Sequence[object], code: Adapter) -> None:
        """Cache the code by its sizes, so that later calls can skip a stub that guards no more."""
        if len(self.codes) >= MAX_REMEMBERED_SIZES:
            self.codes.clear()
        if self.baked_symbols or (self.stub and self.stub.guards_only_symbols):
            self.codes[self.guarded_values(args)] = code

    def first_code(self) -> Adapter:
        """Return the code for the traced call, without any checks."""
        code = next(iter(self.codes.values()))
        return code.unchecked if isinstance(code, CheckedCode) else code

    def run_trial_call(self, args: Sequence[object]) -> object:
        """Run the trial call of `verify_correctness`, and leave the real weights as they were."""
        backup = Backup(self.weights)
        try:
            results: Any = self.first_code()(args)
            return fx.node.map_aggregate(results, lambda r: r.clone() if torch.is_tensor(r) else r)
        finally:
            backup.restore()

    def let_go(self, for_good: bool) -> None:
        """End the cache's strong references to this specialisation."""
        self._store.kept.discard(self)
        self._store.close_fast_path(self)
        if for_good and self.is_kept:
            self._store.by_key.pop(self.key, None)

    def break_cycles(self) -> None:
        """Let a dead model's weights be freed at once, and not at the next full collection."""
        self.fast_path = None
        self.stub = None
        self.codes.clear()
        for gm in self.graph_modules:
            # A backend that has kept the graph module can still use it and its graph.
            if gm.graph.owning_module is gm:
                gm.graph.owning_module = weakref.proxy(gm)  # type: ignore[assignment]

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
_dropped_weights = weakref.WeakValueDictionary[int, torch.Tensor]()


def _note_dropped(weights: Iterable[torch.Tensor]) -> None:
    _dropped_weights.update({id(weight): weight for weight in weights})


def collect_if_large() -> None:
    """Run the cycle collector if the weights of dropped code take much memory.

    A backend's code is often a reference cycle, so the weights that it holds wait for a full
    collection, which Python seldom starts.
    """
    size = sum(weight.numel() * weight.element_size() for weight in _dropped_weights.values())
    if size >= _LARGE_BYTES and gc.isenabled() and not sys.is_finalizing():
        _dropped_weights.clear()
        gc.collect()


def _drop(reference: weakref.ref[Specialisation], _: object) -> None:
    """Drop the specialisation of a model that has died, and see to it that its weights go too."""
    specialisation = reference()
    if specialisation is not None and specialisation.is_kept:
        specialisation.let_go(for_good=True)
        specialisation.break_cycles()
        _note_dropped(specialisation.weights)
        del specialisation
        collect_if_large()


def _around_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop":
        while _anchored:
            _anchored.pop().return_to_cache()
    elif info["generation"] == _FULL_COLLECTION:
        turn = gc.get_stats()[_FULL_COLLECTION]["collections"]
        kept = (entry for entry in list(_alive) if entry.is_kept)
        _anchored.update(entry for entry in kept if entry.anchor_to_replaced_weight(turn))
