"""Choose what becomes of a weight, a layer or a number that keeps changing.

It stays an attribute if the backend's code fetches those, and each call brings its own value.
Otherwise it becomes an input if the backend can take one. The last resort is to compile again each
time, or to run without the backend.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from .._base import static
from .._base.changes import LIMITS, Change, Usage
from .._base.problem import Problem, ProblemName
from .._dynamo import modules
from .._rewrite.changing_numbers import tensor_dtype
from .._rewrite.layout import PROBE, Part
from .backend_call import BackendCall
from .known_backends import vendor_of
from .model import Model, is_temporary
from .obstacles import READS_GRAPH, Obstacle, problem_for
from .trace import SharedTrace
from .weights.checked import Findings
from .weights.digest import digests

_NOT_FOUND = Problem(
    "foreign-weights",
    "weights stay inputs, because the graph is called with others than it was compiled for, and "
    "not by the compiled function",
    "wrap the outer backend",
)
_WITHOUT_COPIES = "compile this function with a backend that does not copy the graph's tensors"
_AS_INPUTS = "if the backend can take that, pass accept=['{}']"


@dataclass
class Verdict:
    """How a model's graph is to differ from one that has every part as a constant."""

    # A layer among these stays inlined.
    inputs: set[Part] = field(default_factory=set)
    per_call: set[str] = field(default_factory=set)
    number_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # One for each name.
    problems: dict[str, Problem] = field(default_factory=dict)
    # Why the graph runs without the backend, if it does.
    obstacle: Problem | None = None

    def add(self, problem: Problem) -> None:
        self.problems.setdefault(problem.name, problem)

    def leave_backend(self, problem: Problem) -> None:
        self.add(problem)
        self.obstacle = self.obstacle or problem


class _Identity:
    """Equals another only while both refer to one living object."""

    def __init__(self, value: object) -> None:
        self._reference = weakref.ref(value)

    def __eq__(self, other: object) -> bool:
        value = self._reference()
        return isinstance(other, _Identity) and value is not None and value is other._reference()


class Policy:
    def __init__(self, trace: SharedTrace, backend: BackendCall, findings: Findings) -> None:
        self._trace = trace
        self._layout = trace.layout
        self._history = trace.history
        self._backend = backend
        self._findings = findings

    def usages(self, model: Model) -> dict[Part | None, Usage]:
        """Return the record of each part's owner. That for None serves the numbers."""
        by_owner: dict[int, Usage] = {}
        for part, owner in model.owners.items():
            if id(owner) not in by_owner:
                is_container = static.is_a(owner, nn.Module) and modules.is_container(owner)  # type: ignore[arg-type]
                path = self._trace.finder.owner_paths[part]
                by_owner[id(owner)] = self._history.usage_of(owner, path, is_container)
        first = next(iter(by_owner.values()), None)
        by_part: dict[Part | None, Usage] = {p: by_owner[id(o)] for p, o in model.owners.items()}
        return by_part | {None: first or self._history.usage_of(self._history, "", False)}

    def unavoidable(self, model: Model) -> Verdict:
        """Return the verdict that holds however seldom the model changes."""
        verdict, layout = Verdict(), self._layout
        owners = {id(owner): owner for owner in model.owners.values()}
        temporary = {key for key, owner in owners.items() if is_temporary(owner)}
        for part, owner in model.owners.items():
            is_dynamos = part in layout.unguarded or (layout.unguarded and part in layout.layers)
            if id(owner) in temporary and not is_dynamos:
                verdict.inputs.add(part)  # torch 2.3 passed these too.
        for name, obstacle in self._findings.lost.items():
            if self._backend.options.reads_graph and name in layout.weights:
                verdict.inputs.add(name)
                lost = "its updates" if obstacle is Obstacle.LOST_WRITES else "its gradient"
                verdict.add(self._copied_input(name, f"{lost} would go to the backend's copy"))
            elif name in layout.weights:
                verdict.leave_backend(problem_for(obstacle))
            else:  # Dynamo's own graph holds it, so it cannot be an input.
                verdict.leave_backend(problem_for(obstacle)._replace(remedy=_WITHOUT_COPIES))
        return verdict

    def judge(
        self, model: Model, updated: frozenset[str] = frozenset(), has_many_sizes: bool = False
    ) -> Verdict:
        """Note the running call's values, for which no code has them all as constants.

        `updated` names the weights that have changed in place since the last such code was made.
        """
        verdict, usages = self.unavoidable(model), self.usages(model)
        if len(model.state.layers) < len(self._layout.layers):
            verdict.inputs.update(self._layout.weights, self._layout.layers)
            self._add_positional(verdict, _NOT_FOUND)
        for part, change in self._changing_parts(model, usages, updated):
            if part in verdict.inputs:
                continue
            if isinstance(part, int):
                self._inline(verdict, part, model)
            elif part in model.state.numbers:
                self._vary_number(verdict, part, change)
            else:
                self._vary_weight(verdict, part, change, model)
        if has_many_sizes and self._may_fetch:
            verdict.per_call.add(PROBE)
        elif has_many_sizes:
            verdict.leave_backend(problem_for(Obstacle.TOO_MANY_SIZES))
        return verdict

    def _changing_parts(
        self, model: Model, usages: Mapping[Part | None, Usage], updated: frozenset[str]
    ) -> Iterator[tuple[Part, Change]]:
        history, state = self._history, model.state
        own_layers = {k: m for k, m in state.layers.items() if self._layout.layers[k].has_user_code}
        parts: dict[Part, object] = {**state.weights, **own_layers}  # type: ignore[dict-item]
        for part, value in parts.items():
            usage, path = usages.get(part, usages[None]), self._trace.finder.paths[part]
            # Once no code holds the old value, a new one may get its id.
            was_replaced = history.was_changing(usage, Change.REPLACED, path)
            mark: object = _Identity(value) if was_replaced else id(value)
            if part in self._layout.resized_weights:
                mark = mark, state.weights[str(part)].shape
            is_guarded = part in self._layout.attributes and part not in self._layout.unguarded
            if not is_guarded and history.is_passing(usage) and usage.arrival:
                yield part, usage.arrival
            elif not is_guarded and history.keeps_changing(usage, Change.REPLACED, path, mark):
                yield part, Change.REPLACED
            elif part in updated or history.was_changing(usage, Change.UPDATED, path):
                digest = digests({path: state.weights[str(part)]})
                if history.keeps_changing(usage, Change.UPDATED, path, digest):
                    yield part, Change.UPDATED
        for name, number in state.numbers.items():
            change = Change.INTEGER if type(number) is int else Change.FLOAT
            if history.keeps_changing(usages[None], change, self._path(name), str(number)):
                yield name, change

    @property
    def _may_fetch(self) -> bool:
        return self._findings.fetches and not self._findings.uses_aot_autograd

    def _inline(self, verdict: Verdict, key: int, model: Model) -> None:
        if self._layout.unguarded:  # Dynamo's graph has it as a layer too.
            return
        verdict.inputs.add(key)
        name = type(model.state.layers[key]).__name__
        text = f"a {name} stays inlined, because it keeps being replaced by another layer"
        verdict.add(Problem("replaced-layer", text, _AS_INPUTS.format("replaced-layer")))

    def _vary_weight(self, verdict: Verdict, name: str, change: Change, model: Model) -> None:
        is_passed = name in self._layout.weights
        if change is Change.UPDATED:
            if is_passed and self._backend.options.reads_graph:
                verdict.inputs.add(name)
                verdict.add(self._copied_input(name, "it keeps being updated"))
            else:
                verdict.add(_compiled_again("update of the weights", is_passed))
        elif not is_passed:
            verdict.add(_compiled_again("weight that is replaced", is_passed))
        elif self._may_fetch:
            verdict.per_call.add(name)
            # A recurrent layer keeps its weights in a list too, which all threads share.
            for key, layer in model.state.layers.items():
                has_weight = name in self._layout.layers[key].inputs
                if has_weight and any(isinstance(part, nn.RNNBase) for part in layer.modules()):
                    self._inline(verdict, key, model)
        else:
            is_resized = name in self._layout.resized_weights
            kind: ProblemName = "resized-weight" if is_resized else "replaced-weight"
            text = f"{self._path(name)} keeps being replaced by another tensor, so it is an input"
            problem = Problem(kind, text, "update it in place")
            if change is Change.REPLACED or not self._backend.reporter.bars_backend(problem):
                verdict.inputs.add(name)
                self._add_positional(verdict, problem)
            else:
                verdict.add(_compiled_again("new module", is_passed))

    def _vary_number(self, verdict: Verdict, name: str, change: Change) -> None:
        path, dtype = self._path(name), None
        if change is Change.FLOAT:
            nodes = self._layout.all_placeholders(self._trace.gm)
            dtype = tensor_dtype(nodes[self._layout.given_positions[name]])
        as_tensor = {name: dtype} if dtype else {}
        if self._may_fetch:
            verdict.per_call.add(name)
            verdict.number_dtypes |= as_tensor
            return
        verdict.inputs.add(name)
        if change is Change.INTEGER:
            text = f"{path} keeps changing, so it is an input"
            self._add_positional(verdict, Problem("changing-integer", text, "make it a tensor"))
            return
        # Most backends would take the value of Dynamo's `item()` for a constant.
        takes_floats = (
            self._findings.uses_aot_autograd
            and not vendor_of(self._backend.backend).misreads_floats
        )
        text = f"{path} has had {LIMITS[Change.FLOAT]} values, each compiled as a constant, so"
        if takes_floats or (dtype and self._backend.options.reads_graph):
            verdict.number_dtypes |= {} if takes_floats else as_tensor
            verdict.add(Problem("changing-float", f"{text} it is now an input", "make it a tensor"))
        else:
            remedy = READS_GRAPH if dtype else "make it a tensor"
            text += " further ones run without the backend"
            verdict.leave_backend(Problem("changing-float", text, remedy))

    def _add_positional(self, verdict: Verdict, problem: Problem) -> None:
        """Add a problem that gives the graph more inputs than on torch 2.3."""
        if self._backend.reporter.bars_backend(problem):
            verdict.leave_backend(problem)
        else:
            verdict.add(problem)

    def _copied_input(self, name: str, reason: str) -> Problem:
        text = f"{self._path(name)} is an input, because the backend copies it and {reason}"
        return Problem("changing-weights", text, _AS_INPUTS.format("changing-weights"))

    def _path(self, name: str) -> str:
        return self._layout.inputs[name].path


def _compiled_again(occasion: str, can_be_input: bool) -> Problem:
    text = f"the backend is called again for each {occasion}, because its code may have copies"
    remedy = READS_GRAPH if can_be_input else _AS_INPUTS.format("changing-weights")
    return Problem("changing-weights", text, remedy)
