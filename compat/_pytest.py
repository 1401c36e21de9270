"""The pytest plugin, which the wheel installs as the module `dynamo_compat_pytest`.

pytest loads it in every project, and a project may have a `compat` of its own or an old pytest. So
it imports `compat` only when the fixture is used, and needs nothing that pytest 6 lacks.
"""

from __future__ import annotations

import contextlib
import hashlib
import re
import unittest
from collections.abc import Iterator
from pathlib import Path

import pytest

# File systems allow 255 bytes, and some that encrypt allow 143.
MAX_NAME_BYTES = 120


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--compat-record",
        action="store_true",
        help="write the recordings of tests that use compat_recording, instead of verifying them",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "compat_accept(*names): differences that compat_recording lets pass"
    )


def file_name(test: str) -> str:
    """Return a name that no other test's file has, also where the file system ignores case."""
    safe = _safe(test).encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    return _with_digest(safe, test) if safe != test or test != test.lower() else f"{safe}.json"


def _earlier_file_name(test: str) -> str:
    """Return the name under which 1.0.0 recorded."""
    safe = _safe(test)
    parameters = test.partition("[")[2]
    is_plain = safe == test and parameters == parameters.lower()
    return f"{safe}.json" if is_plain else _with_digest(safe, test)


def _safe(test: str) -> str:
    return re.sub(r"[^\w.\[\]=,+-]", "_", test)[:100]


def _with_digest(safe: str, test: str) -> str:
    return f"{safe}-{hashlib.sha256(test.encode()).hexdigest()[:8]}.json"


def _recording_path(folder: Path, test: str, is_recording: bool) -> Path:
    """Return a test's file. One under the earlier name stays in use unless it clashes."""
    name = file_name(test)
    earlier = _earlier_file_name(test)
    present = [path.name for path in folder.glob("*.json")]
    is_clashing = sum(other.lower() == earlier.lower() for other in present) > 1
    if name not in present and earlier in present and not (is_recording and is_clashing):
        return folder / earlier
    return folder / name


@pytest.fixture
def compat_recording(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Verify what wrapped backends receive in this test. The value is the recording's path."""
    try:
        from compat.testing import record, verify
    except ImportError as error:
        pytest.fail(f"compat_recording cannot import dynamo-compat: {error}. Rename what hides it.")

    test = request.node
    is_recording = request.config.getoption("compat_record")
    source = Path(getattr(test, "path", None) or test.fspath)
    owners = (node for node in test.listchain() if isinstance(node, (pytest.Class, pytest.Item)))
    name = ".".join(node.name for node in owners)
    path = _recording_path(source.parent / "compat_recordings" / source.stem, name, is_recording)
    accepted = [key for mark in test.iter_markers("compat_accept") for key in mark.args]
    block = record(path) if is_recording else verify(path, accept=accepted)
    check = _checks[test] = _Check(block)
    if test in _running:  # The test has asked for the fixture by name.
        check.start()
    yield path
    del _checks[test]


class _Check:
    """A test's `record` or `verify` block, which spans its call and none of its fixtures."""

    def __init__(self, block: contextlib.AbstractContextManager[None]) -> None:
        self._block = block
        self._stack = contextlib.ExitStack()
        self._error: Exception | None = None
        self.has_failed = False

    def start(self) -> None:
        try:
            self._stack.enter_context(self._block)
        except Exception as error:  # The test may yet skip itself, and then needs no recording.
            self._error = error

    def finish(self) -> None:
        """Record or verify, unless the test has failed or skipped itself."""
        __tracebackhide__ = True
        if self.has_failed:
            self._stack.__exit__(RuntimeError, RuntimeError("the test has failed"), None)
        elif self._error:
            raise self._error
        else:
            self._stack.close()


_checks: dict[object, _Check] = {}
_running: set[object] = set()


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Iterator[None]:
    """Start the test's block just before the test itself."""
    if item in _checks:
        _checks[item].start()
    _running.add(item)
    yield
    _running.discard(item)


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    """Finish the test's block. Only now does `call` have the failure of a `unittest` case."""
    check = _checks.get(item)
    if check is None or call.when != "call":
        return
    is_subtest = item in _running
    if call.excinfo is not None and not (is_subtest and _is_skip(call.excinfo.value)):
        check.has_failed = True
    if not is_subtest:
        call.excinfo = type(call).from_call(check.finish, "call").excinfo or call.excinfo


def _is_skip(error: BaseException) -> bool:
    return isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest))
