"""Compare what backends received with a recording."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from ..._records import Received
from .differences import Difference
from .fields import FIELDS
from .file import in_order


class Finding(NamedTuple):
    difference: Difference
    # One of these is None for a graph that is new or missing.
    old: Received | None
    new: Received | None

    @property
    def function(self) -> str:
        graph = self.new or self.old
        return graph.function if graph else ""


def compare(
    recorded: Sequence[Received], received: Sequence[Received], accepted: Collection[str]
) -> list[Finding]:
    """Return the differences, pairing each recorded graph with the nearest received one."""

    def is_same_function(old: Received, new: Received) -> bool:
        return old.function == new.function and _is_same_namesake(old, new, recorded)

    findings, missing, added = _pair(
        in_order(recorded), in_order(received), is_same_function, accepted
    )
    missing = [old for old in missing if not _is_accepted(_unpaired(old, None), accepted)]
    added = [new for new in added if not _is_accepted(_unpaired(None, new), accepted)]
    in_moved_methods, missing, added = _pair(missing, added, _is_moved_method, accepted)
    unpaired = [_unpaired(old, None) for old in missing] + [_unpaired(None, new) for new in added]
    return unpaired + findings + in_moved_methods


def _pair(
    recorded: list[Received],
    received: list[Received],
    may_pair: Callable[[Received, Received], bool],
    accepted: Collection[str],
) -> tuple[list[Finding], list[Received], list[Received]]:
    """Return the differences within pairs, and the recorded and received graphs that are left."""
    by_pair: dict[tuple[Received, Received], list[Finding]] = {}
    for old, new in itertools.product(recorded, received):
        if may_pair(old, new):
            findings = (Finding(difference, old, new) for difference in _differences(old, new))
            by_pair[old, new] = [f for f in findings if not _is_accepted(f, accepted)]

    def distance(pair: tuple[Received, Received]) -> tuple[bool, bool, int]:
        old, new = pair
        return old.identity != new.identity, len(old.inputs) != len(new.inputs), len(by_pair[pair])

    equal = [pair for pair, findings in by_pair.items() if not findings]
    missing = [old for old in recorded if all(old is not other for other, _ in equal)]
    added = [new for new in received if all(new is not other for _, other in equal)]
    result: list[Finding] = []
    for old, new in sorted(by_pair, key=distance):
        if old in missing and new in added:
            result += by_pair[old, new]
            missing.remove(old)
            added.remove(new)
    return result, missing, added


def _is_moved_method(old: Received, new: Received) -> bool:
    """Tell whether torch has moved one of its methods to another class, as `AdamW.step`."""
    methods = {graph.function.rpartition(".")[2] for graph in (old, new)}
    return len(methods) == 1 and all(graph.module.startswith("torch.") for graph in (old, new))


def _differences(old: Received, new: Received) -> Iterator[Difference]:
    for field in FIELDS:
        if field.compare and getattr(old, field.name) is not None:
            yield from field.compare(old, new)


def _is_same_namesake(old: Received, new: Received, recorded: Sequence[Received]) -> bool:
    """Tell whether two graphs of one name are the same function's, by first use."""
    rivals = [
        other
        for other in recorded
        if (other.function, set(other.inputs)) == (old.function, set(old.inputs))
        and other.inputs != old.inputs
    ]
    return old.first_use == new.first_use or all(r.first_use != new.first_use for r in rivals)


def _unpaired(old: Received | None, new: Received | None) -> Finding:
    """Return the finding for a graph that has no counterpart."""
    paths = [item.path for graph in (old, new) if graph for _, item in graph.inputs]
    more = f" and {len(paths) - 4} more" if len(paths) > 4 else ""
    text = (
        f"a graph is {'new' if new else 'missing'}, with the inputs ({', '.join(paths[:4])}{more})"
    )
    return Finding(Difference("graphs", text), old, new)


def _is_accepted(finding: Finding, accepted: Collection[str]) -> bool:
    key, _, operators = finding.difference
    keys = {key, *operators}
    if key in operators or key == "operator_order":
        keys.add("operators")
    keys |= {f"torch.ops.{name}" for name in operators}
    return any(name in accepted or f"{finding.function}: {name}" in accepted for name in keys)
