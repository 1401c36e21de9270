"""What the walk computes with.

Constants stand for themselves, and built-in containers are private copies that hold these values,
so Python's own operations can be applied to both without reaching any code of the user's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from torch import fx

from .._paths import Path
from .._static import MISSING


class Lost(Exception):
    """The walk cannot go on. The message says why."""


class Exhausted(Lost):
    """The walk has used up its budget."""


class Ended(Exception):
    """The walk has reached the graph break that ended the trace."""


class Raised(Exception):
    """The walked code raises an exception of the class `args[0]`."""


class Unknowable(Exception):
    """The result of a built-in operation depends on a value that the walk does not have."""


class _Unknown:
    def _refuse(self, *_: Any) -> NoReturn:
        raise Unknowable

    __eq__ = __hash__ = __bool__ = __str__ = __format__ = _refuse


UNKNOWN: Any = _Unknown()
NULL: Any = object()


@dataclass(eq=False, slots=True)
class Lazy:
    """A live value that has been loaded, and not yet touched."""

    live: Any
    path: Path | None
    # It was reached through a module, which made a tensor an attribute of 2.3's graph.
    owned: bool


@dataclass(eq=False, slots=True)
class Tensor:
    """A tensor or NumPy array. Each field may be unknown."""

    node: fx.Node | None = None
    example: Any = None
    origin: Lazy | None = None
    # The call of a layer that left no node, such as Identity, and returned this.
    via: Any = None


@dataclass(eq=False, slots=True)
class Object:
    """Any other object: a live one, or one that the walked code made."""

    cls: type
    live: Any = MISSING
    path: Path | None = None
    owned: bool = False
    # The list, tuple, dict or constant that an instance of such a subclass also is.
    content: Any = MISSING
    # What the walked code has assigned. The live object is never changed.
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Cell:
    value: Any = MISSING


@dataclass(eq=False, slots=True)
class Function:
    code: CodeType
    globals: dict[str, Any]
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)
    closure: tuple[Cell, ...] = ()


@dataclass(eq=False, slots=True)
class Bound:
    """A method with its receiver, or a partial application."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Model:
    """A callable of the walk's own. It gets the walk before its arguments."""

    function: Callable[..., Any]


@dataclass(eq=False, slots=True)
class Super:
    after: type
    receiver: Any


def natively(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply one of Python's own operations to the walk's values."""
    try:
        return function(*args, **kwargs)
    except (Unknowable, TypeError):
        return UNKNOWN
    except (LookupError, StopIteration, ValueError, ArithmeticError) as error:
        raise Raised(type(error)) from None
