"""A redirected package's backend is wrapped, however it reaches torch."""

import importlib.util
import json

import pytest
import torch
from support import ROOT, load, python, since

from compat.backend import wrap

pytestmark = since(4)
BACKEND = """
import functools, torch
from torch._dynamo import register_backend
kinds, NAME = [], __name__
def backend(gm, examples, **keywords):
    kinds.append([node.op for node in gm.graph.nodes])
    return gm.forward
"""
LAYER = ["placeholder", "call_module", "output"]
WAYS = {
    "compile": "def compiled(m): return torch.compile(m, backend=backend, options={'a': 1})",
    "keywords": "def compiled(m): return torch.compile(m, **{'backend': backend})",
    "alias": "run = torch.compile\ndef compiled(m): return run(m, backend=backend)",
    "partial": "compiled = functools.partial(torch.compile, backend=backend)",
    "method": "class Net(torch.nn.Sequential):\n def forward(self, x): return self[0](x)\n"
    "def compiled(m):\n m = Net(*m)\n m.compile(backend=backend)\n return m",
    "optimize": "compiled = torch._dynamo.optimize(backend)",
    "call": "register_backend(backend, NAME)",
    "decorator": "@register_backend(name=NAME)\ndef named(*args): return backend(*args)",
    "plain decorator": "@register_backend\ndef plain(*args): return backend(*args)\nNAME = 'plain'",
}


def run(module, backend=None):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones(2, 4)
    expected = model(x)
    if hasattr(module, "compiled"):
        compiled = module.compiled(model)
    else:
        compiled = torch.compile(model, backend=backend or module.NAME)
    torch.testing.assert_close(compiled(x), expected)
    return module.kinds


@pytest.mark.parametrize("way", WAYS)
def test_the_backend_gets_layers(package, way):
    before = torch.compile, torch._dynamo.optimize, torch._dynamo.register_backend
    assert run(load(package(BACKEND + WAYS[way]))) == [LAYER]
    assert before == (torch.compile, torch._dynamo.optimize, torch._dynamo.register_backend)


@since(5)
def test_options_reach_the_wrapper_and_wrapping_again_adds_no_layer(package):
    module = load(package(BACKEND + WAYS["call"]), weights="attributes")
    backend = wrap(module.NAME, strict=True)
    assert backend.__wrapped__ is module.backend
    assert run(module, backend)[0].count("get_attr") == 2


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "register_backend(backend, 'acme')"])
def test_the_backend_of_an_entry_point_is_wrapped(package, tmp_path, ending):
    name = package(BACKEND + ending)
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nacme = {name}.code:backend")
    program = f"""
import compat
compat.redirect_imports("{name}")
import torch
torch.compile(torch.nn.Sequential(torch.nn.Linear(4, 4)), backend="acme")(torch.ones(2, 4))
from {name}.code import backend, kinds
print(kinds, type(backend).__name__)
"""
    assert python("-c", program, path=[tmp_path]).strip() == f"{[LAYER]} function"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("torch_tensorrt"), reason="no torch_tensorrt")
@pytest.mark.parametrize("way", ["name", "compile"])
def test_torch_tensorrt_gets_the_graphs_of_2_3_at_three_batch_sizes(way):
    recorded = json.loads((ROOT / "tests/recordings/tensorrt.json").read_text("utf-8"))
    output = python(ROOT / "tests/scripts/stubbed_tensorrt.py", way)
    assert json.loads(output.splitlines()[-1]) == recorded[way]
