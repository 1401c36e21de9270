"""Calls to modules, and the methods of torch's module containers."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from .. import _static
from .._dynamo.describe import example_of
from .._dynamo.regions import layer_key
from .._paths import Path, Step
from .._static import MISSING, inherits
from . import attributes, calls, protocols, rules, tensors
from .state import LayerCall, Walk
from .values import Lost, Model, Object, Tensor, natively


def call(walk: Walk, module: Object, /, *args: Any, **kwargs: Any) -> Any:
    if "_orig_mod" in _store(module, "_modules"):  # A module that was compiled on its own.
        return calls.call(walk, attributes.get(walk, module, "_orig_mod"), list(args), kwargs)
    if module.live is MISSING or walk.in_subgraph or module.live not in walk.task.layers:
        return _forward(walk, module, args, kwargs)
    operands = rules.graph_operation(walk, args, kwargs)
    made = LayerCall(module.live, walk.settle(list(args)), walk.settle(kwargs))
    node = walk.cursor.claim(layer_key(module.live))
    if node is None:
        return _without_node(walk, module, made, operands)
    made.region = walk.cursor.regions.get(node)
    if made.region is None:
        return tensors.from_node(node)
    walk.calls.append(made)
    for operand in operands:
        if operand.via:
            operand.via.users += made.region.nodes
    if len(made.region.nodes) == 1 and not isinstance(example_of(node), tuple):
        return tensors.from_node(node)
    result = walk.task.result_of(made)
    if isinstance(result, tuple):
        return tensors.from_result(result, result)
    return tensors.from_node(result if isinstance(result, fx.Node) else node)


def _without_node(walk: Walk, module: Object, made: LayerCall, operands: list[Tensor]) -> Any:
    made.after = walk.cursor.latest
    result = _forward(walk, module, tuple(made.args), made.kwargs)
    if not operands or result is not operands[0]:
        return result
    walk.calls.append(made)
    return Tensor(result.node, result.example, result.origin, via=made)


def _forward(walk: Walk, module: Object, args: Any, kwargs: dict[str, Any]) -> Any:
    def run(store: str, key: int, *values: Any) -> Any:
        hook = attributes.get(walk, module, store).content[key]
        return walk.touch(calls.call(walk, hook, [module, *values], {}))

    for key in _store(module, "_forward_pre_hooks"):
        if key in _store(module, "_forward_pre_hooks_with_kwargs"):
            args, kwargs = run("_forward_pre_hooks", key, args, kwargs) or (args, kwargs)
        elif (changed := run("_forward_pre_hooks", key, args)) is not None:
            args = changed if type(changed) is tuple else (changed,)
    result = calls.call(walk, attributes.get(walk, module, "forward"), list(args), kwargs)
    for key in _store(module, "_forward_hooks"):
        extra = [kwargs] * (key in _store(module, "_forward_hooks_with_kwargs"))
        if (changed := run("_forward_hooks", key, args, *extra, result)) is not None:
            result = changed
    return result


def _store(module: Object, name: str) -> Any:
    return _static.instance_dict(module.live).get(name, {})


def _member(walk: Walk, module: Object, name: str, step: Step, key: Any) -> Any:
    if module.live is MISSING:  # A slice, whose members are known.
        return module.fields[name]
    path = module.path and Path(module.path, step, key)
    return walk.touch(walk.load(_static.stored(module.live, name), path, module.owned))


def _is_keyed(module: Object) -> bool:
    return inherits(module.cls, nn.ModuleDict, nn.ParameterDict)


def _names(module: Object) -> list[str]:
    if module.live is MISSING:
        return list(module.fields)
    holds_weights = inherits(module.cls, nn.ParameterList, nn.ParameterDict)
    return list(_store(module, "_parameters" if holds_weights else "_modules"))


def _members(walk: Walk, module: Object, step: Step = "entry") -> dict[str, Any]:
    return {
        name: _member(walk, module, name, step, name if step == "child" else index)
        for index, name in enumerate(_names(module))
    }


def _in_sequence(walk: Walk, module: Object, value: Any) -> Any:
    for name in _names(module):
        value = calls.call(walk, _member(walk, module, name, "child", name), [value], {})
    return value


def _item(walk: Walk, module: Object, key: Any) -> Any:
    key, names = walk.touch(key), _names(module)
    chosen = key if _is_keyed(module) else natively(operator.getitem, names, key)
    if type(chosen) is str:
        return _member(walk, module, chosen, "entry", key)
    if type(chosen) is not list:
        raise Lost("it indexes a module container with an unknown value")
    members = {
        name: _member(walk, module, name, "sliced", (names.index(name), repr(key), index))
        for index, name in enumerate(chosen)
    }
    return Object(module.cls, fields=members)


def _descend(live: nn.Module, path: Path | None, store: str, recurse: Any) -> Iterator[Any]:
    """The name, value and path of all that `named_parameters` and its like list, with repeats."""
    own = _static.instance_dict(live)
    if store == "_modules":
        yield "", live, path
    else:
        yield from ((k, v, path and Path(path, "child", k)) for k, v in own[store].items())
    for name, child in own["_modules"].items() if recurse else ():
        if child is not None:
            for inner, *found in _descend(
                child, path and Path(path, "child", name), store, recurse
            ):
                yield f"{name}.{inner}".rstrip("."), *found


def _listing(store: str, named: bool) -> Model:
    def listing(walk: Walk, module: Object, *args: Any, recurse: Any = True, **_: Any) -> Any:
        recurse = args[0] if args and not named else recurse
        first: dict[Any, str] = {}
        for name, live, path in _descend(module.live, module.path, store, recurse):
            first.setdefault(walk.touch(walk.load(live, path, module.owned)), name)
        first.pop(None, None)
        return iter([(name, value) if named else value for value, name in first.items()])

    return Model(listing)


# The methods of nn.Module and of the containers, by name. 2.3 did not trace through them.
METHODS = {
    "_wrapped_call_impl": Model(call),
    "_call_impl": Model(call),
    "forward": Model(_in_sequence),
    "__init__": Model(lambda walk, module: None),
    "__getattr__": Model(lambda walk, module, name: attributes.lookup(walk, module, name)),
    "__setattr__": Model(lambda walk, *args: attributes.overwrite(walk, *args)),
    "register_buffer": Model(lambda walk, *args, **_: attributes.overwrite(walk, *args[:3])),
    "__getitem__": Model(_item),
    "__len__": Model(lambda walk, m: len(_names(m))),
    "__contains__": Model(lambda walk, m, key: protocols.contains(walk, _names(m), key)),
    "__iter__": Model(lambda w, m: iter(_names(m) if _is_keyed(m) else _members(w, m).values())),
    "keys": Model(lambda walk, module: _names(module)),
    "values": Model(lambda walk, module: list(_members(walk, module, "child").values())),
    "items": Model(lambda walk, module: list(_members(walk, module, "child").items())),
    "children": Model(lambda walk, module: iter(_members(walk, module, "child").values())),
    "named_children": Model(lambda walk, module: iter(_members(walk, module, "child").items())),
    **{
        prefix + kind: _listing(f"_{kind}", named=bool(prefix))
        for prefix in ("", "named_")
        for kind in ("parameters", "buffers", "modules")
    },
}
