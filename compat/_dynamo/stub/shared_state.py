"""The process-wide state that compat's cache touches, and why each use is safe under threads.

- Dynamo's compile lock is held while a specialisation is added or compiled.
- Dynamo's count of calls is only read. A stub's call leaves it as it is.
- Dynamo's table of streams and events is put back after a stub has run. That happens under the
  lock, and only if the running call has any. The table that numbers new ones is padded while a
  stub's backend runs, also under the lock.
- Dynamo's list of floats to specialise is written around a backend's call, under the lock.
- torch's next id for a hook is only read. Another thread's hook just causes a second look.
- torch's count of traced operators is only read. Another thread's trace can at most cause a
  compilation for each size.
- `gc.callbacks` gets one callback, which runs while the collector holds the interpreter lock.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..release import since

# Dynamo's tables of streams are dictionaries by index up to torch 2.14, and then lists.
_Table = dict[int, object] | list[object]


def compile_lock() -> contextlib.AbstractContextManager[object]:
    """Return the lock under which Dynamo compiles, in one thread at a time."""
    return torch._dynamo.convert_frame.compile_lock


def leave_call_uncounted(context: Any) -> None:
    """Keep a call in this context of Dynamo's from counting as a new compiled call.

    Dynamo takes a module for the work of the running call if no call has been counted since.
    """
    hooks: list[Callable[..., object]] = context.enter_exit_hooks
    hooks[:] = [hook for hook in hooks if hook.__name__ != "call_on_enter"]


def count_traced_operators() -> int:
    """Return how many operators `make_fx` has traced in this process."""
    counts = torch.utils._stats.simple_call_counter
    return counts.get("ProxyTorchDispatchMode.__torch_dispatch__", 0)


def count_streams(output: Any) -> int:
    """Return how many streams and events the trace under way has given an index."""
    if since(16):
        return len(output.user_objects.weakrefs)
    return len(_stream_constructors())


def _stream_constructors() -> _Table:
    """Return the table by whose length torch 2.10 to 2.15 choose the next stream's index."""
    if since(10) and not since(16):
        module: Any = torch._dynamo.graph_bytecode_inputs
        table: _Table = module.index_to_bytecode_constructor
        return table
    return {}


class SavedStreams:
    """The streams and events of the running call, which from torch 2.10 a nested call forgets."""

    def __init__(self) -> None:
        self._table: Any = []
        self._kept: list[object] = []
        if since(10):
            module = torch._dynamo.graph_bytecode_inputs
            self._table = module.index_to_external_object_weakref
            self._kept = module.keep_alive
        self._saved = copy.copy(self._table), list(self._kept)

    def restore(self) -> None:
        """Put the saved streams and events back into Dynamo's table."""
        streams, kept = self._saved
        if streams:
            _refill(self._table, streams)
            self._kept[:] = kept

    @contextlib.contextmanager
    def lent_to(self, output: Any, traced_count: int) -> Iterator[None]:
        """Give a stub's compilation the streams and events that the original trace had.

        Its backend may run the graph. It may also add events, as AOTAutograd does between the
        streams of a backward pass. Those must get the indices that they got the first time,
        because only the traced function's code creates them for each call.
        """
        self.restore()
        if since(16):
            output.user_objects.weakrefs[:] = self._saved[0][:traced_count]
        constructors = _stream_constructors()
        own_constructors = copy.copy(constructors)
        _refill(constructors, dict.fromkeys(range(traced_count)))
        try:
            yield
        finally:
            _refill(constructors, own_constructors)


def _refill(table: _Table, contents: Any) -> None:
    table.clear()
    if isinstance(table, dict):
        table.update(contents)
    else:
        table.extend(contents)
