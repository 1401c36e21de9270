"""Decide what becomes of a value that keeps changing, so that nothing is compiled without end.

| Value                                              | The backend takes inputs | Otherwise     |
|----------------------------------------------------|--------------------------|---------------|
| A weight that is updated or replaced, a new module | input                    | eager         |
| that only holds data, or an integer                |                          |               |
| A float                                            | input, if that is exact  | eager         |
| A new model                                        | input                    | compile again |
| Sizes, for a backend that takes them for constants | eager                    | eager         |

`changing.py` records the values. Nothing here changes any state.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .._base.changes import LIMITS, Change
from .._base.problem import READS_GRAPH, Problem, Reason, problem_for
from .._rewrite.changing_numbers import tensor_dtype
from .._rewrite.layout import Part
from .backend_call import BackendCall
from .model import Model, is_temporary
from .trace import SharedTrace

_OWN_TENSORS = (
    "if the backend's code reads the model's own tensors, and no copies, pass watch_weights=False"
)
_AS_INPUTS = (
    "if the backend can take the weights as inputs, without their layers, pass reads_graph=True"
)
_WITHOUT_COPIES = "compile this function with a backend that does not copy the graph's tensors"


@dataclass
class Findings:
    """What compiling and calling one trace have shown about the backend."""

    uses_aot_autograd: bool = False
    returns_graph_unedited: bool = False
    may_copy_weights: bool = False
    # What it has raised for a graph with further inputs.
    refusal: str = ""
    # Its code cannot hold these weights, for the reason given.
    lost: dict[str, Reason] = field(default_factory=dict)


@dataclass
class Verdict:
    """How a model's graph is to differ from one that has every part as a constant."""

    # The parts that are no constants. A layer among them stays inlined.
    inputs: set[Part] = field(default_factory=set)
    number_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    # The first problem for each reason.
    problems: dict[Reason, Problem] = field(default_factory=dict)
    # Why the graph runs without the backend, if it does.
    obstacle: Problem | None = None

    def add(self, problem: Problem) -> None:
        self.problems.setdefault(problem.reason, problem)

    def leave_backend(self, problem: Problem) -> None:
        self.obstacle = self.obstacle or problem


class Policy:
    def __init__(self, trace: SharedTrace, backend: BackendCall, findings: Findings) -> None:
        self._trace = trace
        self._layout = trace.layout
        self._backend = backend
        self._findings = findings

    def unavoidable(self, model: Model) -> Verdict:
        """Return the verdict that holds however seldom the model changes."""
        verdict = Verdict()
        layout = self._layout
        owners = {id(owner): owner for owner in model.owners.values()}
        temporary = {key for key, owner in owners.items() if is_temporary(owner)}
        for part, owner in model.owners.items():
            is_dynamos = part in layout.unguarded or (layout.unguarded and part in layout.layers)
            if id(owner) in temporary and not is_dynamos:
                verdict.inputs.add(part)  # torch 2.3 passed these too.
        for name, obstacle in self._findings.lost.items():
            self._decide_lost(verdict, name, obstacle)
        return verdict

    def decide(
        self, model: Model, changing: Mapping[Part, Change], has_many_sizes: bool
    ) -> Verdict:
        """Return the verdict for a model of which these parts keep changing."""
        verdict = self.unavoidable(model)
        if len(model.state.layers) < len(self._layout.layers):
            self._decide_foreign(verdict)
        for part, change in changing.items():
            if part in verdict.inputs:
                continue
            if isinstance(part, int):
                self._decide_layer(verdict, part, change, model)
            elif change is Change.UPDATED:
                self._decide_updated(verdict, part)
            elif change is Change.INTEGER:
                self._decide_integer(verdict, part)
            elif change is Change.FLOAT:
                self._decide_float(verdict, part)
            else:
                self._decide_replaced(verdict, part, change)
        if has_many_sizes:
            verdict.leave_backend(problem_for(Reason.TOO_MANY_SIZES, LIMITS[Change.SIZES]))
        return verdict

    def _takes_inputs(self, reason: Reason) -> bool:
        """Tell whether the backend may get a graph with further inputs, for this reason."""
        options = self._backend.options
        if self._findings.refusal:
            return False
        if reason.value.changes_positions and reason.value.name in options.accept:
            return True
        if options.reads_graph is None:
            return self._findings.returns_graph_unedited
        return options.reads_graph

    def _can_be_input(self, name: str, reason: Reason) -> bool:
        """Tell whether the backend may get this weight. Dynamo's graph may hold it itself."""
        return name in self._layout.weights and self._takes_inputs(reason)

    def _decide_updated(self, verdict: Verdict, name: str) -> None:
        reason = Reason.CHANGING_WEIGHTS
        text = (
            f"{self._path(name)} keeps being updated, and the backend's code may have a copy of it"
        )
        if self._can_be_input(name, reason):
            verdict.inputs.add(name)
            verdict.add(_now_an_input(reason, text))
        elif name in self._layout.weights and not self._findings.refusal:
            verdict.leave_backend(
                self._now_eager(reason, text, f"{_OWN_TENSORS}. Or, {_AS_INPUTS}")
            )
        else:
            verdict.leave_backend(self._now_eager(reason, text, _OWN_TENSORS))

    def _decide_replaced(self, verdict: Verdict, name: str, change: Change) -> None:
        is_resized = name in self._layout.resized_weights
        reason = Reason.RESIZED_WEIGHT if is_resized else Reason.REPLACED_WEIGHT
        text = f"{self._path(name)} keeps being replaced by another tensor"
        if self._can_be_input(name, reason):
            verdict.inputs.add(name)
            verdict.add(_now_an_input(reason, text))
        elif change is not Change.NEW_MODEL:
            verdict.inputs.add(name)
            remedy = "update it in place"
            if name in self._layout.weights and not self._findings.refusal:
                remedy = f"{READS_GRAPH}, and otherwise {remedy}"
            verdict.leave_backend(self._now_eager(reason, text, remedy))

    def _decide_layer(self, verdict: Verdict, key: int, change: Change, model: Model) -> None:
        if change is Change.NEW_MODEL and not self._takes_inputs(Reason.REPLACED_WEIGHT):
            return
        verdict.inputs.add(key)
        text = f"a {type(model.state.layers[key]).__name__} keeps being replaced by another layer"
        if self._layout.unguarded or self._findings.refusal:  # Dynamo's graph may call it too.
            verdict.leave_backend(self._now_eager(Reason.REPLACED_LAYER, text, "keep one layer"))
        else:
            remedy = "if the backend can take that, pass accept=['replaced-layer']"
            verdict.add(Problem(Reason.REPLACED_LAYER, f"{text}, so it stays inlined", remedy))

    def _decide_integer(self, verdict: Verdict, name: str) -> None:
        reason = Reason.CHANGING_INTEGER
        text = f"{self._path(name)} keeps changing"
        verdict.inputs.add(name)
        if self._takes_inputs(reason):
            verdict.add(_now_an_input(reason, text))
        else:
            remedy = f"{READS_GRAPH}, and otherwise make it a tensor"
            verdict.leave_backend(self._now_eager(reason, text, remedy))

    def _decide_float(self, verdict: Verdict, name: str) -> None:
        reason = Reason.CHANGING_FLOAT
        findings = self._findings
        text = (
            f"{self._path(name)} has had {LIMITS[Change.FLOAT]} values, each compiled as a constant"
        )
        nodes = self._layout.all_placeholders(self._trace.gm)
        dtype = tensor_dtype(nodes[self._layout.given_positions[name]])
        # Most backends would take the value of Dynamo's `item()` for a constant.
        lowers_floats = findings.uses_aot_autograd and not self._backend.vendor.misreads_floats
        runs_the_graph = findings.returns_graph_unedited and self._takes_inputs(reason)
        verdict.inputs.add(name)
        if runs_the_graph or (lowers_floats and not findings.refusal):
            verdict.add(_now_an_input(reason, text))
        elif dtype and self._takes_inputs(reason):
            verdict.number_dtypes[name] = dtype
            verdict.add(_now_an_input(reason, text))
        else:
            remedy = READS_GRAPH if dtype and not findings.refusal else "make it a tensor"
            verdict.leave_backend(self._now_eager(reason, text, remedy))

    def _decide_lost(self, verdict: Verdict, name: str, obstacle: Reason) -> None:
        """Decide on a weight whose writes or gradients would go to the backend's copy."""
        if self._can_be_input(name, Reason.CHANGING_WEIGHTS):
            lost = "its updates" if obstacle is Reason.LOST_WRITES else "its gradient"
            text = f"the backend copies {self._path(name)}, and {lost} would go to the copy"
            verdict.inputs.add(name)
            verdict.add(_now_an_input(Reason.CHANGING_WEIGHTS, text))
        elif name in self._layout.weights and not self._findings.refusal:
            verdict.leave_backend(problem_for(obstacle))
        else:
            verdict.leave_backend(problem_for(obstacle)._replace(remedy=_WITHOUT_COPIES))

    def _decide_foreign(self, verdict: Verdict) -> None:
        """Decide on a call that an outer backend makes, with weights of its own."""
        reason = Reason.FOREIGN_WEIGHTS
        text = (
            "the graph is called with other weights than it was compiled for, and not by the "
            "compiled function"
        )
        verdict.inputs.update(self._layout.weights, self._layout.layers)
        if self._takes_inputs(reason):
            verdict.add(_now_an_input(reason, text, "they stay inputs"))
        else:
            remedy = f"{READS_GRAPH}, and otherwise wrap the outer backend"
            verdict.leave_backend(self._now_eager(reason, text, remedy))

    def _now_eager(self, reason: Reason, text: str, remedy: str) -> Problem:
        if self._findings.refusal:
            text += f". For a graph with further inputs the backend raised {self._findings.refusal}"
        text += ", so such calls run without the backend"
        return Problem(reason, text, remedy, is_decided=True)

    def _path(self, name: str) -> str:
        record = self._layout.inputs.get(name)
        return record.path if record else self._trace.finder.paths[name]


def _now_an_input(reason: Reason, text: str, outcome: str = "it is now an input") -> Problem:
    remedy = f"if the backend can take that, pass accept=[{reason.value.name!r}]"
    return Problem(reason, f"{text}, so {outcome}", remedy, is_decided=True)
