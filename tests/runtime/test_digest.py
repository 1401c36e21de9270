"""A digest changes with any bit of a weight, and with nothing else."""

import threading

import pytest
import torch
from support import Chain, Counter, check, copying, python, since
from torch import nn

from compat._runtime.weights.device_digest import digests_on_device
from compat._runtime.weights.digest import Snapshot, digests
from compat.backend import wrap

pytestmark = since(4)
MIB = 2**20


class Tagged(nn.Parameter):
    pass


def made_in_inference_mode(tensor):
    with torch.inference_mode():
        return tensor.clone()


KINDS = {
    "plain": torch.clone,
    "half": lambda t: t[:, :5].bfloat16(),
    "transposed": lambda t: t.T.clone().T,
    "with gaps": lambda t: t.repeat(1, 2)[:, ::2],
    "subclass": lambda t: Tagged(t.clone(), False),
    "inference": made_in_inference_mode,
    "complex": lambda t: t.to(torch.complex64),
}
CHANGES = {
    "element": lambda t: t[77, 3].add_(1),
    "sign": lambda t: t[5].neg_(),
    "rows": lambda t: t.copy_(t.flip(0)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_both_digests_see_any_change(kind, change):
    tensor = KINDS[kind](torch.randn(101, 128))

    def both():
        return digests({"weight": tensor}), digests_on_device([tensor])

    before = both()
    assert both() == before
    CHANGES[change](tensor)
    assert [old != new for old, new in zip(before, both(), strict=True)] == [True, True]


def test_a_new_view_of_the_same_memory_and_a_sparse_update_are_seen():
    weight, sparse = nn.Parameter(torch.randn(4, 4)), torch.eye(3).to_sparse()
    before = digests({"weight": weight, "sparse": sparse})
    weight.data = weight.data.T
    sparse.values().mul_(2)
    after = digests({"weight": weight, "sparse": sparse})
    assert [name for name in before if before[name] == after[name]] == []


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_a_view_that_only_changes_signs_is_seen(view):
    weight = nn.Parameter(torch.randn(4, dtype=torch.complex64))
    snapshot = Snapshot({"weight": weight})
    assert not snapshot.updated()
    weight.data = view(weight.data)
    assert snapshot.updated() == {"weight"}


def test_one_element_with_a_stride_is_digested_on_a_device():
    before = digests_on_device([tensor := torch.ones(1).expand(4), torch.ones(8)[::8]])
    tensor[0] = 2
    assert digests_on_device([tensor]) != before[:1]


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_a_snapshot_names_what_has_changed(kind):
    weights = {name: KINDS[kind](torch.randn(size, 128)) for name, size in [("s", 8), ("l", 900)]}
    for name, weight in weights.items():
        snapshot = Snapshot(weights)
        assert not any(snapshot.updated() for _ in range(20))
        weight[len(weight) // 2, 3] += 1
        assert snapshot.updated() == {name}


@pytest.mark.parametrize("view", [lambda t: t, lambda t: t[500:], lambda t: t.view(10, 100).T])
def test_a_weight_without_its_memory_is_not_read_and_counts_as_changed(view):
    weights = {"weight": view(torch.randn(1000))}
    before = digests(weights)
    weights["weight"].untyped_storage().resize_(0)
    assert digests(weights) != before


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.functionalize])
def test_a_weight_inside_a_function_transform_is_digested_by_its_values(transform):
    found = []

    def digesting(weight):
        found.append(digests({"weight": weight}))
        return weight.sum()

    for value in (1.0, 1.0, 2.0):
        transform(digesting)(torch.full((3, 2), value))
    assert found[0] == found[1] != found[2]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def large_weights():
    sizes = {"whole": 16 * MIB, "small": 100, "ragged": 9 * MIB + 1, "single": MIB, "empty": 0}
    return {name: torch.zeros(size, dtype=torch.uint8) for name, size in sizes.items()}


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_change_anywhere_in_large_weights_shows_under_that_name_alone(threads, set_threads):
    set_threads(threads)
    weights = large_weights()
    before = digests(weights)
    for name, weight in weights.items():
        for start in range(0, len(weight), MIB):
            for position in (start, min(start + MIB, len(weight)) - 1):
                weight[position] = 1
                after = digests(weights)
                assert [key for key in before if before[key] != after[key]] == [name]
                weight[position] = 0


def test_the_number_of_threads_changes_no_digest_and_no_thread_is_left(set_threads):
    weights, running = large_weights(), set(threading.enumerate())
    for weight in weights.values():
        weight.random_(generator=torch.Generator().manual_seed(0))
    found = []
    for threads in (1, 2, 3, 8):
        set_threads(threads)
        found.append(digests(weights))
    assert found == [found[0]] * 4
    assert set(threading.enumerate()) <= running


@pytest.mark.filterwarnings(r"ignore:.*\[(costly-check|changing-weights)]")
@torch.no_grad()
def test_a_copying_backend_follows_an_update_of_a_large_weight(set_threads):
    set_threads(2)
    net, counter = Chain(nn.Embedding(100_000, 64)), Counter(copying)
    backend, rows = wrap(counter), torch.tensor([0, 50_000, 99_999])
    for row in rows:
        check(net, backend, rows)
        next(net.parameters()).data[row, -1] += 1
    check(net, backend, rows)
    assert counter.compiles == 3


@pytest.mark.slow
def test_large_weights_are_digested_after_a_fork_and_after_the_main_thread():
    program = """
import atexit, os, torch
from compat._runtime.weights.digest import digests

weights = {"weight": torch.arange(2**22)}
torch.set_num_threads(2)
before = digests(weights)
if not os.fork():
    os._exit(digests(weights) != before)
print(os.wait()[1])
atexit.register(lambda: print(digests(weights) == before))
"""
    assert python("-c", program).split() == ["0", "True"]
