"""When torch 2.3 realised a lazy value. Realising a tensor for the first time made its placeholder.

Each rule names the function of 2.3.1's `torch._dynamo` that it mirrors. Whatever has no rule here
realises nothing: loading a variable, taking an item from a container, putting one in, returning,
yielding. `tests/programs/constructs.py` has programs that show the rules.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ..._base import static
from ..._base.paths import AccessPath, NumberKey
from ..._dynamo.examples import dimensions, example_of, expression
from .state import Walk
from .values import UNKNOWN, Function, Keywords, Loaded, Object, Tensor, Value


def is_fixed_integer(value: int, path: AccessPath, is_owned: bool) -> bool:
    """Tell whether 2.3 gave this integer no symbol. Mirrors `wrap_literal`."""
    steps = path.chain()
    is_default = any(step.key in ("__defaults__", "__kwdefaults__") for step in steps)
    return value in (0, 1) or steps[0].step == "global" or is_default or is_owned


def owns_attributes(walk: Walk, target: Object) -> bool:
    """Tell whether the object's tensors became attributes. Mirrors `wrap_module`.

    An unspecialised module was an ordinary object. Its tensors were inputs, unless it was itself
    reached through a specialised module.
    """
    if not target.is_owned or not static.is_a(target.live, nn.Module):
        return target.is_owned
    if walk.heap.realised[id(target.live)].is_owned:
        return True
    is_assigned = id(target.live) in walk.trace.assigned
    return not is_assigned and not walk.trace.modules.is_unspecialised(target.live)


def load_global_or_attribute(walk: Walk, value: Value) -> Value:
    """Realise a global, attribute or closure variable. Mirrors `LOAD_GLOBAL`."""
    return _realise_in_place(walk, value)


def _realise_in_place(walk: Walk, value: Value) -> Value:
    """Realise a value. A dropped integer keeps its path, so that `compute_with` knows it later."""
    realised = walk.heap.realise(value)
    return value if _integer_key(value) in walk.trace.dropped else realised


def _integer_key(value: Value) -> NumberKey | None:
    is_integer = isinstance(value, Loaded) and type(value.live) is int
    return NumberKey(str(value.path)) if is_integer else None  # type: ignore[union-attr]


def compute_with(walk: Walk, *values: Value) -> None:
    """Note the dynamic integers of which 2.3 made a node here. Mirrors `SymNodeVariable`.

    That kept their placeholders. A branch on one, or `range`, left only a guard.
    """
    for key in filter(None, map(_integer_key, values)):
        walk.note_measured(key)


def read_sizes(walk: Walk, key: int, sizes: Sequence[object]) -> None:
    """Note a dropped tensor of which 2.3 made a node here. Mirrors `_method_size_stride`.

    It did unless the sizes were constants. An earlier operation may have fixed a symbol that the
    tensor shares with an input.
    """
    symbols = [symbol for size in sizes for symbol in dimensions(size)]
    fixed = {d.first_symbol for d in symbols if type(d.expression) is int}
    if fixed and walk.cursor.claimed:
        examples = map(example_of, walk.trace.inputs.values())
        fixed &= {d.first_symbol for example in examples for d in dimensions(example)}
        symbols = [symbol for symbol in symbols if symbol.first_symbol not in fixed]
    if symbols or any(type(expression(size)) is not int for size in sizes):
        walk.note_measured(key)


def make_input(walk: Walk, tensor: object) -> Value:
    """Realise an input that Dynamo makes itself. Mirrors `_nn_param_via_prefix_insert`."""
    return walk.heap.load_realised(tensor)


def load_member(walk: Walk, value: Value) -> Value:
    """Realise a module's member anew each time. Mirrors `register_attr_or_module`."""
    return walk.heap.realise_anew(value)


def store(walk: Walk, value: Value, *, shared: bool) -> Value:
    """Realise a value that is stored to a name. Mirrors `STORE_FAST`.

    That did not happen in a higher-order operator, nor for a helper's closure cell.
    """
    is_helpers_cell = shared and len(walk.frames) > 1
    return value if walk.in_subgraph or is_helpers_cell else _realise_in_place(walk, value)


def operand(walk: Walk, value: Value) -> Value:
    """Realise what is called, iterated, tested or asked for its type."""
    return walk.heap.realise(value)


def operands(walk: Walk, *values: Value) -> list[Any]:
    """Realise operands left to right, but not their items. Mirrors `BuiltinVariable`."""
    return [walk.heap.realise(value) for value in values]


def as_constant(walk: Walk, value: Value) -> Any:
    """Realise a key or other constant with all its items. Mirrors `as_python_constant`."""
    return walk.heap.realise_deeply(value)


def branch(walk: Walk, value: Value) -> Value:
    """Realise a condition, and its items up to the first non-constant. Mirrors `generic_jump`."""
    walk.heap.is_constant(value)
    return walk.heap.realise(value)


def compare_lengths(walk: Walk, left: Value, right: Value) -> None:
    """Realise sequences of unlike length up to the first non-constant. Mirrors `COMPARE_OP`."""
    walk.heap.is_constant([left, right])


def enter_function(walk: Walk, args: Sequence[Value]) -> None:
    """Realise the first argument of a Python function alone. Mirrors `inline_call_`."""
    operands(walk, *args[:1])


def call_nested_function(walk: Walk, function: Function) -> None:
    """Realise the defaults of a function without a closure. Mirrors `bind_args`."""
    if not function.closure:
        construct(walk, function.defaults, function.keyword_defaults)


def graph_operation(walk: Walk, args: Iterable[Value], kwargs: Keywords) -> list[Tensor]:
    """Realise all arguments and items, and return the tensors. Mirrors `proxy_args_kwargs`."""
    return list(walk.heap.tensors([*args, *kwargs.values()]))


def construct(walk: Walk, args: Iterable[Value], kwargs: Keywords) -> None:
    """Realise arguments and items up to the first non-constant. Mirrors `check_constant_args`."""
    walk.heap.is_constant([*args, *kwargs.values()])


def torch_query(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> None:
    """Realise the arguments of a torch function that leaves no node.

    They go as for a class, and then the positional ones. Mirrors `TorchInGraphFunctionVariable`.
    """
    construct(walk, args, kwargs)
    operands(walk, *args)


def torch_function(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> list[Tensor]:
    """Realise the arguments of a torch function that leaves a node. Return the tensors."""
    torch_query(walk, args, kwargs)
    return graph_operation(walk, args, kwargs)


def opaque_call(walk: Walk, args: Sequence[Value], kwargs: Keywords) -> Value:
    """Guess what code that the walk cannot see into has realised. This is no rule of 2.3's."""
    realised = walk.heap.realised
    before = len(realised)
    graph_operation(walk, args, kwargs)
    fresh = list(realised)[before:] if len(realised) > before + 1 else ()
    if sum(key in walk.trace.inputs for key in fresh) > 1:
        walk.note_doubt("it passes inputs to code that cannot be followed", before)
    return UNKNOWN
