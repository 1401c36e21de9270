"""Say in a sentence how one field of a graph differs from its recording."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ..._records import Input, Received, comparable_path, spelled_as_in


class Difference(NamedTuple):
    # What `accept=` calls it: a field, or an operator.
    key: str
    text: str
    # The operators that it is about. Accepting one of them accepts it too.
    operators: tuple[str, ...] = ()


# Gets the recorded graph and the received one, which both have the field.
Compare = Callable[[Received, Received], Iterator[Difference]]


def of_inputs(old: Received, new: Received) -> Iterator[Difference]:
    def is_same(recorded: tuple[str, Input], received: tuple[str, Input]) -> bool:
        (old_name, was) = recorded
        (new_name, now) = received
        path = spelled_as_in(old.paths, now.path)
        # A size goes by its symbol where 2.3's name for it is another size's symbol. A stored
        # recording may have this torch's own name for a key that is no literal.
        has_any_name = was.kind == "size" or path != now.path or "_keys_" in new_name
        is_named_alike = has_any_name or old_name.rstrip("_") == new_name.rstrip("_")
        is_same_path = comparable_path(was.path) == comparable_path(path)
        return was.kind == now.kind and is_same_path and is_named_alike

    if len(old.inputs) != len(new.inputs) or not all(map(is_same, old.inputs, new.inputs)):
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
    was = dict(old.operators or ())
    now = dict(new.operators or ())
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
    """Yield only the new operators on sizes, as each release computes sizes its own way."""
    for name in sorted(set(new.size_operators or ()) - set(old.size_operators or ())):
        yield Difference(name, f"new since the recording: {name}", (name,))


def of_outputs(old: Received, new: Received) -> Iterator[Difference]:
    was = old.outputs or ()
    now = new.outputs or ()
    if len(was) != len(now):
        change = _change("output", *_with_numbers_placed(was, now))
        yield Difference("outputs", f"there were {len(was)} outputs and are {len(now)}; {change}")
    elif was != now and sorted(was) == sorted(now):
        yield Difference("outputs", _change("output", was, now))
    else:
        for position, (before, after) in enumerate(zip(was, now, strict=True)):
            if before != after:
                text = f"output {position} came from {before} and comes from {after}"
                yield Difference("outputs", text, (before.split(" ")[0], after.split(" ")[0]))


def _with_numbers_placed(was: Sequence[str], now: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return both lists of outputs, with its position on each number that only one of them has."""
    sides = list(was), list(now)
    matcher = difflib.SequenceMatcher(a=was, b=now, autojunk=False)
    for change, *bounds in matcher.get_opcodes():
        if change == "equal":
            continue
        for side, start, stop in zip(sides, bounds[::2], bounds[1::2], strict=True):
            for position in range(start, stop):
                if side[position] == "a number":
                    after = f", after {side[position - 1]}" if position else ""
                    side[position] = f"a number (output {position}{after.partition(' (')[0]})"
    return sides


def _uses(count: int) -> str:
    return "1 use" if count == 1 else f"{count} uses"


def _change(noun: str, was: Sequence[str], now: Sequence[str]) -> str:
    """Return how one list of names differs from another."""
    new = _listed(now, was)
    gone = _listed(was, now)
    if new or gone:
        parts = (
            f"{word} {noun}s: {names}" for word, names in (("new", new), ("lost", gone)) if names
        )
        return "; ".join(parts)
    moved = [index for index, (a, b) in enumerate(itertools.zip_longest(was, now)) if a != b]
    if len(was) != len(now):
        return f"there were {len(was)} {noun}s and are {len(now)}, from number {moved[0]} on"
    if len(moved) == 2:
        first, second = moved
        return f"{noun}s {first} and {second} changed places ({was[first]}, {was[second]})"
    return (
        f"{len(moved)} {noun}s changed places: {moved[0]} was {was[moved[0]]}, is {now[moved[0]]}"
    )


def _listed(names: Sequence[str], others: Sequence[str]) -> str:
    """Return the first few of the names that are not among the others."""
    absent = set(names) - set(others)
    only = [name for name in dict.fromkeys(names) if name in absent]
    return ", ".join(only[:3]) + (f" and {len(only) - 3} more" if len(only) > 3 else "")
