"""Gather what is known about a graph's inputs: from Dynamo, and from walking the frame."""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from .._base import static
from .._base.paths import AccessPath, Key
from .._dynamo.frame import Frame, current_frame
from .._dynamo.graphs import by_first_use
from .._dynamo.inputs import GraphInput, describe, is_marked_static, traced_dimensions
from .._dynamo.modules import Modules
from .._dynamo.release import RELEASE
from .._dynamo.sources import Locator, is_gradient, size_path
from .._layers.matching import Matcher
from .._layers.regions import find_regions
from .._records import Input, Kind, tensor_paths
from .._walk import search
from .._walk.result import Trace, WalkResult
from .._walk.rules import is_fixed_integer
from .._walk.values import Loaded
from .declaration import Declaration
from .function import TracedFunction
from .result import AnalysedInput, Analysis, Layers
from .sizes import Size, place_sizes


def analyse(gm: fx.GraphModule) -> Analysis:
    frame = current_frame(gm)
    locate = Locator(frame.locals, frame.globals) if frame else Locator({}, {})
    given = describe(gm.graph, locate)
    layers, walk = None, None
    if frame and not RELEASE.is_reference:
        layers, walk = _walk(frame, gm.graph, given, locate)
    touches = walk.touches if walk else {}

    paths = {one.key: one.location.path for one in given if one.location.path}
    paths |= {key: touch.path for key, touch in touches.items() if touch.path}
    by_node = {one.node: one for one in given}
    by_use = [by_node[node] for node in by_first_use(gm.graph)]
    sequence = [one.key for one in given] if RELEASE.is_reference else _sequence(by_use, walk)
    dimensions = traced_dimensions(frame, given, locate)
    fixed = frozenset(key for key, touch in touches.items() if _had_no_symbol(touch))
    sizes: dict[GraphInput, Size] = {}
    if dimensions and not RELEASE.is_reference:
        sizes = place_sizes((key for key in sequence if key not in fixed), given, dimensions)[1]

    declaration = Declaration(frame)
    inputs = {}
    for one in given:
        path, size = paths.get(one.key), sizes.get(one)
        owned = _is_owned(one, touches.get(one.key), layers)
        spelled = _spelled(one, size, paths, locate, declaration)
        record = Input(_kind(one, path, owned, declaration), spelled)
        inputs[one] = AnalysedInput(
            **vars(one), path=path, owned=owned, record=record, size_name=size and size.name
        )
    function = _function(gm.graph, frame, declaration, [inputs[one].record for one in by_use])
    return Analysis(
        gm=gm,
        frame=frame,
        locate=locate,
        declaration=declaration,
        function=function,
        inputs=tuple(inputs.values()),
        sequence=tuple(sequence),
        paths=paths,
        dimensions=dimensions,
        static=fixed,
        walk=walk,
        layers=layers,
    )


def _walk(
    frame: Frame, graph: fx.Graph, given: list[GraphInput], locate: Locator
) -> tuple[Layers, WalkResult]:
    """The walk follows all that Dynamo traced, of which `graph` may be a part."""
    modules = Modules(frame)
    layers = whole = Layers(modules, find_regions(graph, modules), Matcher(frame, graph, given))
    if graph is not frame.graph:
        given = describe(frame.graph, locate)
        matcher = Matcher(frame, frame.graph, given)
        whole = Layers(modules, find_regions(frame.graph, modules), matcher)
    walked = [one for one in given if one.role in ("tensor", "array", "int")]
    nodes = {one.key: one.node for one in walked}
    movable = frozenset(one.key for one in walked if one.role == "array" or not one.location.owned)
    return layers, search.walk(Trace(frame, nodes, movable, modules, whole.regions, whole.matcher))


def _sequence(by_use: list[GraphInput], walk: WalkResult | None) -> list[Key]:
    """The order of the touches. First use places an input that the walk did not touch."""
    touches = walk.touches if walk else {}
    ahead_of: dict[Key, list[Key]] = {}
    pending: list[Key] = []
    for one in by_use:
        if one.key not in touches and one.role != "size":
            pending.append(one.key)
        elif one.key in touches and walk and walk.completed:
            ahead_of[one.key], pending = pending, []
    return [key for known in touches for key in (*ahead_of.get(known, ()), known)] + pending


def _had_no_symbol(touch: Loaded) -> bool:
    if touch.path and type(touch.live) is int:
        return is_fixed_integer(touch.live, touch.path, touch.owned)
    return touch.owned and static.home(touch.live) != "numpy"


def _is_owned(one: GraphInput, touch: Loaded | None, layers: Layers | None) -> bool:
    """Mirrors `VariableBuilder.wrap_tensor`. A NumPy value was an input wherever it came from."""
    if one.role == "array" or is_gradient(one.source):  # Each training step makes new gradients.
        return False
    if touch.owned if touch else one.location.owned:
        return True
    if one.role != "tensor" or one.location.owned or not layers or not is_marked_static(one.value):
        return False
    # Dynamo has since taken to marking any tensor that it has met on a module.
    return not layers.modules.holds(one.value)


def _kind(one: GraphInput, path: AccessPath | None, owned: bool, declared: Declaration) -> Kind:
    if one.role == "size":
        return "size"
    if path is None or one.role == "other":
        return "other"
    if one.role in ("int", "float"):
        return "scalar"
    if owned or (one.location.owned and str(path) == str(one.location.path)):
        return "weight"
    if declared.is_argument(path):
        return "argument"
    return "global" if path.chain()[0].step == "global" else "other"


def _spelled(
    one: GraphInput,
    size: Size | None,
    paths: Mapping[Key, AccessPath],
    locate: Locator,
    declared: Declaration,
) -> str:
    path = paths.get(one.key)
    if one.role == "size" and one.source is not None:
        holder, what, axis = locate.dimension(one.source)
        if size:
            holder, what, axis = paths.get(size.holder, holder), *size.dimension[:2]
        path = size_path(holder and declared.rebase(holder), what, axis)
    return str(declared.rebase(path)) if path else one.node.name


def _function(
    graph: fx.Graph, frame: Frame | None, declared: Declaration, by_use: list[Input]
) -> TracedFunction:
    code, function = declared.code, declared.function
    if frame is None or code is None:
        return TracedFunction.guessed(graph)
    tensors = tensor_paths(by_use)
    return TracedFunction(
        code,
        code.co_filename,
        code.co_firstlineno,
        code.co_name,
        static.home(function) if function else str(frame.globals.get("__name__", "")),
        frame.written_code is not frame.code,
        tuple(record.path for record in by_use if record.path in tensors),
    )
