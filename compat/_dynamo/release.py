"""What each torch release does to a backend's arguments."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

import torch


class Release(NamedTuple):
    # Dynamo itself follows 2.3's convention.
    is_reference: bool = False
    # Dynamo's graph holds a module's weights itself, under 2.3's names.
    keeps_weights: bool = False
    # `nn_module_stack` tells two calls of one inlined layer apart.
    numbers_calls: bool = True
    # A float that Dynamo was asked to specialise is no longer wrapped and guarded in Python.
    specialises_floats: bool = False
    # An entry of Dynamo's cache points at its backend without keeping it alive.
    borrows_backends: bool = False
    # The floats to specialise are listed by their sources, and not by their symbols' names.
    lists_float_sources: bool = False
    # An `autograd.Function` that gets one tensor twice loses one of the two gradients.
    drops_repeated_gradients: bool = False
    # Eager attention uses the CPU's fused kernel also on other than four dimensions.
    fuses_any_attention: bool = False


# A row holds from its release up to the next row. The last also serves releases yet to come.
_RELEASES = {
    (0, 0): Release(is_reference=True, keeps_weights=True, numbers_calls=False),
    (2, 4): Release(keeps_weights=True, numbers_calls=False, borrows_backends=True),
    (2, 5): Release(numbers_calls=False, borrows_backends=True),
    (2, 6): Release(borrows_backends=True, lists_float_sources=True),
    (2, 7): Release(borrows_backends=True),
    (2, 9): Release(),
    (2, 10): Release(specialises_floats=True),
    (2, 11): Release(specialises_floats=True, drops_repeated_gradients=True),
    (2, 13): Release(specialises_floats=True),
    (2, 14): Release(specialises_floats=True, fuses_any_attention=True),
}


def _number_of(version: str) -> tuple[int, int]:
    match = re.match(r"(\d+)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else (sys.maxsize, 0)


def release_of(version: str) -> Release:
    """Return the row for a version such as `2.3.1.post100` or `2.17.0.dev20270101`."""
    return _RELEASES[max(first for first in _RELEASES if first <= _number_of(version))]


def since(minor: int) -> bool:
    """Tell whether this is torch 2.`minor` or later, and so must have a name that came with it.

    A read with a default would go on in silence if a later release moved the name.
    """
    return (2, minor) <= _NUMBER


_NUMBER = _number_of(str(torch.__version__))
RELEASE = release_of(str(torch.__version__))
# Without the marks of a build, such as `+cpu` or `.post100`.
VERSION = re.split(r"\+|\.post", str(torch.__version__))[0]
