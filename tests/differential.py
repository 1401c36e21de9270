"""Train random modules eagerly and through a wrapped backend, and compare all that they leave.

python tests/differential.py FIRST COUNT
"""

import collections
import functools
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch._dynamo
from copiers import COPIERS, READERS
from torch._dynamo.backends.debugging import aot_eager

from compat.backend import wrap
from compat.errors import CompatWarning

sys.path.insert(0, str(Path(__file__).parent / "programs"))
import stateful

# A step says which of two models runs, the batch size, whether it trains, and its float.
FIRST = (0, 2, True, 0.5)
SCENARIOS = [
    [FIRST, FIRST, FIRST],
    [FIRST, (1, 2, True, 0.5), FIRST],
    [(0, 2, False, 0.5), (1, 2, False, 0.5), (0, 2, False, 0.5)],
    [FIRST, (0, 5, True, 0.5), (1, 4, True, 0.5)],
    [FIRST, (0, 2, False, 0.5), FIRST],
    [FIRST, (0, 2, True, 1.5), (0, 2, True, -2.0)],
]
BACKENDS = {
    "plain": READERS["forward"],
    "aot_eager": aot_eager,
    "copying": COPIERS["at once"],
    "swapping layers": COPIERS["swapping layers"],
}
# These train, so a backend with copies of the weights stays in use only if it reads its graph.
COPYING = ("copying", "swapping layers")


def observe(net_class, steps, backend=None, decorate=wrap):
    """For each step its result, gradients and state. Without a backend it runs eagerly."""
    runs = []

    def counting(gm, example_inputs):
        compiled = backend(gm, example_inputs)
        return lambda *args: runs.append(True) or compiled(*args)

    torch._dynamo.reset()
    torch._dynamo.mutation_guard.GenerationTracker.dynamic_classes.clear()
    torch.manual_seed(0)
    sys.modules["cases"].restart_tensors()
    models, seen = [net_class(), net_class()], []
    compiled = [torch.compile(m, backend=decorate(counting)) if backend else m for m in models]
    for step, (index, batch, trains, rate) in enumerate(steps):
        model = models[index].train(trains)
        model.rate = rate
        model.zero_grad()
        torch.manual_seed(step)
        runs.clear()
        result = compiled[index](torch.randn(batch, 3, 4), torch.randn(batch, 3, 4))
        assert runs or not backend, f"the backend's code did not run in step {step}"
        result.tanh().mean().backward()
        # AOTAutograd gives zeros where eager gives no gradient.
        gradients = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in model.named_parameters()
        }
        torch.optim.SGD(model.parameters(), lr=0.01).step()
        assert {type(weight) for weight in model.parameters()} == {torch.nn.Parameter}
        states = [{k: v.clone() for k, v in net.state_dict().items()} for net in models]
        seen.append([result.detach(), gradients, states, model.table.clone()])
    return seen


def fault(net_class, steps, expected, backend, decorate):
    try:
        seen = observe(net_class, steps, backend, decorate)
        torch.testing.assert_close(seen, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except Exception:
        return traceback.format_exc()
    return None


def judge(seed, backend):
    """The verdict "same", the reason why this seed tells nothing, or "harm" and a traceback."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for harm in (".*fault in dynamo-compat", ".*without the backend"):
            warnings.filterwarnings("error", harm, CompatWarning)
        source = stateful.program(seed)
        if backend == "swapping layers":  # Its first call is repeated, and draws other numbers.
            source = source.replace("Dropout(0.1)", "Dropout(0.0)")
        (file := Path(folder, f"net_{seed}.py")).write_text(source)
        scope = {"__name__": __name__}
        exec(compile(file.read_text(), file, "exec"), scope)
        program = scope["Net"], SCENARIOS[seed % len(SCENARIOS)]
        try:
            expected = observe(*program)
        except RuntimeError as error:  # Autograd refuses some orders of changes in place.
            assert "inplace operation" in str(error)
            return "fails eagerly", ""
        decorate = functools.partial(wrap, reads_graph=backend in COPYING)
        found = fault(*program, expected, BACKENDS[backend], decorate)
        if found is None:
            return "same", ""
        if fault(*program, expected, BACKENDS[backend], lambda bare: bare):
            return "fails bare", ""
        return "harm", found


def main(first, count):
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        for backend in BACKENDS:
            verdict, trace = judge(seed, backend)
            verdicts[verdict] += 1
            if trace:
                print(f"seed {seed}, {backend}:\n{trace}", flush=True)
    print(f"torch {torch.__version__}: {dict(verdicts)}")
    return verdicts["harm"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
