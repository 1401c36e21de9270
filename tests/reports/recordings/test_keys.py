"""Each input has a path of its own, and recordings from before that still verify and pin."""

import enum
import json
import time

import pytest
import torch
from support import ROOT, Spy, check, since, tensors

from compat._order.walk import state
from compat.backend import inputs, wrap
from compat.errors import CompatWarning, OptionError, RecordingError
from compat.testing import record, verify

STORED = ROOT / "tests" / "stored" / "1.2.0"
Side = enum.Enum("Side", "A B")
KEYS = {
    "dtypes": (torch.float32, torch.float16),
    "classes": (int, float),
    "enums": (Side.A, Side.B),
    "tuples": (("a", 1), ("a", 2)),
    "tuples of dtypes": (("a", torch.float32), ("a", torch.float16)),
    "an enum and its text": (Side.A, "Side.A"),
}


def difference(table):
    first, second = table.values()
    return torch.sub(second, first)


def run(keys, backend):
    check(difference, backend, dict(zip(keys, tensors(2), strict=True)))


@pytest.mark.parametrize("name", KEYS)
def test_two_inputs_never_share_a_path(name):
    paths = []
    run(KEYS[name], wrap(lambda gm, _: (paths.extend(i.path for i in inputs(gm)), gm.forward)[1]))
    assert len(set(paths)) == 2


@pytest.mark.parametrize("name", ["dtypes", "classes", "enums", "tuples"])
@pytest.mark.parametrize("torch_version", ["2.3", "2.16"])
def test_a_recording_of_the_third_release_still_verifies_and_pins(name, torch_version):
    path = STORED / f"{name}-torch-{torch_version}.json"
    with verify(path):
        run(KEYS[name], wrap(Spy(), pins=path, strict=True))


@since(4)
def test_an_old_pin_that_cannot_tell_inputs_apart_does_not_silence_doubt(monkeypatch, spy):
    monkeypatch.setattr(state, "MAX_STEPS", 1)
    with pytest.warns(CompatWarning, match="not certain"):
        run(KEYS["dtypes"], wrap(spy, pins=STORED / "dtypes-torch-2.3.json"))
    assert not spy.graphs


def test_a_pin_for_other_tuple_keys_is_stale_and_the_order_is_derived(tmp_path, spy):
    with record(path := tmp_path / "pin.json"):
        run([("a", "b"), ("b", "a")], wrap(Spy()))
    with pytest.warns(CompatWarning, match=r"\[unusable-pin]"):
        run([("b", "a"), ("c", "d")], wrap(spy, pins=path))
    assert spy.names == ["L_table_b_a_", "L_table_c_d_"]


@pytest.mark.parametrize("name", ["wieghts", "output", "torch.sbu", "diference: outputs"])
def test_verify_refuses_a_misspelt_name(name):
    path = STORED / "tuples-torch-2.3.json"
    with pytest.raises(OptionError, match="Did you mean"), verify(path, accept=name):
        pass


def test_verify_takes_an_operator_that_only_another_release_has():
    with verify(STORED / "tuples-torch-2.3.json", accept=["torch.sym_sum", "aten.later.default"]):
        run(KEYS["tuples"], wrap(Spy()))


def test_many_pinned_inputs_are_read_in_linear_time(tmp_path):
    document = json.loads((STORED / "tuples-torch-2.3.json").read_text())
    names = [f"x{number}" for number in range(20_000)]
    document["graphs"][0]["inputs"] = [{"name": n, "kind": "argument", "path": n} for n in names]
    (path := tmp_path / "pin.json").write_text(json.dumps(document))
    start = time.perf_counter()
    wrap(Spy(), pins=path)
    assert time.perf_counter() - start < 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: "[" + "[]," * 5_000_000 + "1]",
        lambda: json.dumps({"format": "dynamo-compat recording", "version": "x" * 10**7}),
    ],
    ids=["flat", "long value"],
)
def test_a_large_file_that_is_no_recording_is_refused_quickly_and_briefly(tmp_path, make):
    (path := tmp_path / "other.json").write_text(make())
    start = time.perf_counter()
    with pytest.raises(RecordingError) as caught:
        wrap(Spy(), pins=path)
    assert (time.perf_counter() - start < 2, len(str(caught.value)) < 500) == (True, True)
