"""Digest whole tensors, so that any update of a weight shows without a copy of it being kept.

A version counter would miss `weight.data += ...`, fused optimizers and a batch norm's statistics.
Memory is read only while its storage is held, since another thread may give a weight new data.
"""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import torch
import xxhash

from ..._dynamo.execution.dispatch import (
    has_plain_memory,
    plain_parts,
    without_modes,
    without_torch_functions,
)
from ..._dynamo.guards import layout_check
from . import written_pages
from .device_digest import digests_on_device, in_memory_order
from .written_pages import PAGE_BYTES, Pages

# From this size on, asking the kernel about a tensor's pages is faster than reading them.
_LARGE_BYTES = 2**16
# Threads share the large tensors, piece by piece.
_PIECE_BYTES = 2**21
# With less to read than this, a thread saves no more time than its start takes.
_BYTES_PER_THREAD = 2**23
_xxh3 = xxhash.xxh3_128_digest
_view_of_memory = ctypes.pythonapi["PyMemoryView_FromMemory"]
_view_of_memory.argtypes = [ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int]
_view_of_memory.restype = ctypes.py_object
_READ_ONLY = 0x100
Tensors = Mapping[str, torch.Tensor]


class _Block(NamedTuple):
    """A tensor on the CPU whose elements lie side by side."""

    # An alias, which keeps the memory alive.
    tensor: torch.Tensor
    # The whole pages of a large tensor, and all its other bytes, whose pages hold other data too.
    pages: Pages | None
    edges: list[memoryview]


def digests(tensors: Tensors) -> dict[str, object]:
    """Return for each tensor a value that is equal only while its bits and its memory are."""
    blocks = _blocks(tensors)
    by_pages = _digests_of_pages({b.pages: b.tensor for b in blocks.values() if b.pages})
    by_name = _digests_by_parts({n: t for n, t in tensors.items() if n not in blocks})
    for name, (tensor, pages, edges) in blocks.items():
        layout = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        signs = tensor.is_conj(), tensor.is_neg()
        by_name[name] = layout, signs, _xxh3(b"".join(edges)), pages and by_pages[pages]
    return by_name


def content_digest(tensors: Tensors) -> str:
    """Return one digest of all the tensors' values, which is the same in any process."""
    return xxhash.xxh3_128_hexdigest(repr(list(_digests_by_parts(tensors).values())).encode())


class Snapshot:
    """The digests that some weights once had. It tells which of them differ now."""

    def __init__(self, weights: Tensors, known: Mapping[str, object] | None = None) -> None:
        """Take the weights' digests, unless those are `known`."""
        self.weights = weights
        self.digests = digests(weights) if known is None else known
        self._shortcut: _Shortcut | None = None

    def of(self, names: Collection[str]) -> Snapshot:
        """Return the snapshot of only these weights."""
        weights = {name: self.weights[name] for name in names}
        return Snapshot(weights, {name: self.digests[name] for name in names})

    def differences_from(self, earlier: Snapshot) -> list[str]:
        """Return the names of the weights that had other digests in an earlier snapshot."""
        return [name for name, digest in self.digests.items() if digest != earlier.digests[name]]

    def updated(self) -> frozenset[str]:
        """Return the names of the weights that differ from the snapshot."""
        if not self.weights or (self._shortcut and self._shortcut.finds_no_change()):
            return frozenset()
        # Made first, so that a write in between cannot get into the shortcut unnoticed.
        shortcut = _Shortcut(self.weights)
        now = digests(self.weights)
        updated = frozenset(name for name in now if now[name] != self.digests[name])
        self._shortcut = None if updated else shortcut.completed(now)
        return updated


class _Shortcut:
    """Checks many weights at once, with all that stays the same worked out beforehand."""

    def __init__(self, weights: Tensors) -> None:
        blocks = _blocks(weights)
        aliases = {name: block.tensor for name, block in blocks.items()}
        with without_modes():
            self._addresses = [alias.data_ptr() for alias in aliases.values()]
        self._tensors = [weights[name] for name in aliases]
        self._has_same_layouts = layout_check(self._tensors)
        self._edges = [edge for block in blocks.values() for edge in block.edges]
        self._edges_digest = _xxh3(b"".join(self._edges))
        self._pages = {name: block.pages for name, block in blocks.items() if block.pages}
        # The large weights start among the others, and leave once the kernel watches them.
        self._others = {n: w for n, w in weights.items() if n not in aliases or n in self._pages}
        self._watches: list[written_pages.Watch] = []
        self._digests: Mapping[str, object] = {}

    def completed(self, present_digests: Mapping[str, object]) -> _Shortcut:
        """Take the digests of the weights that are checked one by one, and return this object."""
        watches = {name: written_pages.find_watch(pages) for name, pages in self._pages.items()}
        for name, watch in watches.items():
            # The last part of a block's digest is that of its pages.
            if watch and watch.digest == present_digests[name][-1]:  # type: ignore[index]
                self._watches.append(watch)
                del self._others[name], self._pages[name]
        self._digests = {name: present_digests[name] for name in self._others}
        return self

    def finds_no_change(self) -> bool:
        """Tell whether every weight is as it was. False may also mean that this is out of date."""
        with without_torch_functions():
            storages = list(map(torch.Tensor.untyped_storage, self._tensors))
            addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        if addresses != self._addresses or not self._has_same_layouts(*self._tensors):
            return False
        if _xxh3(b"".join(self._edges)) != self._edges_digest:
            return False
        del storages  # They have kept all that memory alive.
        if self._watches and not written_pages.are_unwritten(self._watches):
            return False
        if not self._others:
            return True
        if any(map(written_pages.find_watch, self._pages.values())):  # A new one would be faster.
            return False
        return digests(self._others) == self._digests


def _blocks(tensors: Tensors) -> dict[str, _Block]:
    """Return the memory of those of the tensors that can be read where they are."""
    blocks = {}
    with without_modes():
        for name, tensor in tensors.items():
            if tensor.is_cpu and has_plain_memory(tensor) and (block := _block(tensor.data)):
                blocks[name] = block
    return blocks


def _block(tensor: torch.Tensor) -> _Block | None:
    """Return a tensor's memory, or None if that has gaps or has been freed."""
    size = _extent(tensor)
    if not size or size > tensor.nbytes or not _has_its_memory(tensor):
        return None
    start = tensor.data_ptr()
    end = start + size
    if size < _LARGE_BYTES:
        return _Block(tensor, None, [_memory(start, end)])
    pages = Pages(start + -start % PAGE_BYTES, end - end % PAGE_BYTES)
    return _Block(tensor, pages, [_memory(start, pages.start), _memory(pages.end, end)])


def _memory(start: int, end: int) -> memoryview:
    view: memoryview = _view_of_memory(start, end - start, _READ_ONLY)
    return view


def _extent(tensor: torch.Tensor) -> int:
    """Return the number of bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (sum((size - 1) * stride for size, stride in steps) + 1) * tensor.itemsize


def _has_its_memory(tensor: torch.Tensor) -> bool:
    """Tell whether its storage has all the elements. Offloading resizes a storage to nothing."""
    end = tensor.storage_offset() * tensor.itemsize + _extent(tensor)
    return not tensor.numel() or end <= tensor.untyped_storage().nbytes()


def _digests_of_pages(tensors: dict[Pages, torch.Tensor]) -> dict[Pages, bytes | None]:
    """Return a digest of each range of pages. Only those that may have been written are read."""
    by_pages = {}
    for pages in tensors:
        if watch := written_pages.find_watch(pages):
            by_pages[pages] = watch.digest
    unknown = {pages: tensor for pages, tensor in tensors.items() if pages not in by_pages}
    if unknown:
        watches = written_pages.arm(unknown)
        found = _digests_in_threads([_memory(*pages) for pages in unknown])
        for pages, digest in zip(unknown, found, strict=True):
            written_pages.note_digest(pages, digest, watches.get(pages))
            by_pages[pages] = digest
    return by_pages


def _digests_in_threads(memories: Sequence[memoryview]) -> list[bytes]:
    """Digest each memory with as many threads as torch may use, this one among them.

    The threads end with the call, so that a process can still be forked. The results do not depend
    on their number.
    """
    piece_digests: list[dict[int, bytes]] = [{} for _ in memories]
    waiting = deque(
        (found, start, memory[start : start + _PIECE_BYTES])
        for found, memory in zip(piece_digests, memories, strict=True)
        for start in range(0, len(memory), _PIECE_BYTES)
    )

    def digest_waiting_pieces() -> None:
        with suppress(IndexError):  # No piece is left.
            while True:
                found, start, piece = waiting.popleft()
                # A hash object lets other threads run meanwhile. Before xxhash 4, `_xxh3` does not.
                found[start] = xxhash.xxh3_128(piece).digest()

    helpers = min(torch.get_num_threads(), sum(map(len, memories)) // _BYTES_PER_THREAD) - 1
    if helpers < 1:
        digest_waiting_pieces()
    else:
        with ThreadPoolExecutor(helpers, thread_name_prefix="compat") as pool:
            with suppress(RuntimeError):  # The main thread has ended, or no thread can start.
                for _ in range(helpers):
                    pool.submit(digest_waiting_pieces)
            digest_waiting_pieces()
    return [b"".join(found[start] for start in sorted(found)) for found in piece_digests]


def _digests_by_parts(tensors: Tensors) -> dict[str, object]:
    """Digest the values of tensors of any kind. Each device is waited for once."""
    by_name: dict[str, object] = {}
    # For each device, the parts that are on it, each with the list that is to get its digest.
    pending: dict[torch.device, list[tuple[torch.Tensor, list[object]]]] = {}
    if not tensors:
        return by_name
    with without_modes():
        for name, tensor in tensors.items():
            parts = plain_parts(tensor)
            if parts is None or not all(map(_has_its_memory, parts)):
                by_name[name] = object()  # It cannot be read, so it always counts as changed.
                continue
            digest: list[object] = [tensor.dtype, tensor.device]
            by_name[name] = digest
            for part in parts:
                digest += [part.shape, part.stride()]
                if part.is_cpu and part.numel():
                    values = in_memory_order(part)
                    start = values.data_ptr()
                    digest.append(_xxh3(_memory(start, start + values.nbytes)))
                elif not part.is_meta and part.numel():
                    pending.setdefault(part.device, []).append((part, digest))
        for entries in pending.values():
            numbers = digests_on_device([part for part, _ in entries])
            for (_, digest), number in zip(entries, numbers, strict=True):
                digest.append(number)
    return by_name
