"""The manual's table of private names says what this torch has."""

import importlib
import re

import pytest
from support import ROOT, TORCH

PAGE = (ROOT / "docs" / "aten.md").read_text("utf-8")
ROWS = re.findall(r"^\| `(torch\.[\w.]+)` \| (Gone|Changed) by 2\.(\d+) \| (.*) \|$", PAGE, re.M)


def exists(path):
    module, _, name = path.rpartition(".")
    try:
        return hasattr(importlib.import_module(module), name)
    except ImportError:
        return False


def test_every_row_is_read():
    assert len(ROWS) == PAGE.count("\n| `torch.") >= 10


@pytest.mark.parametrize(("old", "fate", "minor", "advice"), ROWS, ids=[row[0] for row in ROWS])
def test_row(old, fate, minor, advice):
    if TORCH == (2, 3):
        assert exists(old)
    elif (2, int(minor)) <= TORCH:
        assert exists(old) == (fate == "Changed")
        assert all(map(exists, re.findall(r"`((?:torch|compat)\.[\w.]+)`", advice)))
    else:
        pytest.skip("this release may still have it")
