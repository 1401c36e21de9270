"""The options of `wrap`, checked."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

from ._base.problem import NAMES
from ._records import Received
from .errors import OptionError

Order = Literal["2.3", "signature", "native"]
Weights = Literal["modules", "attributes", "inputs"]
Floats = Literal["constants", "inputs"]
Sizes = Literal["inputs", "tensors"]


@dataclass(frozen=True)
class Options:
    """The options of `wrap`.

    Pickles name this class. An older one lacks the last fields, and so gets their defaults.
    """

    order: Order = "2.3"
    weights: Weights = "modules"
    floats: Floats = "constants"
    pins: tuple[Received, ...] = ()
    strict: bool = False
    # None leaves this, and `reads_graph`, to the table of vendors.
    isolate: bool | None = None
    sizes: Sizes = "inputs"
    accept: tuple[str, ...] = ()
    spell_out: bool = False
    watch_weights: bool = True
    reads_graph: bool | None = None

    def __post_init__(self) -> None:
        choices = {
            "order": get_args(Order),
            "weights": get_args(Weights),
            "floats": get_args(Floats),
            "sizes": get_args(Sizes),
            **dict.fromkeys(("strict", "spell_out", "watch_weights"), (False, True)),
            **dict.fromkeys(("isolate", "reads_graph"), (False, True, None)),
        }
        for name, allowed in choices.items():
            value = getattr(self, name)
            if not any(type(value) is type(choice) and value == choice for choice in allowed):
                listed = ", ".join(map(repr, allowed))
                raise OptionError(
                    f"{name}={value!r} is not an option of wrap. Use one of {listed}."
                )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "reads_graph" not in state:  # Up to version 1.3.0, False was the default of `isolate`.
            vars(self).update(isolate=state.get("isolate") or None, reads_graph=None)

    def over(self, inner: Options) -> Options:
        """Return these options, with those of `inner` for any that is left at its default."""
        default = vars(Options())
        chosen = {name: value for name, value in vars(self).items() if value != default[name]}
        return Options(**(vars(inner) | chosen))


def options_from(*, accept: object = (), **others: Any) -> Options:
    """Return the options for these keywords of `wrap`, whose pins have been read."""
    return Options(accept=_accepted_names(accept), **others)


def _accepted_names(accept: object) -> tuple[str, ...]:
    """Return the names of the warnings to let pass, sorted. Raise OptionError for any other."""
    is_listing = isinstance(accept, Iterable) and not isinstance(accept, str)
    names: list[Any] = list(accept) if is_listing else [accept]  # type: ignore[call-overload]
    for name in names:
        if not isinstance(name, str) or name not in NAMES:
            raise OptionError(
                f"accept= has {name!r}, which is not the name of a warning. A message shows its "
                f"name in brackets. Known: {', '.join(sorted(NAMES))}."
            )
    return tuple(sorted(set(names)))
