"""What each torch release does to a backend's arguments."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch


class Release(NamedTuple):
    # Dynamo itself follows 2.3's convention.
    is_reference: bool = False
    # `nn_module_stack` tells two calls of one inlined layer apart.
    numbers_calls: bool = True


# A row holds from its release up to the next row. The last also serves releases yet to come.
_RELEASES = {
    (0, 0): Release(is_reference=True, numbers_calls=False),
    (2, 4): Release(numbers_calls=False),
    (2, 6): Release(),
}


def release_of(version: str) -> Release:
    """The row for a version such as `2.3.1.post100`, `2.13.0+cpu` or `2.17.0.dev20270101`."""
    found = re.match(r"(\d+)\.(\d+)", version)
    number = (int(found[1]), int(found[2])) if found else max(_RELEASES)
    return _RELEASES[max(first for first in _RELEASES if first <= number)]


RELEASE = release_of(str(torch.__version__))
