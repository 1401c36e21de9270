"""`python -m compat run` and `python -m compat check`."""

import py_compile
import re
import sys
import zipapp

import pytest
from support import python, since

from compat.__main__ import main
from compat._commands import check, lacks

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
def command(monkeypatch, capsys, tmp_path):
    # Next to an installed compat, the checkout's would count as the program's own module.
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["compat", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        return main(), "".join(capsys.readouterr())

    return call


def test_run_keeps_the_exit_status(package, tmp_path, command, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setattr("compat._vendors.program.folders", set())
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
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
        (["run", "--redirect", "absent", "--option", "strict", __file__], "NAME=VALUE"),
        (["run", "--redirect", "absent", "--option", "order=2.4", __file__], "'signature'"),
        (["run", "--redirect", "absent", "--option", "pins=none.json", __file__], "none.json"),
        (["diagnose", "absent"], "No backend is registered"),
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
        ("from torch.fx import Interpreter", "NOT MENDED"),
        ("def f(): return F.hardshrink(1).shape", "NOT MENDED"),
        ("getattr(F, 'hardshrink')", "NOT MENDED"),
        ("torch.nn.Linear(1, 1, absent=True)", "NOT MENDED"),
        ("try: F.hardshrink\nexcept KeyError: pass", "NOT MENDED"),
        ("try: F.hardshrink\nexcept AttributeError: raise RuntimeError", "NOT MENDED"),
        ("x = F.hardshrink if torch.__version__ > '2' else None", "NOT MENDED"),
        ("if hasattr(F, 'relu'): F.hardshrink()", "NOT MENDED"),
        ("if not hasattr(F, 'hardshrink'): F.hardshrink()", "NOT MENDED"),
        ("try: F.hardshrink\nexcept AttributeError: pass", "guarded"),
        ("with contextlib.suppress(ImportError): from torch.fx import Interpreter", "guarded"),
        ("if hasattr(F, 'hardshrink'): F.hardshrink()", "guarded"),
        ("getattr(F, 'hardshrink', None)", "guarded"),
        ("import torch.absent.module; torch.ops.aten.absent.default, torch.Tensor.absent", None),
        ("torch._dynamo.config.patch(verbose=True); torch.compile(abs, backend='own')", None),
        ("def f(F): return F.hardshrink", None),
        ("torch.ops.vendor.kernel, torch.npu.device_count", None),
        ("torch.own = 1; torch.own.real", None),
        ("torch.nn.Linear(1, 1, bias=False), 'torch.absent'", None),
    ],
)
def test_check_lists_what_this_torch_lacks(package, command, source, state, monkeypatch):
    real = lacks.look_up

    def look_up(name):
        """Two names of torch 2.3.1's count as gone, whatever this torch is."""
        for gone in ("torch.nn.functional.hardshrink", "torch.fx.Interpreter"):
            if name.startswith(gone):
                return lacks.Found(gone, None)
        return real(name)

    monkeypatch.setattr(check, "look_up", look_up)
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
