"""Choose compiled code by the weights and floats that a call brings.

Dynamo runs one trace for every instance of a class, and passes the weights in. A graph that holds
them serves one model, so the backend is called again, on the same trace, for each other model.
Guards could make Dynamo do that, but it runs eagerly once eight of them have failed.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from ._base import static
from ._dynamo import backends, context
from ._dynamo.backends import Code
from ._dynamo.fakes import any_fake
from ._dynamo.frame import running_frame
from ._dynamo.modules import is_made_in_this_call
from ._dynamo.sources import Locator
from ._plan.problems import Problem
from ._rewrite.adapter import Adapter, adapter, checking_adapter
from ._rewrite.draft import Holdings
from ._rewrite.hooks import LaterHooks
from ._rewrite.layout import Layout

# A model's weight stays an input once another tensor has taken its place so many times.
MAX_REPLACEMENTS = 3
# One model is compiled for so many sets of floats.
MAX_FLOAT_VALUES = 32

_REPLACED = (
    "{} stays an input, because it keeps being replaced by another tensor. Update it in place, or "
    "pass weights='inputs'"
)
_NOT_FOUND = (
    "weights stay inputs, because the graph is called with others than it was compiled for, and "
    "not by the compiled function. Pass weights='inputs' to accept that"
)
_MANY_FLOATS = (
    f"{{}} has had {MAX_FLOAT_VALUES} values, each compiled as a constant, so further ones run "
    "without the backend. Pass it as a tensor, or pass floats='inputs'"
)
Arguments = Sequence[Any]


class Compiled(NamedTuple):
    code: Code
    hooks: LaterHooks


# Calls the backend for other holdings.
Compile = Callable[[Layout, Holdings, Arguments], Compiled]


class _Key(NamedTuple):
    # The weights that stay inputs, the ids of the others, and the floats.
    released: frozenset[str]
    weights: tuple[int, ...]
    floats: tuple[str, ...]


@dataclass
class _Entry:
    """Compiled code. It holds its weights, so their ids stay unique while it is kept."""

    run: Adapter
    # The same, behind a check that the call has this entry's weights and floats.
    checked: Adapter
    held: list[torch.Tensor]
    hooks: LaterHooks
    # When any of these dies, the entry is dropped.
    holders: list[weakref.ref[object]] = field(default_factory=list)


class Dispatcher:
    def __init__(
        self,
        layout: Layout,
        code: CodeType | None,
        compile_: Compile,
        eagerly: Code,
        report: Callable[[Problem], None],
    ) -> None:
        self._layout, self._code = layout, code
        self._compile, self._eagerly, self._report = compile_, eagerly, report
        self._positions = {name: position for position, name in enumerate(layout.inputs)}
        self._first_weight = next(iter(layout.weights), None)
        self._entries: dict[_Key, _Entry] = {}
        # Each set of weights that has been left as inputs, fewest first.
        self._releases: list[frozenset[str]] = [frozenset()]
        # By the id of the first weight, the entry that was used last.
        self._latest: dict[int, Adapter] = {}
        # By model and weight: the id of the tensor last compiled there, and how many came before.
        self._history: Any = WeakIdKeyDictionary()

    def start(self, compiled: Compiled, held: Holdings, locate: Locator) -> Code:
        """Take the code for the traced model. The result is what Dynamo calls."""
        self._count_replacements(held, locate)
        self._traced = self._add(frozenset(), held, compiled, locate)
        find, choose = self._latest.get, self._choose
        if self._first_weight is None:
            return lambda *args: find(0, choose)(args)
        position = self._positions[self._first_weight]
        return lambda *args: find(id(args[position]), choose)(args)

    def _choose(self, args: Arguments) -> object:
        """The slow way, for a call that is not the last one's model again."""
        if backends.is_compiling() and (traced := self._entries.get(self._traced)):
            # DDP makes the first call, with fake tensors, and AOTAutograd counts on getting it.
            if any_fake(args):
                return traced.run(args)
            if backends.is_verifying():
                return _rehearse(traced, args)
        entry = self._find(args)
        if entry is None:
            with context.LOCK:
                entry = self._find(args) or self._compile_for(args)
        if entry is None:
            return self._eagerly(*args)
        if any(entry.hooks.stores):
            entry.hooks.follow()
        return entry.run(args)

    def _holdings(self, args: Arguments, released: frozenset[str]) -> Holdings:
        at, weights = self._positions, self._layout.weights
        return Holdings(
            {name: args[at[name]] for name in weights if name not in released},
            {name: args[at[name]].item() for name in self._layout.floats},
        )

    def _find(self, args: Arguments) -> _Entry | None:
        for released in self._releases:
            held = self._holdings(args, released)
            if entry := self._entries.get(_key(released, held)):
                self._prefer(entry, released, held)
                return entry
        return None

    def _prefer(self, entry: _Entry, released: frozenset[str], held: Holdings) -> None:
        if self._first_weight is None:
            self._latest[0] = entry.checked
        elif self._first_weight not in released:
            self._latest[id(held.weights[self._first_weight])] = entry.checked

    def _compile_for(self, args: Arguments) -> _Entry | None:
        held = self._holdings(args, frozenset())
        key = _key(frozenset(), held)
        namesakes = [other for other in list(self._entries) if other.weights == key.weights]
        if len(namesakes) >= MAX_FLOAT_VALUES:
            floats = zip(held.floats, key.floats, namesakes[0].floats, strict=True)
            name = next(name for name, now, first in floats if now != first)
            text = _MANY_FLOATS.format(self._layout.inputs[name].path)
            self._report(Problem(text, is_strict=False))
            return None
        held, locate = holdings_in_caller(self._layout, self._code, args)
        if len(held.layers) == len(self._layout.layers):
            released = self._released(held, locate)
        else:
            self._report(Problem(_NOT_FOUND, is_strict=False))
            released = frozenset(self._layout.weights)
        layout = self._layout.releasing(released)
        layers = {key: layer for key, layer in held.layers.items() if key in layout.layers}
        held = dataclasses.replace(self._holdings(args, released), layers=layers)
        return self._entries[self._add(released, held, self._compile(layout, held, args), locate)]

    def _released(self, held: Holdings, locate: Locator) -> frozenset[str]:
        """The weights that would cost a compilation at every call."""
        counts = self._count_replacements(held, locate)
        replaced = [name for name, count in counts.items() if count >= MAX_REPLACEMENTS]
        if replaced:
            path = self._layout.inputs[replaced[0]].path
            is_on_a_module = locate(self._layout.weights[replaced[0]]).owned
            self._report(Problem(_REPLACED.format(path), is_strict=is_on_a_module))
        holders = {name: locate(source).holder for name, source in self._layout.weights.items()}
        new = (name for name, m in holders.items() if m is not None and is_made_in_this_call(m))
        return frozenset([*replaced, *new])

    def _count_replacements(self, held: Holdings, locate: Locator) -> dict[str, int]:
        # A tensor that no entry holds may have died, and its id may be another's now.
        kept = {identity for key in list(self._entries) for identity in key.weights}
        counts = {}
        for name, tensor in held.weights.items():
            places = self._history.setdefault(self._owner(name, locate), {})
            last, count = places.get(name, (0, -1))
            counts[name] = count if last == id(tensor) and last in kept else count + 1
            places[name] = id(tensor), counts[name]
        return counts

    def _owner(self, name: str, locate: Locator) -> object:
        location = locate(self._layout.weights[name])
        return location.owner if location.owner is not None else self._holder(name, locate)

    def _holder(self, name: str, locate: Locator) -> object:
        """What keeps a weight alive for the user: its module, or else an optimizer or a cache."""
        source = self._layout.weights[name]
        if (module := locate(source).holder) is not None:
            return module
        objects = (one for one in locate.containers(source) if type(one).__weakrefoffset__)
        return next((one for one in objects if not static.is_a(one, torch.Tensor)), self)

    def _add(
        self, released: frozenset[str], held: Holdings, compiled: Compiled, locate: Locator
    ) -> _Key:
        layout, key = self._layout.releasing(released), _key(released, held)
        code, hooks = compiled
        checked = checking_adapter(code, layout, held, hooks.stores, self._choose)
        entry = _Entry(adapter(code, layout), checked, [*held.weights.values()], hooks)
        self._entries[key] = entry
        holders = [self._holder(name, locate) for name in held.weights]
        holders += [self._owner(name, locate) for name in released]
        drop = functools.partial(self._drop, key)
        entry.holders = [weakref.ref(one, drop) for one in {id(h): h for h in holders}.values()]
        if released not in self._releases:
            self._releases = sorted([*self._releases, released], key=len)
        self._prefer(entry, released, held)
        return key

    def _drop(self, key: _Key, _: object) -> None:
        if entry := self._entries.pop(key, None):
            first = key.weights[0] if key.weights else 0
            if self._latest.get(first) is entry.checked:
                self._latest.pop(first, None)


def holdings_in_caller(
    layout: Layout, code: CodeType | None, args: Arguments
) -> tuple[Holdings, Locator]:
    """For a call that is under way. Its layers are found through the compiled function's frame."""
    frame = running_frame(code)
    locate = Locator(frame.f_locals, frame.f_globals) if frame else Locator({}, {})
    given = dict(zip(layout.inputs, args, strict=True))
    found = {key: locate(layer.source).value for key, layer in layout.layers.items()}
    held = Holdings(
        {name: given[name] for name in layout.weights},
        {name: given[name].item() for name in layout.floats},
        {key: layer for key, layer in found.items() if static.is_a(layer, nn.Module)},
    )
    return held, locate


def _key(released: frozenset[str], held: Holdings) -> _Key:
    # As text, 0.0 differs from -0.0 and nan equals itself.
    return _Key(
        released, tuple(map(id, held.weights.values())), tuple(map(str, held.floats.values()))
    )


def _rehearse(entry: _Entry, args: Arguments) -> object:
    """Dynamo's trial call has copies of the weights, and must leave the real ones as they were."""
    before = [(weight.data, weight.data.clone()) for weight in entry.held]
    try:
        return fx.node.map_aggregate(entry.run(args), _cloned)
    finally:
        for tensor, values in before:
            tensor.copy_(values)


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
