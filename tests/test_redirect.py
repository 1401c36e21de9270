"""`redirect_imports` changes what one package imports, and nothing else."""

import builtins
import importlib
import itertools
import logging
import pkgutil
import re
import sys
import traceback

import pytest
import torch
from support import ROOT, TORCH, python, since

import compat
from compat import aot
from compat._redirect import names
from compat.errors import CompatError, OptionError

NUMBERS = itertools.count()
FORMS = {
    "from": "from torch._decomp import decomposition_table, get_decompositions as found",
    "dotted": "import torch._decomp\nfound = torch._decomp.get_decompositions",
    "alias": "import torch._decomp as tables\nfound = tables.get_decompositions",
    "module": "from torch import _decomp\nfound = _decomp.get_decompositions",
    "star": "from torch._decomp import *\nfound = get_decompositions",
    "function": "def f():\n from torch._decomp import get_decompositions as g\n return g\n"
    "found = f()",
    "class": "import torch\nclass C:\n g = torch._decomp.get_decompositions\nfound = C.g",
    "guarded": "try:\n from torch._decomp import get_decompositions as found\n"
    "except ImportError: 0",
    "latin-1": "# coding: latin-1\r\n# \xe9\r\n"
    "from torch._decomp import get_decompositions as found",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Return a function that installs a new package with this source in its module `code`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def install(source):
        (folder := tmp_path / f"vendor{next(NUMBERS)}").mkdir()
        (folder / "__init__.py").touch()
        (folder / "code.py").write_bytes(source.encode("latin-1"))
        importlib.invalidate_caches()
        return folder.name

    return install


def load(name):
    compat.redirect_imports(name)
    return importlib.import_module(f"{name}.code")


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_redirected_in_that_package_alone(package, form):
    import torch._decomp

    original, other = torch._decomp.get_decompositions, package(FORMS[form])
    expected = original if TORCH == (2, 3) else aot.get_decompositions
    assert load(package(FORMS[form])).found is expected
    assert importlib.import_module(f"{other}.code").found is original
    assert torch._decomp.get_decompositions is original


def test_a_variable_that_hides_the_import_is_read_as_it_is(package):
    source = "from torch import _decomp\ndef f(_decomp): return _decomp.get_decompositions"
    assert load(package(source)).f(type("Own", (), {"get_decompositions": 3})) == 3


@since(4)
def test_files_builtins_and_tracebacks_stay_as_they_are(package, tmp_path):
    source = "import torch\n\ndef f():\n    return torch._decomp.get_decompositions.nothing\n"
    before, module = dict(vars(builtins)), load(name := package(source))
    with pytest.raises(AttributeError) as raised:
        module.f()
    frame = traceback.extract_tb(raised.tb)[-1]
    assert (frame.filename, frame.lineno) == (module.__file__, 4)
    assert (tmp_path / name / "code.py").read_text() == source
    assert not list(tmp_path.rglob("code.*.pyc"))
    assert vars(builtins) == before
    assert {key for key in vars(module) if not key.startswith("__")} == {"torch", "f"}


@since(4)
def test_bytecode_from_an_earlier_import_is_not_used(package):
    name = package(FORMS["from"])
    importlib.import_module(f"{name}.code")
    del sys.modules[name], sys.modules[f"{name}.code"]
    assert load(name).found is aot.get_decompositions


def test_a_second_call_does_no_harm(package):
    load(name := package(FORMS["from"]))
    finders = list(sys.meta_path)
    compat.redirect_imports(name, f"{name}.code")
    assert sys.meta_path == finders


@pytest.mark.parametrize(
    ("packages", "text"),
    [
        (["pytest"], "already imported.*before anything imports it"),
        (["no_such_package"], "not installed"),
        (["iree-turbine"], "import name"),
        ([pytest], "as a string"),
        (["torch"], "Name the package of your backend"),
        ([], "needs the name"),
    ],
)
def test_a_bad_package_is_refused_with_the_remedy(packages, text):
    with pytest.raises(OptionError, match=text):
        compat.redirect_imports(*packages)


@since(11)
def test_a_name_that_is_gone_fails_only_when_it_is_used(package):
    module = load(
        package(
            "import abc, torch.ao.quantization.quantize_pt2e\n"
            "from torch.ao.quantization.quantizer import QuantizationSpec, Quantizer\n"
            "class Own(Quantizer, abc.ABC):\n"
            "    spec: list[QuantizationSpec] | QuantizationSpec | None\n"
            "def prepare(): return torch.ao.quantization.quantize_pt2e.prepare_pt2e(None)\n"
            "try:\n    from torch.export import dynamic_dim\n"
            "except ImportError:\n    dynamic_dim = None\n"
        )
    )
    for use in (module.Own, module.QuantizationSpec, module.prepare):
        with pytest.raises(CompatError, match=r"is gone from this torch.*torchao"):
            use()
    assert module.dynamic_dim is None
    assert torch.ops.quantized_decomposed.quantize_per_tensor


@since(4)
def test_what_was_redirected_can_be_seen(package, caplog):
    with caplog.at_level(logging.INFO, "compat"):
        load(name := package(FORMS["from"]))
    text = f"{name} gets compat.aot.get_decompositions for torch._decomp.get_decompositions"
    with compat.watch() as report:
        pass
    assert text in caplog.text and text in str(report)


def exists(name):
    try:
        return pkgutil.resolve_name(name) is not None
    except (ImportError, AttributeError):
        return False


@pytest.mark.parametrize("name", names.ROWS)
def test_each_row_is_true(name):
    target = names.ROWS[name].target
    if TORCH == (2, 3):
        assert exists(name)
    elif target:
        assert exists(target) or (exists(name) and not names.ROWS[name].is_compats)
    elif TORCH >= (2, 16):
        assert not exists(name)


def test_moved_functions_still_do_their_work(package):
    source = """
import io, torch
from torch.fx.experimental.symbolic_shapes import definitely_true, hint_int
from torch.fx.experimental.proxy_tensor import maybe_disable_fake_tensor_mode
from torch._export import ExportedProgram
model, x, file = torch.nn.Tanh().eval(), torch.ones(2), io.BytesIO()
torch.jit.save(torch.jit.freeze(torch.jit.trace(model, x)), file)
file.seek(0)
assert torch.equal(torch.jit.load(file)(x), torch.jit.script(model)(x))
with torch._subclasses.FakeTensorMode(), maybe_disable_fake_tensor_mode():
    found = torch.ones(1).item(), hint_int(3), definitely_true(True), ExportedProgram.__name__
"""
    assert load(package(source)).found == (1, 3, True, "ExportedProgram")


def as_markdown(name, row):
    return f"| `{name}` | {f'`{row.target}`' if row.target else f'Gone: {row.advice}'} |"


def test_the_manual_has_the_same_table():
    listed = re.findall(
        r"^\| `(?:func)?torch\..*", (ROOT / "docs/vendors.md").read_text("utf-8"), re.M
    )
    assert listed == list(itertools.starmap(as_markdown, names.ROWS.items()))


@since(4)
@pytest.mark.slow
def test_a_spawned_process_that_calls_it_again(package, tmp_path):
    name = package(FORMS["dotted"])
    (script := tmp_path / "main.py").write_text(f"""
import multiprocessing, compat
compat.redirect_imports("{name}")
from {name}.code import found
def where(): return found.__module__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(where))
""")
    assert python(script).strip() == "compat.aot"
