"""The options of `wrap`, checked."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from ._records import Received
from .errors import OptionError

Order = Literal["2.3", "signature", "native"]
Weights = Literal["modules", "attributes", "inputs"]
Floats = Literal["constants", "inputs"]
Sizes = Literal["inputs", "tensors"]


@dataclass(frozen=True)
class Options:
    """The options of `wrap`.

    Pickles name this class. One from 1.0.0 lacks `sizes`, and so gets the default.
    """

    order: Order = "2.3"
    weights: Weights = "modules"
    floats: Floats = "constants"
    pins: tuple[Received, ...] = ()
    strict: bool = False
    isolate: bool = False
    sizes: Sizes = "inputs"

    def __post_init__(self) -> None:
        flag = (False, True)
        choices = {
            "order": get_args(Order),
            "weights": get_args(Weights),
            "floats": get_args(Floats),
            "sizes": get_args(Sizes),
        }
        for name, allowed in (choices | {"strict": flag, "isolate": flag}).items():
            value = getattr(self, name)
            if type(value) is not type(allowed[0]) or value not in allowed:
                listed = ", ".join(map(repr, allowed))
                raise OptionError(
                    f"{name}={value!r} is not an option of wrap. Use one of {listed}."
                )

    def over(self, inner: Options) -> Options:
        """Return these options, with those of `inner` for any that is left at its default."""
        default = vars(Options())
        chosen = {name: value for name, value in vars(self).items() if value != default[name]}
        return Options(**(vars(inner) | chosen))
