"""The tables that `explain` and `watch` give and the logger prints."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._records import Basis, Kind


class Row(NamedTuple):
    """One of this torch's inputs, and what the backend gets for it."""

    path: str
    kind: Kind
    torch_position: int
    backend_position: int | None
    becomes: str


class OperatorUse(NamedTuple):
    name: str
    uses: int
    # The file and line of the user's code that first uses it.
    place: str


@dataclass(frozen=True)
class GraphReport:
    function: str
    order: Basis
    rows: tuple[Row, ...]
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


@dataclass(frozen=True, repr=False)
class Report:
    """One entry for each graph, in the order of compilation."""

    graphs: tuple[GraphReport, ...]
    # What belongs to no single graph, such as the imports that were redirected.
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        graphs = "\n\n".join(map(str, self.graphs)) or (
            "No graph reached a wrapped backend. The function has no tensor operation that Dynamo "
            "can trace, or it was compiled with a backend that is not wrapped."
        )
        return "\n".join([graphs, *(f"note: {note}" for note in self.notes)])


# The reports of the `watch` blocks that are running, by id, and the notes that each starts with.
open_reports: dict[int, Report] = {}
standing_notes: list[str] = []


def add_note(text: str) -> None:
    """Add a note to each open report."""
    for report in list(open_reports.values()):
        if text not in report.notes:
            vars(report)["notes"] += (text,)


def add_standing_note(text: str) -> bool:
    """Add a note to each open report and to every later one. Return whether it is new."""
    if is_new := text not in standing_notes:
        standing_notes.append(text)
        add_note(text)
    return is_new


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
