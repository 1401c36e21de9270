"""What an upgrade costs: this torch, bare and wrapped, over real torch 2.3.1.

    python benchmarks/reference.py PYTHON_WITH_TORCH_2_3_1

The backend does no work. Both interpreters must be able to import compat.
"""

import sys

import torch
from overhead import Stack, idle, wrap_idle
from torch import nn
from turns import serve, take_turns

PROCESSES = 3


class Floats(nn.Module):
    def __init__(self):
        super().__init__()
        for number in range(60):
            setattr(self, f"scale{number}", 1.5 + number)

    def forward(self, x):
        for number in range(60):
            x = x * getattr(self, f"scale{number}")
        return x


def calling(model, backend, **options):
    compiled = torch.compile(model, backend=backend, **options)
    x = torch.randn(4, 8)
    serve(lambda: compiled(x), calls=50)


def without_module_guards(backend):
    skip = getattr(torch.compiler, "skip_guard_on_all_nn_modules_unsafe", None)
    calling(Stack(100), backend, options=skip and {"guard_filter_fn": skip})


def with_installed_weights(backend):
    """Dynamo keeps the weights in its graph, as torch 2.3.1 did without a setting."""
    settings = {"install_free_tensors": True}
    with torch._dynamo.config.patch(settings if hasattr(torch._dynamo.config, *settings) else {}):
        without_module_guards(backend)


def twelve_instances(backend):
    def work():
        torch.compiler.reset()
        for model in models:
            torch.compile(model, backend=backend)(torch.randn(8))

    models = [Stack(20) for _ in range(12)]
    serve(work, calls=1)


# Each with its number of rounds.
CASES = {
    "call, 60 floats, dynamic=True": (
        lambda backend: calling(Floats(), backend, dynamic=True),
        200,
    ),
    "call, 200 weights": (lambda backend: calling(Stack(100), backend), 200),
    "call, 200 weights, no module guards": (without_module_guards, 200),
    "call, 200 weights, installed": (with_installed_weights, 200),
    "compile, 12 instances of 20 layers": (twelve_instances, 3),
}


def main(reference, only=""):
    print(f"torch {torch.__version__}, lowest to highest of {PROCESSES} sets of processes")
    for name, (_, rounds) in CASES.items():
        if only not in name:
            continue
        workers = [(reference, "bare"), (sys.executable, "bare"), (sys.executable, "wrapped")]
        commands = [[python, __file__, "--work", name, how] for python, how in workers]
        old, bare, wrapped = zip(
            *(take_turns(commands, rounds) for _ in range(PROCESSES)), strict=True
        )
        ratios = [sorted(ratio for _, ratio in runs) for runs in (bare, wrapped)]
        spans = [f"{ordered[0]:.2f} to {ordered[-1]:.2f}" for ordered in ratios]
        print(f"{name:38}2.3.1 {min(old)[0] * 1e6:9.0f} µs, bare {spans[0]}, wrapped {spans[1]}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:2] == ["--work"]:
        CASES[sys.argv[2]][0](wrap_idle(idle) if sys.argv[3] == "wrapped" else idle)
    elif len(sys.argv) in (2, 3):
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
