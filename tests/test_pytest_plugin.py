"""The pytest fixture, as the example project uses it."""

import importlib.metadata
import re
import runpy
import shutil

import pytest
from support import ROOT, python, without_version

slow = pytest.mark.slow
PROJECT = ROOT / "examples" / "backend_project"
INSTALLED = "compat" in importlib.metadata.entry_points(group="pytest11").names


def run_pytest(folder, *args, **options):
    plugin = [] if INSTALLED else ["-p", "compat._pytest"]
    return python("-m", "pytest", "-q", *plugin, *args, cwd=folder, **options)


def recordings(project):
    paths = project.glob("tests/compat_recordings/*/*")
    return {path.name: without_version(path.read_bytes()) for path in paths}


def edit(path, old, new):
    assert old in path.read_text("utf-8")
    path.write_text(path.read_text("utf-8").replace(old, new), "utf-8")


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(PROJECT, tmp_path / "project", ignore=shutil.ignore_patterns(".*"))


@pytest.fixture
def tests(project):
    return project / "tests" / "test_my_backend.py"


@slow
def test_the_example_project_passes(project):
    assert "2 passed" in run_pytest(project)


@slow
def test_recording_here_gives_the_committed_files(project, tests):
    shutil.rmtree(project / "tests" / "compat_recordings")
    with tests.open("a") as file:
        file.write("\ndef test_that_fails(compat_recording):\n    test_model(None)\n    assert 0\n")
    assert "1 failed, 2 passed" in run_pytest(project, "--compat-record", fails=True)
    assert recordings(project) == recordings(PROJECT)
    assert len(recordings(project)) == 2


@slow
def test_a_difference_fails_the_test_until_it_is_accepted(project, tests):
    edit(tests, "torch.sub(x, y)", "torch.add(x, y)")
    edit(tests, "_model", "_new")
    output = run_pytest(project, fails=True)
    assert "2 failed" in output
    assert "new since the recording: torch.add, 1 use, first at test_my_backend.py line" in output
    assert "test_new.json is missing" in output
    mark = re.search(r"@pytest.mark.compat_accept\(.*\)", output)[0]
    edit(tests, "def test_function", f"import pytest\n{mark}\ndef test_function")
    assert "1 failed, 1 passed" in run_pytest(project, "--strict-markers", fails=True)


@slow
def test_long_and_old_names_under_xdist(project, tests):
    pytest.importorskip("xdist")
    folder = project / "tests" / "compat_recordings" / "test_my_backend"
    (folder / "test_model.json").rename(folder / "test_Model.json")  # As 1.0.0 named it.
    edit(tests, "test_model", "test_Model")
    edit(tests, "test_function", "test_" + "形状" * 45)
    assert "1 failed, 1 passed" in run_pytest(project, "-n2", fails=True)
    edit(folder / "test_Model.json", '"2.3.1"', '"2.8.0"')  # Or it could not be replaced.
    assert "2 passed" in run_pytest(project, "-n2", "--compat-record")
    assert len(recordings(project)) == 3


@slow
def test_other_runs_do_not_import_torch(tmp_path):
    (tmp_path / "test_plain.py").write_text("""
import sys

def test_plain(pytestconfig):
    assert pytestconfig.getoption("compat_record") is False
    assert "torch" not in sys.modules
""")
    assert "1 passed" in run_pytest(tmp_path)


def test_no_two_tests_share_a_file():
    names = ["test[a/b]", "test[a:b]", "test[a_b]", "test[A_b]", "test_shape_T", "test_shape_t"]
    names += [f"test[{letter * 300}{n}]" for n in "12" for letter in "x形"]
    file_name = runpy.run_path(str(ROOT / "compat" / "_pytest.py"))["file_name"]
    files = {file_name(name).lower() for name in names}
    assert len(files) == len(names)
    assert all(re.fullmatch(r"[\w.\[\]-]+", file) and len(file.encode()) < 143 for file in files)


@slow
def test_the_fixture_verifies_when_it_is_requested_by_name(project, tests):
    edit(
        tests, "(compat_recording):", '(request):\n    request.getfixturevalue("compat_recording")'
    )
    assert "2 passed" in run_pytest(project)
    edit(tests, "torch.sub(x, y)", "torch.add(x, y)")
    assert "new since the recording: torch.add" in run_pytest(project, fails=True)


@slow
def test_a_failing_unittest_writes_no_recording(project, tests):
    shutil.rmtree(project / "tests" / "compat_recordings")
    with tests.open("a") as file:
        file.write("""
import unittest, pytest

@pytest.mark.usefixtures("compat_recording")
class Case(unittest.TestCase):
    def test_fails(self):
        test_model(None)
        self.fail("on purpose")

    def test_passes(self):
        test_model(None)
""")
    assert "1 failed, 3 passed" in run_pytest(project, "--compat-record", fails=True)
    assert [name[:16] for name in recordings(project) if "Case" in name] == ["Case.test_passes"]


SKIPS = """
import unittest, pytest, torch
from compat.backend import wrap

@pytest.mark.usefixtures("compat_recording")
class TestCase(unittest.TestCase):
    def test_subtest(self):
        torch.compile(lambda x: x.sin(), backend=wrap("eager"))(torch.ones(2))
        with self.subTest("cuda"):
            self.skipTest("no GPU")

def test_skips_itself(compat_recording):
    pytest.skip("not here")
"""


@slow
@pytest.mark.skipif(not hasattr(pytest, "Subtests"), reason="this pytest has no subtests")
def test_a_skip_neither_turns_the_check_off_nor_needs_a_recording(tmp_path):
    (tests := tmp_path / "test_skips.py").write_text(SKIPS)
    run_pytest(tmp_path, "--compat-record")
    assert len(list(tmp_path.rglob("*.json"))) == 1
    assert "1 passed" in run_pytest(tmp_path)
    edit(tests, "x.sin()", "x.sigmoid()")
    assert "1 failed" in run_pytest(tmp_path, fails=True)
