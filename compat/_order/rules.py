"""When torch 2.3 touched a value. The first touch of a tensor made its placeholder.

Whatever has no rule here touches nothing: loading a variable, taking an item from a container,
putting one in, returning, yielding.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._paths import Path
from .values import Function, Tensor

if TYPE_CHECKING:
    from .state import Walk


def is_fixed_integer(value: int, path: Path, owned: bool) -> bool:
    """2.3 made no symbol of 0 or 1, nor of a global, a default or a module's attribute."""
    steps = path.chain()
    is_default = any(step.key in ("__defaults__", "__kwdefaults__") for step in steps)
    return value in (0, 1) or steps[0].step == "global" or is_default or owned


def load_global_or_attribute(walk: Walk, value: Any) -> Any:
    """Globals, attributes, and the closure variables of a function being entered: at once."""
    return walk.touch(value)


def store(walk: Walk, value: Any, *, shared: bool) -> Any:
    """Storing to a name. Not inside a higher-order operator, nor to a helper's closure cell."""
    return value if walk.in_subgraph or (shared and walk.depth > 1) else walk.touch(value)


def operands(walk: Walk, *values: Any) -> list[Any]:
    """Operators, tests, indexing and built-ins: left to right, not into containers."""
    return [walk.touch(value) for value in values]


def branch(walk: Walk, value: Any) -> Any:
    """A branch on a container goes on into its items, up to the first that is not a constant."""
    walk.is_constant(value)
    return walk.touch(value)


def enter_function(walk: Walk, args: list[Any]) -> None:
    """A Python function is followed inside. Entering it touches the first argument alone."""
    operands(walk, *args[:1])


def call_nested_function(walk: Walk, function: Function) -> None:
    """One that the traced code defined, and that has no closure: its defaults, as for a class."""
    if not function.closure:
        construct(walk, list(function.defaults), function.keyword_defaults)


def graph_operation(walk: Walk, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Tensor methods, layers and higher-order operators: all, in writing order, items too."""
    return list(walk.tensors([*args, *kwargs.values()]))


def construct(walk: Walk, args: list[Any], kwargs: dict[str, Any]) -> None:
    """Calling a class: in writing order, items too, up to the first that is not a constant."""
    walk.is_constant([*args, *kwargs.values()])


def torch_question(walk: Walk, args: list[Any], kwargs: dict[str, Any]) -> None:
    """A torch function that leaves no node: as for a class, then the positional arguments."""
    construct(walk, args, kwargs)
    operands(walk, *args)


def torch_function(walk: Walk, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Any other: the same, and then all the rest."""
    torch_question(walk, args, kwargs)
    return graph_operation(walk, args, kwargs)
