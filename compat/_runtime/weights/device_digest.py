"""Digest tensors that are not on the CPU with torch's operators, without moving them there."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

# A tensor is read in blocks of so many rows and columns of 32-bit words.
_ROWS = 1024
_COLUMNS = 4096


def in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as a flat, contiguous tensor, which is a view unless they have gaps."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    ordered = tensor.permute(axes)
    for axis, stride in enumerate(ordered.stride()):
        if stride == 0 and ordered.size(axis) > 1:
            ordered = ordered.narrow(axis, 0, 1)
    ordered = ordered.resolve_conj().resolve_neg().contiguous()
    # A single element counts as contiguous whatever its stride is.
    return ordered.as_strided([ordered.numel()], [1])


def digests_on_device(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return a 64-bit digest of each plain tensor's bits. All are on one device."""
    return torch.stack([_digest(in_memory_order(tensor)) for tensor in tensors]).tolist()


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sum of the words, each times a random odd factor for its row and for its column.

    So one changed word always shows, and any other change all but certainly.
    """
    data = tensor.view(torch.uint8)
    if data.numel() % 4 == 0 and data.storage_offset() % 4 == 0:
        data = data.view(torch.int32)
    row_factors, column_factors = _factors(tensor.device)
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    for block in data.split(_ROWS * _COLUMNS):
        whole = len(block) // _COLUMNS * _COLUMNS
        sums = (block[:whole].view(-1, _COLUMNS) * column_factors).sum(1)
        rest = (block[whole:] * column_factors[: len(block) - whole]).sum()
        total = (total + (sums * row_factors[: len(sums)]).sum()) * row_factors[-1] + rest
    return total


@functools.cache
def _factors(device: torch.device) -> tuple[torch.Tensor, ...]:
    counts = [_ROWS + 1, _COLUMNS]
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randint(-(2**62), 2**62, (sum(counts),), generator=generator, device="cpu")
    return tuple((numbers * 2 + 1).to(device).split(counts))
