"""Tell recordings, reports and the logger what a wrapped backend is about to receive."""

from __future__ import annotations

import collections
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import fx

from .._base.code import Code
from .._base.function import TracedFunction
from .._base.problem import Problem, as_problem, summary_of
from .._dynamo.graphs import attribute_of, without_lazy_forward
from .._dynamo.inputs import placeholders
from .._dynamo.layer_copies import tensors_of
from .._dynamo.reset import hearing_of_limits, reset_dynamo
from .._records import Received
from .._rewrite.editor import TRANSLATED, ModelState
from .._rewrite.layout import Layout
from ..errors import CompatError
from . import describing
from . import report as reports
from .counts import Tally, count_call_without_backend
from .report import GraphReport, InputRow, Report

logger = logging.getLogger("compat")
_GIVEN_UP = (
    "Dynamo has reached its recompile limit, and runs further cases of this function without the "
    "backend. See TORCH_LOGS=recompiles"
)


class Seen(NamedTuple):
    """One graph that a wrapped backend has received."""

    # None if the backend got no graph, or compat could not describe it. The report says why.
    graph: Received | None
    report: GraphReport
    # By operator, where the user's code first uses it.
    places: Mapping[str, str]
    # The backend has raised for the graph that was announced last.
    is_refusal: bool = False
    function: TracedFunction | None = None


# Shared by all threads, as a test may compile in any.
_watchers: dict[object, Callable[[Seen], None]] = {}


@contextlib.contextmanager
def watching(watcher: Callable[[Seen], None]) -> Iterator[None]:
    """Pass on every graph of the block. Dynamo is reset first, or cached ones would be missed."""
    try:
        reset_dynamo()
    except Exception as error:
        outcome = "Graphs that are already compiled would be missed"
        raise CompatError(f"{as_problem(error, 'reset Dynamo', outcome).text}.") from error
    functions: dict[str, str] = {}

    def watch(seen: Seen) -> None:
        if seen.function:
            functions[f"({seen.function.file}:{seen.function.line})"] = seen.function.name
        watcher(seen)

    def tell_of_limit(description: str) -> None:
        # Dynamo may also give up a function that has another backend.
        files = {place.rpartition(":")[0] for place in functions}
        if any(file in description for file in files):
            place = description[description.find("(") :]
            notes = (_GIVEN_UP,)
            name = functions.get(place, description)
            watcher(Seen(None, GraphReport(name, "fallback", (), (), notes=notes), {}))

    _watchers[token := object()] = watch
    try:
        with hearing_of_limits(tell_of_limit):
            yield
    finally:
        del _watchers[token]


def is_watched() -> bool:
    return bool(_watchers) or logger.isEnabledFor(logging.DEBUG)


def tell(seen: Seen) -> None:
    """Pass a graph on to every watcher, and to the logger."""
    logger.debug("%s", seen.report)
    for watcher in list(_watchers.values()):
        watcher(seen)


def note(text: str) -> None:
    """Tell reports and the logger something that belongs to no graph of Dynamo's."""
    logger.debug("%s", text)
    reports.add_note(text)


@contextlib.contextmanager
def reporting() -> Iterator[Report]:
    """Yield a report that gets every graph and note of the block."""

    def add(seen: Seen) -> None:
        earlier = [graph for graph in report.graphs[-1:] if graph.tally is seen.report.tally]
        if seen.is_refusal and earlier:
            earlier[0].notes += seen.report.notes
        else:
            report.add_graph(seen.report)

    report = Report((), tuple(reports.standing_notes))
    with watching(add):
        reports.open_reports[id(report)] = report
        try:
            yield report
        finally:
            del reports.open_reports[id(report)]
            for graph in report.graphs:
                if graph.tally and not reports.open_reports:
                    graph.tally.is_open = False


def new_tally() -> Tally | None:
    """Return the counts for a new graph, or None if no report is open to show them."""
    return Tally() if reports.open_reports else None


def counting(code: Code, tally: Tally | None) -> Code:
    """Return code that counts its calls, if a report is open."""
    if tally is None:
        return code
    run = without_lazy_forward(code)

    def counted(*args: object) -> object:
        tally.add_call()
        return run(*args)

    return counted


def without_backend(forward: Code, tally: Tally | None, problem: Problem) -> Code:
    """Return a graph's own code, whose calls are counted under this problem."""

    def counted(*args: object) -> object:
        count_call_without_backend(tally, problem.cause)
        return forward(*args)

    return counting(counted, tally)


def announce_refusal(function: TracedFunction, error: Exception, tally: Tally | None) -> None:
    """Tell every watcher that the backend has raised for a graph."""
    notes = (f"the backend raised {summary_of(error)}",)
    report = GraphReport(function.name, "fallback", (), (), notes=notes, tally=tally)
    tell(Seen(None, report, {}, is_refusal=True))


def announce_unseen(
    function: TracedFunction, problems: Sequence[Problem], tally: Tally | None = None
) -> None:
    """Tell every watcher of a graph that the backend does not get, or that cannot be described."""
    if is_watched() and problems:
        notes = tuple(f"{problem.text} [{problem.name}]" for problem in problems)
        tell(
            Seen(None, GraphReport(function.name, "fallback", (), (), notes=notes, tally=tally), {})
        )


def add_note(report: GraphReport, note: str) -> None:
    """Add to a report what has only shown since the backend ran."""
    report.notes += (note,)
    logger.debug("%s: %s", report.function, note)


def announce(
    function: TracedFunction,
    gm: fx.GraphModule,
    layout: Layout,
    state: ModelState,
    tally: Tally | None,
) -> GraphReport | None:
    """Tell every watcher of a graph that a backend is about to get, and return its report."""
    if not is_watched():
        return None
    graph = describing.describe(function, gm, layout)
    places = describing.places(gm, layout)
    translated = collections.Counter(gm.meta.get(TRANSLATED, ()))
    report = GraphReport(
        graph.function,
        layout.basis,
        _rows(gm, layout, state),
        graph.layers,
        graph.weights or (),
        tuple(translated.items()),
        describing.new_operators(gm, layout),
        operators=describing.report_operators(gm),
        notes=tuple(describing.notes(gm)),
        tally=tally,
    )
    tell(Seen(graph, report, places, function=function))
    return report


def _rows(gm: fx.GraphModule, layout: Layout, state: ModelState) -> tuple[InputRow, ...]:
    backend_positions = {name: position for position, name in enumerate(layout.order)}
    targets = [node.target for node in placeholders(gm.graph)]
    members = _members(gm)
    rows = []
    for position, (name, item) in enumerate(layout.inputs.items()):
        if name in backend_positions:
            becomes = f"input {targets[backend_positions[name]]}"
        elif name in state.weights:
            becomes = members.get(id(state.weights[name]), "unused")
        elif name in state.numbers:
            becomes = f"constant {state.numbers[name]!r}"
        else:
            becomes = layout.removed_inputs[name]
        given = position if position < len(layout.inputs) - len(layout.restored) else None
        rows.append(InputRow(item.path, item.kind, given, backend_positions.get(name), becomes))
    return tuple(rows)


def _members(gm: fx.GraphModule) -> dict[int, str]:
    """Return where the graph holds each tensor, by the tensor's id."""
    places = {}
    for node in gm.graph.nodes:
        member = attribute_of(gm, node.target) if node.op in ("get_attr", "call_module") else None
        if isinstance(member, torch.Tensor):
            places[id(member)] = f"attribute {node.target}"
        elif isinstance(member, torch.nn.Module):
            for _, tensor in tensors_of(member):
                places.setdefault(id(tensor), f"attribute of layer {node.target}")
    return places
