import gc
import importlib
import itertools
import os
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch._dynamo
from support import Spy

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Inductor in conda-forge's torch 2.6 needs this, which only an activated environment has.
os.environ.setdefault("CONDA_PREFIX", sys.base_prefix)
# Under tox, conda-forge's torch 2.10 looks for its headers in tox's environment and not in its own.
if (headers := Path(sys.base_prefix, "include")).joinpath("torch").is_dir():
    os.environ.setdefault("CPLUS_INCLUDE_PATH", str(headers))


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
