"""Compare what backends received with a recording."""

from __future__ import annotations

import functools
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
    # A graph that has come again as it was recorded needs no search for its nearest.
    unchanged = set(recorded) & set(received)
    # For each function and set of inputs: by their first use, the orders that were recorded.
    namesakes: dict[object, dict[object, set[object]]] = {}
    for graph in recorded:
        orders = namesakes.setdefault((graph.function, frozenset(graph.inputs)), {})
        orders.setdefault(graph.first_use, set()).add(graph.inputs)

    def is_same_function(old: Received, new: Received) -> bool:
        """Tell whether two graphs are the same function's, by name and then by first use."""
        if old.function != new.function:
            return False
        orders = namesakes[old.function, frozenset(old.inputs)].get(new.first_use, set())
        return old.first_use == new.first_use or orders <= {old.inputs}

    findings, missing, added = _pair(
        in_order(recorded), in_order(received), is_same_function, accepted, unchanged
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
    unchanged: Collection[Received] = (),
) -> tuple[list[Finding], list[Received], list[Received]]:
    """Return the differences within pairs, and the recorded and received graphs that are left."""

    @functools.cache
    def findings_of(old: Received, new: Received) -> list[Finding] | None:
        if not may_pair(old, new):
            return None
        findings = (Finding(difference, old, new) for difference in _differences(old, new))
        return [finding for finding in findings if not _is_accepted(finding, accepted)]

    def distance(pair: tuple[Received, Received]) -> tuple[bool, bool, int]:
        old, new = pair
        count = len(findings_of(old, new) or ())
        return old.identity != new.identity, len(old.inputs) != len(new.inputs), count

    def lacks_an_equal(graph: Received, others: _ByLikeness, is_recorded: bool) -> bool:
        if graph in unchanged:
            return False
        pairs = ((graph, other) if is_recorded else (other, graph) for other in others.near(graph))
        return all(findings_of(*pair) != [] for pair in pairs)

    all_recorded = _ByLikeness(recorded)
    all_received = _ByLikeness(received)
    missing = [old for old in recorded if lacks_an_equal(old, all_received, is_recorded=True)]
    added = [new for new in received if lacks_an_equal(new, all_recorded, is_recorded=False)]
    pairs = (pair for pair in itertools.product(missing, added) if findings_of(*pair))
    result: list[Finding] = []
    paired_old: set[Received] = set()
    paired_new: set[Received] = set()
    for old, new in sorted(pairs, key=distance):
        if old not in paired_old and new not in paired_new:
            result += findings_of(old, new) or ()
            paired_old.add(old)
            paired_new.add(new)
    missing = [old for old in missing if old not in paired_old]
    return result, missing, [new for new in added if new not in paired_new]


class _ByLikeness:
    """Lists graphs so that those which are most likely to equal a given one come first."""

    def __init__(self, graphs: list[Received]) -> None:
        self._graphs = graphs
        self._by_outline: dict[object, list[Received]] = {}
        for graph in graphs:
            self._by_outline.setdefault(_outline(graph), []).append(graph)

    def near(self, graph: Received) -> Iterator[Received]:
        return itertools.chain(self._by_outline.get(_outline(graph), ()), self._graphs)


def _outline(graph: Received) -> object:
    return graph.identity, graph.layers, graph.operators


def _is_moved_method(old: Received, new: Received) -> bool:
    """Tell whether torch has moved one of its methods to another class, as `AdamW.step`."""
    methods = {graph.function.rpartition(".")[2] for graph in (old, new)}
    return len(methods) == 1 and all(graph.module.startswith("torch.") for graph in (old, new))


def _differences(old: Received, new: Received) -> Iterator[Difference]:
    for field in FIELDS:
        if field.compare and getattr(old, field.name) is not None:
            yield from field.compare(old, new)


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
