"""The tables that `explain` and `watch` give and the logger prints."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .._records import Basis, Kind
from .counts import Tally, causes_text, counted


class InputRow(NamedTuple):
    """One of this torch's inputs, and what the backend gets for it."""

    path: str
    kind: Kind
    # None for an input that only torch 2.3 passed.
    torch_position: int | None
    backend_position: int | None
    becomes: str


class OperatorUse(NamedTuple):
    name: str
    uses: int
    # The file and line of the user's code that first uses it.
    place: str


class Counts:
    """How much of the work of some graphs has run on the backend."""

    def _tallies(self) -> list[Tally]:
        raise NotImplementedError

    @property
    def compilations(self) -> int:
        return sum(tally.compilations for tally in self._tallies())

    @property
    def calls_on_backend(self) -> int:
        return sum(t.calls - t.calls_without_backend.total() for t in self._tallies())

    @property
    def calls_without_backend(self) -> dict[str, int]:
        """Return the number of such calls for each cause."""
        counts = (tally.calls_without_backend for tally in self._tallies())
        return dict(sum(counts, collections.Counter[str]()))

    def _counts_text(self) -> str:
        without = self.calls_without_backend
        return (
            f"{counted(self.compilations, 'compilation')}, "
            f"{counted(self.calls_on_backend, 'call')} on the backend, "
            f"{sum(without.values())} without it{causes_text(without)}"
        )


@dataclass
class GraphReport(Counts):
    function: str
    order: Basis
    rows: tuple[InputRow, ...]
    # The target and the class of each `call_module` node.
    layers: tuple[tuple[str, str], ...]
    # The parameters and then the buffers, which is the order of AOTAutograd's first arguments.
    weights: tuple[str, ...] = ()
    # What has been spelled as on 2.3 again, and how often.
    translated: tuple[tuple[str, int], ...] = ()
    # The operators that 2.3 could not have given, each with the place of its first use.
    new_operators: tuple[tuple[str, str], ...] = ()
    # "dynamo", or for an ATen graph of `compat.aot` "forward", "backward" or "inference".
    stage: str = "dynamo"
    operators: tuple[OperatorUse, ...] = ()
    notes: tuple[str, ...] = ()
    # The entries for one graph of Dynamo's share it. None for an ATen graph.
    tally: Tally | None = field(default=None, compare=False, repr=False)

    def _tallies(self) -> list[Tally]:
        return [self.tally] if self.tally else []

    def __str__(self) -> str:
        cells = [["-" if cell is None else str(cell) for cell in row] for row in self.rows]
        lines = [f"{self.function}: order {self.order}"]
        lines += _aligned([["input", "kind", "torch", "backend", "becomes"], *cells])
        is_aten = self.stage != "dynamo"
        lists = {
            "weights": self.weights,
            "translated": [f"{translation} ({count})" for translation, count in self.translated],
            "not on 2.3": [
                f"{name} ({place})" if place else name for name, place in self.new_operators
            ],
            "layers": [f"{name} ({cls})" for name, cls in self.layers],
            "operators": [f"{use.name} ({use.uses})" for use in self.operators if is_aten],
        }
        lines += [f"  {title}: {', '.join(items)}" for title, items in lists.items() if items]
        return "\n".join([*lines, *(f"  note: {note}" for note in self.notes)])


@dataclass(repr=False)
class Report(Counts):
    """One entry for each graph, in the order of compilation."""

    graphs: tuple[GraphReport, ...]
    # What belongs to no single graph, such as the imports that were redirected.
    notes: tuple[str, ...] = ()

    def _tallies(self) -> list[Tally]:
        return list(dict.fromkeys(graph.tally for graph in self.graphs if graph.tally))

    def add_graph(self, graph: GraphReport) -> None:
        """Add the entry of a further graph."""
        self.graphs += (graph,)

    def add_note(self, text: str) -> None:
        """Add a note, unless the report has it."""
        if text not in self.notes:
            self.notes += (text,)

    def __repr__(self) -> str:
        tables = [
            f"{graph}\n  counts: {graph._counts_text()}" if graph.tally else str(graph)
            for graph in self.graphs
        ]
        graphs = "\n\n".join(tables) or (
            "No graph reached a wrapped backend. The function has no tensor operation that Dynamo "
            "can trace, or it was compiled with a backend that is not wrapped."
        )
        totals = [f"\ntotal: {self._counts_text()}"] if self.graphs else []
        return "\n".join([graphs, *totals, *(f"note: {note}" for note in self.notes)])


# The reports of the `watch` blocks that are running, by id, and the notes that each starts with.
open_reports: dict[int, Report] = {}
standing_notes: list[str] = []


def add_note(text: str) -> None:
    """Add a note to each open report."""
    for report in list(open_reports.values()):
        report.add_note(text)


def add_standing_note(text: str) -> bool:
    """Add a note to each open report and to every later one. Return whether it is new."""
    if is_new := text not in standing_notes:
        standing_notes.append(text)
        add_note(text)
    return is_new


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
