"""Compare what a backend receives on this torch with what it received on torch 2.3.1.

    python tests/conformance.py                  one row of the README's table
    python tests/conformance.py --record         on torch 2.3.1: write tests/recordings

A suite is a file in tests/programs, or generated-FIRST-COUNT for seeded random programs.
"""

import argparse
import functools
import importlib.util
import json
import math
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch._dynamo
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).parent
RECORDINGS = HERE / "recordings"
SUITES = ["functions", "constructs", "realistic", "dynamic", "modules", "layers", "generated-0-60"]
LEVELS = ["result", "order", "inputs", "outputs", "layers", "names"]

sys.path.insert(0, str(HERE / "programs"))
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def load(suite):
    if suite.startswith("generated-"):
        first, count = map(int, suite.split("-")[1:])
        text = importlib.import_module("generate").suite(range(first, first + count))
        Path(_scratch.name, f"{suite}.py").write_text(text)
        sys.path.append(_scratch.name)
        importlib.invalidate_caches()
    return importlib.import_module(suite).CASES


@functools.cache
def recorded(suite, folder=RECORDINGS):
    return json.loads((folder / f"{suite}.json").read_text())


def fingerprint(value):
    """By contents, so that renaming a placeholder cannot pass for moving it."""
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int) else type(value).__name__
    flat = value.detach().double().flatten()
    return [list(value.shape), round(float(flat @ (torch.arange(len(flat)).double().cos() + 2)), 6)]


def close(a, b):
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4)
    return a == b


def observe(make, decorate):
    """The results of a program, and what each execution of a graph was given. None runs eagerly."""
    runs = []

    def backend(gm, example_inputs):
        def targets(op):
            return [node.target for node in gm.graph.nodes if node.op == op]

        layers = [[name, type(gm.get_submodule(name)).__name__] for name in targets("call_module")]
        shown = {"names": targets("placeholder"), "layers": layers}
        shown["attributes"] = sorted(set(targets("get_attr")))

        def run(*args):
            assert list(map(torch.is_tensor, args)) == list(map(torch.is_tensor, example_inputs))
            inputs = list(map(fingerprint, args))
            outputs = gm(*args)
            runs.append({"inputs": inputs, **shown, "outputs": list(map(fingerprint, outputs))})
            return outputs

        return run

    importlib.import_module("cases").restart_tensors()
    torch._dynamo.reset()
    # 2.3 remembers hooked and assigned-to classes past a reset. Programs must not depend on that.
    torch._dynamo.mutation_guard.GenerationTracker.dynamic_classes.clear()
    case = make()
    fn = case.fn
    if decorate:
        fn = torch.compile(fn, backend=decorate(backend), dynamic=case.dynamic)
    results = [fn(*case.args, **case.kwargs), *(fn(*args) for args in case.then)]
    return [fingerprint(leaf) for leaf in tree_leaves(results) if torch.is_tensor(leaf)], runs


def _differences(old, new):
    tensors = [value for value in old["inputs"] if isinstance(value, list)]
    among_others = [value for value in new["inputs"] if any(close(value, t) for t in tensors)]
    holds = {
        "order": close(tensors, among_others),
        "inputs": close(old["inputs"], new["inputs"]),
        "outputs": close(old["outputs"], new["outputs"]),
        "layers": [cls for _, cls in old["layers"]] == [cls for _, cls in new["layers"]],
        "names": all(old[key] == new[key] for key in ("names", "layers", "attributes")),
    }
    return {level for level, held in holds.items() if not held}


def misses(make, old, decorate):
    """The levels at which a program differs from its recording, and what was seen instead."""
    results, new = observe(make, decorate)
    missed = set() if close(results, observe(make, None)[0]) else {"result"}
    if len(old) != len(new):
        return missed | set(LEVELS[1:]), new
    return missed.union(*map(_differences, old, new)), new


def record(suite, folder):
    lines = []
    for name, make in load(suite).items():
        results, runs = observe(make, lambda backend: backend)
        assert runs and close(results, observe(make, None)[0]), f"{name} is no use as a reference"
        lines.append(f"{json.dumps(name)}: {json.dumps(runs)}")
    (folder / f"{suite}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    from compat.backend import wrap

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=SUITES)
    parser.add_argument("--record", action="store_true", help="write the recordings")
    parser.add_argument("--recordings", type=Path, default=RECORDINGS, metavar="FOLDER")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.record:
        if not torch.__version__.startswith("2.3.1"):
            sys.exit(f"Recordings are made on torch 2.3.1, and this is {torch.__version__}.")
        for suite in options.suites:
            record(suite, options.recordings)
        return
    bare, wrapped = [], []
    for suite in options.suites:
        for name, old in recorded(suite, options.recordings).items():
            bare.append(misses(load(suite)[name], old, lambda backend: backend)[0])
            wrapped.append(misses(load(suite)[name], old, wrap)[0])
            if wrapped[-1]:
                print(f"{suite}/{name} differs in: {' '.join(sorted(wrapped[-1]))}")
    print(f"Of {len(bare)} programs, without the shim → with it:\n| torch | {' | '.join(LEVELS)} |")
    cells = [
        " → ".join(str(sum(v not in m for m in side)) for side in (bare, wrapped)) for v in LEVELS
    ]
    print(f"| {torch.__version__} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
