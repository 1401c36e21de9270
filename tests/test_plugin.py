"""The pytest fixture, as the example project uses it."""

import importlib.metadata
import re
import shutil

import pytest
from support import ROOT, python

from compat._pytest import file_name

pytestmark = pytest.mark.slow
PROJECT = ROOT / "examples" / "backend_project"
INSTALLED = "compat" in importlib.metadata.entry_points(group="pytest11").names


def run_pytest(folder, *args, **options):
    plugin = [] if INSTALLED else ["-p", "compat._pytest"]
    return python("-m", "pytest", "-q", *plugin, *args, cwd=folder, **options)


def recordings(project):
    return {path.name: path.read_bytes() for path in project.glob("tests/compat_recordings/*/*")}


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(PROJECT, tmp_path / "project", ignore=shutil.ignore_patterns(".*"))


def test_the_example_project_passes(project):
    assert "2 passed" in run_pytest(project)


def test_recording_here_gives_the_committed_files(project):
    shutil.rmtree(project / "tests" / "compat_recordings")
    with (project / "tests" / "test_my_backend.py").open("a") as file:
        file.write("\ndef test_that_fails(compat_recording):\n    test_model(None)\n    assert 0\n")
    assert "1 failed, 2 passed" in run_pytest(project, "--compat-record", fails=True)
    assert recordings(project) == recordings(PROJECT)
    assert len(recordings(project)) == 2


def test_a_difference_or_a_missing_file_fails_the_test(project):
    source = project / "my_backend.py"
    source.write_text(source.read_text().replace("@wrap", "@wrap(order='signature')"))
    tests = project / "tests" / "test_my_backend.py"
    tests.write_text(
        tests.read_text().replace("(gate, x, y)", "(x, y, gate)").replace("_model", "_new")
    )
    output = run_pytest(project, fails=True)
    assert "2 failed" in output
    assert "-  input gate (argument) as L_gate_" in output
    assert "test_new.json is missing" in output


def test_other_runs_do_not_import_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text("""
import sys

def test_plain():
    assert "compat.testing" in sys.modules
    assert "torch" not in sys.modules
""")
    assert "1 passed" in run_pytest(tmp_path)


def test_no_two_tests_share_a_file():
    names = [
        "test[a/b]",
        "test[a:b]",
        "test[a_b]",
        "test[A_b]",
        *(f"test[{'x' * 300}{n}]" for n in "12"),
    ]
    files = {file_name(name).lower() for name in names}
    assert len(files) == len(names)
    assert all(re.fullmatch(r"[\w.\[\]-]{1,120}", file) for file in files)
