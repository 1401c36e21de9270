"""Add compat's few guards to a trace, without using up Dynamo's recompile limit.

No guard here tells one model from another while a trace can be shared. The cache does that.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._base.changes import ChangeHistory
from .._base.static import is_a
from .frame import Frame
from .modules import HOOK_STORES
from .sources import Source, attribute_source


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


def history_of(frame: Frame) -> ChangeHistory:
    """Return the function's history. It is among Dynamo's notes, so that a reset clears it."""
    history: ChangeHistory = frame.output.frame_state.setdefault("compat history", ChangeHistory())
    return history


def install(frame: Frame, guards: Guards) -> None:
    """Add the guards to the trace, and say against whose recompile limit it counts."""
    dynamo = torch._dynamo
    for symbol in guards.integers:
        torch.fx.experimental.symbolic_shapes.guard_int(symbol)
    for source in guards.hooked_modules:
        for store in HOOK_STORES:
            check = dynamo.guards.GuardBuilder.SEQUENCE_LENGTH
            dynamo.guards.install_guard(attribute_source(source, store).make_guard(check))
    history = history_of(frame)
    modules = [name for name, value in frame.locals.items() if is_a(value, nn.Module)]
    if any(history.count_other_guarded(path, value) for path, value in guards.values.items()):
        # The bare backend would not have needed this trace, so it counts against no limit.
        _count_only_for("<compat>", Guards, history)
    else:
        if history.has_hidden_trace and dynamo.config.error_on_recompile:
            _raise_for_recompilation(frame)
        if guards.holds_model and modules:
            # Each instance has its own limit, as on 2.3, so that blocks of twelve widths compile.
            _count_only_for(modules[0], frame.locals[modules[0]], history)
    for path, value in guards.values.items():
        history.note_guarded(path, value)


def _count_only_for(name: str, value: object, history: ChangeHistory) -> None:
    """Have the trace count against the recompile limit only of frames with this variable.

    Dynamo goes by the objects in a trace's `id_matched_objs`. The guard here checks nothing.
    """
    reference = weakref.ref(value)
    history.has_hidden_trace = True

    def list_object(builder: Any, guard: object) -> None:
        builder.id_matched_objs[name] = reference

    _run_with_guards(list_object)


def _raise_for_recompilation(frame: Frame) -> None:
    """Raise as `error_on_recompile` does, where Dynamo has overlooked a trace that compat hid."""
    # At this stage Dynamo lets an AssertionError pass, and would wrap a plain RecompileError.
    bases = torch._dynamo.exc.RecompileError, AssertionError
    code = frame.code
    error_class = type("RecompileError", bases, {})
    message = f"Recompiling function {code.co_name} in {code.co_filename}:{code.co_firstlineno}"

    def fail(builder: object, guard: object) -> None:
        raise error_class(message)

    _run_with_guards(fail)


def _run_with_guards(function: Callable[[object, object], None]) -> None:
    """Have Dynamo call the function while it builds the trace's guards, after the backend."""
    guard = torch._dynamo.source.GlobalStateSource().make_guard(function)
    torch._dynamo.guards.install_guard(guard)


def dict_version_reader() -> Callable[[dict[object, object]], int]:
    """Return Dynamo's function for a dictionary's version, which changes at every write."""
    return torch._C._dynamo.guards.dict_version


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return Dynamo's fast test of whether its arguments have these tensors' types and layouts."""
    check: Callable[..., bool] = torch._C._dynamo.guards.TensorGuards(
        *tensors,
        dynamic_dims_sizes=[list(tensor.shape) for tensor in tensors],  # type: ignore[misc]
        dynamic_dims_strides=[list(tensor.stride()) for tensor in tensors],  # type: ignore[misc]
    ).check
    return check
