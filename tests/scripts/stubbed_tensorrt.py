"""Print the graphs that torch_tensorrt 2.3.0 would hand to TensorRT, on a machine without it.

    python stubbed_tensorrt.py name|compile

On a torch after 2.3, `redirect_imports` is the one line that a user adds.
"""

import importlib.abc
import importlib.machinery
import json
import os.path
import sys
from unittest import mock

import torch
from torch import nn

import compat


class StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the native packages."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] == "tensorrt":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        classes = {}
        module.__version__ = "10.0.1"
        module.__getattr__ = lambda name: classes.setdefault(name, stub_class(name))


class Stub(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, stub_class(name))
        return getattr(cls, name)

    def __call__(cls, *args, **kwargs):
        return mock.MagicMock()

    def __int__(cls):
        return 0


def stub_class(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return Stub(name, (), {})


def import_without_native_parts():
    sys.meta_path.append(StubFinder())
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    vars(torch._C).setdefault("_CudaDeviceProperties", object)  # A build for the CPU lacks it.
    torch.cuda.current_device = lambda: 0
    torch.ops.tensorrt.get_multi_device_safe_mode = lambda: False
    is_file = os.path.isfile
    with mock.patch("os.path.isfile", lambda path: ".so" not in str(path) and is_file(path)):
        import torch_tensorrt
    return torch_tensorrt


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU())
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 5)

    def forward(self, x, shift):
        y = self.features(x - shift).flatten(2)
        return self.head(self.norm(y)).softmax(-1)


def main(way):
    compat.redirect_imports("torch_tensorrt")
    torch_tensorrt, graphs = import_without_native_parts(), []

    def partition(gm, inputs, settings):
        calls = [str(node.target) for node in gm.graph.nodes if node.op == "call_function"]
        ranks = [node.meta["val"].dim() for node in gm.graph.nodes if node.op == "placeholder"]
        parts, _ = torch_tensorrt.dynamo.partitioning.fast_partition(gm, min_block_size=1)
        graphs.append([ranks, calls, [name for name, _ in parts.named_children()]])
        return parts

    torch_tensorrt.dynamo.backend.backends.compile_module = partition
    model, options = Block().eval(), {"pass_through_build_failures": True}
    if way == "name":
        compiled = torch.compile(model, backend="tensorrt", options=options)
    else:
        compiled = torch_tensorrt.compile(model, ir="torch_compile", **options)
    with torch.no_grad():
        for batch in (2, 3, 4):
            args = torch.randn(batch, 3, 6, 6), torch.randn(6)
            torch.testing.assert_close(compiled(*args), model(*args))
    print(json.dumps(graphs))


if __name__ == "__main__":
    main(sys.argv[1])
