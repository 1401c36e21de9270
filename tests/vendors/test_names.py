"""`redirect_imports` changes what one package imports, and nothing else."""

import builtins
import collections
import importlib
import logging
import math
import pkgutil
import re
import sys
import traceback

import pytest
import torch
from support import ROOT, TORCH, load, python, since

import compat
from compat import aot
from compat._vendors import names
from compat.errors import CompatError, OptionError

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
        assert exists(target) or (exists(name) and not names.ROWS[name].always)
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


def as_markdown():
    """Return the table's rows, with one for all names that have gone the same way."""
    groups = collections.defaultdict(list)
    for name, row in names.ROWS.items():
        module, _, last = name.rpartition(".")
        fate = f"`{row.target.removesuffix(f'.{last}')}`" if row.target else f"Gone: {row.advice}"
        groups[
            module, fate.replace("`compat._dynamo.hints`", "compat, with the old meaning")
        ].append(last)
    return [f"| `{old}` | `{'`, `'.join(lasts)}` | {new} |" for (old, new), lasts in groups.items()]


def test_the_manual_has_the_same_table():
    listed = re.findall(
        r"^\| `(?:func)?torch[.`].*", (ROOT / "docs/vendors.md").read_text("utf-8"), re.M
    )
    assert listed == as_markdown()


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


def test_functions_of_sizes_keep_their_meaning(package):
    module = load(
        package("""
        from torch.fx.experimental.symbolic_shapes import (
            GuardOnDataDependentSymNode, ShapeEnv, definitely_false, definitely_true, has_hint,
            hint_int, parallel_and, parallel_or,
        )
        unknown = ShapeEnv().create_unbacked_symint()
        """)
    )
    with pytest.raises(module.GuardOnDataDependentSymNode):
        module.hint_int(module.unknown)
    assert not module.has_hint(module.unknown)
    if module.hint_int.__module__.startswith("compat"):  # torch's own has not always kept it.
        assert module.hint_int(module.unknown, 7) == 7
    test = module.unknown > 3
    assert [module.definitely_true(value) for value in (test, 1, [], True)] == [0, 1, 0, 1]
    assert [module.definitely_false(value) for value in (test, False, True)] == [0, 1, 0]
    assert (module.parallel_or(test, True), module.parallel_and(test, False)) == (True, False)


def test_keywords_that_are_gone_are_left_out(package):
    module = load(
        package("""
        import torch
        from torch._inductor.pattern_matcher import PatternMatcherPass
        class Own(PatternMatcherPass):
            def __init__(self):
                super().__init__(prevent_match_across_mutations=True, pass_name="own")
        def Talker(verbose): return verbose
        plain = PatternMatcherPass(prevent_match_across_mutations=True, pass_name="plain")
        optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=3, verbose=False)
        found = plain.pass_name, Own().pass_name, plateau.patience, Talker(verbose=2)
        """)
    )
    assert module.found == ("plain", "own", 3, 2)


def test_rows_of_the_users_own(package):
    source = """
    import torch
    import torch.old_module as old
    from torch.old_module import sqrt
    from torch.nn import Absent
    found = old.floor(1.5), sqrt(4), Absent, torch.tanh, torch.sigmoid, torch.old_module.pi
    """
    rows = {
        "torch.old_module": "math",
        "torch.nn.Absent": "torch.nn.Tanh",
        "torch.tanh": "torch.sin",
        "torch.sigmoid": "torch.nowhere",
    }
    expected = 1, 2, torch.nn.Tanh, torch.sin, torch.sigmoid, math.pi
    assert load(package(source), names=rows).found == expected
    assert load(package("import torch\nfound = torch.tanh")).found is torch.tanh


@pytest.mark.parametrize(
    ("keywords", "text"),
    [
        ({"names": ["torch.a"]}, "Pass a dict"),
        ({"names": {"numpy.a": "math.pi"}}, "inside torch"),
        ({"names": {"torch.a": "b); print("}}, "dotted name"),
        ({"weights": "none"}, "not an option of wrap"),
        ({"colour": 1}, "colour"),
    ],
)
def test_bad_options_are_refused(package, keywords, text):
    with pytest.raises(OptionError, match=text):
        compat.redirect_imports(package(""), **keywords)
