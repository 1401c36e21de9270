"""The order of a graph's outputs on torch 2.3.

2.3 generated code to rebuild the frame's state after the graph had run, and a value became the next
output when that code first needed it. The code built the result, or at a graph break the stack and
the live variables. Then it repeated each change to an object, in the order in which the trace had
met the objects. Mirrors `compile_subgraph` and `codegen_update_mutated`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from ..._base import static
from ..._base.paths import local_path
from ..._base.static import MISSING
from .result import Output
from .state import Walk
from .values import Bound, Cell, Function, Loaded, Object, Tensor, Value


def at_break(walk: Walk, stack: Sequence[Value], variables: Mapping[str, Cell]) -> list[Output]:
    """Return the outputs of a graph that ends at a break, with this stack and these variables."""
    frame = walk.trace.frame
    values = list(stack)
    for name, cell in variables.items():
        is_live = name in frame.code.co_freevars or name in frame.live_names
        if is_live and _is_assigned(name, cell):
            values.append(cell.value)
    # Distinct tensors and nothing else were unpacked onto the stack, which takes them in reverse.
    if all(map(_is_tensor, values)) and not frame.changes_objects:
        nodes = [_node(walk, value) for value in reversed(values)]
        known = list(filter(None, nodes))
        if len(set(known)) == len(known):
            return list(nodes)
    return _rebuilding(walk, values)


def at_return(walk: Walk, result: Value, variables: Mapping[str, Cell]) -> list[Output]:
    """Return the outputs of a graph that ends the frame with this result and these variables."""
    frame = walk.trace.frame
    enclosed = {name: variables[name] for name in frame.code.co_freevars}
    if frame.assigns_to_closure:
        # 2.3 wrote the function's own closure back as it did live variables at a break.
        return at_break(walk, [result], enclosed)
    return _rebuilding(walk, result)


def store_ranks(walk: Walk) -> dict[int | fx.Node, int]:
    """Return when the code met each object, by a given object's id and by each node in it."""
    ranks: dict[int | fx.Node, int] = {}
    for rank, holder in enumerate(walk.heap.tracked.values()):
        for part in _parts(walk, _contents(holder)):
            if isinstance(part, Tensor) and part.node is not None:
                ranks.setdefault(part.node, rank)
    positions = {key: rank for rank, key in enumerate(walk.heap.tracked)}
    for live_id, value in walk.heap.values.items():
        ranks[live_id] = positions[id(value)]
    return ranks


def _is_assigned(name: str, cell: Cell) -> bool:
    """Tell whether the variable has a value other than the one that the frame was given."""
    is_as_given = isinstance(cell.value, Loaded) and cell.value.path == local_path(name)
    return cell.value is not MISSING and not is_as_given


def _rebuilding(walk: Walk, result: Value) -> list[Output]:
    """Return the outputs that rebuild this result and then repeat the frame's side effects."""
    tracked = list(walk.heap.tracked.values())
    parts = list(_parts(walk, [result]))
    stored = {id(holder): list(_parts(walk, _contents(holder))) for holder in tracked}
    # An object that the code has made was rebuilt only if something else referred to it.
    referred_to = set(map(id, parts))
    for key, held in stored.items():
        referred_to.update(id(part) for part in held if id(part) != key)
    added_since: list[object] = []
    for holder in tracked:
        if _is_updated_in_place(walk, holder):
            added_since += stored[id(holder)]
        elif id(holder) in referred_to or id(holder) not in walk.heap.created:
            parts += stored[id(holder)]
    return [
        part.node if isinstance(part, Tensor) else part
        for part in (*parts, *added_since)
        # What the code has merely loaded was fetched again from where it came from.
        if type(part) is int or (isinstance(part, Tensor) and part.load is None)
    ]  # type: ignore[misc]


def _is_tensor(value: Value) -> bool:
    is_lazy_tensor = isinstance(value, Loaded) and static.is_a(value.live, torch.Tensor)
    return is_lazy_tensor or isinstance(value, Tensor)


def _node(walk: Walk, tensor: Any) -> fx.Node | None:
    return tensor.node if isinstance(tensor, Tensor) else walk.trace.inputs.get(id(tensor.live))


def _is_updated_in_place(walk: Walk, holder: object) -> bool:
    """Tell whether it is a module that at most does `self.count += 1`, which 2.3 did not return."""
    is_module = isinstance(holder, Object) and static.is_a(holder.live, nn.Module)
    return is_module and id(holder.live) not in walk.findings.changed  # type: ignore[attr-defined]


def _parts(walk: Walk, values: Iterable[object]) -> Iterator[object]:
    """Yield each value and its contents, depth first. Tracked objects are not entered."""
    pending = list(values)[::-1]
    seen = set()
    while pending:
        yield (value := pending.pop())
        # A cell that is not tracked is one of the frame's own variables.
        is_apart = id(value) in walk.heap.tracked or isinstance(value, Cell)
        if not is_apart and id(value) not in seen:
            seen.add(id(value))
            pending += _contents(value)[::-1]


def _contents(value: object) -> list[object]:
    """Return the values that a container, an object or a function holds."""
    if isinstance(value, Object):
        return [*value.fields.values(), *_contents(value.content)]
    if isinstance(value, Cell):
        return [value.value]
    if isinstance(value, Function):
        return [*value.defaults, *value.closure, *value.keyword_defaults.values()]
    if isinstance(value, Bound):
        return [value.function, *value.args, *value.kwargs.values()]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, (list, tuple, deque)) else []
