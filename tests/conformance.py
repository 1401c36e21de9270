"""Compare what a backend receives on this torch with what it received on torch 2.3.1.

    python tests/conformance.py                  one row of the manual's table
    python tests/conformance.py published        the same for the models of other projects
    python tests/conformance.py --record         on torch 2.3.1: write tests/recordings
    python tests/conformance.py idioms --show T  the graphs of the programs that have T in the name

A suite is a file in tests/programs, or seeded random programs: generated-FIRST-COUNT gives
functions, nets-FIRST-COUNT modules, and stores-FIRST-COUNT functions with side effects.
"""

import argparse
import functools
import importlib.util
import json
import math
import re
import sys
import tempfile
import warnings
from pathlib import Path

import graph_text
import torch
import torch._dynamo
from torch.utils._pytree import tree_leaves

HERE = Path(__file__).parent
RECORDINGS = HERE / "recordings"
SUITES = ["functions", "constructs", "realistic", "dynamic", "modules", "layers", "generated-0-60"]
SUITES += ["idioms", "nets-0-40", "effects", "stores-0-40", "ordinary"]
# These need transformers, timm, diffusers, MONAI and kornia.
PUBLISHED = ["models", "libraries", "architectures"]
GENERATORS = {"generated": "generate", "nets": "nets", "stores": "stores"}
LEVELS = ["result", "order", "inputs", "outputs", "layers", "names", "weights", "operators", "body"]

sys.path.insert(0, str(HERE / "programs"))
_scratch = tempfile.TemporaryDirectory()


@functools.cache
def load(suite):
    if generator := GENERATORS.get(suite.partition("-")[0]):
        first, count = map(int, suite.split("-")[1:])
        text = importlib.import_module(generator).suite(range(first, first + count))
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


def observe(make, decorate, show=False):
    """The results of a program, and what each execution of a graph was given. None runs eagerly."""
    runs = []

    def backend(gm, example_inputs):
        def targets(op):
            return [node.target for node in gm.graph.nodes if node.op == op]

        layers = [[name, type(gm.get_submodule(name)).__name__] for name in targets("call_module")]
        shown = {"names": targets("placeholder"), "layers": layers}
        shown["attributes"] = sorted(set(targets("get_attr")))
        shown["operators"], lines = graph_text.describe(gm)
        shown["body"] = graph_text.digest(lines)
        if show:
            print(shown["names"], *lines, sep="\n  ")
        # AOTAutograd passes these, in this order, ahead of the inputs.
        listings = gm.named_parameters, gm.named_buffers
        weights = [weight for listing in listings for _, weight in listing(remove_duplicate=False)]

        def run(*args):
            assert list(map(torch.is_tensor, args)) == list(map(torch.is_tensor, example_inputs))
            given = {"inputs": list(map(fingerprint, args))}
            given["weights"] = [fingerprint(weight)[1] for weight in weights]
            outputs = gm(*args)
            runs.append({**given, **shown, "outputs": list(map(fingerprint, outputs))})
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


def names(run):
    """A size goes by its symbol where 2.3's name for it is another size's symbol."""
    targets = ["size" if re.fullmatch(r"s\d+", name) else name for name in run["names"]]
    return targets, run["layers"], run["attributes"]


def _differences(old, new):
    tensors = [value for value in old["inputs"] if isinstance(value, list)]
    among_others = [value for value in new["inputs"] if any(close(value, t) for t in tensors)]
    holds = {
        "order": close(tensors, among_others),
        "inputs": close(old["inputs"], new["inputs"]),
        "outputs": close(old["outputs"], new["outputs"]),
        "layers": [cls for _, cls in old["layers"]] == [cls for _, cls in new["layers"]],
        "names": names(old) == names(new),
        "weights": close(old["weights"], new["weights"]),
        "operators": set(new["operators"]) <= set(old["operators"]),
        "body": old["body"] == new["body"],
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
    parser.add_argument("--show", metavar="TEXT", help="print the graphs of these programs")
    parser.add_argument("--wrapped", action="store_true", help="skip the runs without the shim")
    options = parser.parse_args()
    options.suites = PUBLISHED if options.suites == ["published"] else options.suites
    warnings.simplefilter("ignore")
    if options.show:
        for suite in options.suites:
            for name in (name for name in load(suite) if options.show in name):
                observe(load(suite)[name], wrap, show=True)
        return
    if options.record:
        if not torch.__version__.startswith("2.3.1"):
            sys.exit(f"Recordings are made on torch 2.3.1, and this is {torch.__version__}.")
        for suite in options.suites:
            record(suite, options.recordings)
        return
    bare, wrapped = [], []
    for suite in options.suites:
        for name, old in recorded(suite, options.recordings).items():
            if not options.wrapped:
                bare.append(misses(load(suite)[name], old, lambda backend: backend)[0])
            wrapped.append(misses(load(suite)[name], old, wrap)[0])
            if wrapped[-1]:
                print(f"{suite}/{name} differs in: {' '.join(sorted(wrapped[-1]))}")
    sides = [wrapped] if options.wrapped else [bare, wrapped]
    print(f"Of {len(wrapped)} programs:\n| torch | {' | '.join(LEVELS)} |")
    cells = [" → ".join(str(sum(v not in m for m in side)) for side in sides) for v in LEVELS]
    print(f"| {torch.__version__} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
