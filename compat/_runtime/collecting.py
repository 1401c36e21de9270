"""Run the cycle collector for the weights of dropped models.

A graph module is a reference cycle, so the weights that it holds wait for a full collection, which
Python seldom starts. Emptying the graph instead would damage a backend that has kept it.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable

import torch

# With this much to gain, collecting is worth its tenth of a second at any time.
_LARGE_BYTES = 2**26
_dropped = weakref.WeakValueDictionary[int, torch.Tensor]()


def note_dropped(weights: Iterable[torch.Tensor]) -> None:
    _dropped.update({id(weight): weight for weight in weights})


def collect_if_large() -> None:
    """Collect now, if the dropped weights take much memory."""
    if sum(weight.numel() * weight.element_size() for weight in _dropped.values()) >= _LARGE_BYTES:
        collect_if_any()


def collect_if_any() -> None:
    """Collect if a dropped weight is still alive, unless the user has turned the collector off."""
    if _dropped and gc.isenabled() and not sys.is_finalizing():
        _dropped.clear()
        gc.collect()
