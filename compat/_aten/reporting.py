"""Say what each input of an ATen graph is, and tell recordings and reports of the graph."""

from __future__ import annotations

import collections
import itertools
import operator

from torch import fx

from .._base.function import TracedFunction
from .._dynamo.aten import aot_autograd
from .._dynamo.aten import graphs as aten
from .._dynamo.graphs import outputs_of
from .._dynamo.inputs import placeholders
from .._dynamo.operators import display_name
from .._records import Input, Received
from .._reports import describing, watching
from .._reports.report import GraphReport, InputRow
from .._rewrite.rebuild import INPUT
from . import reference
from .checks import Checks, is_check
from .translator import Translator

# torch 2.3 often emitted these operators without need, so recordings do not compare their counts.
_IDLE = ("aten.detach.", "aten.alias.", "aten.clone.", "aten.slice")
_ALIASES = ("aten.detach.", "aten.alias.")


def label_forward_inputs(gm: fx.GraphModule, weights: list[Input], inputs: list[Input]) -> None:
    """Note on each placeholder which of the weights and of Dynamo's inputs it is.

    AOTAutograd adds and merges inputs for tensor subclasses, effects and written aliases. Then only
    the releases that describe their placeholders tell which is which.
    """
    nodes = placeholders(gm.graph)
    given = weights + inputs
    for position, node in enumerate(nodes):
        item = given[position] if len(nodes) == len(given) else None
        description = node.meta.get("desc")
        if item is None and type(description).__name__ == "PlainAOTInput":
            item = dict(enumerate(inputs)).get(vars(description)["idx"])
        node.meta = node.meta | {INPUT: item or Input("other", node.name)}


def label_backward_inputs(backward: fx.GraphModule, forward: fx.GraphModule) -> None:
    """Note on each placeholder which saved value or which gradient it is."""
    by_name = {node.name: item for node, item in _values(forward).items()}
    gradients = itertools.count()
    for node in placeholders(backward.graph):
        if aot_autograd.is_gradient_input(node):
            item = Input("other", f"gradient {next(gradients)}")
        else:
            item = by_name.get(node.name) or Input("other", node.name)
        node.meta = node.meta | {INPUT: item}


def copy_labels(labelled: fx.GraphModule, gm: fx.GraphModule) -> None:
    """Give the placeholders of a backward graph the labels that they had after partitioning."""
    labels = {node.name: node.meta.get(INPUT) for node in labelled.graph.nodes}
    for node in gm.graph.nodes:
        if node.op == "placeholder":
            node.meta = node.meta | {INPUT: labels.get(node.name) or Input("other", node.name)}


def _values(gm: fx.GraphModule) -> dict[fx.Node, Input]:
    """Return a name for each node's value that is the same on every release."""
    values: dict[fx.Node, Input] = {}
    counts: collections.Counter[str] = collections.Counter()
    for node in gm.graph.nodes:
        name = display_name(node)
        if node.op == "placeholder":
            values[node] = node.meta[INPUT]
        elif aten.is_symbolic(node):
            values[node] = Input("size", "a number")
        elif name.startswith(_ALIASES):
            values[node] = values[node.all_input_nodes[0]]
        elif node.target is operator.getitem:
            values[node] = Input(
                "other", f"{values[node.all_input_nodes[0]].path}, item {node.args[1]}"
            )
        else:
            counts[name] += 1
            values[node] = Input(
                "other", name if name.startswith(_IDLE) else f"{name} #{counts[name]}"
            )
    return values


def announce(
    function: TracedFunction, stage: str, checks: Checks, translator: Translator | None
) -> None:
    """Tell every watcher of a "forward", "backward" or "inference" graph with labelled inputs."""
    if not watching.is_watched():
        return
    gm = checks.gm
    values = _values(gm)
    nodes = placeholders(gm.graph)
    calls = [
        node
        for node in gm.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    names = [display_name(node) for node in calls if not aten.is_symbolic(node)]
    outputs = outputs_of(gm.graph)[: checks.output_count]
    graph = Received(
        f"{function.name} ({stage})",
        tuple((f"input {position}", values[node]) for position, node in enumerate(nodes)),
        layers=(),
        attributes=(),
        module=function.module,
        first_use=function.first_use,
        weights=(),
        operators=tuple(
            sorted(collections.Counter(n for n in names if not n.startswith(_IDLE)).items())
        ),
        operator_order="",
        size_operators=tuple(sorted({name for name in names if name.startswith(_IDLE)})),
        outputs=tuple(values[v].path if isinstance(v, fx.Node) else repr(v) for v in outputs),
        code=describing.code_digests(gm),
        stage=stage,
    )
    places = describing.first_places((display_name(node), node) for node in calls)
    new = {display_name(node) for node in calls if reference.is_new(node.target)}
    rows = [
        InputRow(values[n].path, values[n].kind, i, i, f"input {n.name}")
        for i, n in enumerate(nodes)
    ]
    report = GraphReport(
        graph.function,
        "derived",
        tuple(rows),
        layers=(),
        translated=tuple(translator.translated.items()) if translator else (),
        notes=tuple(translator.notes) if translator else (),
        new_operators=tuple((name, places[name]) for name in sorted(new)),
        stage=stage,
        operators=describing.operator_uses(names, places),
    )
    watching.tell(watching.Seen(graph, report, places))


def announce_returned(gm: fx.GraphModule, translator: Translator) -> None:
    """Tell every watcher what torch 2.3 would not have put into a graph that is only returned."""
    if not watching.is_watched():
        return
    for node in gm.graph.nodes:
        was_kept_whole = aten.name_of(node.target) in reference.PYTHON_COMPOSITES
        if is_check(node):
            text = "stays in a returned graph, since compat runs nothing after that graph"
            watching.note(f"the check {display_name(node)} {text}")
        elif reference.is_new(node.target) and not was_kept_whole:
            watching.note(f"a returned graph has {display_name(node)}, which 2.3 lacked")
    for note in translator.notes:
        watching.note(note)
