"""Digest many CUDA tensors with one launch of a Triton kernel. Importing this needs Triton."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

# One program of the kernel reads a chunk of so many rows and columns of 32-bit words.
_ROWS = 16
_COLUMNS = 1024


@triton.jit  # type: ignore[untyped-decorator, misc]
def _digest_chunks(chunks, factors, totals, rows: tl.constexpr, columns: tl.constexpr):  # type: ignore[no-untyped-def]
    """Add each chunk's digest to its tensor's total."""
    chunk = chunks + tl.program_id(0).to(tl.int64) * 4
    words = tl.load(chunk).to(tl.pointer_type(tl.int32))
    count = tl.load(chunk + 1).to(tl.int32)
    column = tl.arange(0, columns)
    sums = tl.zeros([columns], tl.int64)
    for row in tl.static_range(rows):
        position = row * columns + column
        values = tl.load(words + position, mask=position < count, other=0)
        sums += values.to(tl.int64) * tl.load(factors + columns + row)
    digest = tl.sum(sums * tl.load(factors + column), 0) + tl.load(chunk + 3) * tl.load(factors)
    # Each step is reversible, and together they keep changes in two chunks from cancelling.
    mixed = digest.to(tl.uint64, bitcast=True)
    mixed = (mixed ^ (mixed >> 32)) * tl.load(factors + 1).to(tl.uint64, bitcast=True)
    mixed = mixed ^ (mixed >> 29)
    tl.atomic_add(totals + tl.load(chunk + 2), mixed.to(tl.int64, bitcast=True))


class Reader:
    """Reads the memory that some flat tensors of whole words have now. It does not hold them."""

    def __init__(self, tensors: Sequence[torch.Tensor], factors: torch.Tensor) -> None:
        """Take tensors on one device, and enough random odd numbers there."""
        self._factors = factors
        self._count = len(tensors)
        size = _ROWS * _COLUMNS
        addresses = torch.tensor([tensor.data_ptr() for tensor in tensors], device="cpu")
        lengths = torch.tensor([tensor.nbytes // 4 for tensor in tensors], device="cpu")
        counts = (lengths + size - 1) // size
        owners = torch.repeat_interleave(counts)
        numbers = torch.arange(len(owners), device="cpu") - (counts.cumsum(0) - counts)[owners]
        left = (lengths[owners] - numbers * size).clamp(max=size)
        # For each chunk: its address, its number of words, its tensor, and its place in that.
        table = [addresses[owners] + numbers * size * 4, left, owners, numbers]
        self._chunks = torch.stack(table, 1).to(factors.device)

    def __call__(self) -> list[int]:
        """Return each tensor's digest."""
        totals = self._chunks.new_zeros(self._count)
        kernel: Any = _digest_chunks
        with torch.cuda.device(totals.device):
            kernel[(len(self._chunks),)](self._chunks, self._factors, totals, _ROWS, _COLUMNS)
        return totals.tolist()
