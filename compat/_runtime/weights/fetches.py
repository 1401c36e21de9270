"""See whether a call of the backend's code fetches each weight from the graph module."""

from __future__ import annotations

import collections
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx, nn

from ..._base import static
from ..._base.code import Code
from ..._dynamo.execution.dispatch import is_in_backward
from ..._dynamo.execution.fakes import is_being_traced
from ..._dynamo.graphs import attribute_of
from ..._dynamo.layer_copies import tensors_of
from ..._rewrite.rebuild import Rebuilt
from .store import LISTENER, Listener, Slot, WatchedStore, WeightStore

_INTERPRETING = (fx.Interpreter.get_attr.__code__, fx.Interpreter.call_module.__code__)


@dataclass(slots=True)
class Fetches:
    """What one call has done with the graph module's tensors."""

    fetched: list[Slot] = field(default_factory=list)
    copied: list[Slot] = field(default_factory=list)
    # Each fetch came from the graph's own code or from FX's interpreter. False if nobody looked.
    are_by_graph: bool = False


class FetchWatch:
    """Watches these tensors of a graph module. It is made before the backend gets that."""

    def __init__(self, rebuilt: Rebuilt, names: Collection[str]) -> None:
        is_in_backward()  # The stores need this. If torch has moved it, fail outside the backend.
        gm = rebuilt.gm
        present = {id(tensor) for _, tensor in tensors_of(gm)}
        self._names = {id(rebuilt.tensors[name]): name for name in names}
        self._names = {key: name for key, name in self._names.items() if key in present}
        self.names = frozenset(self._names.values())
        self._stores: list[WatchedStore] = []
        self._layer_slots = {
            key: self._watch(layer.modules()) for key, layer in rebuilt.layer_copies
        }
        self._own_slots = {slot.name: slot for slot in self._watch([gm])}
        self._modules = [gm]
        # The backend has returned the graph module itself, or its `forward`.
        self.is_the_graph = False
        self._required = collections.Counter(self._expected_fetches(gm))
        self._required_uses = self._count_uses()
        self._readers: list[fx.Node] = []
        self._known_uses: object = None

    def _watch(self, modules: Iterable[nn.Module]) -> list[Slot]:
        """Give the modules compat's stores, and return a slot for each watched tensor in them."""
        slots: list[Slot] = []
        for module in modules:
            for kind in static.TENSOR_STORES:
                contents = vars(module)[kind]
                watched = {k: v for k, v in contents.items() if id(v) in self._names}
                if not watched:
                    vars(module)[kind] = WeightStore(contents) if contents else contents
                    continue
                store = vars(module)[kind] = WatchedStore(contents)
                store.slots = {k: Slot(self._names[id(v)], v) for k, v in watched.items()}
                slots += store.slots.values()
                self._stores.append(store)
        return slots

    def _expected_fetches(self, gm: fx.GraphModule) -> Iterator[Slot]:
        """Yield a slot for each time that running the graph fetches it, at the least."""
        for node in gm.graph.nodes:
            if node.op not in ("get_attr", "call_module"):
                continue
            member = attribute_of(gm, node.target)
            if isinstance(member, nn.Module):
                calls = 1 if node.op == "call_module" else len(node.users)
                for module in member.modules():
                    yield from list(self._slots_in(module).values()) * calls
            elif id(member) in self._names:
                holder, _, name = str(node.target).rpartition(".")
                yield self._slots_in(gm.get_submodule(holder))[name]

    def _slots_in(self, module: nn.Module) -> dict[str, Slot]:
        """Return a module's slots by name. One in the user's own layer is never seen fetched."""
        slots = {}
        for store in (*(vars(module)[kind] for kind in static.TENSOR_STORES), vars(module)):
            known = store.slots if isinstance(store, WatchedStore) else {}
            for name, value in store.items():
                if id(value) in self._names:
                    slots[name] = known.get(name) or Slot(self._names[id(value)], value)
        return slots

    def follow(self, code: Code) -> None:
        """Watch the graph module that the backend has returned, if it has made a new one."""
        returned = getattr(code, "__self__", code)
        self.is_the_graph = returned is self._modules[0]
        if not isinstance(returned, fx.GraphModule) or self.is_the_graph:
            return
        self._modules = [part for part in returned.modules() if isinstance(part, fx.GraphModule)]
        first = len(self._stores)
        self._watch(self._modules)
        for store in self._stores[first:]:
            store.slots = {k: self._own_slots.get(s.name, s) for k, s in store.slots.items()}

    def excuse(self, names: Collection[str]) -> None:
        """Expect no fetch of these tensors, which the graph does not read."""
        for slot in [slot for slot in self._required if slot.name in names]:
            del self._required[slot]

    def end(self) -> None:
        """Stop watching."""
        for store in self._stores:
            store.slots = {}

    def run(
        self,
        code: Callable[[Sequence[object]], object],
        args: Sequence[object],
        tensors: Mapping[str, torch.Tensor],
        finds_callers: bool,
    ) -> tuple[object, Fetches]:
        """Call the code, which gets these tensors for its attributes. Return what it fetched."""
        fetches = Fetches()
        note = self._noting_callers(fetches) if finds_callers else fetches.fetched.append
        token = LISTENER.set(Listener(note, fetches.copied.append, tensors))
        try:
            return code(args), fetches
        finally:
            LISTENER.reset(token)

    def _noting_callers(self, fetches: Fetches) -> Callable[[Slot], None]:
        fetches.are_by_graph = True

        def note(slot: Slot) -> None:
            fetches.fetched.append(slot)
            if fetches.are_by_graph:
                fetches.are_by_graph = self._is_graph_running() and not is_being_traced()

        return note

    def _is_graph_running(self) -> bool:
        forwards = [type(module).forward.__code__ for module in self._modules]
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code is FetchWatch.run.__code__:
                break
            if any(frame.f_code is code for code in (*forwards, *_INTERPRETING)):
                return True
        return False

    def is_complete(self, slots: Iterable[Slot], hooked_layers: Collection[int] = ()) -> bool:
        """Tell whether these are all the fetches that the graph needs.

        A layer with a hook needs none, because the model's own layer is called in its place.
        """
        excused = {slot for key in hooked_layers for slot in self._layer_slots.get(key, ())}
        missing = self._required - collections.Counter(slots)
        return excused.issuperset(missing) and self.has_all_uses()

    def is_copied_whole(self, fetches: Fetches) -> bool:
        """Tell whether the call has made a deep copy of each tensor that it has not fetched."""
        return set(fetches.copied).issuperset(self._required - collections.Counter(fetches.fetched))

    def has_all_uses(self) -> bool:
        """Tell whether the graph still uses each attribute as often as it did at first.

        A `get_attr` node that has lost its users is fetched all the same.
        """
        if self._current_uses() != self._known_uses:
            if self._required_uses - self._count_uses():
                return False
            self._known_uses = self._current_uses()
        return True

    def _current_uses(self) -> object:
        return [m.graph for m in self._modules], [len(node.users) for node in self._readers]

    def _count_uses(self) -> collections.Counter[str]:
        uses, self._readers = collections.Counter[str](), []
        slots = {id(s.stand_in): s.name for store in self._stores for s in store.slots.values()}
        for module in self._modules:
            for node in module.graph.nodes:
                if node.op == "get_attr":
                    key = id(_stored(module, str(node.target)))
                    if name := self._names.get(key) or (key != id(None) and slots.get(key)):
                        uses[name] += len(node.users)
                        self._readers.append(node)
        return uses

    @property
    def was_copied(self) -> bool:
        """Tell whether a deep copy of a watched tensor has been made."""
        return any(slot.was_copied for slot in self._required)

    @property
    def was_fetched_in_backward(self) -> bool:
        return any(slot.was_fetched_in_backward for slot in self._required)

    def release(self, names: Collection[str]) -> None:
        """Let go of the tensors that each call brings along, so that the first call's are freed."""
        self._names = {key: name for key, name in self._names.items() if name not in names}
        released = [(store, k, s) for store in self._stores for k, s in store.slots.items()]
        released = [(store, key, slot) for store, key, slot in released if slot.name in names]
        for store, key, slot in released:
            if slot.stand_in is None:
                slot.stand_in = _empty_like(slot.tensor)
            store[key] = slot.stand_in
        for _, _, slot in released:
            slot.tensor = slot.stand_in  # type: ignore[assignment]


def _stored(module: object, target: str) -> object:
    """Return a member without fetching it."""
    for name in target.split("."):
        module = static.stored(module, name)
    return module


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor of the same kind and shape that takes no memory."""
    zeros = torch.zeros((), dtype=tensor.dtype, device=tensor.device)
    zeros = zeros if tensor.is_nested else zeros.expand(tensor.shape)
    return nn.Parameter(zeros, False) if isinstance(tensor, nn.Parameter) else zeros
