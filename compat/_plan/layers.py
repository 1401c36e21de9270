"""Decide which inlined layers become one node again."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import fx, nn

from .._analysis.result import AnalysedInput, Analysis
from .._dynamo.effects import Effects
from .._dynamo.examples import example_of, is_scalar, storages
from .._dynamo.modules import called_module
from .._layers.matching import (
    Endangered,
    LayerCall,
    Operand,
    Unfoldable,
    has_user_code,
    map_operands,
)
from .._layers.regions import Region
from .._rewrite.layout import HeldLayer
from .._rewrite.passes.identities import InsertIdentities
from .._rewrite.passes.layers import Call, FoldLayers, NodeValue
from .._rewrite.twins import tensors_of
from .problems import Problem

_REMEDY = "Pass weights='attributes' if the backend needs no layers"


@dataclass(frozen=True)
class Folds:
    identities: InsertIdentities | None = None
    layers: FoldLayers | None = None
    held: Mapping[int, HeldLayer] = field(default_factory=dict)
    # The inputs that those layers hold, and of these, the ones that are changed in place.
    weights: tuple[AnalysedInput, ...] = ()
    written: frozenset[fx.Node] = frozenset()
    # Those that nothing outside the layers uses.
    enclosed: frozenset[AnalysedInput] = frozenset()
    floats: frozenset[str] = frozenset()
    problems: tuple[Problem, ...] = ()


def plan_layers(
    analysis: Analysis, changing: frozenset[AnalysedInput], with_identities: bool
) -> Folds:
    assert analysis.layers is not None
    matcher, inputs = analysis.layers.matcher, {one.node: one for one in analysis.inputs}
    work = [(region, call) for region, call in _work(analysis) if region.nodes or with_identities]
    changed = Effects(analysis.gm.graph).written if work else set()
    folded: list[tuple[LayerCall | None, Call]] = []
    float_inputs = [one.node for one in analysis.inputs if one.role == "float"]
    covered: set[fx.Node] = set()
    held: dict[int, HeldLayer] = {}
    weights: dict[AnalysedInput, None] = {}
    # By weight that is changed in place, the layer that holds it.
    writers: dict[fx.Node, int] = {}
    failures: list[tuple[Region, bool, Unfoldable]] = []
    for region, call in work:
        if covered.intersection(region.nodes):
            continue
        layer, nodes = region.layer, matcher.weights(region.layer)
        own = [inputs[node] for node in nodes.values() if node in inputs]
        written = {key: n for key, n in nodes.items() if changed & storages(example_of(n))}
        is_method = call.is_method if call else not analysis.layers.modules.is_layer(layer)
        try:
            if changing.intersection(own):
                raise Unfoldable("its weights change from call to call")
            _check_written(layer, written, writers, inputs)
            folded.append((call, _call(analysis, region, call, own, is_method)))
        except Unfoldable as reason:
            failures.append((region, is_method, reason))
            continue
        covered.update(region.nodes)
        writers.update(dict.fromkeys(written.values(), id(layer)))
        weights.update(dict.fromkeys(own))
        names = frozenset(one.node.name for one in own) | _floats(set(region.nodes), float_inputs)
        source, earlier = analysis.layers.modules.source(layer), held.get(id(layer))
        is_called = not is_method or bool(earlier and earlier.is_called)
        names |= earlier.inputs if earlier else frozenset()
        held[id(layer)] = HeldLayer(source, names, is_called, has_user_code(layer))
    methods = (node for node in analysis.gm.graph.nodes if node.op == "call_method")
    forwards = {node.name: target for node in methods if (target := called_module(node))}
    calls = tuple(made for _, made in folded if made.nodes)
    return Folds(
        _identities(analysis, folded),
        FoldLayers(calls, forwards) if calls or forwards else None,
        held,
        tuple(weights),
        frozenset(writers),
        frozenset(one for one in weights if covered.issuperset(one.node.users)),
        _floats(covered, float_inputs),
        tuple(_problems(analysis, failures)),
    )


def _work(analysis: Analysis) -> Iterator[tuple[Region, LayerCall | None]]:
    """Each region with the walk's call, if any. A call of `forward` goes before its parts."""
    assert analysis.layers is not None and analysis.walk is not None
    layers, calls = analysis.layers, analysis.walk.calls
    tagged = {region.nodes[-1]: region for region in layers.regions}
    # Then another wrapper has been here, or this torch keeps layers itself.
    has_layers = any(node.op == "call_module" for node in analysis.gm.graph.nodes)
    known: dict[Region, LayerCall] = {}
    for call in calls:
        nodes = call.region.nodes
        region = tagged.get(layers.matcher.counterpart(nodes[-1])) if nodes else None  # type: ignore[arg-type]
        if region and region.layer is call.region.layer:
            known[region] = call
        elif _is_untagged(call, analysis) and (nodes or not has_layers):
            yield call.region, call
    yield from ((region, known.get(region)) for region in layers.regions)


def _is_untagged(call: LayerCall, analysis: Analysis) -> bool:
    """It is a call of `forward`, or one without nodes, and belongs to no other part of a split."""
    assert analysis.layers is not None and analysis.walk is not None
    if call.region.nodes:
        return call.is_method and analysis.is_whole
    if analysis.is_whole:
        return True
    users = [
        node
        for node, operands in analysis.walk.operands.items()
        if node.op != "output" and any(operand.via == call.number for operand in operands)
    ]
    own = [analysis.layers.matcher.counterpart(node) for node in users]
    if not users and call.after:
        own = [analysis.layers.matcher.counterpart(call.after)]
    return not own or any(node and node.op.startswith("call") for node in own)


def _check_written(
    layer: nn.Module,
    written: Mapping[int, fx.Node],
    writers: Mapping[fx.Node, int],
    inputs: Mapping[fx.Node, AnalysedInput],
) -> None:
    """AOTAutograd fails on a tensor that is changed in place and that it is given twice."""
    counts = collections.Counter(id(tensor) for _, tensor in tensors_of(layer)) if written else {}
    for key, node in written.items():
        is_passed = node in inputs and not inputs[node].owned
        if is_passed or counts[key] > 1 or writers.get(node, id(layer)) != id(layer):
            raise Endangered("it shares a weight that the graph changes in place")


def _call(
    analysis: Analysis,
    region: Region,
    call: LayerCall | None,
    weights: list[AnalysedInput],
    is_method: bool,
) -> Call:
    assert analysis.layers is not None
    source = analysis.layers.modules.source(region.layer)
    location = analysis.locate(source)
    path = analysis.paths.get(id(region.layer), location.path)
    if not (path and source and all(one.location.path for one in weights)):
        raise Unfoldable("Dynamo cannot guard it")
    match = analysis.layers.matcher.match(region, call)
    args, kwargs = map_operands(match.arguments, _value)
    return Call(
        id(region.layer),
        source,
        analysis.declaration.naming(path),
        args,
        kwargs,
        match.example,
        is_method,
        tuple(node.name for node in region.nodes),
        {node.name: indices for node, indices in match.results.items()},
    )


def _value(operand: Operand) -> NodeValue:
    assert operand.node is not None
    return NodeValue(operand.node.name, None if operand.via is None else f"call {operand.via}")


def _identities(
    analysis: Analysis, folded: list[tuple[LayerCall | None, Call]]
) -> InsertIdentities | None:
    assert analysis.layers is not None and analysis.walk is not None
    own = analysis.layers.matcher.counterpart
    inside = {name for _, made in folded if made.is_method for name in made.nodes[:-1]}
    calls = {}
    for call, made in folded:
        if call and not made.nodes:
            after = own(call.after)
            if after is None or after.name not in inside:
                calls[f"call {call.number}"] = made, after.name if after else None
    users = {}
    for node, operands in analysis.walk.operands.items() if calls else ():
        found = [Operand(own(operand.node), operand.via) for operand in operands]
        if user := own(node):
            users[user.name] = tuple(_value(operand) for operand in found if operand.node)
    return InsertIdentities(calls, users) if calls else None


def _floats(covered: set[fx.Node], float_inputs: list[fx.Node]) -> frozenset[str]:
    """The float inputs that lead into these nodes. A restored layer reads its own `eps`."""
    found = set()
    for placeholder in float_inputs:
        reached = list(placeholder.users)
        for node in reached:
            if node in covered:
                found.add(placeholder.name)
            elif is_scalar(node):
                reached.extend(node.users)
    return frozenset(found)


def _problems(
    analysis: Analysis, failures: list[tuple[Region, bool, Unfoldable]]
) -> Iterator[Problem]:
    assert analysis.layers is not None and analysis.walk is not None
    modules = analysis.layers.modules
    if failures:
        strict = [f for f in failures if not f[1] and not isinstance(f[2], Endangered)]
        region, _, why = (strict or failures)[0]
        path = analysis.paths.get(
            id(region.layer), analysis.locate(modules.source(region.layer)).path
        )
        name = analysis.declaration.rebase(path) if path else "?"
        more = f" and {len(failures) - 1} more" if len(failures) > 1 else ""
        text = f"the layer {name}{more} cannot be a call_module node: {why}. {_REMEDY}"
        yield Problem(text, is_strict=bool(strict))
    elif not analysis.walk.completed and nn.Identity in map(type, modules.by_id.values()):
        yield Problem(
            "Identity layers may be missing from the graph, because the code could not be "
            f"followed to its end. {_REMEDY}"
        )
