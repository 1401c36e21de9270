"""Say in a sentence how one field of a graph differs from its recording."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .._records import Input, Received, comparable


class Difference(NamedTuple):
    # What `accept=` calls it: a field, or an operator.
    key: str
    text: str
    # The operators that it is about. Accepting one of them accepts it too.
    operators: tuple[str, ...] = ()


# Gets the recorded graph and the received one, which both have the field.
Compare = Callable[[Received, Received], Iterator[Difference]]


def of_inputs(old: Received, new: Received) -> Iterator[Difference]:
    def same(pair: tuple[str, Input]) -> tuple[str, str, str]:
        # A size goes by its symbol where 2.3's name for it is another size's symbol.
        return (
            "" if pair[1].kind == "size" else pair[0].rstrip("_"),
            pair[1].kind,
            comparable(pair[1].path),
        )

    if list(map(same, old.inputs)) != list(map(same, new.inputs)):
        was, now = ([item.path for _, item in graph.inputs] for graph in (old, new))
        if was == now:
            was, now = ([f"{i.path} ({i.kind}) as {n}" for n, i in g.inputs] for g in (old, new))
        yield Difference("inputs", _change("input", was, now))


def of_layers(old: Received, new: Received) -> Iterator[Difference]:
    if old.layers != new.layers:
        was, now = ([f"{name} ({cls})" for name, cls in graph.layers] for graph in (old, new))
        yield Difference("layers", _change("layer", was, now))


def of_attributes(old: Received, new: Received) -> Iterator[Difference]:
    if sorted(old.attributes) != sorted(new.attributes):
        yield Difference("attributes", _change("attribute", old.attributes, new.attributes))


def of_weights(old: Received, new: Received) -> Iterator[Difference]:
    if old.weights != new.weights:
        yield Difference("weights", _change("weight", old.weights or (), new.weights or ()))


def of_operators(old: Received, new: Received) -> Iterator[Difference]:
    was, now = dict(old.operators or ()), dict(new.operators or ())
    for name in sorted(was.keys() | now.keys(), key=lambda name: (name in was, name)):
        if name not in was:
            text = f"new since the recording: {name}, {_uses(now[name])}"
        elif name not in now:
            text = f"gone since the recording: {name}, {_uses(was[name])}"
        elif was[name] != now[name]:
            text = f"{name} had {_uses(was[name])} and has {now[name]}"
        else:
            continue
        yield Difference(name, text, (name,))


def of_operator_order(old: Received, new: Received) -> Iterator[Difference]:
    if old.operators == new.operators and old.operator_order != new.operator_order:
        yield Difference("operator_order", "the same operators come in another order")


def of_size_operators(old: Received, new: Received) -> Iterator[Difference]:
    """Each release computes a size in its own way, which matters only if the way is a new one."""
    for name in sorted(set(new.size_operators or ()) - set(old.size_operators or ())):
        yield Difference(name, f"new since the recording: {name}", (name,))


def of_outputs(old: Received, new: Received) -> Iterator[Difference]:
    was, now = old.outputs or (), new.outputs or ()
    if len(was) != len(now):
        change = _change("output", was, now)
        yield Difference("outputs", f"there were {len(was)} outputs and are {len(now)}; {change}")
    elif was != now and sorted(was) == sorted(now):
        yield Difference("outputs", _change("output", was, now))
    else:
        for position, pair in enumerate(zip(was, now, strict=True)):
            if pair[0] != pair[1]:
                text = f"output {position} came from {pair[0]} and comes from {pair[1]}"
                yield Difference("outputs", text, tuple(one.partition(" ")[0] for one in pair))


def _uses(count: int) -> str:
    return "1 use" if count == 1 else f"{count} uses"


def _change(noun: str, was: Sequence[str], now: Sequence[str]) -> str:
    new, gone = _listed(now, was), _listed(was, now)
    if new or gone:
        parts = (
            f"{word} {noun}s: {names}" for word, names in (("new", new), ("lost", gone)) if names
        )
        return "; ".join(parts)
    moved = [at for at, pair in enumerate(itertools.zip_longest(was, now)) if pair[0] != pair[1]]
    if len(was) != len(now):
        return f"there were {len(was)} {noun}s and are {len(now)}, from number {moved[0]} on"
    if len(moved) == 2:
        first, second = moved
        return f"{noun}s {first} and {second} changed places ({was[first]}, {was[second]})"
    return (
        f"{len(moved)} {noun}s changed places: {moved[0]} was {was[moved[0]]}, is {now[moved[0]]}"
    )


def _listed(names: Sequence[str], others: Sequence[str]) -> str:
    only = sorted(set(names) - set(others), key=names.index)
    return ", ".join(only[:3]) + (f" and {len(only) - 3} more" if len(only) > 3 else "")
