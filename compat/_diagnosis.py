"""Find out by trial what a backend relies on. This uses only compat's public API."""

from __future__ import annotations

import copy
import math
import random
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from .backend import wrap
from .errors import BackendError, CompatWarning

Backend = Callable[..., Any]
Program = Callable[[Backend], object]
# Changes the way in which a backend is called. It takes the backend, its graph and its examples.
Interposer = Callable[[Backend, fx.GraphModule, Sequence[Any]], Backend]
# Errors are relative to a tensor's largest value. Past the first, a backend counts as wrong.
_MAX_OWN_ERROR = 0.2
# A trial may err by so many times the backend's own error, and by this much in any case.
_ALLOWED_MULTIPLE = 4
_ALLOWED_ERROR = 1e-4
_BASELINE = "everything restored"
_UPDATE = "updated weights"


class Trial(NamedTuple):
    """One run of the program."""

    name: str
    is_right: bool
    # What happened, as a phrase.
    outcome: str
    # The time in the backend's code, if each call were as fast as that code's fastest one. None if
    # the code has not run.
    seconds: float | None = None


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What a backend needs for one program, and the options of `wrap` that follow from that."""

    trials: tuple[Trial, ...]
    # Of "order", "layers", "weights" and "floats". It is "shim" if only the bare backend fails.
    needs: tuple[str, ...] = ()
    options: dict[str, object] = field(default_factory=dict)
    # Why there is no advice, if there is none.
    failure: str = ""

    def __repr__(self) -> str:
        lines = []
        for trial in self.trials:
            duration = "" if trial.seconds is None else f" ({trial.seconds * 1e3:.3f} ms)"
            lines.append(f"{trial.name:22}{trial.outcome}{duration}")
        lines.append("")
        if self.failure:
            return "\n".join([*lines, f"There is no advice, because {self.failure}."])
        if self.needs:
            lines.append(f"The backend needs: {', '.join(self.needs)}.")
        else:
            lines.append(
                f"This program runs without compat on torch {torch.__version__}. Compare the times "
                "before you leave, since a backend may lose optimisations."
            )
        keywords = "".join(f", {name}={value!r}" for name, value in self.options.items())
        lines += [f"    wrap(backend{keywords})", "The evidence is for this program alone."]
        return "\n".join(lines)


class _Run(NamedTuple):
    """The results of a program, or why it has none that count."""

    results: list[torch.Tensor]
    failure: str = ""
    seconds: float | None = None
    # What the backend has raised for a graph that Dynamo then ran without it.
    refusal: str = ""


def diagnose(backend: Backend | str, program: Program, watch: Callable[[], Any]) -> Diagnosis:
    """Run the trials. `watch` is `compat.watch`, which starts each with empty caches."""
    bare = wrap(backend).__wrapped__

    def run(interposer: Interposer = _as_given, **options: Any) -> _Run:
        return _run(program, bare, interposer, watch, **options)

    eager, again = (_run(program, _eager, _as_given, watch, is_wrapped=False) for _ in range(2))
    if eager.failure or _error(again.results, eager.results) > _ALLOWED_ERROR:
        outcome = eager.failure or "gives other results the second time"
        remedy = "It must compile with the backend that it is given, and return the same tensors"
        failure = f"the program {outcome}, even in eager mode. {remedy} each time"
        return Diagnosis((Trial("eager", False, outcome),), failure=failure)
    trials = [Trial("eager", True, "gives the results to compare with", eager.seconds)]

    baseline = run()
    trials.append(_judged(_BASELINE, baseline, eager, _MAX_OWN_ERROR))
    if not trials[-1].is_right:
        failure = f"even with everything restored the backend {trials[-1].outcome}"
        return Diagnosis(tuple(trials), failure=failure)
    allowed = max(_ALLOWED_ERROR, _ALLOWED_MULTIPLE * _error(baseline.results, eager.results))

    runs = {
        "order": run(_in_another_order),
        "layers": run(weights="attributes"),
        "weights": run(weights="inputs"),
        "floats": run(floats="inputs"),
        "shim": run(is_wrapped=False),
    }
    for name, trial_run in runs.items():
        if trial_run.refusal and not baseline.refusal:
            runs[name] = _Run([], f"{trial_run.refusal}, so a graph runs without the backend")
    judged = {name: _judged(f"without {name}", runs[name], eager, allowed) for name in runs}
    needs = [name for name, trial in judged.items() if not trial.is_right]
    if len(needs) > 1 and "shim" in needs:
        needs.remove("shim")
    update = _UpdateTrial(allowed)
    updated = update.judged(run(update.interpose, watch_weights=False))

    options: dict[str, object] = {}
    if {"order", "layers", "weights"}.isdisjoint(needs):
        options["reads_graph"] = True
    if updated.is_right:
        options["watch_weights"] = False
    return Diagnosis((*trials, *judged.values(), updated), tuple(needs), options)


def _run(
    program: Program,
    backend: Backend,
    interposer: Interposer,
    watch: Callable[[], Any],
    is_wrapped: bool = True,
    **options: Any,
) -> _Run:
    """Run the program once, always on the same random numbers, and time the backend's code."""
    # For each piece of code, the seconds of each of its calls.
    timings: list[list[float]] = []
    refusals: list[str] = []

    def timing(gm: fx.GraphModule, examples: Sequence[object], **keywords: object) -> Backend:
        def compile_(module: fx.GraphModule, inputs: Sequence[object]) -> Backend:
            try:
                return _timed(backend(module, inputs, **keywords), timings)
            except Exception as error:
                if not type(error).__name__.endswith("RestartAnalysis"):  # Dynamo traces again.
                    refusals.append(_raising(error))
                raise

        return interposer(compile_, gm, examples)

    # `wrap` chooses its defaults by the package that defines a backend.
    timing.__module__ = getattr(backend, "__module__", None) or __name__
    python_state = random.getstate()
    with watch(), torch.random.fork_rng(), warnings.catch_warnings():
        warnings.simplefilter("ignore", CompatWarning)
        try:
            results = program(wrap(timing, **options) if is_wrapped else timing)
        except Exception as error:
            return _Run([], _raising(getattr(error, "inner_exception", error)))
        finally:
            random.setstate(python_state)
    tensors = [tensor.detach().clone() for tensor in _tensors_in(results)]
    if not tensors:
        return _Run([], "returns no tensor")
    if not any(timings):
        return _Run([], "never runs the backend's code")
    seconds = sum(min(calls) * len(calls) for calls in timings if calls)
    return _Run(tensors, seconds=seconds, refusal=refusals[0] if refusals else "")


def _raising(error: BaseException) -> str:
    message = str(error).strip().partition("\n")[0][:100]
    return f"raises {type(error).__name__}: {message}"


def _timed(code: Backend, timings: list[list[float]]) -> Backend:
    if not callable(code):
        raise BackendError(f"The backend returned {code!r}. It must return a callable.")
    calls: list[float] = []
    timings.append(calls)

    def run(*args: object) -> object:
        started = time.perf_counter()
        results = code(*args)
        calls.append(time.perf_counter() - started)
        return results

    return run


def _judged(name: str, run: _Run, eager: _Run, allowed_error: float) -> Trial:
    if run.failure:
        return Trial(name, False, run.failure)
    error = _error(run.results, eager.results)
    if error > allowed_error:
        return Trial(name, False, f"differs from eager by {error:.2g}", run.seconds)
    return Trial(name, True, f"is right, within {error:.1g}", run.seconds)


def _error(results: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    """Return the largest difference, relative to the largest value of its expected tensor."""
    if [result.shape for result in results] != [tensor.shape for tensor in expected]:
        return math.inf
    errors = [0.0]
    for result, wanted in zip(results, expected, strict=True):
        result, wanted = (t.detach().cpu().to(torch.complex128) for t in (result, wanted))
        is_same = (result == wanted) | (result.isnan() & wanted.isnan())
        if not is_same.all():
            scale = wanted.abs().nan_to_num(0, 0).max().clamp(min=1e-12)
            difference = (result - wanted)[~is_same].abs().nan_to_num(math.inf, math.inf)
            errors.append(float(difference.max() / scale))
    return max(errors)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors_in(list(value.values()))
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors_in(item)


def _eager(gm: fx.GraphModule, examples: Sequence[object], **keywords: object) -> Backend:
    return gm.forward


def _as_given(backend: Backend, gm: fx.GraphModule, examples: Sequence[object]) -> Backend:
    code: Backend = backend(gm, examples)
    return code


def _in_another_order(backend: Backend, gm: fx.GraphModule, examples: Sequence[object]) -> Backend:
    """Call the backend with the inputs and outputs reversed, behind one further input."""
    graph = fx.Graph()
    further = torch.zeros(1)
    graph.placeholder("further_input").meta["example_value"] = further
    copies: dict[fx.Node, fx.Node] = {}
    for node in reversed(gm.graph.nodes):
        if node.op == "placeholder":
            copies[node] = graph.node_copy(node)
    outputs: Any = graph.graph_copy(gm.graph, copies)
    graph.output(tuple(reversed(outputs)))
    code = backend(fx.GraphModule(gm, graph), [further, *reversed(examples)])

    def run(*args: object) -> object:
        results = code(further, *reversed(args))
        return results if len(outputs) < 2 else tuple(reversed(results))

    return run


class _UpdateTrial:
    """Updates a private copy of the weights at each call, to see whether the code follows."""

    def __init__(self, allowed_error: float) -> None:
        self._allowed_error = allowed_error
        # For each call in which the update has changed the results, whether the code followed.
        self._has_followed: list[bool] = []

    def interpose(
        self, backend: Backend, gm: fx.GraphModule, examples: Sequence[object]
    ) -> Backend:
        private = copy.deepcopy(gm)
        reference = copy.deepcopy(gm)
        # Aliases, so that a tensor which the backend converts counts as a copy.
        weights = [weight.data for weight in (*private.parameters(), *private.buffers())]
        twins = [weight.data for weight in (*reference.parameters(), *reference.buffers())]
        originals = [weight.clone() for weight in weights]
        code = backend(private, examples)

        def results_with(values: Sequence[torch.Tensor], args: Sequence[object]) -> list[Any]:
            """Return the code's results and the graph's, for these values of the weights."""
            both = []
            for function, tensors in (code, weights), (reference, twins):
                for tensor, value in zip(tensors, values, strict=True):
                    tensor.copy_(value)
                with torch.random.fork_rng():
                    results = function(*map(_clone, args))
                both.append([tensor.detach().clone() for tensor in _tensors_in(results)])
            return both

        def run(*args: object) -> object:
            _, before = results_with(originals, args)
            results, expected = results_with(list(map(_updated, originals)), args)
            if _error(before, expected) > self._allowed_error:
                self._has_followed.append(_error(results, expected) <= self._allowed_error)
            return gm(*args)

        return run

    def judged(self, run: _Run) -> Trial:
        """Return the trial, given the run in which this has interposed."""
        if run.failure or not self._has_followed:
            return Trial(_UPDATE, False, run.failure or "has no weight that changes its results")
        if all(self._has_followed):
            return Trial(
                _UPDATE, True, "follows them, so it reads the model's tensors", run.seconds
            )
        return Trial(_UPDATE, False, "keeps the old values, so it has copies", run.seconds)


def _updated(weight: torch.Tensor) -> torch.Tensor:
    """Return other values with the same signs, since a variance must stay positive."""
    if not weight.is_floating_point():
        return weight
    factors = torch.linspace(0.4, 1.4, weight.numel() + 1, device=weight.device)[:-1]
    return (weight + 0.01 * (weight >= 0)) * factors.view(weight.shape)


def _clone(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)
