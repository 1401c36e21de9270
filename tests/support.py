import copy
import gc
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compat

ROOT = Path(__file__).parent.parent
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def since(minor):
    return pytest.mark.skipif((2, minor) > TORCH, reason=f"needs torch 2.{minor} or later")


class Spy:
    """A backend that keeps what it is given, and counts the calls of its compiled code."""

    def __init__(self):
        self.graphs, self.examples, self.keywords, self.calls = [], [], [], 0

    def __call__(self, gm, example_inputs, **keywords):
        self.graphs.append(gm)
        self.examples.append(example_inputs)
        self.keywords.append(keywords)

        def run(*args):
            self.calls += 1
            return gm(*args)

        return run

    def targets(self, op, graph=-1):
        return [node.target for node in self.graphs[graph].graph.nodes if node.op == op]

    @property
    def names(self):
        return self.targets("placeholder")

    @property
    def layers(self):
        return [
            type(self.graphs[-1].get_submodule(t)).__name__ for t in self.targets("call_module")
        ]


def tensors(count, *shape):
    return [torch.randn(shape or (4, 4)) for _ in range(count)]


def reordered(x, y, z):
    """2.3 passes (z, x, y). No later release does."""
    kept = z
    return torch.sub(x, y) * kept


REORDERED = ["L_z_", "L_x_", "L_y_"]


def check(fn, backend, *args, may_skip=False, **options):
    """Compile and call. Assert eager's result, and that the code of a Spy or a Counter has run."""
    counting = getattr(backend, "__wrapped__", backend)
    calls, eager_calls = getattr(counting, "calls", None), compat.stats().calls_without_backend
    compiled = torch.compile(fn, backend=backend, **options)
    torch.testing.assert_close(compiled(*args), fn(*args))
    # compat warns of the calls that it counts, and an unexpected warning fails the test.
    if isinstance(counting, (Spy, Counter)) and compat.stats().calls_without_backend == eager_calls:
        assert may_skip or counting.calls > calls, "the backend's code did not run"
    return compiled


def traces(function):
    """Return Dynamo's cache entries for a function."""
    return torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__)


def count_alive(references):
    # One pass of the collector frees one link of a chain of cycles that C++ objects connect.
    for _ in range(6):
        gc.collect()
        if all(reference() is None for reference in references):
            break
    return sum(reference() is not None for reference in references)


def python(*args, cwd=None, path=(), fails=False, **env):
    """Run another interpreter on the same compat, and return what it printed."""
    folders = [*path, Path(compat.__file__).parent.parent, os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(str(f) for f in folders if f)} | env
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=env,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr * fails


def load(package, **options):
    """Redirect a package of the `package` fixture's, and return its module `code`."""
    compat.redirect_imports(package, **options)
    return importlib.import_module(f"{package}.code")


def needs(holder, name):
    return pytest.mark.skipif(not hasattr(holder, name), reason=f"no {name}")


def needs_setting(name):
    return needs(torch._dynamo.config, name)


class Chain(torch.nn.Module):
    """A module of the user's that calls the given layers in turn."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = torch.nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x * 2


def interpreting(gm, example_inputs):
    return torch.fx.Interpreter(gm).run


def copying(gm, example_inputs):
    return copy.deepcopy(gm).forward


class Counter:
    """Counts compilations and calls of the compiled code. Unlike a Spy, it keeps no model alive."""

    def __init__(self, name="eager"):
        """Count for the backend with this name, or for this function."""
        self.backend, self.compiles, self.calls = torch._dynamo.lookup_backend(name), 0, 0

    def __call__(self, gm, example_inputs):
        self.compiles += 1
        compiled = self.backend(gm, example_inputs)

        def run(*args):
            self.calls += 1
            return compiled(*args)

        return run


either_backend = pytest.mark.parametrize(
    "name", ["eager", pytest.param("aot_eager", marks=pytest.mark.slow)]
)


def without_version(recording):
    """The bytes of a recording, but for the line that says which torch made it."""
    return re.sub(rb'"torch": ".*"', b"", recording)


def slow(*values):
    """Return these test parameters marked as slow, so that the quick tests leave them out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
