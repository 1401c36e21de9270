"""The installed wheel leaves other projects' tests alone. tox runs this on old pytests too.

It needs no torch.
"""

import importlib.util
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("dynamo_compat_pytest"), reason="the wheel is not installed"
)


def test_a_project_with_its_own_compat(tmp_path):
    (tmp_path / "compat.py").write_text("MINE = True\n")
    (tmp_path / "test_project.py").write_text("""
import compat

def test_own(pytestconfig):
    assert compat.MINE
    assert pytestconfig.pluginmanager.has_plugin("compat")

def test_fixture(compat_recording):
    pass
""")
    command = [sys.executable, "-m", "pytest", "-q"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 passed, 1 error" in output
    assert "cannot import dynamo-compat" in output
