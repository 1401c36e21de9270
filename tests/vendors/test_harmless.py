"""What works without `redirect_imports` works with it."""

import importlib
import importlib.machinery
import sys
import zipfile

import pytest
import torch
import wrapt
from support import load, since
from torch.fx.experimental import proxy_tensor

from compat import aot
from compat.errors import CompatError, CompatWarning

pytestmark = since(4)
TABLES = "from torch._decomp import get_decompositions as found"
SAVES = """
from torch.fx.experimental.proxy_tensor import make_fx as original
def patched(*args, **kwargs): return original(*args, **kwargs)
"""


@pytest.mark.parametrize(
    "patch",
    [
        "tensors.make_fx = patched; trace(); tensors.make_fx = original",
        "setattr(tensors, 'make_fx', patched); trace(); setattr(tensors, 'make_fx', original)",
        "vars(tensors).update(make_fx=patched); trace(); vars(tensors).update(make_fx=original)",
        "with mock.patch('torch.fx.experimental.proxy_tensor.make_fx', patched): trace()",
    ],
)
def test_a_package_may_patch_and_restore_a_function_of_torchs(package, patch, monkeypatch):
    monkeypatch.setattr(proxy_tensor, "make_fx", before := proxy_tensor.make_fx)
    source = f"""
import torch, torch.fx.experimental.proxy_tensor as tensors
from unittest import mock
from .saves import original, patched
{TABLES}
def trace(): tensors.make_fx(lambda x: x + 1)(torch.ones(1))
{patch}
"""
    module = load(package(source, saves=SAVES))
    assert proxy_tensor.make_fx is before is module.original
    assert module.found is aot.get_decompositions


def test_an_import_still_imports_its_module(package, monkeypatch):
    monkeypatch.delitem(sys.modules, "functorch.compile", raising=False)
    load(package("from functorch.compile import default_partition"))
    assert "functorch.compile" in sys.modules


def test_a_class_pattern_matches(package):
    source = """
    import torch._export
    def kind(value):
        match value:
            case [torch._export.ExportedProgram()]: return "exported"
    """
    program = torch.export.export(torch.nn.Tanh(), (torch.ones(1),))
    assert list(map(load(package(source)).kind, ([program], [3]))) == ["exported", None]


@pytest.mark.parametrize(
    "line",
    [
        "from torch._decomp import get_decompositions",
        "assert torch._decomp.get_decompositions is not None",
        "from torch.fx.experimental.symbolic_shapes import definitely_true",
        "x = Pattern(verbose=x)",
        "x = re.compile(x, backend=1)",
    ],
)
def test_traced_code_stays_in_one_graph(package, line):
    source = f"""
    import torch, torch._decomp
    def Pattern(verbose): return verbose
    class re:
        @staticmethod
        def compile(x, backend): return x
    def layer(x):
        {line}
        return x + 1
    """
    layer = torch.compile(load(package(source)).layer, backend="eager", fullgraph=True)
    assert layer(torch.ones(1)) == 2


@since(11)
@pytest.mark.parametrize(
    "source",
    [
        "with contextlib.suppress(ImportError): from torch.export import dynamic_dim as found",
        "try: from .further import found\nexcept ImportError: pass",
        "try: import torch.ao.quantization.quantizer as found\nexcept ModuleNotFoundError: pass",
        "try: found = torch.export.dynamic_dim\nexcept AttributeError: pass",
        "def get(): return torch.export.dynamic_dim\ntry: found = get()\nexcept Exception: pass",
    ],
)
def test_a_fallback_for_a_name_that_is_gone_is_taken(package, source):
    further = "from torch.export import dynamic_dim as found"
    source = f"import contextlib, torch\nfound = 'fallback'\n{source}"
    assert load(package(source, further=further)).found == "fallback"


@since(11)
def test_a_stand_in_raises_what_the_package_expects(package):
    module = load(
        package("""
        import torch
        try: from torch.export import dynamic_dim as imported
        except ImportError as error: raise RuntimeError("this is no fallback") from error
        read = torch.export.dynamic_dim
        """)
    )
    for stand_in, error in [(module.imported, ImportError), (module.read, AttributeError)]:
        with pytest.raises(error, match="is gone") as raised:
            stand_in()
        assert isinstance(raised.value, CompatError) and not hasattr(stand_in, "anything")


@pytest.mark.parametrize("hook_comes_first", [False, True])
def test_post_import_hooks_fire(package, hook_comes_first):
    name, seen = package(TABLES), []
    if not hook_comes_first:
        load(package(""))
    sys.meta_path.insert(0, wrapt.importer.ImportHookFinder())
    wrapt.register_post_import_hook(seen.append, f"{name}.code")
    assert seen == [] and (module := load(name)).found is aot.get_decompositions
    assert seen == [module]


class Editing(importlib.machinery.SourceFileLoader):
    def source_to_code(self, data, path):
        return super().source_to_code(data + b"\nmark = True", path)


class Watching:
    def __init__(self, name, path):
        self.loader = importlib.machinery.SourceFileLoader(name, path)

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def exec_module(self, module):
        self.loader.exec_module(module)
        module.mark = True


class Opaque:
    def __init__(self, name, path): ...

    def create_module(self, spec): ...

    def exec_module(self, module):
        module.mark = True


@pytest.mark.parametrize("loader", [Editing, Watching, Opaque])
def test_another_finders_loader_still_does_its_work(package, loader):
    class Finder:
        def find_spec(self, name, path, target=None):
            if name.endswith(".code"):
                spec = importlib.machinery.PathFinder.find_spec(name, path)
                spec.loader = loader(name, spec.origin)
                return spec

    sys.meta_path.insert(0, Finder())
    if loader is Opaque:
        with pytest.warns(CompatWarning, match="not redirected.*Opaque"):
            assert load(package(TABLES)).mark
    else:
        module = load(package(TABLES))
        assert module.mark and module.found is aot.get_decompositions


def test_a_zipped_package_is_redirected(tmp_path, package, monkeypatch):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("zipped/__init__.py", "")
        archive.writestr("zipped/code.py", f"{TABLES}\n{SAVES}")
        archive.writestr("zipped/other.py", "def patch(module): module.make_fx = None")
    monkeypatch.syspath_prepend(tmp_path / "all.zip")
    module = load("zipped")
    assert (module.found, module.original) == (aot.get_decompositions, proxy_tensor.make_fx)


def test_the_core_table_lowers_an_exported_program_and_gives_2_3s_graphs(package):
    table = load(
        package("import torch._decomp\ntable = {**torch._decomp.core_aten_decompositions()}")
    ).table
    layers = torch.nn.Conv2d(1, 2, 1), torch.nn.LayerNorm(3), torch.nn.Linear(3, 2)
    model, x = torch.nn.Sequential(*layers), torch.randn(1, 1, 3, 3)
    program = torch.export.export(model, (x,)).run_decompositions(table)
    targets = {str(node.target) for node in program.graph.nodes}
    assert {"aten.convolution.default", "aten.addmm.default"} <= targets
    assert "aten.layer_norm.default" not in targets
    torch.testing.assert_close(program.module()(x), model(x))
    codes = [aot.make_fx(model, t)(x).code for t in (table, aot.core_aten_decompositions())]
    assert codes[0] == codes[1]


@since(16)
def test_a_keyword_of_a_later_release_reaches_torchs_own_function(package):
    source = """
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx
    gm = make_fx(lambda x: x + 1, record_stack_traces=True)(torch.ones(1))
    """
    assert load(package(source)).gm(torch.ones(1)) == 2


def test_names_are_redirected_wherever_an_expression_may_stand(package):
    source = '''
    """The docstring."""
    from __future__ import annotations
    import dataclasses, typing, torch._export
    @dataclasses.dataclass
    class Holder:
        program: torch._export.ExportedProgram | None = None
        __text = f"{torch._export.ExportedProgram.__name__!r}"
    @torch.jit.script
    def double(x): return x * 2
    async def later(): return [torch.jit.trace for _ in range(1)]
    hint = typing.get_type_hints(Holder)["program"]
    '''
    module = load(package(source))
    assert (module.__doc__, module.Holder._Holder__text) == ("The docstring.", "'ExportedProgram'")
    assert module.hint == torch.export.ExportedProgram | None
    assert isinstance(module.double, torch.jit.ScriptFunction)
