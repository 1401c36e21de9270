import ctypes
import gc
import importlib
import itertools
import logging
import os
import platform
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch._dynamo
from support import Spy
from torch import fx

import compat
from compat._runtime.weights import written_pages
from compat.backend import Backend

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Inductor in conda-forge's torch 2.6 needs this, which only an activated environment has.
os.environ.setdefault("CONDA_PREFIX", sys.base_prefix)
# Under tox, conda-forge's torch 2.10 looks for its headers in tox's environment and not in its own.
if (headers := Path(sys.base_prefix, "include")).joinpath("torch").is_dir():
    os.environ.setdefault("CPLUS_INCLUDE_PATH", str(headers))
# The tensors are tiny, and pytest-xdist already has a process for each core.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def reusing_memory(request):
    """Have glibc keep large blocks, since Dynamo allocates 32 MiB in each compilation.

    The tests of written pages get the usual behaviour, in which such a block has its own mapping.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        is_usual = "written_pages" in request.path.name
        ctypes.CDLL(None).mallopt(most_mappings, 65536 if is_usual else 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**17 if is_usual else 2**28)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()
    # 2.3 would go on tracing through every class that an earlier test had hooked.
    torch._dynamo.mutation_guard.GenerationTracker.dynamic_classes.clear()
    # Many tests run full collections, which need not visit what torch and earlier tests have made.
    gc.collect()
    gc.freeze()


@pytest.fixture
def spy():
    return Spy()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Return a function that installs a new package with this source in its module `code`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)

    def install(source, **other_modules):
        (folder := tmp_path / f"vendor{next(_VENDORS)}").mkdir()
        for name, text in {"__init__": "", "code": source, **other_modules}.items():
            (folder / f"{name}.py").write_bytes(textwrap.dedent(text).encode("latin-1"))
        importlib.invalidate_caches()
        return folder.name

    return install


_VENDORS = itertools.count()


@pytest.fixture
def without_the_kernel(monkeypatch):
    """Have each digest read the whole weight, as where Linux cannot report written pages."""
    monkeypatch.setattr(written_pages, "_record", written_pages._Record(os.getpid()))


@pytest.fixture(params=["with the kernel", "without the kernel"])
def either_digest(request):
    if request.param == "without the kernel":
        request.getfixturevalue("without_the_kernel")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Fail a test in which a wrapper has got a graph, and has skipped its backend in silence."""
    with pytest.MonkeyPatch.context() as patch:
        graphs, call = [], Backend.__call__

        def noting_graphs(self, /, *args, **kwargs):
            code = call(self, *args, **kwargs)
            graphs.extend(len(gm.graph.nodes) for gm in args if isinstance(gm, fx.GraphModule))
            return code

        patch.setattr(Backend, "__call__", noting_graphs)
        # pytest adds handlers to this logger, for which Dynamo would describe each step at length.
        patch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
        before = compat.stats()
        result = yield
    assert max(graphs, default=0) < 3 or compat.stats() != before, "the backend was never called"
    return result
