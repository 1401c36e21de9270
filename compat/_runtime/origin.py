"""What `compat.aot` and `inputs` can learn about the call of a backend that is under way."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import fx, nn

from .._base.function import TracedFunction
from .._base.problem import Problem
from .._base.reporter import Reporter
from .._dynamo import tracing
from .._dynamo.examples import TensorKind
from .._order.analyse import analyse, weight_paths
from .._records import Input
from .._reports import watching
from .._rewrite.rebuild import INPUT
from .backend_call import RUNNING, UNCHANGED_GRAPHS

_unwrapped_reporter = Reporter()


def graph_inputs(gm: fx.GraphModule) -> list[Input]:
    """Return what each placeholder is, in a graph that Dynamo or a wrapper has made."""
    noted = [node.meta.get(INPUT) for node in gm.graph.nodes if node.op == "placeholder"]
    if all(noted):
        return [item for item in noted if item]
    if len(UNCHANGED_GRAPHS.get(gm, ())) == len(noted):
        return list(UNCHANGED_GRAPHS[gm])
    return [graph_input.record for graph_input in analyse(gm).inputs]


def hidden_context() -> object:
    """Return the tracing context that `isolate=True` hides from the running backend, or None."""
    running = RUNNING.get(None)
    return running and running.hidden_context


def report_from_aot(problem: Problem) -> None:
    """Report a failure in `compat.aot`, under the options of the running wrapper, if any."""
    if running := RUNNING.get(None):
        running.call.report_unseen(problem)
    else:
        function = TracedFunction(None, "?", 0, "compat.aot")
        watching.announce_unseen(function, [problem])
        _unwrapped_reporter.report(function, [problem])


class GraphOrigin(NamedTuple):
    """Where a module that `compat.aot` lowers has come from."""

    function: TracedFunction
    # What AOTAutograd will pass to the forward graph: the module's weights, and then its inputs.
    weights: list[Input]
    inputs: list[Input]
    # What kind of tensor each of those is, in the same order.
    kinds: list[TensorKind]
    # Returns the context manager in which to call the user's compilers.
    isolation: Callable[[], contextlib.AbstractContextManager[object]]


def origin_of(module: nn.Module, args: Sequence[object]) -> GraphOrigin:
    """Return where a module that `compat.aot` is about to lower has come from."""
    running = RUNNING.get(None)
    paths = running.call.weight_paths if running else {}
    listings = module.named_parameters, module.named_buffers
    weights = dict(item for listing in listings for item in listing(remove_duplicate=False))
    names = list(weights)
    # A further model is compiled without a frame, so it reuses the first model's paths.
    if not paths.keys() >= set(names):
        paths.update(weight_paths(module, names))
    if isinstance(module, fx.GraphModule):
        function = TracedFunction.guessed(module.graph)
        inputs = graph_inputs(module)
    else:
        function = TracedFunction(None, "?", 0, type(module).__name__)
        inputs = [Input("argument", f"args[{index}]") for index in range(len(args))]
    if running:
        function = running.call.function
        running.is_lowered_by_compat = True
    isolation = _without_context if hidden_context() else contextlib.nullcontext
    kinds = [TensorKind.of(value) for value in (*weights.values(), *args)]
    return GraphOrigin(
        function, [Input("weight", paths[n]) for n in names], inputs, kinds, isolation
    )


def _without_context() -> contextlib.AbstractContextManager[object]:
    return tracing.using_context(None)
