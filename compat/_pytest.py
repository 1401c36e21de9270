"""The pytest plugin. pytest loads it in every run, so torch is imported only by the fixture."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from . import testing

_BLOCK = pytest.StashKey[contextlib.AbstractContextManager[None]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--compat-record",
        action="store_true",
        help="write the recordings of tests that use compat_recording, instead of verifying them",
    )


def file_name(test: str) -> str:
    """Two tests never share a file, also where the file system ignores case."""
    safe = re.sub(r"[^\w.\[\]=,+-]", "_", test)[:100]
    parameters = test.partition("[")[2]
    if safe != test or parameters != parameters.lower():
        safe += "-" + hashlib.sha256(test.encode()).hexdigest()[:8]
    return f"{safe}.json"


@pytest.fixture
def compat_recording(request: pytest.FixtureRequest) -> Path:
    """Verify what wrapped backends receive in this test. The value is the recording's path."""
    test = request.node
    owners = (node for node in test.listchain() if isinstance(node, (pytest.Class, pytest.Item)))
    name = file_name(".".join(node.name for node in owners))
    path: Path = test.path.parent / "compat_recordings" / test.path.stem / name
    block = testing.record if request.config.getoption("compat_record") else testing.verify
    test.stash[_BLOCK] = block(path)
    return path


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """Around the test itself, so that a difference fails it, and a failure records nothing."""
    __tracebackhide__ = True
    with item.stash.get(_BLOCK, contextlib.nullcontext()):
        return (yield)
