"""Put the inputs that stay into the order that was asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._analysis.result import AnalysedInput, Analysis
from .._analysis.sizes import place_sizes
from .._base.paths import Key, NumberKey
from .._dynamo.release import RELEASE
from .._options import Options
from .._records import Basis, Received, comparable
from . import pins
from .problems import Problem

_FALLBACK = (
    "torch 2.3's input order is not certain, because {}. Inputs from there on follow their first "
    "use in the graph. Record the order on torch 2.3.1 and pass pins=, or pass order='signature'"
)
Inputs = list[AnalysedInput]


class Arrangement(NamedTuple):
    inputs: Inputs
    basis: Basis
    problems: tuple[Problem, ...] = ()
    pin: Received | None = None


def is_extra(one: AnalysedInput, options: Options) -> bool:
    """2.3 did not pass it, or it has no source. It stays where this torch put it."""
    if one.role == "tensor" and options.weights == "inputs":
        return one.owned
    return one.role == "float" or one.source is None


def arrange(analysis: Analysis, options: Options, inputs: Inputs) -> Arrangement:
    movable = [one for one in inputs if not is_extra(one, options)]
    derived = inputs
    if not RELEASE.is_reference:
        derived = _in_order(analysis, inputs, movable, analysis.sequence)
    chosen = Arrangement(inputs, "native")
    if options.order == "signature":
        ranked = sorted((o for o in inputs if o.role != "size"), key=lambda o: _rank(analysis, o))
        keys = [one.key for one in ranked]
        chosen = Arrangement(_in_order(analysis, inputs, inputs, keys), "signature")
    elif options.order == "2.3":
        chosen = Arrangement(derived, "derived")

    problems = []
    try:
        if pin := pins.find(options.pins, analysis.function, [one.record for one in derived]):
            return Arrangement(_as_pinned(analysis, chosen.inputs, pin), "pinned", (), pin)
    except pins.NoUsablePin as reason:
        text = f"{reason}. It follows order={options.order!r}. Record the pins again"
        problems.append(Problem(text))
    if options.order == "2.3":
        if doubt := _doubt(analysis, movable):
            problems.append(doubt)
            chosen = chosen._replace(basis="fallback")
        problems += _missing_inputs(analysis)
    return chosen._replace(problems=tuple(problems))


def _in_order(analysis: Analysis, inputs: Inputs, movable: Inputs, keys: Sequence[Key]) -> Inputs:
    moved, chosen = iter(place_sizes(keys, movable, analysis.dimensions)[0]), set(movable)
    return [next(moved) if one in chosen else one for one in inputs]


def _rank(analysis: Analysis, one: AnalysedInput) -> tuple[object, ...]:
    if one.path is None:
        return (2,)
    path = analysis.declaration.earliest(one.path, one.value) if one.role == "tensor" else one.path
    return int(one.record.kind == "weight"), analysis.declaration.rank(path)


def _as_pinned(analysis: Analysis, inputs: Inputs, pin: Received) -> Inputs:
    by_path = {comparable(one.record.path): one for one in inputs}
    by_path |= {one.record.path: one for one in inputs}
    found = (by_path.get(i.path) or by_path.get(comparable(i.path)) for _, i in pin.inputs)
    recorded = list(dict.fromkeys(filter(None, found)))
    if len(recorded) == len(inputs):
        return recorded
    # Another specialisation than the recorded one: its sizes go before their tensors.
    known = set(recorded)
    movable = [one for one in inputs if one.role == "size" or one in known]
    return _in_order(analysis, inputs, movable, [one.key for one in recorded])


def _doubt(analysis: Analysis, movable: Inputs) -> Problem | None:
    walk = analysis.walk
    inputs = [one for one in movable if one.role != "size" and one.location.path]
    if RELEASE.is_reference or len(inputs) < 2:
        return None
    if walk is None:
        return Problem(_FALLBACK.format("Dynamo's frame is not available"))
    if walk.doubt:
        certain = set(list(walk.touches)[: walk.doubt.certain])
        unsure = [one for one in inputs if one.key not in certain]
        problem = Problem(_FALLBACK.format(walk.doubt.reason), walk.doubt.code, walk.doubt.line)
        needed = 2
    else:
        unsure = [one for one in inputs if one.key not in walk.touches]
        path = unsure[0].record.path if unsure else ""
        problem, needed = Problem(_FALLBACK.format(f"no code was seen to touch {path}")), 1
    if len(unsure) < needed:
        return None
    # 1.0.0 made attributes of all a module's tensors, and so had no doubt about their places.
    if sum(not one.location.owned for one in unsure) < needed:
        return problem._replace(is_strict=False)
    return problem._replace(is_strict=sum(not one.location.owned for one in inputs) > 1)


def _missing_inputs(analysis: Analysis) -> Iterator[Problem]:
    """2.3 passed a dynamic tensor whose size was read, and an integer that was only tested."""
    if analysis.walk is None or not analysis.is_whole:
        return
    for key in analysis.walk.measured - {one.key for one in analysis.inputs} - analysis.static:
        if any(type(d.expression) is not int for d in analysis.dimensions.get(key, ())):
            passed = "does not pass it" if isinstance(key, NumberKey) else "passes only its size"
            yield Problem(
                f"{analysis.paths.get(key)} was an input on torch 2.3, and this torch {passed}. "
                "Compile with dynamic=False, or pass order='native'"
            )
