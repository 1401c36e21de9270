"""Ask Linux whether a range of this process's memory has been written since it was digested.

From Linux 6.7, `userfaultfd` can protect pages so that the kernel notes the first write to each,
and the `PAGEMAP_SCAN` request finds such pages. Protecting a range is called arming it.

Every answer here is either "not written" or "do not know". After the second, the caller digests the
memory again. So anything unexpected, and any memory that can change without a write by this
process, is simply not armed.
"""

from __future__ import annotations

import bisect
import ctypes
import mmap
import os
import platform
import signal
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

PAGE_BYTES = mmap.PAGESIZE
# The first write to an armed page is several times slower. So a range is armed only once so many
# digests in a row have been equal: at first, and after it has been written.
_EQUAL_DIGESTS_AT_FIRST = 2
_EQUAL_DIGESTS_AFTER_A_WRITE = 16
# A file's times are coarse, and would not show a second write that closely follows the first.
_SECONDS_UNTIL_A_FILE_IS_OLD = 2

# These numbers are from the kernel's `userfaultfd.h` and `fs.h`, for x86-64.
_USERFAULTFD = 323
_USER_MODE_ONLY = 1
_API = 0xC018AA3F
_API_VERSION = 0xAA
_FEATURE_WP_UNPOPULATED = 1 << 13
_FEATURE_WP_ASYNC = 1 << 15
_REGISTER = 0xC020AA00
_UNREGISTER = 0x8010AA01
_MODE_WP = 2
_PAGEMAP_SCAN = ctypes.c_ulong(0xC0606610)
_SCAN_AND_ARM = 1
_SCAN_ONLY_IF_REGISTERED = 2
_PAGE_IS_WRITTEN = 2


class Pages(NamedTuple):
    """A range of whole pages."""

    start: int
    end: int


class _Mapping(NamedTuple):
    """One line of `/proc/self/maps`."""

    pages: Pages
    is_private: bool
    # Zero if no file is mapped.
    inode: int
    path: str


@dataclass(eq=False)
class Watch:
    """One arming of one range, and the digest that was taken afterwards."""

    scan_request: Any
    # The path and the state of each file that is mapped there.
    files: dict[str, object]
    digest: bytes | None = None
    # It turns false for good before any of its pages is armed again, which would hide a write.
    is_valid: bool = True


@dataclass(eq=False)
class _Range:
    """What is known of the pages of one tensor."""

    # Ends this record when the tensor's storage dies.
    storage: weakref.ref[torch.UntypedStorage]
    watch: Watch | None = None
    last_digest: bytes | None = None
    equal_digests: int = 0
    equal_digests_needed: int = _EQUAL_DIGESTS_AT_FIRST


@dataclass
class _Record:
    """The kernel's descriptors and all the ranges of one process."""

    process: int
    # The C library, whose calls keep the interpreter lock. None if the kernel cannot help.
    library: Any = None
    faults: int = -1
    page_map: int = -1
    ranges: dict[Pages, _Range] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)
    # Where the kernel writes the first written region that a scan finds. Nothing reads it.
    region: object = field(default_factory=ctypes.c_uint64 * 3)


_record = _Record(process=0)


def is_available() -> bool:
    """Tell whether the kernel can report written pages to this process."""
    return _own_record().library is not None


def find_watch(pages: Pages) -> Watch | None:
    """Return the watch whose digest these pages still have, or None if that is not known."""
    known = _own_record().ranges.get(pages)
    watch = known.watch if known else None
    if watch is None or watch.digest is None or not are_unwritten([watch]):
        return None
    return watch


def are_unwritten(watches: Sequence[Watch]) -> bool:
    """Tell whether it is certain that nothing has been written since these watches began."""
    record = _record
    if record.process != os.getpid():  # A forked child's descriptors speak of its parent.
        return not watches
    files: dict[str, object] = {}
    for watch in watches:
        # The result is the number of written regions, or -1 if the memory is no longer armed.
        if record.library.ioctl(record.page_map, _PAGEMAP_SCAN, watch.scan_request):
            return False
        if not watch.is_valid:
            return False
        for path, state in watch.files.items():
            if path not in files:
                files[path] = _file_state(path)
            if files[path] != state:
                return False
    return True


def arm(tensors: dict[Pages, torch.Tensor]) -> dict[Pages, Watch]:
    """Arm those of the ranges that have been quiet. The caller then digests every range."""
    record = _own_record()
    if record.library is None:
        return {}
    watches = {}
    with record.lock:
        quiet = []
        for pages, tensor in tensors.items():
            known = _range_for(record, pages, tensor)
            _end_watch(known)
            if known.equal_digests >= known.equal_digests_needed:
                quiet.append(pages)
        mappings = _read_mappings() if quiet else []
        for pages in quiet:
            known = record.ranges[pages]
            known.equal_digests = 0
            known.equal_digests_needed = _EQUAL_DIGESTS_AFTER_A_WRITE
            files = _files_behind(pages, mappings)
            # A device writes into pinned memory, unseen by the processor.
            if files is not None and not tensors[pages].is_pinned():
                known.watch = _arm_range(record, pages, files)
            if known.watch:
                watches[pages] = known.watch
    return watches


def note_digest(pages: Pages, digest: bytes, watch: Watch | None) -> None:
    """Note a whole digest, with the watch that `arm` gave for these pages just before."""
    if watch is not None:
        watch.digest = digest
    if known := _record.ranges.get(pages):
        known.equal_digests = known.equal_digests + 1 if digest == known.last_digest else 1
        known.last_digest = digest


def _range_for(record: _Record, pages: Pages, tensor: torch.Tensor) -> _Range:
    """Return the record of these pages, which lasts as long as the first storage that had them."""

    def forget(_: object) -> None:
        known = record.ranges.pop(pages, None)
        if known and known.watch and record.process == os.getpid():
            known.watch.is_valid = False
            _control(record, _UNREGISTER, pages.start, pages.end - pages.start)

    if pages not in record.ranges:
        record.ranges[pages] = _Range(weakref.ref(tensor.untyped_storage(), forget))
    return record.ranges[pages]


def _end_watch(known: _Range) -> None:
    if known.watch is not None:
        known.watch.is_valid = False
        known.watch = None


def _arm_range(record: _Record, pages: Pages, files: dict[str, object]) -> Watch | None:
    """Protect the pages and return their watch, or None if the kernel refuses."""
    for other, known in list(record.ranges.items()):
        if other.start < pages.end and pages.start < other.end:
            _end_watch(known)
    if _control(record, _REGISTER, pages.start, pages.end - pages.start, _MODE_WP, 0) != 0:
        return None
    request = _scan_request(pages, _SCAN_AND_ARM | _SCAN_ONLY_IF_REGISTERED, region=None)
    if record.library.ioctl(record.page_map, _PAGEMAP_SCAN, request) != 0:
        return None
    return Watch(_scan_request(pages, _SCAN_ONLY_IF_REGISTERED, record.region), files)


def _scan_request(pages: Pages, flags: int, region: Any) -> object:
    """Return the kernel's `pm_scan_arg` for written pages, with room for one region or for none."""
    fields = {
        "size": 96,
        "flags": flags,
        "start": pages.start,
        "end": pages.end,
        "walk_end": 0,
        "vec": 0 if region is None else ctypes.addressof(region),
        "vec_len": 0 if region is None else 1,
        "max_pages": 0,
        "category_inverted": 0,
        "category_mask": _PAGE_IS_WRITTEN,
        "category_anyof_mask": 0,
        "return_mask": _PAGE_IS_WRITTEN,
    }
    return _words(*fields.values())


def _control(record: _Record, request: int, *words: int) -> int:
    """Send a request to the `userfaultfd`, and return zero if that has worked."""
    return int(record.library.ioctl(record.faults, ctypes.c_ulong(request), _words(*words)))


def _words(*values: int) -> object:
    return (ctypes.c_uint64 * len(values))(*values)


def _own_record() -> _Record:
    """Return this process's record, which is made on first use and again after a fork."""
    global _record
    if _record.process != os.getpid():
        for known in _record.ranges.values():
            _end_watch(known)
        _record = _open_record()
    return _record


def _open_record() -> _Record:
    """Open the kernel's descriptors. The record has no library if that is not possible."""
    unavailable = _Record(os.getpid())
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return unavailable
    try:
        # A seccomp filter may kill a process for the system call alone.
        if _status_field("Seccomp") != "0":
            return unavailable
        page_map = os.open("/proc/self/pagemap", os.O_RDONLY | os.O_CLOEXEC)
    except OSError:
        return unavailable
    library = ctypes.PyDLL(None)
    faults = library.syscall(_USERFAULTFD, _USER_MODE_ONLY | os.O_CLOEXEC)
    record = _Record(os.getpid(), library, faults, page_map)
    features = _FEATURE_WP_ASYNC | _FEATURE_WP_UNPOPULATED
    if faults >= 0 and _control(record, _API, _API_VERSION, features, 0) == 0:
        return record
    os.close(page_map)
    if faults >= 0:
        os.close(faults)
    return unavailable


def _status_field(name: str) -> str:
    """Return the first word of a line of `/proc/self/status`, or "" if there is no such line."""
    for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
        if line.startswith(f"{name}:"):
            return line.split()[1]
    return ""


def _read_mappings() -> list[_Mapping]:
    """Return the process's mappings, or none if a device may write into some of its memory."""
    try:
        if _status_field("VmPin") != "0":
            return []
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).rstrip("\n").split("\n")
    except OSError:
        return []
    mappings = []
    for line in lines:
        addresses, permissions, _offset, _device, inode, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in addresses.split("-"))
        is_private = permissions.endswith("p")
        mappings.append(_Mapping(Pages(start, end), is_private, int(inode), "".join(path)))
    return mappings


def _files_behind(pages: Pages, mappings: Sequence[_Mapping]) -> dict[str, object] | None:
    """Return the state of each file that is mapped at these pages.

    None means that the memory could change unseen, as when another process shares it.
    """
    files = {}
    position = pages.start
    first = bisect.bisect_right(mappings, position, key=lambda mapping: mapping.pages.end)
    for mapping in mappings[first:]:
        if mapping.pages.start > position or not mapping.is_private:
            return None
        if mapping.inode:
            files[mapping.path] = _file_state(mapping.path)
            if not _is_at_rest(mapping):
                return None
        position = mapping.pages.end
        if position >= pages.end:
            return files
    return None


def _file_state(path: str) -> object:
    """Return what changes when a file is written or replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _is_at_rest(mapping: _Mapping) -> bool:
    """Tell whether the next write into a mapped file is sure to change the file's times.

    That is not so for a writer that has it mapped already. The kernel grants a read lease only if
    no process has the file open for writing, so one is taken and given back at once.
    """
    import fcntl

    try:
        with open(mapping.path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            # If a writer comes just now, the kernel sends this signal, which is ignored by default.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    is_old = time.time() - status.st_ctime > _SECONDS_UNTIL_A_FILE_IS_OLD
    return status.st_ino == mapping.inode and is_old
