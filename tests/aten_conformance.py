"""Compare the ATen graphs that `compat.aot` gives with those that torch 2.3.1 gave.

python tests/aten_conformance.py [--record]
"""

import collections
import functools
import json
import sys
import warnings

import conformance
import torch
from conformance import close, fingerprint
from torch.utils._pytree import tree_leaves, tree_map

from compat import aot
from compat.backend import wrap

RECORDING = conformance.RECORDINGS / "aten-operators.json"
WAYS = ("plain", "lowered", "inference")
LEVELS = ("result", "forward", "backward", "operators", "work")
# 2.3.1 made many of these that did nothing, so their number does not count.
IDLE = ("aten.detach.", "aten.alias.", "aten.clone.", "aten.slice")


@functools.cache
def recorded():
    return json.loads(RECORDING.read_text())


def describe(value):
    if torch.is_tensor(value) and value.is_complex():
        value = torch.view_as_real(value.resolve_conj())
    return fingerprint(value.nan_to_num(0, 0, 0) if torch.is_tensor(value) else value)


def noting_backend(way, runs):
    """Return a backend that appends to `runs` what each execution of an ATen graph was given."""

    def compile_graph(side, gm, example_inputs):
        targets = [node.target for node in gm.graph.nodes if hasattr(node.target, "namespace")]
        calls = dict(sorted(collections.Counter(map(str, targets)).items()))

        def run(*args):
            runs.append({"side": side, "inputs": list(map(describe, args)), "calls": calls})
            return gm(*args)

        return aot.make_boxed_func(run)

    options = {}
    if way != "plain":
        options["decompositions"] = aot.core_aten_decompositions()
        options["partition_fn"] = aot.min_cut_rematerialization_partition
    forward, backward = (functools.partial(compile_graph, side) for side in ("forward", "backward"))
    return wrap(aot.aot_autograd(fw_compiler=forward, bw_compiler=backward, **options))


def results_and_gradients(name, way, backend):
    """Run a program, eagerly if there is no backend."""

    def as_leaf(value):
        if torch.is_tensor(value) and value.is_floating_point() and way != "inference":
            leaves.append(value := value.detach().requires_grad_())
        return value

    make, cases = conformance.load("operators")[name], sys.modules["cases"]
    cases.restart_tensors()
    torch._dynamo.reset()
    case, leaves = make(), []
    fn = torch.compile(case.fn, backend=backend, dynamic=case.dynamic) if backend else case.fn
    args = tree_map(as_leaf, case.args)
    with torch.set_grad_enabled(way != "inference"):
        results = list(filter(torch.is_tensor, tree_leaves(fn(*args))))
    if losses := [(r * cases.T(*r.shape or [1])).sum() for r in results if r.requires_grad]:
        sum(losses).backward()
        leaves += case.fn.parameters() if isinstance(case.fn, torch.nn.Module) else []
    return list(map(describe, [*results, *(leaf.grad for leaf in leaves if leaf.grad is not None)]))


def observe(name, way):
    """Return whether a program gives eager's results and gradients, and what its graphs got."""
    runs = []
    results = results_and_gradients(name, way, noting_backend(way, runs))
    return close(results, results_and_gradients(name, way, None)), runs


def misses(name, way):
    """Return the levels at which a program differs from its recording, if it has one."""
    is_right, runs = observe(name, way)
    missed = set() if is_right else {"result"}
    for old, new in zip(recorded().get(f"{name}/{way}", runs), runs, strict=True):
        if not close(old["inputs"], new["inputs"]):
            missed.add(old["side"])
        if not new["calls"].keys() <= old["calls"].keys():
            missed.add("operators")
        work = [
            {k: n for k, n in run["calls"].items() if not k.startswith(IDLE)} for run in (old, new)
        ]
        if work[0] != work[1]:
            missed.add("work")
    return missed


def record():
    """Write the recording. Where 2.3.1 computed wrong gradients, it is no reference."""
    lines = []
    for name in conformance.load("operators"):
        for way in WAYS:
            is_right, runs = observe(name, way)
            if is_right:
                lines.append(f'"{name}/{way}": {json.dumps(runs, separators=(",", ":"))}')
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    missed = {f"{n}/{way}": misses(n, way) for n in conformance.load("operators") for way in WAYS}
    for program, levels in missed.items():
        if levels:
            print(f"{program} differs in: {' '.join(sorted(levels))}")
    counts = [str(sum(level not in levels for levels in missed.values())) for level in LEVELS]
    print(f"Of {len(missed)} runs:\n| torch | {' | '.join(LEVELS)} |")
    print(f"| {torch.__version__} | {' | '.join(counts)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["--record"] and not torch.__version__.startswith("2.3.1"):
        sys.exit(f"Recordings are made on torch 2.3.1, and this is {torch.__version__}.")
    record() if sys.argv[1:] == ["--record"] else main()
