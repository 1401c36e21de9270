"""Calls to modules, and the methods of torch's module containers."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn

from ...._base import static
from ...._base.paths import AccessPath, SliceKey, Step
from ...._base.static import MISSING, inherits
from ...._dynamo.examples import example_of
from ...._dynamo.modules import has_hooks, layer_key
from ...._dynamo.release import RELEASE
from ...layers.matching import LayerCall
from ...layers.proof import Arguments
from ...layers.regions import Region, region_between
from .. import attributes, protocols, rules, tensors
from ..state import Walk
from ..values import CannotFollow, Keywords, Object, Polyfill, Tensor, Value, run_builtin


def call(walk: Walk, module: Object, /, *args: Value, **kwargs: Value) -> Value:
    """Call a module. A layer claims its nodes, and any other module is walked into."""
    if "_orig_mod" in _store(module, "_modules"):  # A module that was compiled on its own.
        return walk.call(attributes.get(walk, module, "_orig_mod"), args, kwargs)
    modules = walk.trace.modules
    if module.live is MISSING or walk.in_subgraph or not modules.is_one_node(module.live):
        return _with_hooks(walk, module, args, kwargs)
    if has_hooks(module.live):  # A subclass, whose hooks 2.3 traced around one node.
        return _with_hooks(walk, module, args, kwargs)
    operands = rules.graph_operation(walk, args, kwargs)
    arguments = _arguments(walk, args, kwargs)
    is_method = not modules.is_layer(module.live)
    node = walk.cursor.claim(layer_key(module.live))
    if node is None:
        before = walk.cursor.latest
        result = rules.operand(walk, _inline(walk, module, args, kwargs))
        if not operands or result is not operands[0]:
            return result
        number = len(walk.findings.calls)
        given = operands[0]
        layer_call = LayerCall(Region(module.live, []), arguments, is_method, number, before)
        walk.findings.calls.append(layer_call)
        return Tensor(given.node, given.example, given.origin, number, given.load)
    region = walk.cursor.regions.get(node)
    walk.findings.note_use(region.nodes if region else [node], operands)
    if region is None:
        return tensors.from_node(node)
    walk.findings.calls.append(layer_call := LayerCall(region, arguments, is_method))
    if len(region.nodes) == 1 and not isinstance(example_of(node), tuple):
        return tensors.from_node(node)
    parts = walk.trace.matcher.result_of(layer_call)
    if isinstance(parts, tuple):
        return tensors.from_result(parts, parts)
    if parts is None and not RELEASE.numbers_calls and isinstance(example_of(node), torch.Tensor):
        return Tensor(example=example_of(node))  # The last node may belong to a second call.
    return tensors.from_node(parts if isinstance(parts, fx.Node) else node)


def call_forward(walk: Walk, module: Object, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Call a layer's `forward`, and note its nodes, which have no tag to go by."""
    operands = rules.graph_operation(walk, args, kwargs)
    cursor = walk.cursor
    calls = walk.findings.calls
    if cursor.has_forward_call(module.live) and (node := cursor.claim(layer_key(module.live))):
        walk.findings.note_use([node], operands)
        return tensors.from_node(node)
    arguments = _arguments(walk, args, kwargs)
    start = len(cursor.claimed)
    result = _inline(walk, module, args, kwargs)
    if claimed := cursor.claimed[start:]:
        first = cursor.regions[claimed[0]].nodes[0] if claimed[0] in cursor.regions else claimed[0]
        calls.append(LayerCall(region_between(module.live, first, claimed[-1]), arguments, True))
    return result


def _arguments(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> Arguments:
    """Return a layer's arguments as constants and `Operand`s."""
    given = rules.as_constant(walk, (tuple(args), kwargs))
    arguments: Arguments = fx.node.map_aggregate(given, tensors.as_operand)  # type: ignore[arg-type]
    return arguments


def _inline(walk: Walk, module: Object, args: Sequence[Value], kwargs: Keywords) -> Value:
    return walk.call(attributes.lookup(walk, module, "forward"), args, kwargs)


def _with_hooks(walk: Walk, module: Object, args: tuple[Value, ...], kwargs: Keywords) -> Value:
    """Walk a module's `forward` and the forward hooks around it."""

    def run(store: str, key: int, *values: Value) -> Any:
        hook = protocols.content(attributes.get(walk, module, store))[key]
        return rules.operand(walk, walk.call(hook, [module, *values]))

    for key in _store(module, "_forward_pre_hooks"):
        if key in _store(module, "_forward_pre_hooks_with_kwargs"):
            args, kwargs = run("_forward_pre_hooks", key, args, kwargs) or (args, kwargs)
        elif (changed := run("_forward_pre_hooks", key, args)) is not None:
            args = changed if type(changed) is tuple else (changed,)
    if static.class_attribute(module.cls, "forward") is nn.Sequential.forward:
        result = _in_sequence(walk, module, [*args, *kwargs.values()][0], step="child")
    else:
        result = walk.call(attributes.get(walk, module, "forward"), args, kwargs)
    for key in _store(module, "_forward_hooks"):
        extra = [kwargs] if key in _store(module, "_forward_hooks_with_kwargs") else []
        if (changed := run("_forward_hooks", key, args, *extra, result)) is not None:
            result = changed
    return result


def _store(module: Object, name: str) -> dict[Any, object]:
    store: dict[object, object] = static.instance_dict(module.live).get(name, {})
    return store


def _member(walk: Walk, module: Object, name: str, step: Step, key: object) -> Value:
    """Return a child or weight of a module, named after the way in which it is reached."""
    if module.live is MISSING:  # A slice, whose members are known.
        return module.fields[name]
    path = module.path and AccessPath(module.path, step, key)
    is_owned = rules.owns_attributes(walk, module)
    return rules.load_member(walk, walk.heap.load(static.stored(module.live, name), path, is_owned))


def _is_keyed(module: Object) -> bool:
    return inherits(module.cls, nn.ModuleDict, nn.ParameterDict)


def _names(module: Object) -> list[str]:
    if module.live is MISSING:
        return list(module.fields)
    holds_weights = inherits(module.cls, nn.ParameterList, nn.ParameterDict)
    return list(_store(module, "_parameters" if holds_weights else "_modules"))


def _members(walk: Walk, module: Object, step: Step = "child") -> Keywords:
    return {
        name: _member(walk, module, name, step, name if step == "child" else index)
        for index, name in enumerate(_names(module))
    }


def _in_sequence(walk: Walk, module: Object, input: Value, step: Step = "entry") -> Value:
    """Call a Sequential's members in turn.

    2.3 unrolled the call of one itself. It traced `super().forward`, whose loop goes by index.
    """
    for index, name in enumerate(_names(module)):
        member = _member(walk, module, name, step, name if step == "child" else index)
        input = walk.call(member, [input])
    return input


def _item(walk: Walk, module: Object, key: Value) -> Value:
    key = rules.operand(walk, key)
    names = _names(module)
    chosen = key if _is_keyed(module) else run_builtin(operator.getitem, names, key)
    if type(chosen) is str:
        return _member(walk, module, chosen, "entry", key)
    if type(chosen) is not list:
        raise CannotFollow("it indexes a module container with an unknown value")
    members = {
        name: _member(walk, module, name, "sliced", SliceKey(names.index(name), repr(key), index))
        for index, name in enumerate(map(str, chosen))
    }
    return Object(module.cls, fields=members)


def _iterate(walk: Walk, module: Object) -> Value:
    return iter(_names(module) if _is_keyed(module) else _members(walk, module, "entry").values())


def _descend(
    live: nn.Module, path: AccessPath | None, store: str, recurse: Value
) -> Iterator[tuple[str, object, AccessPath | None]]:
    """Yield the name, value and path of all that `named_parameters` or its like lists."""
    attributes = static.instance_dict(live)
    if store == "_modules":
        yield "", live, path
    else:
        yield from (
            (k, v, path and AccessPath(path, "child", k)) for k, v in attributes[store].items()
        )
    if not recurse:
        return
    for name, child in attributes["_modules"].items():
        if child is not None:
            below = path and AccessPath(path, "child", name)
            for inner, value, way in _descend(child, below, store, recurse):
                yield f"{name}.{inner}".rstrip("."), value, way


def _listing(store: str, named: bool) -> Polyfill:
    """Return the polyfill for `parameters`, `named_buffers` or their like."""

    def listing(
        walk: Walk, module: Object, *args: Value, recurse: Value = True, **_: Value
    ) -> Value:
        recurse = args[0] if args and not named else recurse
        members: dict[int, tuple[str, Value]] = {}
        for name, live, path in _descend(module.live, module.path, store, recurse):
            if live is not None and id(live) not in members:
                loaded = walk.heap.load(live, path, rules.owns_attributes(walk, module))
                members[id(live)] = name, rules.load_member(walk, loaded)
        return iter([(name, value) if named else value for name, value in members.values()])

    return Polyfill(listing)


# The methods of nn.Module and of the containers, by name. 2.3 did not trace through them.
METHODS = {
    "_wrapped_call_impl": Polyfill(call),
    "_call_impl": Polyfill(call),
    "forward": Polyfill(_in_sequence),
    "__init__": Polyfill(lambda walk, module: None),
    "__getattr__": Polyfill(attributes.lookup),
    "__setattr__": Polyfill(attributes.overwrite),
    "register_buffer": Polyfill(lambda walk, *args, **_: attributes.overwrite(walk, *args[:3])),
    "__getitem__": Polyfill(_item),
    "__len__": Polyfill(lambda walk, module: len(_names(module))),
    "__contains__": Polyfill(lambda walk, m, key: protocols.contains(walk, list(_names(m)), key)),
    "__iter__": Polyfill(_iterate),
    "keys": Polyfill(lambda walk, module: list(_names(module))),
    "values": Polyfill(lambda walk, module: list(_members(walk, module).values())),
    "items": Polyfill(lambda walk, module: list(_members(walk, module).items())),
    "children": Polyfill(lambda walk, module: iter(_members(walk, module).values())),
    "named_children": Polyfill(lambda walk, module: iter(_members(walk, module).items())),
    **{
        prefix + kind: _listing(f"_{kind}", named=bool(prefix))
        for prefix in ("", "named_")
        for kind in ("parameters", "buffers", "modules")
    },
}
