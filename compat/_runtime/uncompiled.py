"""Run a call without the backend."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from .._base.code import Call
from .._rewrite import adapter
from .._rewrite.rebuild import rebuild
from . import hooks
from .model import Model
from .specialisation import Specialisation
from .trace import SharedTrace


def call_of_graph(
    trace: SharedTrace, specialisation: Specialisation, model: Model, args: Sequence[object]
) -> Call:
    """Return a call of the graph itself. It runs the hooks that the model's layers have now."""
    layout = trace.layout
    if not model.hooked_layers and not layout.unguarded:
        return functools.partial(trace.gm.forward, *layout.without_restored(args))
    rebuilt = specialisation.uncompiled or rebuild(trace.gm, layout, model.state)
    if not specialisation.key.changing:
        specialisation.uncompiled = rebuilt
    code = adapter.tuple_adapter(rebuilt.gm.forward, layout.positions, layout)
    run = functools.partial(code, args)
    return hooks.with_layers(run, rebuilt.layer_copies, model.hooked_layers)
