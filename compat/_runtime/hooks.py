"""Run the hooks that the trace did not see, by calling the user's layer in its copy's place."""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import nn
from torch.utils.hooks import RemovableHandle

from .._base.code import Call, Code
from .._dynamo import modules
from .._dynamo.execution.fakes import is_being_traced
from .._rewrite.rebuild import LayerCopy

# For the call under way: by the id of a layer's copy, what to call in its place.
_targets: contextvars.ContextVar[Mapping[int, Code]]
_targets = contextvars.ContextVar("compat layers", default={})  # noqa: B039


class HookMonitor:
    """Checks cheaply, at each call, that the layers are the same and still have no hooks."""

    def __init__(self, read_ids: Callable[[], Sequence[int]], always_compare: bool) -> None:
        """Start with nothing known.

        `read_ids` gives the ids of the running call's modules, enough to tell its layers from
        others. `always_compare` is for code that is wrong for other layers even without a hook.
        """
        self._read_identifying_ids = read_ids
        self._always_compare = always_compare
        self._identifying_ids: Sequence[int] = ()
        self._registrations = -1
        self._hook_stores: list[object] = []
        self._parts: list[weakref.ref[nn.Module]] = []
        self._used_stores = weakref.WeakValueDictionary[int, OrderedDict[int, Code]]()

    def note_hooks(self, layers: Iterable[nn.Module]) -> None:
        """Keep watching the dictionaries that hold these layers' hooks, which may be put back."""
        self._used_stores.update(
            {id(s): s for s in _stores(layers) if type(s) is OrderedDict and s}
        )

    def renew(self, identifying_ids: Sequence[int], layers: Sequence[nn.Module]) -> None:
        """Record these layers, which have no hooks, for `detect_change` to compare with."""
        stores = [*_stores(layers), *self._used_stores.values()]
        # A hook that is a method of the model would keep that alive through a strong reference.
        self._hook_stores = [weakref.proxy(s) if type(s) is OrderedDict else True for s in stores]
        self._parts = [weakref.ref(part) for layer in layers for part in layer.modules()]
        self._identifying_ids = identifying_ids
        self._registrations = RemovableHandle.next_id

    def detect_change(self) -> bool:
        """Return True if this call may have other layers, or a hook. Note what has been checked."""
        try:
            # Some libraries add a hook without registering it.
            if any(self._hook_stores):
                return True
            if (registrations := RemovableHandle.next_id) != self._registrations:
                parts = [reference() for reference in self._parts]
                if modules.any_hooks(parts) or modules.has_global_hooks():
                    return True
                self._registrations = registrations
            # Other layers could bring a hook along, unless the process has never registered one.
            if registrations or self._always_compare:
                return self._read_identifying_ids() != self._identifying_ids
        except Exception:  # A layer has died, or torch has changed. The slow path copes with both.
            return True
        return False


def _stores(layers: Iterable[nn.Module]) -> list[object]:
    return [store for layer in layers for store in modules.forward_hook_stores(layer)]


def with_layers(run: Call, copies: Iterable[LayerCopy], layers: Mapping[int, Code]) -> Call:
    """Return a call of `run` in which each of the `layers` stands in for the copy with its key."""
    targets = {}
    for key, layer_copy in copies:
        if key in layers:
            redirect = functools.partial(
                _redirect, id(layer_copy), modules.unintercepted(layer_copy)
            )
            modules.intercept_calls(layer_copy, redirect)
            targets[id(layer_copy)] = layers[key]

    def run_redirected() -> object:
        token = _targets.set(targets)
        try:
            return run()
        finally:
            _targets.reset(token)

    return run_redirected


def noting_calls(run: Call, copies: Sequence[LayerCopy], called: set[int]) -> Call:
    """Return a call of `run` that adds to `called` the key of each layer copy that it calls."""
    noted: set[int] = set()

    def note(key: int, call: Code, /, *args: object, **kwargs: object) -> object:
        noted.add(key)
        return call(*args, **kwargs)

    noting = {
        key: functools.partial(note, key, modules.unintercepted(copy)) for key, copy in copies
    }
    endings = [modules.intercept_calls(copy, modules.unintercepted(copy)) for _, copy in copies]
    redirected = with_layers(run, copies, noting)
    is_being_traced()  # If this fails, it must do so before the graph runs.

    def run_noting() -> object:
        try:
            return redirected()
        finally:
            for end in endings:
                end()
            called.update(noted)

    return run_noting


def _redirect(copy_id: int, call_copy: Code, /, *args: object, **kwargs: object) -> object:
    """Call the copy's present target. A backend that traces at run time must not see a hook."""
    target = _targets.get().get(copy_id)
    if target is None or is_being_traced():
        return call_copy(*args, **kwargs)
    return target(*args, **kwargs)
