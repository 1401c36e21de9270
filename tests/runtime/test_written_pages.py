"""A kept digest changes exactly when a whole one does, however the memory is written."""

import ctypes
import io
import mmap
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from support import python

from compat._runtime.weights import digest, written_pages
from compat._runtime.weights.digest import Snapshot

pytestmark = pytest.mark.skipif(not written_pages.is_available(), reason="needs Linux 6.7")
COUNT = 50_000


def in_a_thread(weight, index):
    thread = threading.Thread(target=lambda: weight.data[index].add_(1))
    thread.start()
    thread.join()


def by_the_kernel(weight, index):
    with open("/dev/urandom", "rb", buffering=0) as file:
        file.readinto(weight.numpy()[index : index + 1].view(np.uint8))


def by_fused_adam(weight, index):
    parameter = torch.nn.Parameter(weight)
    parameter.grad = torch.zeros_like(weight)
    parameter.grad[index] = 1
    torch.optim.Adam([parameter], fused=True).step()


def by_discarding_a_page(weight, index):
    page = (weight.data_ptr() + COUNT * 2) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(page), mmap.PAGESIZE, mmap.MADV_DONTNEED)


ROUTES = [
    lambda weight, index: None,
    lambda weight, index: weight.data[index].add_(1),
    lambda weight, index: weight.data[index].mul_(1),
    lambda weight, index: weight.numpy()[index : index + 1].fill(index),
    lambda weight, index: ctypes.memset(weight.data_ptr() + 4 * index, index % 50, 4),
    lambda weight, index: io.BytesIO(b"new!").readinto(weight.numpy()[index:].view(np.uint8)),
    in_a_thread,
    by_the_kernel,
    by_discarding_a_page,
    *[by_fused_adam] * (torch.__version__ >= "2.4"),
]


@pytest.fixture
def bytes_read(monkeypatch):
    """Return a list that gets the size of each range of pages that is read whole."""
    sizes, read = [], digest._digests_in_threads

    def noting(memories):
        sizes.extend(map(len, memories))
        return read(memories)

    monkeypatch.setattr(digest, "_digests_in_threads", noting)
    return sizes


def settled(weights):
    """Return a snapshot that has been asked often enough for the kernel to watch the weights."""
    snapshot = Snapshot(weights)
    assert not any(snapshot.updated() for _ in range(20))
    return snapshot


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_show_exactly_where_they_have_changed_something(seed):
    choose, shared = random.Random(seed), torch.randn(2 * COUNT)
    weights = {"own": torch.randn(COUNT), "left": shared[:COUNT], "same": shared[:COUNT]}
    weights |= {"middle": shared[COUNT // 2 :][:COUNT], "right": shared[COUNT:]}
    for _ in range(40):
        names = choose.sample(sorted(weights), choose.randint(1, 3))
        snapshots = [Snapshot({name: weights[name]}) for name in names]
        before = [weights[name].numpy().tobytes() for name in names]
        for _ in range(choose.choice([0, 3, 20])):
            assert not any(snapshot.updated() for snapshot in snapshots)
        index = choose.choice([0, COUNT - 1, choose.randrange(COUNT), choose.randrange(COUNT)])
        choose.choice(ROUTES)(choose.choice(list(weights.values())), index)
        for name, snapshot, contents in zip(names, snapshots, before, strict=True):
            assert bool(snapshot.updated()) == (weights[name].numpy().tobytes() != contents)


def test_quiet_memory_is_not_read_again(bytes_read):
    snapshot = settled({"weight": torch.randn(COUNT)})
    bytes_read.clear()
    assert not snapshot.updated() and not bytes_read


def test_memory_that_changes_at_each_step_is_not_armed(monkeypatch):
    monkeypatch.setattr(written_pages, "_arm_range", lambda *args: pytest.fail("it was armed"))
    weights = {"weight": torch.randn(COUNT)}
    assert len({str(digest.digests(weights)) for _ in map(weights["weight"].add_, range(30))}) == 30


def test_a_forked_child_sees_its_own_writes():
    snapshot = settled(weights := {"weight": torch.randn(COUNT)})
    if (child := os.fork()) == 0:
        weights["weight"].numpy()[COUNT // 2] += 1
        os._exit(len(snapshot.updated()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert not snapshot.updated()


@pytest.mark.parametrize("has_writer", [False, True])
def test_a_mapped_file_is_trusted_only_while_nobody_has_it_open_to_write(
    has_writer, tmp_path, monkeypatch, bytes_read
):
    monkeypatch.setattr(written_pages, "_SECONDS_UNTIL_A_FILE_IS_OLD", 0.02)
    torch.randn(COUNT).numpy().tofile(path := tmp_path / "my weights")
    writer = np.memmap(path, np.float32, "r+") if has_writer else None
    if has_writer:
        writer[COUNT // 2] += 1  # Further writes into this page leave the file's times alone.
    time.sleep(0.05)
    snapshot = settled({"weight": torch.from_numpy(np.memmap(path, np.float32, "c"))})
    bytes_read.clear()
    assert not snapshot.updated() and bool(bytes_read) == has_writer
    writer = writer if has_writer else np.memmap(path, np.float32, "r+")
    writer[COUNT // 2] += 1
    assert snapshot.updated() == {"weight"}


def test_the_record_of_a_freed_weight_goes_with_it():
    before = set(written_pages._record.ranges)
    snapshot = settled({"weight": torch.randn(COUNT)})
    assert written_pages._record.ranges.keys() - before
    del snapshot
    assert not written_pages._record.ranges.keys() - before


@pytest.mark.slow
def test_nothing_is_tried_under_a_seccomp_filter():
    program = """
import ctypes, struct
# A filter that kills the process for the system call userfaultfd, and allows every other.
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 323), (6, 0, 0, 0x80000000), (6, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
library, zero = ctypes.CDLL(None), ctypes.c_ulong(0)
assert library.prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0
assert library.prctl(22, ctypes.c_ulong(2), struct.pack("HP", 4, ctypes.addressof(code))) == 0
import torch
from compat._runtime.weights import digest, written_pages
snapshot = digest.Snapshot({"weight": (weight := torch.ones(10**5))})
print(any(snapshot.updated() for _ in range(5)), written_pages.is_available())
weight[50_000] = 2
print(*snapshot.updated())
"""
    assert python("-c", program).split() == ["False", "False", "weight"]
