"""Turn what is known about a graph, and the options, into a layout."""

from __future__ import annotations

from collections.abc import Hashable
from types import CodeType
from typing import NamedTuple

from torch import fx

from .._dynamo.describe import Slot
from .._dynamo.graphs import is_ddp_part
from .._dynamo.release import RELEASE
from .._graph import names
from .._graph.layout import Layout
from .._options import Options
from .._order import pins
from .._order.sizes import place_sizes
from .._records import Received
from .binding import Binder
from .survey import Survey

FALLBACK = (
    "torch 2.3's input order is not certain, because {}. Inputs from there on follow their first "
    "use in the graph. Record the order on torch 2.3.1 and pass pins=, or pass order='signature'"
)


class Problem(NamedTuple):
    """A departure from what was asked for, and the place in the user's code, if known."""

    text: str
    code: CodeType | None = None
    line: int = 0


class Planner:
    def __init__(self, gm: fx.GraphModule, survey: Survey, options: Options) -> None:
        self.gm, self.survey, self.options = gm, survey, options
        self.problems: list[Problem] = []

    def plan(self) -> Layout:
        survey, options = self.survey, self.options
        layout = Layout(
            {slot.node.name: item for slot, item in survey.inputs.items()}, [], "native"
        )
        binder = Binder(survey, options, layout, lambda text: self.problems.append(Problem(text)))
        held = set() if RELEASE.is_reference else binder.bind()
        slots = [slot for slot in survey.slots if slot not in held]
        # The splitter orders a part's inputs itself, and did so on 2.3.
        if not is_ddp_part(self.gm):
            slots, layout.basis = self._arrange(slots)
            if not RELEASE.is_reference and layout.basis != "native":
                layout.renamed = self._names(slots)
            if layout.basis in ("derived", "fallback"):
                self._check_complete()
        layout.order = [slot.node.name for slot in slots]
        binder.install_guards()
        return layout

    def _arrange(self, slots: list[Slot]) -> tuple[list[Slot], str]:
        survey, order = self.survey, self.options.order
        # What 2.3 did not pass, and what has no source, stays where this torch put it.
        movable = [slot for slot in slots if not self._is_extra(slot)]
        derived = slots if RELEASE.is_reference else self._in_order(slots, movable, survey.sequence)
        arranged, basis = slots, "native"
        if order == "signature":
            ranked = sorted((slot for slot in slots if slot.role != "size"), key=self._rank)
            arranged, basis = self._in_order(slots, slots, [s.key for s in ranked]), "signature"
        elif order == "2.3":
            arranged, basis = derived, "derived"
        if pinned := self._pinned(arranged, derived):
            return pinned, "pinned"
        if order == "2.3" and (doubt := self._doubt(movable)):
            self.problems.append(doubt)
            basis = "fallback"
        return arranged, basis

    def _is_extra(self, slot: Slot) -> bool:
        if slot.role == "tensor" and self.options.weights == "inputs":
            return self.survey.is_owned(slot)
        return slot.role == "float" or slot.source is None

    def _in_order(self, slots: list[Slot], movable: list[Slot], keys: list[Hashable]) -> list[Slot]:
        moved, chosen = iter(place_sizes(keys, movable, self.survey.dimensions)[0]), set(movable)
        return [next(moved) if slot in chosen else slot for slot in slots]

    def _rank(self, slot: Slot) -> tuple[object, ...]:
        survey = self.survey
        path = survey.path(slot.key, slot.place.path)
        if path is None:
            return (2,)
        if slot.role == "tensor":
            path = survey.declaration.earliest(path, slot.value)
        return int(survey.inputs[slot].kind == "weight"), survey.declaration.rank(path)

    def _pinned(self, slots: list[Slot], derived: list[Slot]) -> list[Slot] | None:
        survey = self.survey
        if not self.options.pins:
            return None
        inputs = tuple(("", survey.inputs[slot]) for slot in slots)
        subject = survey.subject
        graph = Received(subject.name, inputs, (), (), subject.module, subject.first_use)
        try:
            paths = pins.find(self.options.pins, graph, [survey.inputs[slot] for slot in derived])
        except pins.NoUsablePin as reason:
            text = f"{reason}. It follows order={self.options.order!r}. Record the pins again"
            self.problems.append(Problem(text))
            return None
        if paths is None:
            return None
        by_path = {survey.inputs[slot].path: slot for slot in slots}
        recorded = [by_path[path] for path in paths if path in by_path]
        if len(set(recorded)) == len(recorded) == len(slots):
            return recorded
        known = set(paths)
        # Another specialisation than the recorded one: its sizes go before their tensors.
        movable = [
            slot for slot in slots if slot.role == "size" or survey.inputs[slot].path in known
        ]
        return self._in_order(slots, movable, list(dict.fromkeys(slot.key for slot in recorded)))

    def _doubt(self, slots: list[Slot]) -> Problem | None:
        survey, walk = self.survey, self.survey.walk
        inputs = [slot for slot in slots if slot.role != "size" and slot.place.path]
        if RELEASE.is_reference or len(inputs) < 2:
            return None
        if walk is None:
            return Problem(FALLBACK.format("Dynamo's frame is not available"))
        if walk.doubt:
            reason, code, line, since = walk.doubt
            certain = set(list(walk.touched)[:since])
            if sum(slot.key not in certain for slot in inputs) > 1:
                return Problem(FALLBACK.format(reason), code, line)
        elif missed := [slot for slot in inputs if slot.key not in walk.touched]:
            return Problem(
                FALLBACK.format(f"no code was seen to touch {survey.inputs[missed[0]].path}")
            )
        return None

    def _names(self, slots: list[Slot]) -> dict[str, str]:
        survey = self.survey
        wanted = {}
        for slot in slots:
            path = survey.path(slot.key, slot.place.path)
            if slot in survey.sizes:
                wanted[slot] = survey.sizes[slot].name
            elif path and slot.role in ("tensor", "int") and not self._is_extra(slot):
                wanted[slot] = names.placeholder_name(survey.named(path))
        taken = {str(slot.node.target) for slot in slots if slot not in wanted}
        renamed = {}
        for slot, name in wanted.items():
            taken.add(name := names.unused(name, taken))
            if name != slot.node.target:
                renamed[slot.node.name] = name
        return renamed

    def _check_complete(self) -> None:
        """2.3 passed a dynamic tensor whose size was read, and an integer that was only tested."""
        survey, walk = self.survey, self.survey.walk
        for key in walk.measured - walk.task.inputs.keys() if walk else ():
            is_dynamic = any(not d.expression.is_Integer for d in survey.dimensions.get(key, ()))
            if is_dynamic and not survey.was_static(key):
                passed = "does not pass it" if type(key) is str else "passes only its size"
                text = (
                    f"{survey.path(key, None)} was an input on torch 2.3, and this torch "
                    f"{passed}. Compile with dynamic=False, or pass order='native'"
                )
                self.problems.append(Problem(text))
