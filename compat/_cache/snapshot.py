"""Notice that a model's weights have been updated, without keeping a copy of them.

A version counter misses `weight.data += ...`, fused optimizers and a batch norm's statistics. So on
the CPU the values are compared too: all of a small weight's, and evenly spread parts of a large
one. On another device that would make each call wait for the device.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence

import torch

from .._dynamo.dispatch import storage_id, version_reader

# The weights share this many bytes that are compared at each call, and each gets the minimum.
_TOTAL_BYTES, _MIN_BYTES = 2**18, 2**10
_WINDOWS = 8
# Multiples of this never fall into step with the rows of a matrix.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Snapshot:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._version_of = version_reader()
        self._versioned = [weight for weight in weights if not weight.is_inference()]
        self._dense = [weight for weight in weights if storage_id(weight) != id(weight)]
        self._geometry = self._read_geometry()
        # Offloading a model must free its memory, so the storages are not held. A weight's new
        # storage may get the address of the old one, which is why their deaths are noted.
        self._dead_storages: list[object] = []
        self._storages = [
            weakref.ref(weight.untyped_storage(), self._dead_storages.append)
            for weight in self._dense
        ]
        share = max(_TOTAL_BYTES // max(len(weights), 1), _MIN_BYTES)
        self._windows = [window for weight in self._dense for window in _windows(weight, share)]
        self._values = b"".join(self._windows)

    def _read_geometry(self) -> tuple[list[int], list[int]]:
        versions = list(map(self._version_of, self._versioned))
        return versions, list(map(torch.Tensor.data_ptr, self._dense))

    def has_changed(self) -> bool:
        """Tell whether a weight has been updated since the snapshot was made."""
        # The values come last. Where a weight has moved, its windows may point at freed memory.
        if self._dead_storages or self._read_geometry() != self._geometry:
            return True
        return b"".join(self._windows) != self._values


def _windows(weight: torch.Tensor, size: int) -> Iterator[memoryview]:
    """Yield views of about `size` bytes in all of a weight's memory, if that is the CPU's."""
    storage = weight.untyped_storage()
    if weight.device.type != "cpu" or not weight.numel() or not storage.nbytes():
        return
    last = sum(
        (count - 1) * step for count, step in zip(weight.shape, weight.stride(), strict=True)
    )
    left = storage.data_ptr() + storage.nbytes() - weight.data_ptr()
    length = min((last + 1) * weight.element_size(), left)
    memory = memoryview((ctypes.c_char * length).from_address(weight.data_ptr()))
    if length <= size:
        yield memory
        return
    width, spacing = size // _WINDOWS, length // _WINDOWS
    for number in range(_WINDOWS):
        start = number * spacing + int(number * _GOLDEN_RATIO % 1 * (spacing - width))
        yield memory[start : start + width]
