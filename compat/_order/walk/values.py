"""What the walk computes with.

Constants stand for themselves, and built-in containers are private copies that hold these values,
so Python's own operations can be applied to both without reaching any code of the user's.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import fx

from ..._base.code import Code
from ..._base.paths import AccessPath
from ..._base.static import MISSING


class CannotFollow(Exception):
    """The walk cannot go on. The message says why."""


class OutOfBudget(CannotFollow):
    """The walk has used up its budget."""


class ReachedBreak(Exception):
    """The walk has reached the graph break that ended the trace."""


class Raised(Exception):
    """The walked code raises an exception of the class `args[0]`."""


class Unknowable(Exception):
    """The result of a built-in operation depends on a value that the walk does not have."""


class Unprintable:
    """A value whose text the walk does not know. Printing a live object would run its code."""

    __slots__ = ()

    def _refuse(self, *_: object) -> NoReturn:
        raise Unknowable

    __repr__ = __str__ = __format__ = _refuse


class Unknown(Unprintable):
    """A value that the walk cannot compute. Whatever depends on it is unknown too."""

    __eq__ = __hash__ = __bool__ = Unprintable._refuse


class Load(NamedTuple):
    """The moment at which the code loaded a live tensor."""

    number: int
    # The node that came last before.
    after: fx.Node | None


class Marker(enum.Enum):
    # The interpreter's own filler on the stack, below or above a callable.
    NULL = enum.auto()


UNKNOWN = Unknown()
NULL = Marker.NULL


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Loaded(Unprintable):
    """A live value and the way to it. On the stack, it is still lazy."""

    live: Any
    path: AccessPath | None
    # It was reached through a module, which made a tensor an attribute of 2.3's graph.
    is_owned: bool


@dataclass(eq=False, repr=False, slots=True)
class Tensor(Unprintable):
    """A tensor or NumPy array. Each field may be unknown."""

    node: fx.Node | None = None
    example: object = None
    origin: Loaded | None = None
    # The number of the call that returned this and left no node, as Identity does.
    via: int | None = None
    load: Load | None = None
    # What the code has assigned to attributes of a tensor that it has computed.
    fields: dict[str, Value] | None = None


@dataclass(eq=False, repr=False, slots=True)
class Object(Unprintable):
    """Any other object: a live one, or one that the walked code made."""

    cls: type
    live: Any = MISSING
    path: AccessPath | None = None
    is_owned: bool = False
    # The list, tuple, dict or constant that an instance of such a subclass also is.
    content: Any = MISSING
    # What the walked code has assigned. The live object is never changed.
    fields: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False, repr=False, slots=True)
class Cell(Unprintable):
    value: Value = MISSING


@dataclass(eq=False, repr=False, slots=True)
class Function(Unprintable):
    code: CodeType
    globals: dict[str, Any]
    defaults: tuple[Value, ...] = ()
    keyword_defaults: dict[str, Value] = field(default_factory=dict)
    closure: tuple[Cell, ...] = ()


@dataclass(eq=False, repr=False, slots=True)
class Bound(Unprintable):
    """A method with its receiver, or a partial application."""

    function: Value
    args: tuple[Value, ...]
    kwargs: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False, repr=False, slots=True)
class Polyfill(Unprintable):
    """The walk's own version of a function. It gets the walk before its arguments."""

    function: Callable[..., Value]


@dataclass(eq=False, repr=False, slots=True)
class NativeMethod(Unprintable):
    """A method that is not walked into. Its receiver is its first argument."""

    name: str


@dataclass(eq=False, repr=False, slots=True)
class Super(Unprintable):
    after: type
    receiver: Object


CONSTANTS = {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes}
CONSTANTS |= {range, CodeType, torch.Size, torch.dtype, torch.device, torch.layout}
CONSTANTS |= {torch.memory_format, torch.finfo, torch.iinfo}
CALLABLES = (Function, Bound, Polyfill, NativeMethod)

Constant: TypeAlias = "bool | int | float | complex | str | bytes | range | torch.dtype | None"
Container: TypeAlias = (
    "list[Value] | tuple[Value, ...] | dict[Any, Value] | set[Any] | deque[Value]"
)
Value: TypeAlias = (
    "Loaded | Tensor | Object | Function | Bound | Polyfill | NativeMethod | Super | Unknown"
    " | Marker | Constant | Container | slice | Iterator[Value]"
)
Keywords: TypeAlias = "dict[str, Value]"


def run_builtin(function: Code, *args: object, **kwargs: object) -> Value:
    """Apply one of Python's own operations to the walk's values."""
    try:
        result: Value = function(*args, **kwargs)
    except (Unknowable, TypeError, AttributeError):
        return UNKNOWN
    except (LookupError, StopIteration, ValueError, ArithmeticError) as error:
        raise Raised(type(error)) from None
    return result
