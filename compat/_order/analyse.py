"""Gather what is known about a graph's inputs: from Dynamo, and from walking the frame."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import fx, nn

from .._base import static
from .._base.function import TracedFunction
from .._base.paths import AccessPath, Key
from .._dynamo import dropped
from .._dynamo.frame import Frame, current_frame
from .._dynamo.graphs import by_first_use, is_ddp_part, source_of
from .._dynamo.inputs import (
    GraphInput,
    describe_inputs,
    is_marked_static,
    made_parameters,
    random_values,
)
from .._dynamo.modules import Modules, is_sharded
from .._dynamo.release import RELEASE
from .._dynamo.sources import Locator, is_gradient, size_path
from .._dynamo.trace_order import restore_trace_order
from .._records import Input, Kind, tensor_paths
from .declaration import Declaration
from .layers.matching import Matcher
from .layers.regions import Region, find_regions
from .result import AnalysedInput, Analysis, WalkedFrame
from .sizes import Size, place_sizes
from .walk import search
from .walk.result import Trace, WalkResult
from .walk.rules import is_fixed_integer
from .walk.values import Loaded


def analyse(gm: fx.GraphModule, restores_inputs: bool = False) -> Analysis:
    """Return each input's path and kind, and how torch 2.3 treated that value.

    With `restores_inputs`, Dynamo's inputs are followed by those that only 2.3 passed.
    """
    frame = current_frame(gm)
    if frame and restores_inputs:
        restore_trace_order(frame, gm)
    locate = Locator(frame.locals, frame.globals) if frame else Locator({}, {})
    inputs = describe_inputs(gm.graph, locate)
    traced = dropped.symbolic_values(frame, locate)
    walked = None
    if frame and not RELEASE.is_reference:
        walked = _walk(frame, gm.graph, inputs, traced, locate)
    realised = walked.walk.realised if walked else {}
    static_keys = frozenset(key for key, value in realised.items() if _had_no_symbol(value))
    dimensions = dropped.traced_dimensions(traced, inputs)
    given_count = len(inputs)
    missing = []
    if restores_inputs and walked and not is_ddp_part(gm):
        keys = [key for key in realised if key in walked.walk.measured and key not in static_keys]
        missing = [key for key in keys if not dropped.can_be_passed(traced[key], locate)]
        values = [traced[key] for key in keys if key not in missing]
        inputs = inputs + dropped.as_inputs(values, inputs, locate)
        inputs = dropped.keeping_apart(dropped.symbols_kept_apart(values), inputs, dimensions)
    restored = inputs[given_count:]
    by_node = {given.node: given for given in inputs}
    by_use = [by_node[node] for node in by_first_use(gm.graph)] + restored

    paths = {given.key: given.location.path for given in inputs if given.location.path}
    paths |= {key: value.path for key, value in realised.items() if value.path}
    order = [given.key for given in inputs]
    sizes: dict[GraphInput, Size] = {}
    if not RELEASE.is_reference:
        order = _reference_order(by_use, walked.walk if walked else None)
        sizes = place_sizes((k for k in order if k not in static_keys), inputs, dimensions).sizes

    declaration = Declaration(frame)
    texts = _distinct_paths(
        {
            given: _path_text(given, sizes.get(given), paths, locate, declaration)
            for given in inputs
        },
        order,
    )
    analysed = {}
    for given in inputs:
        path = paths.get(given.key)
        size = sizes.get(given)
        is_owned = _is_owned(given, walked)
        analysed[given] = AnalysedInput(
            **vars(given),
            path=path,
            is_owned=is_owned,
            is_replaced=is_owned and walked is not None and _is_replaced(given, walked.walk),
            record=Input(_kind(given, path, is_owned, declaration), texts[given]),
            size_name=size.name if size else None,
        )
    records_by_use = [analysed[given].record for given in by_use]
    return Analysis(
        gm=gm,
        locate=locate,
        declaration=declaration,
        function=_traced_function(gm.graph, frame, declaration, records_by_use),
        inputs=tuple(analysed.values()),
        restored=tuple(analysed[given] for given in restored),
        missing=tuple(missing),
        reference_order=tuple(order),
        paths=paths,
        dimensions=dimensions,
        static_keys=static_keys,
        walked=walked,
    )


def weight_paths(module: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Return the path of each of these weights of a backend's graph, as the user would write it."""
    frame = current_frame(module) if isinstance(module, fx.GraphModule) else None
    locate = Locator(frame.locals, frame.globals) if frame else Locator({}, {})
    declaration = Declaration(frame)
    paths = {name: locate(source_of(module, name)).path for name in names}
    return {
        name: str(declaration.declared_path(path) if path else name) for name, path in paths.items()
    }


def _walk(
    frame: Frame,
    graph: fx.Graph,
    inputs: list[GraphInput],
    traced: Mapping[Key, dropped.Traced],
    locate: Locator,
) -> WalkedFrame:
    """Walk the frame's bytecode beside Dynamo's whole graph. `graph` may be a part of that."""
    modules = Modules(frame)
    regions = all_regions = _regions_or_none(graph, modules)
    matcher = whole_matcher = Matcher(frame, graph, inputs)
    if graph is not frame.graph:
        inputs = describe_inputs(frame.graph, locate)
        all_regions = _regions_or_none(frame.graph, modules)
        whole_matcher = Matcher(frame, frame.graph, inputs)
    inputs = [given for given in inputs if given.role in ("tensor", "array", "int")]
    nodes = {given.key: given.node for given in inputs}
    movable = frozenset(i.key for i in inputs if i.role == "array" or not i.location.is_owned)
    trace = Trace(
        frame,
        nodes,
        movable,
        modules,
        all_regions or [],
        whole_matcher,
        {key: value.example for key, value in traced.items() if key not in nodes},
        made_parameters(inputs),
        random_values(inputs),
    )
    return WalkedFrame(frame, search.walk(trace), modules, regions, matcher)


def _regions_or_none(graph: fx.Graph, modules: Modules) -> list[Region] | None:
    """Return the nodes of each inlined layer, or None if finding them fails.

    Given None, the walk follows the layers' own bytecode.
    """
    try:
        return find_regions(graph, modules)
    except Exception:  # Planning the layers tries again, and reports it.
        return None


def _reference_order(by_use: list[GraphInput], walk: WalkResult | None) -> list[Key]:
    """Return the order in which the walk realised values. Other inputs follow their first use."""
    realised = walk.realised if walk else {}
    ahead_of: dict[Key, list[Key]] = {}
    unseen: list[Key] = []
    for graph_input in by_use:
        if graph_input.key not in realised and graph_input.role != "size":
            unseen.append(graph_input.key)
        elif graph_input.key in realised and walk and walk.is_complete:
            ahead_of[graph_input.key] = unseen
            unseen = []
    return [key for seen in realised for key in (*ahead_of.get(seen, ()), seen)] + unseen


def _had_no_symbol(value: Loaded) -> bool:
    """Tell whether 2.3 took this integer, or this tensor's sizes, for constants."""
    if value.path and type(value.live) is int:
        return is_fixed_integer(value.live, value.path, value.is_owned)
    return value.is_owned and static.module_name(value.live) != "numpy"


def _is_owned(graph_input: GraphInput, walked: WalkedFrame | None) -> bool:
    """Tell whether torch 2.3 made this input an attribute or a constant (its `wrap_tensor`)."""
    # A NumPy value was always an input. So is a gradient, of which each step makes a new one.
    if graph_input.role == "array" or is_gradient(graph_input.source):
        return False
    realised = walked.walk.realised.get(graph_input.key) if walked else None
    if realised.is_owned if realised else graph_input.location.is_owned:
        return True
    if graph_input.role != "tensor" or graph_input.location.is_owned or walked is None:
        return False
    return is_marked_static(graph_input.value)


def _is_replaced(weight: GraphInput, walk: WalkResult) -> bool:
    is_weight = weight.role == "tensor" and weight.location.path is not None
    return is_weight and (
        weight.key in walk.changed or is_sharded(weight.location.outermost_module)
    )


def _kind(
    graph_input: GraphInput, path: AccessPath | None, is_owned: bool, declaration: Declaration
) -> Kind:
    if graph_input.role == "size":
        return "size"
    if path is None or graph_input.role == "other":
        return "other"
    if graph_input.role in ("int", "float"):
        return "scalar"
    if is_owned or (graph_input.location.is_owned and str(path) == str(graph_input.location.path)):
        return "weight"
    if declaration.is_argument(path):
        return "argument"
    return "global" if path.chain()[0].step == "global" else "other"


def _path_text(
    graph_input: GraphInput,
    size: Size | None,
    paths: Mapping[Key, AccessPath],
    locate: Locator,
    declaration: Declaration,
) -> str:
    """Return the expression that gives an input's value, as the user would write it."""
    path = paths.get(graph_input.key)
    if graph_input.role == "size" and graph_input.source is not None:
        tensor, kind, axis = locate.dimension(graph_input.source)
        if size:
            tensor = paths.get(size.tensor_key, tensor)
            kind = size.dimension.kind
            axis = size.dimension.axis
        path = size_path(tensor and declaration.declared_path(tensor), kind, axis)
    return str(declaration.declared_path(path)) if path else graph_input.node.name


def _distinct_paths(texts: Mapping[GraphInput, str], order: list[Key]) -> dict[GraphInput, str]:
    """Return the paths with a number on each repeat, as for two keys that are written alike."""
    ranks = {key: rank for rank, key in enumerate(order)}
    counts = Counter[str]()
    distinct = {}
    for given in sorted(texts, key=lambda given: ranks.get(given.key, len(ranks))):
        counts[text := texts[given]] += 1
        is_repeat = counts[text] > 1 and given.role != "size"
        distinct[given] = f"{text} #{counts[text]}" if is_repeat else text
    return distinct


def _traced_function(
    graph: fx.Graph, frame: Frame | None, declaration: Declaration, by_use: list[Input]
) -> TracedFunction:
    code = declaration.code
    function = declaration.function
    if frame is None or code is None:
        return TracedFunction.guessed(graph)
    tensors = tensor_paths(by_use)
    return TracedFunction(
        code,
        code.co_filename,
        code.co_firstlineno,
        code.co_name,
        static.module_name(function) if function else str(frame.globals.get("__name__", "")),
        is_resumed=frame.written_code is not frame.code,
        first_use=tuple(record.path for record in by_use if record.path in tensors),
    )
