"""`python -m compat run` and `python -m compat check`."""

import py_compile
import re
import sys
import zipapp

import pytest
from support import python, since

from compat.__main__ import main

TABLES = "from torch._decomp import get_decompositions as found"
SCRIPT = """
import multiprocessing, subprocess, sys
def where():
    from {name}.code import found
    return found.__module__
if __name__ == "__main__":
    print("torch" in sys.modules, sys.argv[0].endswith("script.py"), sys.argv[1:], where())
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(where), flush=True)
    subprocess.run([sys.executable, "-c", "import sitecustomize as s; print(s.is_the_users)"])
    sys.exit(3)
"""


@since(4)
@pytest.mark.slow
@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_run_redirects_a_program_and_its_children(package, tmp_path, program):
    name = package(TABLES)
    (tmp_path / "script.py").write_text(SCRIPT.format(name=name))
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("is_the_users = True")
    command = "-m", "compat", "run", "--redirect", name, *program, "-m", "--redirect", "a b"
    assert python(*command, cwd=tmp_path, path=[site], fails=True).splitlines()[:3] == [
        "False True ['-m', '--redirect', 'a b'] compat.aot",
        "compat.aot",
        "True",
    ]


OUTLIVING = """
import atexit, os, pickle, sys
class Result: pass
os.chdir(os.sep)
print(os.path.exists(__file__), sys.argv, sys.path[0], type(__builtins__), __package__)
atexit.register(lambda: print(len(pickle.dumps(Result()))))
"""


@pytest.mark.slow
@pytest.mark.parametrize("program", ["app/__main__.py", "app", "app.pyz", "app.pyc", "-m app"])
def test_run_gives_a_program_what_python_does(package, tmp_path, program):
    (app := tmp_path / "app").mkdir()
    (app / "__main__.py").write_text(OUTLIVING)
    zipapp.create_archive(app, tmp_path / "app.pyz")
    py_compile.compile(app / "__main__.py", tmp_path / "app.pyc")
    run = "-m", "compat", "run", "--redirect", package("")
    plain = python(*program.split(), "last", cwd=tmp_path)
    assert len(plain.splitlines()) == 2
    assert python(*run, *program.split(), "last", cwd=tmp_path, path=[tmp_path]) == plain


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["compat", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        return main(), "".join(capsys.readouterr())

    return call


def test_run_keeps_the_exit_status(package, tmp_path, command, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    (script := tmp_path / "script.py").write_text("import sys; sys.exit(int(sys.argv[1]))")
    with pytest.raises(SystemExit, match="7"):
        command("run", "--redirect", package(""), script, 7)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["run", "--redirect", "absent"], "nothing to run"),
        (["run", "--redirect", "absent", "nowhere.py"], "no file 'nowhere.py'"),
        (["run", "--redirect", "absent", "-m", "nowhere"], "no module 'nowhere'"),
        (["run", "--redirect", "absent", __file__], "not installed"),
        (["check", "absent"], "neither an installed package nor a folder"),
        (["check", "--name", "torch.a", "json"], "dotted name"),
    ],
)
def test_a_bad_command_names_the_cause(command, arguments, text):
    status, output = command(*arguments)
    assert status == 2 and text in output


def states(output):
    return re.findall(r"(\w+\.py:\d+): \[(.*?)\]", output)


@pytest.mark.parametrize(
    ("source", "state"),
    [
        ("from torch.fx import absent", "NOT MENDED"),
        ("import torch.absent.module", "NOT MENDED"),
        ("def f(): return F.absent(1).shape", "NOT MENDED"),
        ("torch.ops.aten.absent.default", "NOT MENDED"),
        ("torch.nn.Linear(1, 1, absent=True)", "NOT MENDED"),
        ("try: torch.absent\nexcept KeyError: pass", "NOT MENDED"),
        ("try: torch.absent\nexcept AttributeError: raise RuntimeError", "NOT MENDED"),
        ("try: torch.absent\nexcept AttributeError: pass", "guarded"),
        ("with contextlib.suppress(ImportError): import torch.absent", "guarded"),
        ("if hasattr(torch, 'absent'): torch.absent()", "guarded"),
        ("x = torch.absent if torch.__version__ < '2' else None", "guarded"),
        ("def f(F): return F.absent", None),
        ("torch.ops.vendor.kernel, torch.npu.device_count", None),
        ("torch.own = 1; torch.own.real", None),
        ("torch.nn.Linear(1, 1, bias=False), 'torch.absent'", None),
    ],
)
def test_check_lists_what_this_torch_lacks(package, command, source, state):
    name = package(
        f"import contextlib, torch, torch.nn.functional as F\nraise SystemExit\n{source}"
    )
    status, output = command("check", name)
    assert states(output) == [("code.py:3", state)] * bool(state)
    assert status == (state == "NOT MENDED")


@since(16)
def test_check_says_what_compat_mends_and_what_to_use(package, command, tmp_path):
    source = """\
    import torch
    torch.jit.interface
    torch._inductor.pattern_matcher.PatternMatcherPass(prevent_match_across_mutations=True)
    torch.export.dynamic_dim
    """
    name = package(source, broken="def (:")
    status, output = command("check", tmp_path / name)
    assert [state for _, state in states(output)] == ["redirected", "redirected", "NOT MENDED"]
    assert status == 1 and "use torch.export.Dim" in output and "broken.py: skipped" in output
    assert command("check", "--name", "torch.export.dynamic_dim=torch.export.Dim", name)[0] == 0


@pytest.mark.parametrize("is_also_imported_plainly", [False, True])
def test_check_sees_a_guard_one_import_further_up(package, command, is_also_imported_plainly):
    other = "from .code import *" * is_also_imported_plainly
    guarding = "try: from . import code\nexcept ImportError: pass"
    name = package("import torch.absent", guarding=guarding, other=other)
    assert command("check", name)[0] == is_also_imported_plainly
