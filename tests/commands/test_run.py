"""`python -m compat run` and `check`, each in a process of its own, as their users meet them."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from support import since

import compat

pytestmark = [since(4), pytest.mark.slow]
# It binds by position, so the script prints 10 only if it gets 2.3's order.
VENDOR = """
import torch
from torch._dynamo import register_backend

def backend(gm, examples):
    return lambda gate, x, y: ((x - y) * gate,)
"""
SCRIPT = """
import torch, vendor

def fn(x, y, gate):
    scale = gate
    return torch.sub(x, y) * scale

print(int({}(*torch.tensor([8.0, 3.0, 2.0]))))
"""
MOVED = "def value():\n    from torch.jit import trace\n    return trace\n"
STARTS_A_CHILD = (
    "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
)


def python(folder, files, *arguments, **variables):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    paths = [folder / "site", Path(compat.__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        **variables,
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=200
    )


def run(folder, files, *arguments, **variables):
    return python(
        folder, files, "-m", "compat", "run", "--redirect", "vendor", *arguments, **variables
    )


def distribution(name, entry_points, files=()):
    info = f"{name}-1.0.dist-info"
    return {
        f"{info}/METADATA": f"Name: {name}\nVersion: 1.0\n",
        f"{info}/entry_points.txt": entry_points,
        f"{info}/RECORD": "".join(f"{file},,\n" for file in files),
    }


# A redirected package's backend is wrapped, however it gets to torch.


@pytest.mark.parametrize(
    ("more", "call"),
    [
        ("register_backend(backend, 'acme')", "torch.compile(fn, backend=vendor.backend)"),
        ("", "torch.compile(fn, backend=vendor.backend)"),
        (
            "def make(): return lambda gm, e: backend(gm, e)",
            "torch.compile(fn, backend=vendor.make())",
        ),
        (
            "def compile(fn): return torch.compiler.compile(fn, backend=backend)",
            "vendor.compile(fn)",
        ),
    ],
    ids=["registered object", "plain object", "factory", "torch.compiler.compile"],
)
def test_run_wraps_the_backend(tmp_path, more, call):
    files = {"vendor/__init__.py": VENDOR + more, "script.py": SCRIPT.format(call)}
    assert run(tmp_path, files, "script.py").stdout.split() == ["10"]


def test_a_package_with_a_pytest_plugin_is_redirected_under_pytest(tmp_path):
    files = {"vendor/__init__.py": "", "vendor/core.py": MOVED, "vendor/plugin.py": ""}
    files |= distribution("vendor", "[pytest11]\nvendor = vendor.plugin\n", list(files))
    files["test_it.py"] = "import vendor.core\ndef test(): assert vendor.core.value()\n"
    result = run(tmp_path, files, "-m", "pytest", "test_it.py")
    assert result.returncode == 0, result.stdout[-300:]


# Entry points.

ENTRY_POINT = distribution("vendor", "[torch_dynamo_backends]\nacme = vendor:backend\n")


@since(5)
def test_the_registry_holds_only_what_torch_puts_there(tmp_path):
    script = """
        import importlib.metadata, torch._dynamo
        torch.compiler.list_backends()
        entry = torch._dynamo.backends.registry._BACKENDS.get("acme")
        assert entry is None or isinstance(entry, importlib.metadata.EntryPoint)
    """
    result = run(
        tmp_path, {"vendor/__init__.py": VENDOR, "script.py": script, **ENTRY_POINT}, "script.py"
    )
    assert result.returncode == 0, result.stderr[-300:]


@pytest.mark.parametrize("imports", ["torch, vendor", "torch"])
def test_an_entry_points_backend_keeps_its_tags_and_a_later_hook(tmp_path, imports):
    more = "register_backend(backend, 'acme', tags=['experimental'])\n"
    more += "backend.reset = lambda: print('reset')"
    script = SCRIPT.format("torch.compile(fn, backend='acme')")
    script = script.replace("torch, vendor", imports)
    script += "print('acme' in torch.compiler.list_backends())\ntorch.compiler.reset()"
    result = run(
        tmp_path,
        {"vendor/__init__.py": VENDOR + more, "script.py": script, **ENTRY_POINT},
        "script.py",
    )
    assert result.stdout.split() == ["10", "False", "reset"], result.stderr[-300:]


# What works under `python` works under `run`.


def test_pytest_with_warnings_as_errors(tmp_path):
    """The wheel has a plugin, so pytest wants to rewrite `compat`, which `run` has imported."""
    files = {"vendor/__init__.py": "", "test_it.py": "def test(): pass", "plugin.py": ""}
    files |= distribution(
        "dynamo_compat", "[pytest11]\ncompat = plugin\n", ["compat/__init__.py", "plugin.py"]
    )
    result = run(
        tmp_path, files | {"pytest.ini": "[pytest]\nfilterwarnings = error\n"}, "-m", "pytest"
    )
    assert result.returncode == 0, result.stderr[-300:]


def test_a_child_process_keeps_its_own_module_named_compat(tmp_path):
    files = {"tool/compat.py": "ANSWER = 42", "tool/main.py": "from compat import ANSWER"}
    result = run(
        tmp_path,
        files | {"vendor/__init__.py": "", "script.py": STARTS_A_CHILD},
        "script.py",
        "tool/main.py",
    )
    assert result.returncode == 0, result.stderr[-300:]


def test_a_traceback_starts_in_the_script(tmp_path):
    files = {"vendor/__init__.py": "", "script.py": "1 / 0"}
    assert run(tmp_path, files, "script.py").stderr == python(tmp_path, files, "script.py").stderr


def test_an_old_escape_sequence_in_installed_code_stays_silent(tmp_path):
    files = {"vendor/__init__.py": MOVED + "PATTERN = '\\d'\n", "script.py": "import vendor"}
    python(tmp_path, files, "-m", "compileall", "vendor")
    result = run(tmp_path, {}, "script.py", PYTHONWARNINGS="error")
    assert result.returncode == 0, result.stderr[-300:]


def test_a_long_chain_of_elif(tmp_path):
    branches = "".join(f"    elif op == {n}:\n        return {n}\n" for n in range(1, 600))
    source = (
        f"import torch\ndef load(op):\n    if op == 0:\n        return torch.jit.trace\n{branches}"
    )
    result = run(
        tmp_path, {"vendor/__init__.py": source, "script.py": "import vendor"}, "script.py"
    )
    assert result.returncode == 0, result.stderr[-300:]


def test_run_takes_wraps_options(tmp_path):
    files = {"vendor/__init__.py": VENDOR + "register_backend(backend, 'acme')"}
    files["script.py"] = SCRIPT.format("torch.compile(fn, backend='acme')").replace("2.0]", "1.0]")
    options = "--option", "order=signature", "--option", "watch_weights=False"
    assert run(tmp_path, files, *options, "script.py").stdout.split() == ["16"]


# `check` on names that torch 2.16 really lacks.

BROKEN = {
    "a_name_in_getattr": 'original = getattr(torch._export, "capture_pre_autograd_graph")',
    "a_setting_that_is_gone": "torch._dynamo.config.enforce_cond_guards_match = False",
    "a_backend_that_is_gone": 'torch.compile(abs, backend="onnxrt")',
    "an_unrelated_condition": "if opset_version > 13: torch._export.capture_pre_autograd_graph()",
    "a_patched_setting": "torch._dynamo.config.patch(enforce_cond_guards_match=False)",
}
FINE = {
    "a_name_that_2_3_lacked_too": "def f(): torch.xpu.get_fp32_math_mode()",
    "a_module_that_a_device_adds": "def f(): torch.neuron.set_device(0)",
}


@since(16)
@pytest.mark.parametrize("name", [*BROKEN, *FINE])
def test_the_verdict_of_check(tmp_path, name):
    source = BROKEN.get(name) or FINE[name]
    result = python(
        tmp_path,
        {"code_.py": f"import torch, torch._dynamo\n{source}"},
        "-m",
        "compat",
        "check",
        "code_.py",
    )
    assert result.returncode == (name in BROKEN), result.stdout
    assert "leaked" not in result.stderr


PASSES_AN_OBJECT = SCRIPT.format("torch.compile(fn, backend=vendor.backend)")


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"], ["-m", "app.model"]])
def test_a_module_beside_the_script_has_its_backend_wrapped(tmp_path, program):
    files = {"vendor/__init__.py": VENDOR, "script.py": "import app.model"}
    files |= {"app/__init__.py": "", "app/model.py": PASSES_AN_OBJECT}
    result = run(tmp_path, files, "--report", *program)
    assert result.stdout.split() == ["10"], result.stderr[-300:]
    assert result.stderr.endswith("compat: 1 compilation, 0 calls without the backend\n")


def test_a_backend_that_still_reaches_dynamo_bare_is_named_before_its_code_runs(tmp_path):
    script = SCRIPT.format("(torch.compiler.reset() or eval('torch.compile(fn, backend=hidden)'))")
    files = {
        "vendor/__init__.py": VENDOR,
        "script.py": f"from vendor import backend as hidden{script}",
    }
    result = run(tmp_path, files, "script.py")
    assert result.returncode == 0 and "[bare-backend]" in result.stderr
    result = run(tmp_path, files, "--option", "strict=True", "script.py")
    assert result.stdout == "" and "[bare-backend]" in result.stderr


def test_a_child_gets_the_options_and_may_have_its_own_compat(tmp_path):
    child = SCRIPT.format("torch.compile(fn, backend='acme')").replace("2.0]", "1.0]")
    files = {"tool/vendor/__init__.py": VENDOR + MOVED + "register_backend(backend, 'acme')"}
    files |= {"tool/compat.py": "ANSWER = 42", "tool/main.py": f"from compat import ANSWER{child}"}
    files |= {"vendor/__init__.py": "", "script.py": STARTS_A_CHILD}
    for program in ["script.py", "tool/main.py"], ["tool/main.py"]:
        result = run(tmp_path, files, "--option", "order=signature", *program)
        assert result.stdout.split() == ["16"], result.stderr[-300:]


def test_a_child_whose_sitecustomize_puts_torch_on_the_path(tmp_path):
    paths = [path for path in sys.path if "site-packages" in path]
    files = {"site/sitecustomize.py": f"import sys; sys.path += {paths!r}"}
    files["vendor/__init__.py"] = "from torch._decomp import get_decompositions as found"
    files["child.py"] = "import vendor; print(vendor.found.__module__)"
    files["script.py"] = STARTS_A_CHILD.replace("sys.executable", "'bare/bin/python'")
    python(tmp_path, files, "-m", "venv", "--without-pip", "bare")
    assert run(tmp_path, {}, "script.py", "child.py").stdout.split() == ["compat.aot"]


def test_an_editable_part_of_a_namespace_package(tmp_path):
    finder = """
        import importlib.machinery, importlib.util, sys

        class Finder:
            def find_spec(self, name, path=None, target=None):
                if name == "space":
                    return importlib.machinery.ModuleSpec(name, None, is_package=True)
                if name == "space.acme":
                    return importlib.util.spec_from_file_location(name, "src/__init__.py")

        sys.meta_path.append(Finder())
    """
    files = {"site/sitecustomize.py": finder}
    files["src/__init__.py"] = "from torch._decomp import get_decompositions as found"
    files["script.py"] = "import space.acme; print(space.acme.found.__module__)"
    result = python(tmp_path, files, "-m", "compat", "run", "--redirect", "space.acme", "script.py")
    assert result.stdout.split() == ["compat.aot"], result.stderr[-300:]


def test_diagnose_prints_a_line_to_paste(tmp_path):
    result = python(tmp_path, {}, "-m", "compat", "diagnose", "aot_eager")
    assert "wrap(backend, reads_graph=True, watch_weights=False)" in result.stdout, result.stderr
