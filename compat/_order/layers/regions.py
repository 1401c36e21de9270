"""Find the nodes that Dynamo made by tracing through a layer which torch 2.3 kept whole."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx, nn

from ..._dynamo import operators
from ..._dynamo.examples import is_scalar, is_unpacking
from ..._dynamo.modules import Modules, module_id
from ..._dynamo.release import RELEASE

# The arguments of each `torch.autocast` that the graph has entered.
Autocasts = tuple[tuple[object, ...], ...]


@dataclass(frozen=True, eq=False)
class Region:
    """One call of one layer. It has no nodes if the layer only returned its input."""

    layer: nn.Module
    nodes: list[fx.Node]
    autocasts: Autocasts = ()


def find_regions(graph: fx.Graph, modules: Modules) -> list[Region]:
    """Return the nodes of each call of a layer, going by the tags in `nn_module_stack`."""
    layers = {key: m for key, m in modules.by_id.items() if modules.is_one_node(m)}
    if not layers:
        return []
    regions: list[Region] = []
    inside: set[fx.Node] = set()
    last_tag = None
    for node, autocasts in _calls(graph):
        if _serves_others(node, inside):
            continue
        tags = node.meta.get("nn_module_stack", ())
        tag = next((tag for tag in tags if module_id(tag) in layers), None)
        if tag is not None and node.op != "call_module" and node.target != "forward":
            if tag != last_tag:
                regions.append(Region(layers[module_id(tag)], [], autocasts))
                inside = set()
            regions[-1].nodes.append(node)
            inside.add(node)
        last_tag = tag
    if RELEASE.numbers_calls:
        return regions
    return [call for region in regions for call in _split_calls(region)]


def region_between(layer: nn.Module, first: fx.Node, last: fx.Node) -> Region:
    """Return the nodes from `first` to `last`, for `layer.forward(x)`, which has no tags."""
    calls = itertools.dropwhile(lambda call: call[0] is not first, _calls(first.graph))
    _, autocasts = next(calls)
    nodes = [first]
    for node, _ in calls:
        if last in nodes and not (is_unpacking(node) and node.args[0] in nodes):
            break
        if not _serves_others(node, set(nodes)):
            nodes.append(node)
    return Region(layer, nodes, autocasts)


def _calls(graph: fx.Graph) -> Iterator[tuple[fx.Node, Autocasts]]:
    """Yield each node that is a call, with the autocasts that are active there."""
    autocasts: Autocasts = ()
    for node in graph.nodes:
        if operators.is_call_of(node, operators.ENTER_AUTOCAST):
            autocasts += (node.args,)
        elif operators.is_call_of(node, operators.EXIT_AUTOCAST):
            autocasts = autocasts[:-1]
        if node.op.startswith("call"):
            yield node, autocasts


def _serves_others(node: fx.Node, inside: set[fx.Node]) -> bool:
    """Tell whether the node only computes with input sizes, so that later nodes may share it."""
    on_sizes = is_scalar(node) or operators.is_call_of(node, operators.ASSERT_SCALAR)
    return on_sizes and inside.isdisjoint(node.all_input_nodes)


def _split_calls(region: Region) -> list[Region]:
    """Cut back-to-back calls of one layer apart: by the calling line, then by repetition."""

    def caller(node: fx.Node) -> list[str]:
        lines = str(node.stack_trace).replace("\\", "/").splitlines()
        return list(itertools.takewhile(lambda line: "/torch/nn/" not in line, lines))

    calls = []
    # A function of the user's inside the layer adds lines behind the calling one.
    depth = min(len(caller(node)) for node in region.nodes)
    for _, group in itertools.groupby(region.nodes, lambda node: caller(node)[:depth]):
        nodes = list(group)
        # Unused getitem and size nodes are dropped, so they need not repeat.
        starts = [
            index
            for index, node in enumerate(nodes)
            if node.target is not operator.getitem and not is_scalar(node)
        ] or [0]
        steps = [(nodes[i].target, list(nodes[i].meta["nn_module_stack"])) for i in starts]
        period = next(n for n in range(1, len(steps) + 1) if steps == steps[:n] * (len(steps) // n))
        for start, stop in itertools.pairwise([0, *starts[period::period], len(nodes)]):
            calls.append(Region(region.layer, nodes[start:stop], region.autocasts))
    return calls
