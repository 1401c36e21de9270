"""Decide which inputs the graph will hold itself, and guard what that takes for granted.

Newer torch reuses a graph for every instance of a class and for every value of a float. A graph
that holds weights or constants is right only while the guards installed here hold.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .. import _static
from .._dynamo.describe import Slot, example_of, expression, hint, is_marked_dynamic
from .._dynamo.frame import guard_identity, guard_integer, guard_module, guard_value
from .._dynamo.regions import Region, called_module, is_sharded
from .._dynamo.sources import root_of
from .._graph import floats
from .._graph.layout import Layout, Use, Weight
from .._options import Options
from .._order.rules import is_fixed_integer
from .._order.state import LayerCall, Walk
from .folding import Unfoldable
from .survey import Survey

# Each new tensor in a weight's place costs a compilation, and after eight Dynamo runs eagerly.
MAX_REPLACEMENTS = 3
# By module, then by function and path: the tensor last seen there, and how many came before it.
_history: Any = WeakIdKeyDictionary()


class Binder:
    def __init__(
        self, survey: Survey, options: Options, layout: Layout, complain: Callable[[str], None]
    ) -> None:
        self.survey, self.options, self.layout, self.complain = survey, options, layout, complain
        self.held: set[Slot] = set()

    def bind(self) -> set[Slot]:
        """Fill in the layout. Returns the slots that are no longer inputs."""
        survey, options = self.survey, self.options
        tensors = [slot for slot in survey.slots if slot.role == "tensor" and slot.place.path]
        weights = [
            slot for slot in tensors if survey.is_owned(slot) and options.weights != "inputs"
        ]
        numbers = [
            slot for slot in survey.slots if slot.role == "float" and self._is_constant(slot)
        ]
        if not (survey.frame and survey.frame.output and survey.walk):
            if weights or numbers:
                self.complain(
                    "weights and floats stay inputs, because no guard can be added here (as under "
                    "aot_compile). Pass weights='inputs' and floats='inputs' to accept that"
                )
            return set()
        loose = self._changing(survey.walk, weights)
        for slot in weights:
            if slot not in loose:
                self._bind_weight(slot)
                self.held.add(slot)
        self._fix_sizes(tensors)
        self._bind_numbers(numbers)
        if options.weights == "modules":
            self._fold(survey.walk, loose)
            methods = (node for node in survey.graph.nodes if node.op == "call_method")
            self.layout.forwards = {n.name: t for n in methods if (t := called_module(n))}
        if self.layout.weights or self.layout.folds:
            self.layout.modules = {
                k: self.survey.named(p) for k, p in survey.module_paths().items()
            }
        return self.held

    def install_guards(self) -> None:
        layout = self.layout
        weights = [weight.source for weight in layout.weights.values()]
        modules = [fold.source for fold in layout.folds]
        # Dynamo counts recompilations per instance, and frees them with it, only for a guard on
        # the variable that holds the module.
        roots = {root_of(source) for source in weights + modules}
        modules += [r for r in roots if _static.is_a(self.survey.locate(r).value, nn.Module)]
        for source in weights:
            guard_identity(source)
        for source in {id(source): source for source in modules}.values():
            guard_module(source)
        for slot in self.held:
            if slot.role == "float":
                guard_value(slot.source)
            elif slot.role == "int":
                guard_integer(slot.value)

    def _fix_sizes(self, tensors: list[Slot]) -> None:
        """2.3's attributes had fixed sizes. A tensor in a module's tuple may now have symbols."""
        symbolic = [s for s in tensors if s in self.held and self.survey.dimensions.get(s.key)]
        # Dynamo raises if a size that the user has marked turns out to be fixed.
        if not symbolic or any(is_marked_dynamic(slot.value) for slot in tensors):
            return
        for slot in symbolic:
            for size in example_of(slot.node).shape:
                if type(hint(size)) is int:
                    guard_integer(size)

    def _is_constant(self, slot: Slot) -> bool:
        if self.options.floats == "constants":
            return True
        # A restored layer reads its own `eps`.
        holder = self.survey.locate(getattr(slot.source, "base", None)).value
        walk = self.survey.walk
        is_layer = walk and _static.is_a(holder, nn.Module) and holder in walk.task.layers
        return bool(is_layer) and self.options.weights == "modules"

    def _bind_numbers(self, numbers: list[Slot]) -> None:
        others: dict[str, Any] = {}
        first: dict[Any, Slot] = {}
        for slot in self.survey.slots:
            if slot.role == "size" and self.options.order != "native":
                # 2.3 passed each size once, and none that had turned out to be fixed.
                value = expression(slot.value)
                if type(value) is int:
                    others[slot.node.name] = value
                elif first.setdefault(value, slot) is not slot:
                    others[slot.node.name] = Use(first[value].node.name)
            elif slot.role == "int" and self._is_fixed_integer(slot):
                others[slot.node.name] = slot.value.node.hint
            if slot.node.name in others:
                self.held.add(slot)
        self.held.update(numbers)
        self.layout.floats = {slot.node.name: slot.value for slot in numbers}
        self.layout.constants = floats.evaluate(self.survey.graph, self.layout.floats, others)

    def _is_fixed_integer(self, slot: Slot) -> bool:
        value, path = hint(slot.value), slot.place.path
        if value is None or path is None or self.options.floats != "constants":
            return False
        return is_fixed_integer(value, path, self.survey.is_owned(slot))

    def _changing(self, walk: Walk, weights: list[Slot]) -> set[Slot]:
        """The weights that would cost a compilation at every call. They stay inputs."""
        loose = {slot for slot in weights if slot.key in walk.changed}
        replaced = []
        for slot in weights:
            owner = slot.place.owner
            if owner is not None and is_sharded(owner):
                loose.add(slot)
            elif owner is not None and slot not in loose:
                places = _history.setdefault(owner, {})
                place = walk.task.frame.code, slot.place.path, slot.value.dtype, slot.value.device
                last, count = places.get(place, (lambda: None, -1))
                count += last() is not slot.value
                places[place] = weakref.ref(slot.value), count
                if count >= MAX_REPLACEMENTS:
                    replaced.append(slot)
        if replaced:
            self.complain(
                f"{self.survey.inputs[replaced[0]].path} stays an input, because it keeps being "
                "replaced by another tensor. Update it in place, or pass weights='inputs'"
            )
        return loose | set(replaced)

    def _bind_weight(self, slot: Slot) -> None:
        path = self.survey.path(slot.key, slot.place.path)
        assert path is not None
        named = self.survey.named(path)
        self.layout.weights[slot.node.name] = Weight(slot.value, slot.source, named)

    def _fold(self, walk: Walk, loose: set[Slot]) -> None:
        survey, layers, folder = self.survey, walk.task.layers, self.survey.folder
        is_whole = survey.graph is walk.task.frame.graph
        # Then another wrapper has been here, or this torch keeps layers itself.
        has_layers = any(node.op == "call_module" for node in survey.graph.nodes)
        calls = {
            folder.counterpart(call.region.nodes[-1]): call for call in walk.calls if call.region
        }
        work: list[tuple[Region, LayerCall | None]] = [
            (Region(call.layer, layers.source(call.layer)), call)
            for call in walk.calls
            if call.region is None and not has_layers and folder.holds(call)
        ]
        regions = walk.task.regions if is_whole else layers.regions(survey.graph)
        work += [(region, calls.get(region.nodes[-1])) for region in regions]
        slots = {slot.node: slot for slot in survey.slots}
        failures = []
        for region, call in work:
            path = survey.path(id(region.layer), survey.locate(region.source).path)
            weights = [slots[n] for n in folder.weights(region.layer).values() if n in slots]
            try:
                if not (path and region.source and all(slot.place.path for slot in weights)):
                    raise Unfoldable("Dynamo cannot guard it")
                if loose.intersection(weights):
                    raise Unfoldable("its weights change from call to call")
                self.layout.folds.append(folder.fold(region, call, survey.named(path)))
            except Unfoldable as reason:
                failures.append((survey.declaration.rebase(path) if path else "?", str(reason)))
                continue
            for slot in weights:
                self._bind_weight(slot)
        remedy = "Pass weights='attributes' if the backend needs no layers"
        if failures:
            more = f" and {len(failures) - 1} more" * (len(failures) > 1)
            name, why = failures[0]
            self.complain(f"the layer {name}{more} cannot be a call_module node: {why}. {remedy}")
        elif not walk.completed and any(type(m) is nn.Identity for m in layers.modules()):
            self.complain(
                "Identity layers may be missing from the graph, because the code could not be "
                f"followed to its end. {remedy}"
            )
