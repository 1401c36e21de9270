"""Digest tensors that are not on the CPU, without moving them there.

On CUDA a Triton kernel reads them once. Elsewhere torch's operators take several passes.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence

import torch

from ..._dynamo.execution.dispatch import without_modes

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
    flat = [in_memory_order(tensor) for tensor in tensors]
    by_kernel = [tensor for tensor in flat if suits_kernel(tensor)]
    by_operators = [tensor for tensor in flat if not suits_kernel(tensor)]
    numbers: dict[int, int] = {}
    if by_kernel:
        numbers.update(zip(map(id, by_kernel), kernel_reader(by_kernel)(), strict=True))
    if by_operators:
        found = torch.stack([_digest(tensor) for tensor in by_operators]).tolist()
        numbers.update(zip(map(id, by_operators), found, strict=True))
    return [numbers[id(tensor)] for tensor in flat]


def suits_kernel(tensor: torch.Tensor) -> bool:
    """Tell whether the fast kernel can read this tensor, whose elements lie side by side."""
    has_whole_words = tensor.data_ptr() % 4 == 0 and tensor.nbytes % 4 == 0 and tensor.nbytes > 0
    return tensor.is_cuda and has_whole_words and _has_kernel(tensor.device)


def kernel_reader(tensors: Sequence[torch.Tensor]) -> Callable[[], list[int]]:
    """Return a function that digests the memory which these tensors have now, on their device."""
    from .cuda_kernel import Reader

    return Reader(tensors, _factors(tensors[0].device)[1])


@functools.cache
def _has_kernel(device: torch.device) -> bool:
    """Tell whether Triton is installed, and can compile for this device."""
    try:
        with without_modes():
            probe = torch.zeros(1, device=device)
            kernel_reader([probe])()
    except Exception:
        logging.getLogger("compat").debug("weights are digested without Triton", exc_info=True)
        return False
    return True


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
