"""Digest whole tensors, so that any update of a weight shows without a copy of it being kept.

A version counter would miss `weight.data += ...`, fused optimizers and a batch norm's statistics.
"""

from __future__ import annotations

import ctypes
import functools
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
import xxhash
from torch import nn

from ..._dynamo.execution.dispatch import is_transformed, plain_parts, without_modes

# Off the CPU, a tensor is read in blocks of so many rows and columns of 32-bit words.
_ROWS, _COLUMNS = 1024, 4096
# On the CPU, threads share the tensors from this size on, piece by piece.
_LARGE_BYTES, _PIECE_BYTES = 2**18, 2**21
# With less to read than this, a thread saves no more time than its start takes.
_BYTES_PER_THREAD = 2**23
_PLAIN_CLASSES = (torch.Tensor, nn.Parameter)
_xxh3 = xxhash.xxh3_128_digest
_memory_at = ctypes.pythonapi["PyMemoryView_FromMemory"]
_memory_at.argtypes = ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
_memory_at.restype = ctypes.py_object
_READ_ONLY = 0x100


def digests(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    """Return for each tensor a value that is equal only while its bits and its memory are."""
    by_name: dict[str, object] = {}
    large: dict[str, memoryview] = {}
    unusual: dict[str, torch.Tensor] = {}
    for name, tensor in tensors.items():
        is_plain = type(tensor) in _PLAIN_CLASSES and tensor.layout is torch.strided
        if is_plain and tensor.is_cpu and not tensor.is_quantized and _is_one_block(tensor):
            address, size, bits = tensor.data_ptr(), tensor.nbytes, None
            if address and size >= _LARGE_BYTES:
                large[name] = _memory_at(address, size, _READ_ONLY)
            elif address:
                bits = _xxh3(_memory_at(address, size, _READ_ONLY))
            by_name[name] = address, tensor.shape, tensor.dtype, bits
        else:
            unusual[name] = tensor
    for name, piece_digests in _digests_by_pieces(large).items():
        by_name[name] = by_name[name], piece_digests
    if unusual:
        with without_modes():
            by_name.update(_digests_by_parts(unusual))
    return by_name


def _digests_by_pieces(memories: Mapping[str, memoryview]) -> dict[str, list[bytes]]:
    """Digest each piece of these memories. The result does not depend on the number of threads."""
    names, pieces = [], []
    for name, memory in memories.items():
        for start in range(0, len(memory), _PIECE_BYTES):
            names.append(name)
            pieces.append(memory[start : start + _PIECE_BYTES])
    by_name: dict[str, list[bytes]] = {name: [] for name in memories}
    for name, digest in zip(names, _digest_in_threads(pieces), strict=True):
        by_name[name].append(digest)
    return by_name


def _digest_in_threads(pieces: Sequence[memoryview]) -> list[bytes]:
    """Digest the pieces with as many threads as torch may use, this one among them.

    The threads end with the call, so that a process can still be forked.
    """
    waiting = deque(enumerate(pieces))
    by_number: dict[int, bytes] = {}

    def digest_waiting_pieces() -> None:
        with suppress(IndexError):  # No piece is left.
            while True:
                number, piece = waiting.popleft()
                # A hash object lets other threads run meanwhile. Before xxhash 4, `_xxh3` does not.
                by_number[number] = xxhash.xxh3_128(piece).digest()

    helpers = min(torch.get_num_threads(), sum(map(len, pieces)) // _BYTES_PER_THREAD) - 1
    if helpers < 1:
        digest_waiting_pieces()
    else:
        with ThreadPoolExecutor(helpers, thread_name_prefix="compat") as pool:
            with suppress(RuntimeError):  # The main thread has ended, or no thread can start.
                for _ in range(helpers):
                    pool.submit(digest_waiting_pieces)
            digest_waiting_pieces()
    return [by_number[number] for number in range(len(pieces))]


def _is_one_block(tensor: torch.Tensor) -> bool:
    """Tell whether the elements lie side by side, in memory that the tensor still has."""
    if tensor.is_nested or not tensor.is_contiguous() or is_transformed(tensor):
        return False
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    return end <= tensor.untyped_storage().nbytes()


def _has_its_memory(tensor: torch.Tensor) -> bool:
    """Tell whether its storage has all the elements. Offloading resizes a storage to nothing."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    end = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps) + 1
    return not tensor.numel() or end * tensor.itemsize <= tensor.untyped_storage().nbytes()


def _digests_by_parts(tensors: Mapping[str, torch.Tensor]) -> dict[str, object]:
    """Digest tensors of any kind. Each device is waited for once."""
    by_name: dict[str, object] = {}
    pending: dict[torch.device, list[tuple[list[object], torch.Tensor]]] = {}
    for name, tensor in tensors.items():
        parts = plain_parts(tensor)
        if parts is None or not all(map(_has_its_memory, parts)):
            by_name[name] = object()  # Its contents cannot be read, so it always counts as changed.
            continue
        digest: list[object] = [tensor.dtype, tensor.device]
        by_name[name] = digest
        for part in parts:
            digest += [part.shape, part.stride()]
            if part.is_cpu:
                values = _in_memory_order(part)
                digest.append(_xxh3(_memory_at(values.data_ptr() or 1, values.nbytes, _READ_ONLY)))
            elif not part.is_meta:
                pending.setdefault(part.device, []).append((digest, digest_on_device(part)))
    for entries in pending.values():
        numbers = torch.stack([number for _, number in entries]).tolist()
        for (digest, _), number in zip(entries, numbers, strict=True):
            digest.append(number)
    return by_name


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """Return the elements as a contiguous tensor, which is a view unless they have gaps."""
    axes = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    ordered = tensor.permute(axes)
    for axis, stride in enumerate(ordered.stride()):
        if stride == 0 and ordered.size(axis) > 1:
            ordered = ordered.narrow(axis, 0, 1)
    return ordered.resolve_conj().resolve_neg().contiguous()


def digest_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """Return a 64-bit digest of a plain tensor's bits, computed with torch's operators.

    It is the sum of the words, each times a random odd factor for its row and one for its column.
    So one changed word always shows, and any other change all but certainly.
    """
    data = _in_memory_order(tensor).reshape(-1)
    data = data.view(torch.uint8) if data.numel() else data.new_zeros(0, dtype=torch.uint8)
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
