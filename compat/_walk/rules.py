"""When torch 2.3 touched a value. The first touch of a tensor made its placeholder.

Each rule names the function of 2.3.1's `torch._dynamo` that it mirrors. Whatever has no rule here
touches nothing: loading a variable, taking an item from a container, putting one in, returning,
yielding. `tests/programs/constructs.py` has programs that show the rules.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from .._base import static
from .._base.paths import AccessPath
from .state import Walk
from .values import UNKNOWN, Function, Keywords, Object, Tensor, Value


def is_fixed_integer(value: int, path: AccessPath, owned: bool) -> bool:
    """`VariableBuilder.wrap_literal`: 0, 1, a global, a default or a module's got no symbol."""
    steps = path.chain()
    is_default = any(step.key in ("__defaults__", "__kwdefaults__") for step in steps)
    return value in (0, 1) or steps[0].step == "global" or is_default or owned


def owns_attributes(walk: Walk, target: Object) -> bool:
    """`VariableBuilder.wrap_module`: an unspecialised module was an ordinary object.

    Its tensors were then inputs, unless it was itself reached through a specialised module.
    """
    if not target.owned or not static.is_a(target.live, nn.Module):
        return target.owned
    if walk.heap.touches[id(target.live)].owned:
        return True
    is_assigned = id(target.live) in walk.trace.assigned
    return not is_assigned and not walk.trace.modules.is_unspecialised(target.live)


def load_global_or_attribute(walk: Walk, value: Value) -> Value:
    """`LOAD_GLOBAL`, `var_getattr` and `bind_args`: globals, attributes and closures, at once."""
    return walk.heap.touch(value)


def load_member(walk: Walk, value: Value) -> Value:
    """`register_attr_or_module`: indexing or listing a module made a new node each time."""
    return walk.heap.touch_anew(value)


def store(walk: Walk, value: Value, *, shared: bool) -> Value:
    """`STORE_FAST`: the value. Not in a higher-order operator, nor for a helper's closure cell."""
    is_helpers_cell = shared and len(walk.frames) > 1
    return value if walk.in_subgraph or is_helpers_cell else walk.heap.touch(value)


def operand(walk: Walk, value: Value) -> Value:
    """`LazyVariableTracker.realize`: whatever is called, iterated, tested or asked for its type."""
    return walk.heap.touch(value)


def operands(walk: Walk, *values: Value) -> list[Any]:
    """`BuiltinVariable.call_function`: operators and built-ins, left to right, not their items."""
    return [walk.heap.touch(value) for value in values]


def as_constant(walk: Walk, value: Value) -> Any:
    """`as_python_constant`: keys, and what Python itself computes with, with all their items."""
    return walk.heap.settle(value)


def branch(walk: Walk, value: Value) -> Value:
    """`generic_jump`: the value, and its items up to the first that is not a constant."""
    walk.heap.is_constant(value)
    return walk.heap.touch(value)


def compare_lengths(walk: Walk, left: Value, right: Value) -> None:
    """`COMPARE_OP`: sequences of unlike length, up to the first item that is no constant."""
    walk.heap.is_constant([left, right])


def enter_function(walk: Walk, args: Sequence[Value]) -> None:
    """`InliningInstructionTranslator.inline_call_`: the first argument alone."""
    operands(walk, *args[:1])


def call_nested_function(walk: Walk, function: Function) -> None:
    """`NestedUserFunctionVariable.bind_args`: without a closure, its defaults, as for a class."""
    if not function.closure:
        construct(walk, function.defaults, function.keyword_defaults)


def graph_operation(walk: Walk, args: Iterable[Value], kwargs: Keywords) -> list[Tensor]:
    """`proxy_args_kwargs`: for tensor methods and layers, all in writing order, items too."""
    return list(walk.heap.tensors([*args, *kwargs.values()]))


def construct(walk: Walk, args: Iterable[Value], kwargs: Keywords) -> None:
    """`check_constant_args`: in writing order, items too, up to the first that is no constant."""
    walk.heap.is_constant([*args, *kwargs.values()])


def torch_question(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> None:
    """`TorchInGraphFunctionVariable.call_function`: as for a class, then the positional ones."""
    construct(walk, args, kwargs)
    operands(walk, *args)


def torch_function(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> list[Tensor]:
    """The same, for one that leaves a node. Then all the rest."""
    torch_question(walk, args, kwargs)
    return graph_operation(walk, args, kwargs)


def opaque_call(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> Value:
    """No rule of 2.3's, but a guess at what code that the walk cannot see into has touched."""
    touches = walk.heap.touches
    before = len(touches)
    graph_operation(walk, args, kwargs)
    fresh = list(touches)[before:] if len(touches) > before + 1 else ()
    if sum(key in walk.trace.inputs for key in fresh) > 1:
        walk.suspect("it passes inputs to code that cannot be followed", before)
    return UNKNOWN
