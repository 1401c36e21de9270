"""`pins=` takes a folder or a list, and refuses recordings that disagree."""

import json

import pytest
import torch
from effects import new_object
from support import check, reordered, tensors

from compat.backend import wrap
from compat.errors import RecordingError
from compat.testing import record


def difference(x, y):
    return y - x


@pytest.fixture
def folder(tmp_path, spy):
    """As the fixture leaves it: a folder for each module, and a file for each test."""
    for name, fn, count in (
        ("a/one", reordered, 3),
        ("a/two", difference, 2),
        ("b/one", reordered, 3),
    ):
        with record(tmp_path / f"{name}.json"):
            check(fn, wrap(spy, order="signature"), *tensors(count))
    return tmp_path


@pytest.mark.parametrize(
    "pins",
    [
        lambda folder: folder,
        lambda folder: str(folder / "a"),
        lambda folder: [folder / "b", str(folder / "a" / "two.json")],
        lambda folder: folder.glob("*/[a-z]*.json"),
    ],
)
def test_every_file_counts(folder, spy, pins):
    (folder / "a" / "._one.json").write_bytes(b"\x00\x05\x16\x07")
    (folder / "a" / "notes.txt").write_text("recorded on torch 2.3.1")
    backend = wrap(spy, pins=pins(folder), strict=True)
    check(reordered, backend, *tensors(3))
    assert spy.names == ["L_x_", "L_y_", "L_z_"]
    check(difference, backend, *tensors(2))
    assert spy.names == ["L_x_", "L_y_"]


def test_two_that_disagree_on_inputs(folder, spy):
    with record(folder / "c.json"):
        check(reordered, wrap(spy), *tensors(3))
    message = r"inputs of reordered.*one.json has \(x, y, z\) and .*c.json has \(z, x, y\)"
    with pytest.raises(RecordingError, match=message):
        wrap(spy, pins=folder)


def test_two_that_disagree_on_outputs(tmp_path, spy):
    with record(tmp_path / "a.json"):
        torch.compile(new_object, backend=wrap(spy))(*tensors(1))
    document = json.loads((tmp_path / "a.json").read_text())
    document["graphs"][0]["outputs"].reverse()
    (tmp_path / "b.json").write_text(json.dumps(document))
    with pytest.raises(RecordingError, match=r"outputs of new_object.*a\.json.*b\.json"):
        wrap(spy, pins=tmp_path)


@pytest.mark.parametrize("item", [3, None, [], b"a.json"])
def test_an_item_that_is_no_path(folder, spy, item):
    with pytest.raises(RecordingError, match="named by its path"):
        wrap(spy, pins=[folder, item])


def test_a_damaged_file_in_the_folder_is_named(folder, spy):
    (folder / "b" / "cut.json").write_text('{"format": ')
    with pytest.raises(RecordingError, match=r"cut\.json is empty or truncated"):
        wrap(spy, pins=folder)
