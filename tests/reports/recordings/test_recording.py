"""`record`, `verify` and `pins`, and the file that they share."""

import json
import os
import threading
import time

import pytest
import torch
from support import REORDERED, ROOT, Spy, check, reordered, since, tensors, without_version
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import compat
from compat._order.walk import state
from compat._reports.recordings import file as recording_file
from compat.backend import wrap
from compat.errors import CompatWarning, RecordingError
from compat.testing import record, verify

# Written on torch 2.3.1 by `record` around `session(wrap(Spy()))`. They must stay readable.
STORED = ROOT / "tests" / "recordings" / "format-1.json"
STORED_2 = ROOT / "tests" / "recordings" / "format-2.json"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x, batch):
        hidden = self.fc(batch["größe"]) - x
        torch._dynamo.graph_break()
        return torch.addcmul(hidden, x, self.gain)


def namesake(swapped):
    def fn(x, y):
        return torch.sub(x, y)

    first = fn

    def fn(x, y):
        return torch.sub(y, x)

    return fn if swapped else first


def session(backend):
    check(reordered, backend, *tensors(3))
    check(reordered, backend, *tensors(3, 5, 6))
    check(Net(), backend, *tensors(1), {"größe": torch.randn(4, 4)})
    check(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), backend, *tensors(1))
    for swapped in (False, True):
        check(namesake(swapped), backend, *tensors(2))


def orders(spy):
    return [spy.targets("placeholder", graph) for graph in range(len(spy.graphs))]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "recording.json"


@pytest.mark.parametrize("stored", [STORED, STORED_2], ids=lambda path: path.stem)
def test_the_references_recording_holds_on_this_torch(spy, stored):
    with verify(stored):
        session(wrap(spy))


def test_this_torch_writes_the_same_bytes(path, spy):
    with record(path):
        session(wrap(spy))
    written = ROOT / "tests" / "recordings" / "format-3-dynamo.json"
    assert without_version(path.read_bytes()) == without_version(written.read_bytes())
    assert os.listdir(path.parent) == [path.name]


def test_a_difference_is_shown(spy):
    with pytest.raises(AssertionError, match="stale") as caught, verify(STORED):
        session(wrap(spy, order="signature"))
    assert "reordered: 3 inputs changed places: 0 was z, is x" in str(caught.value)
    assert len(str(caught.value).splitlines()) < 20


@since(5)
def test_missing_layers_are_a_difference(spy):
    with pytest.raises(AssertionError, match="lost layers: L__self___fc"), verify(STORED):
        session(wrap(spy, weights="attributes"))


def test_a_missing_graph_is_a_difference(spy):
    with pytest.raises(AssertionError, match="forward: a graph is missing"), verify(STORED):
        check(reordered, wrap(spy), *tensors(3))


def test_namesakes_that_trade_orders_are_a_difference(path, spy):
    with record(path):
        for swapped in (False, True):
            check(namesake(swapped), wrap(spy), *tensors(2))
    document = json.loads(path.read_text())
    for graph in document["graphs"]:
        graph["inputs"].reverse()
    path.write_text(json.dumps(document))
    with pytest.raises(AssertionError, match="inputs 0 and 1 changed places"), verify(path):
        for swapped in (False, True):
            check(namesake(swapped), wrap(spy), *tensors(2))


def test_nothing_compiled(path, spy):
    with pytest.raises(AssertionError, match="nothing was compiled"), verify(STORED):
        check(reordered, spy, *tensors(3))
    with pytest.raises(RecordingError, match="nothing was compiled"), record(path):
        pass
    assert not path.exists()


def test_code_compiled_earlier_or_in_another_thread_is_seen(path, spy):
    compiled = check(reordered, wrap(spy), *tensors(3))
    with record(path):
        thread = threading.Thread(target=compiled, args=tensors(3))
        thread.start()
        thread.join()
    with verify(path):
        compiled(*tensors(3))
    assert len(spy.graphs) == 3


@pytest.mark.parametrize("failure", ["block", "disk"])
def test_a_failed_run_leaves_the_old_file_whole(monkeypatch, tmp_path, spy, failure):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    old = STORED.with_name("format-3.json").read_bytes().replace(b'"2.3.1"', b'"2.8.0"')
    (path := tmp_path / "old.json").write_bytes(old)
    with pytest.raises((KeyError, RecordingError), match=r"in the block|No space"), record(path):
        check(reordered, wrap(spy), *tensors(3))
        if failure == "block":
            raise KeyError("in the block")
        monkeypatch.setattr(os, "fsync", full)
    assert path.read_bytes() == old
    assert os.listdir(tmp_path) == ["old.json"]


TEXT = STORED.read_text(encoding="utf-8") if STORED.exists() else ""


@pytest.mark.parametrize(
    "save",
    [
        lambda: TEXT.encode("utf-8-sig"),
        lambda: TEXT.encode("utf-16"),
        lambda: TEXT.replace("\n", "\r\n").encode(),
        lambda: json.dumps(json.loads(TEXT), separators=(",", ":"), sort_keys=True).encode(),
        lambda: json.dumps(json.loads(TEXT) | {"comment": "[" * 99}, indent="\t").encode(),
    ],
)
def test_the_way_a_file_is_saved_changes_nothing(tmp_path, save):
    (path := tmp_path / "saved.json").write_bytes(save())
    assert recording_file.read(path) == recording_file.read(STORED)


BAD = {
    "is missing.*--compat-record": None,
    "empty or truncated": lambda: b"",
    "truncated": lambda: TEXT[: len(TEXT) // 2].encode(),
    "is truncated": lambda: TEXT.encode().partition("ö".encode())[0] + b"\xc3",
    "merge conflict at line 2": lambda: TEXT.replace("\n", "\n<<<<<<< HEAD\n", 1).encode(),
    "newer format version 4.*Upgrade": lambda: TEXT.replace(
        '"version": 1', '"version": 4'
    ).encode(),
    "'1' is not a format version": lambda: TEXT.replace('"version": 1', '"version": "1"').encode(),
    "not a recording": lambda: b"[1, 2]",
    "not valid JSON": lambda: b"__import__('os').abort()",
    "not UTF-8": lambda: TEXT.encode("cp1252"),
    "lacks 'path'": lambda: TEXT.replace('"path"', '"way"').encode(),
    "'tensor' in .* is not a kind": lambda: TEXT.replace('"argument"', '"tensor"').encode(),
    "lists an input twice": lambda: TEXT.replace("L_y_", "L_x_").encode(),
    "same key twice": lambda: TEXT.replace('"version": 1', '"version": 1, "version": 1').encode(),
    "size limit": lambda: b" " * (recording_file.MAX_BYTES + 1),
    "nesting limit": lambda: TEXT.replace('"version": 1', '"version": ' + "[" * 10**6).encode(),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_at_once(tmp_path, message):
    path = tmp_path / "bad.json"
    if BAD[message]:
        path.write_bytes(BAD[message]())
    start = time.process_time()
    with pytest.raises(RecordingError, match=f"bad.json.*{message}"):
        wrap("eager", pins=path)
    with pytest.raises(RecordingError, match=message), verify(path):
        pytest.fail("the block ran")
    assert time.process_time() - start < 10


def test_a_folder_is_not_a_recording(tmp_path, spy):
    with pytest.raises(RecordingError, match="Cannot read"):
        wrap(spy, pins=tmp_path)
    with pytest.raises(RecordingError, match="Cannot write"), record(tmp_path):
        check(reordered, wrap(spy), *tensors(3))


@pytest.mark.parametrize("order", ["2.3", "signature", "native"])
@pytest.mark.slow
def test_a_pin_wins_over_the_order(spy, order):
    session(wrap(derived := Spy()))
    torch._dynamo.reset()
    session(wrap(spy, order=order, pins=STORED, strict=True))
    assert orders(spy) == orders(derived)


@pytest.mark.slow
def test_any_recorded_order_is_replayed(path, spy):
    with record(path):
        session(wrap(recorded := Spy(), order="signature"))
    torch._dynamo.reset()
    session(wrap(spy, pins=path, strict=True))
    assert orders(spy) == orders(recorded)


def test_a_graph_without_a_pin_follows_the_order(spy):
    check(lambda x, y: y - x, wrap(spy, order="signature", pins=STORED, strict=True), *tensors(2))
    assert spy.names == ["L_x_", "L_y_"]


def test_a_pin_serves_a_recompilation_that_was_not_recorded(path, spy):
    with record(path):
        check(reordered, wrap(spy), *tensors(3))
    check(reordered, wrap(spy, order="signature", pins=path), *tensors(3, 5), dynamic=True)
    assert spy.names == ["s0", *REORDERED]


@since(4)
def test_a_pin_needs_no_walk(monkeypatch, spy):
    monkeypatch.setattr(state, "MAX_STEPS", 0)
    compiled = torch.compile(reordered, backend=wrap(spy, pins=STORED, strict=True))
    assert compat.explain(compiled, *tensors(3)).graphs[0].order == "pinned"
    assert spy.names == REORDERED


def test_a_pin_does_not_depend_on_the_files_place(tmp_path, path, spy):
    def load(name, padding):
        file = tmp_path / name
        file.write_text(padding + "def fn(x, y):\n a = y - x\n graph_break()\n return a * x\n")
        scope = {"graph_break": torch._dynamo.graph_break, "__name__": __name__}
        exec(compile(file.read_text(), str(file), "exec"), scope)
        return scope["fn"]

    with record(path):
        check(load("old.py", ""), wrap(spy), *tensors(2))
    check(
        load("new.py", "\n" * 9), wrap(spy, order="signature", pins=path, strict=True), *tensors(2)
    )
    assert orders(spy) == [["L_y_", "L_x_"], ["L_a_", "L_x_"]] * 2


def test_a_stale_pin_is_reported(tmp_path, spy):
    (path := tmp_path / "stale.json").write_text(TEXT.replace('"z"', '"old"'), encoding="utf-8")
    with pytest.warns(
        CompatWarning, match=r"reordered .* stale: .*old.* now \(.*z.*Record the pins"
    ):
        check(reordered, wrap(spy, order="signature", pins=path), *tensors(3))
    assert spy.names == ["L_x_", "L_y_", "L_z_"]
    with pytest.raises(BackendCompilerFailed, match="stale"):
        check(reordered, wrap(spy, pins=path, strict=True), *tensors(3))


def test_a_changed_file_is_read_again(path, spy):
    for order, expected in (("signature", ["L_x_", "L_y_", "L_z_"]), ("2.3", REORDERED)):
        with record(path):
            check(reordered, wrap(Spy(), order=order), *tensors(3))
        check(reordered, wrap(spy, pins=path), *tensors(3))
        assert spy.names == expected


def test_a_loop_of_links_is_refused(tmp_path, spy):
    (path := tmp_path / "loop.json").symlink_to(path)
    with pytest.raises(RecordingError, match="Cannot read"):
        wrap(spy, pins=path)
    with pytest.raises(RecordingError, match="Cannot write"), record(path):
        check(reordered, wrap(spy), *tensors(3))
