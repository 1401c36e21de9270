"""Add compat's few guards to a trace, without using up Dynamo's recompile limit.

No guard here tells one model from another while a trace can be shared. The cache does that.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, LocalSource
from torch.fx.experimental.symbolic_shapes import guard_int

from .._base.static import is_a
from .frame import Frame
from .modules import HOOK_STORES
from .sources import Source, attribute_source


@dataclass
class GuardHistory:
    """The values that compat has had Dynamo guard in earlier traces of one function."""

    # By path: the values of a number, the shapes of a weight, or the hooks of a module.
    values: dict[str, set[Hashable]] = field(default_factory=dict)

    def count_others(self, path: str, value: Hashable) -> int:
        """Return how many other values have been guarded at this path."""
        return len(self.values.get(path, set()) - {value})

    def add(self, values: Mapping[str, Hashable]) -> None:
        for path, value in values.items():
            self.values.setdefault(path, set()).add(value)


@dataclass(frozen=True)
class Guards:
    # Symbols to fix at their present value.
    integers: tuple[torch.SymInt, ...] = ()
    # Modules that must be traced again when their number of hooks changes.
    hooked_modules: tuple[Source, ...] = ()
    # What these guards fix, for the history.
    values: Mapping[str, Hashable] = field(default_factory=dict)
    # The backend's graph holds weights or layers.
    holds_model: bool = False


def history_of(frame: Frame) -> GuardHistory:
    """Return the function's history. It is among Dynamo's notes, so that a reset clears it."""
    history: GuardHistory = frame.output.frame_state.setdefault("compat history", GuardHistory())
    return history


def install(frame: Frame, guards: Guards) -> None:
    """Add the guards to the trace, and say against whose recompile limit it counts."""
    for symbol in guards.integers:
        guard_int(symbol)
    for source in guards.hooked_modules:
        for store in HOOK_STORES:
            install_guard(attribute_source(source, store).make_guard(GuardBuilder.SEQUENCE_LENGTH))
    history = history_of(frame)
    modules = [name for name, value in frame.locals.items() if is_a(value, nn.Module)]
    if any(history.count_others(path, value) for path, value in guards.values.items()):
        install_guard(GlobalStateSource().make_guard(_count_against_nothing))
    elif guards.holds_model and modules:
        install_guard(LocalSource(modules[0]).make_guard(_count_against_instance))
    history.add(guards.values)


# Dynamo counts a trace against a frame's limit only if the frame has the objects that are listed
# in the trace's `id_matched_objs`. These two "guards" list an object there, and check nothing.


def _count_against_instance(builder: Any, guard: Any) -> None:
    """Give each instance its own limit, as on 2.3, so that blocks of twelve widths all compile."""
    name = guard.originating_source.local_name
    builder.id_matched_objs[name] = weakref.ref(builder.scope["L"][name])


def _count_against_nothing(builder: Any, guard: Any) -> None:
    """Exempt a trace that the bare backend would not have needed."""
    builder.id_matched_objs["<compat>"] = weakref.ref(Guards)
