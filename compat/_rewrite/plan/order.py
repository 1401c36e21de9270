"""Put the inputs that stay into the order that was asked for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..._base.paths import Key
from ..._base.problem import Problem, Reason
from ..._dynamo.release import RELEASE
from ..._options import Options
from ..._order.declaration import Declaration
from ..._order.result import AnalysedInput, Analysis
from ..._order.sizes import place_sizes
from ..._order.walk.result import WalkResult
from ..._records import Basis, Received, comparable_path, spelled_as_in
from . import pins

RECORD_A_PIN = "record the order on torch 2.3.1 and pass pins="
Inputs = list[AnalysedInput]


class Arrangement(NamedTuple):
    inputs: Inputs
    basis: Basis
    problems: tuple[Problem, ...] = ()
    pins: tuple[Received, ...] = ()


def keeps_its_place(graph_input: AnalysedInput, options: Options) -> bool:
    """Tell whether an input stays where this torch put it, since 2.3 had no place for it."""
    if graph_input.role == "tensor" and options.weights == "inputs":
        return graph_input.is_owned
    return graph_input.role == "float" or graph_input.source is None


def arrange(analysis: Analysis, options: Options, inputs: Inputs) -> Arrangement:
    """Return the inputs in the order of their pin, or else in the one that `options` names."""
    movable = [graph_input for graph_input in inputs if not keeps_its_place(graph_input, options)]
    derived = inputs
    if not RELEASE.is_reference:
        derived = _reorder(analysis, inputs, movable, analysis.reference_order)
    arrangement = Arrangement(inputs, "native")
    if options.order == "signature":
        named = [graph_input for graph_input in inputs if graph_input.role != "size"]
        named.sort(key=lambda graph_input: _signature_rank(analysis.declaration, graph_input))
        keys = [graph_input.key for graph_input in named]
        arrangement = Arrangement(_reorder(analysis, inputs, inputs, keys), "signature")
    elif options.order == "2.3":
        arrangement = Arrangement(derived, "derived")

    problems = []
    try:
        if found := pins.find(options.pins, analysis.function, [given.record for given in derived]):
            pinned = _as_pinned(analysis, arrangement.inputs, found[0])
            return Arrangement(pinned, "pinned", (), found)
    except pins.NoUsablePin as reason:
        text = f"{reason}, so it follows order={options.order!r}"
        problems.append(Problem(Reason.UNUSABLE_PIN, text, "record the pins again"))
    if options.order == "2.3" and not RELEASE.is_reference:
        walk = analysis.walked.walk if analysis.walked else None
        if doubt := _doubt(walk, movable):
            problems.append(doubt)
            arrangement = arrangement._replace(basis="fallback")
    for key in analysis.missing:
        text = f"{analysis.paths.get(key)} was an input on torch 2.3, and is none on this torch"
        problems.append(Problem(Reason.MISSING_INPUT, text, "pass its size in its place"))
    return arrangement._replace(problems=tuple(problems))


def _reorder(analysis: Analysis, inputs: Inputs, movable: Inputs, keys: Sequence[Key]) -> Inputs:
    """Return the inputs with the movable ones in the order of `keys`, and sizes among them."""
    moved = iter(place_sizes(keys, movable, analysis.dimensions).inputs)
    is_movable = set(movable)
    return [next(moved) if graph_input in is_movable else graph_input for graph_input in inputs]


def _signature_rank(declaration: Declaration, graph_input: AnalysedInput) -> tuple[object, ...]:
    """Return a key that sorts arguments as declared, then weights, then inputs without a path."""
    path = graph_input.path
    if path is None:
        return (2,)
    if graph_input.role == "tensor":
        path = declaration.first_parameter(path, graph_input.value)
    return int(graph_input.record.kind == "weight"), declaration.rank(path)


def _as_pinned(analysis: Analysis, inputs: Inputs, pin: Received) -> Inputs:
    by_path = {comparable_path(spelled_as_in(pin.paths, i.record.path)): i for i in inputs}
    by_path |= {given.record.path: given for given in inputs}
    matches = (by_path.get(i.path) or by_path.get(comparable_path(i.path)) for _, i in pin.inputs)
    recorded = dict.fromkeys(filter(None, matches))
    if len(recorded) == len(inputs):
        return list(recorded)
    # Another specialisation than the recorded one: its sizes go before their tensors.
    movable = [given for given in inputs if given.role == "size" or given in recorded]
    return _reorder(analysis, inputs, movable, [given.key for given in recorded])


def _doubt(walk: WalkResult | None, movable: Inputs) -> Problem | None:
    """Return why the derived order may not be 2.3's, or None if it is certain."""
    inputs = [given for given in movable if given.role != "size"]
    if len(inputs) < 2:
        return None
    if walk is None:
        return _uncertain("Dynamo's frame is not available")
    if walk.doubt:
        certain = set(list(walk.realised)[: walk.doubt.certain_count])
        uncertain = [given for given in inputs if given.key not in certain]
        problem = _uncertain(walk.doubt.reason)._replace(code=walk.doubt.code, line=walk.doubt.line)
        enough = 2  # A single input that is left can only come last.
    else:
        uncertain = [given for given in inputs if given.key not in walk.realised]
        path = uncertain[0].record.path if uncertain else ""
        problem = _uncertain(f"no code was seen to use {path}")
        enough = 1
    return problem if len(uncertain) >= enough else None


def _uncertain(reason: str) -> Problem:
    text = f"torch 2.3's input order is not certain, because {reason}"
    return Problem(Reason.UNCERTAIN_ORDER, text, RECORD_A_PIN)
