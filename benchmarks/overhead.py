"""What the shim costs: wrapped/bare ratios around a backend that does no work.

Bare and wrapped runs alternate within one run of this script. docs/cost.md has the method.
"""

import argparse
import copy
import functools
import gc
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

from compat.backend import wrap


def idle(gm, example_inputs, options=None):
    """Its code returns prepared results, so a call costs only what surrounds it."""
    (outputs,) = next(iter(reversed(gm.graph.nodes))).args
    results = [torch.zeros(1) for _ in outputs]
    return lambda *args: results


def wrap_idle(backend, **options):
    """`idle` reads no weight, and so would be taken for a backend that has copied them."""
    return wrap(backend, watch_weights=False, **options)


def in_order(x):
    return x.sin()


def permuted(x, y, z):
    kept = z
    return torch.sub(x, y) * kept


def stacked(xs, y):
    kept = y
    return torch.stack(xs) * kept


class Stack(nn.Module):
    def __init__(self, layers, width=8):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def tensors(count):
    return [torch.randn(8) for _ in range(count)]


def twin(fn):
    """The same callable with its own code object. Dynamo would search a shared cache in turn."""
    if isinstance(fn, nn.Module):
        fn = copy.copy(fn)
        fn.__class__ = type("Twin", (Stack,), {"forward": twin(Stack.forward)})
        return fn
    return type(fn)(fn.__code__.replace(), fn.__globals__)


def alternate(measure, rounds):
    """The medians of the bare figure and of wrapped/bare. Each goes first in every other round."""
    pairs = []
    for turn in range(rounds):
        figures = {wrapped: measure(wrapped) for wrapped in (bool(turn % 2), not turn % 2)}
        pairs.append((figures[False], figures[True] / figures[False]))
    return tuple(map(statistics.median, zip(*pairs, strict=True)))


def call_cost(make, args, calls, decorate=wrap_idle, between=None):
    torch.compiler.reset()
    # Both sides have the same layers, since their place in memory changes what guards cost.
    shared = make()
    compiled = [torch.compile(twin(shared), backend=backend) for backend in (idle, decorate(idle))]
    if between:
        compiled = [lambda *args, fn=fn: (between(), fn(*args)) for fn in compiled]
    return ratio_of_calls(compiled, args, calls)


def running_cost(backend):
    """A call of 100 tiny layers that really run: under the defaults, over `watch_weights=False`."""
    torch.compiler.reset()
    shared = Stack(100)
    backends = wrap_idle(backend), wrap(backend)
    with torch.no_grad():
        return ratio_of_calls(
            [torch.compile(twin(shared), backend=b) for b in backends], tensors(1), 5
        )


def register_a_hook():
    torch.ones(1, requires_grad=True).register_hook(print)


def further_model_cost(layers, calls, **options):
    """The first model's call, and a further model's over it. Both are wrapped."""
    torch.compiler.reset()
    call = torch.compile(lambda model, x: model(x), backend=wrap_idle(idle), **options)
    compiled = [functools.partial(call, Stack(layers)) for _ in range(2)]
    return ratio_of_calls(compiled, [torch.randn(4, 8)], calls)


def ratio_of_calls(compiled, args, calls):
    for fn in compiled * 3:
        fn(*args)

    def measure(second):
        fn = compiled[second]
        start = time.perf_counter()
        for _ in range(calls):
            fn(*args)
        return (time.perf_counter() - start) / calls * 1e6

    return alternate(measure, rounds=400)


def compile_cost(make, args, rounds, **options):
    def measure(wrapped):
        torch.compiler.reset()
        fn = torch.compile(make(), backend=wrap(idle, strict=True) if wrapped else idle, **options)
        gc.collect()
        start = time.perf_counter()
        fn(*args)
        return time.perf_counter() - start

    return alternate(measure, rounds)


def growing_blocks():
    widths = range(4, 44, 4)
    blocks = [(nn.Conv2d(w, w + 4, 3, padding=1), nn.BatchNorm2d(w + 4), nn.ReLU()) for w in widths]
    return nn.Sequential(*(layer for block in blocks for layer in block)).eval()


def unlike_layers():
    return nn.Sequential(*(nn.Linear(width, width + 1) for width in range(8, 28)))


def twelve_instances_cost():
    def measure(wrapped):
        torch.compiler.reset()
        models = [Stack(20) for _ in range(12)]
        backend = wrap(idle) if wrapped else idle
        gc.collect()
        start = time.perf_counter()
        for model in models:
            torch.compile(model, backend=backend)(torch.randn(8))
        return time.perf_counter() - start

    return alternate(measure, rounds=7)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 24)


def vit():
    """Needs timm."""
    sys.path.append(str(Path(__file__).parent.parent / "tests" / "programs"))
    from published import timm

    return timm.create_model("vit_tiny_patch16_224", img_size=32).eval()


def llama_cost(dynamic):
    """Needs transformers."""
    from transformers import LlamaConfig, LlamaModel

    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_attention_heads=4)
    config = LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)
    tokens = torch.randint(64, (2, 7))
    return compile_cost(lambda: LlamaModel(config).eval(), [tokens], 7, dynamic=dynamic)


def peak_memory(layers, wrapped):
    """In this process, which must be new: the peak resident size in MiB after one compilation."""
    torch.compile(Stack(layers, 256), backend=wrap(idle) if wrapped else idle)(torch.randn(256))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory_cost(layers):
    def measure(wrapped):
        command = [sys.executable, __file__, "--peak", str(layers), str(int(wrapped))]
        return float(subprocess.run(command, check=True, capture_output=True).stdout)

    return alternate(measure, rounds=1)


# First, because a new process starts from its parent's peak.
CASES = {
    "peak memory, 100 layers (MiB)": lambda: memory_cost(100),
    "peak memory, 1,000 layers (MiB)": lambda: memory_cost(1000),
    "call, nothing to change (µs)": lambda: call_cost(lambda: in_order, tensors(1), 200),
    "call, three inputs permuted (µs)": lambda: call_cost(lambda: permuted, tensors(3), 200),
    "call, 2 weights (µs)": lambda: call_cost(lambda: Stack(1), tensors(1), 200),
    "call, 200 weights (µs)": lambda: call_cost(lambda: Stack(100), tensors(1), 20),
    # Bare on both sides: how far two compilations of one model differ by themselves.
    "call, 200 weights, control (µs)": lambda: call_cost(
        lambda: Stack(100), tensors(1), 20, decorate=lambda backend: backend
    ),
    "call, 200 copied weights (µs)": lambda: torch.no_grad()(call_cost)(
        lambda: Stack(100), tensors(1), 20, decorate=wrap
    ),
    "call, 100 layers that run (µs)": lambda: running_cost(lambda gm, _: gm.forward),
    "call, 100 layers interpreted (µs)": lambda: running_cost(
        lambda gm, _: lambda *args: torch.fx.Interpreter(gm).run(*args)
    ),
    "further model, 2 weights (µs)": lambda: further_model_cost(1, 200),
    "further model, dynamic (µs)": lambda: further_model_cost(1, 200, dynamic=True),
    "further model, 200 weights (µs)": lambda: further_model_cost(100, 20),
    "call, 2,000 inputs (µs)": lambda: call_cost(lambda: stacked, [tensors(1999), *tensors(1)], 4),
    # Last of the calls, because a process in which a hook was registered stays slower.
    "call, 200 weights, new hooks (µs)": lambda: call_cost(
        lambda: Stack(100), tensors(1), 20, between=register_a_hook
    ),
    "compile, 10 unlike conv blocks (s)": lambda: compile_cost(
        growing_blocks, [torch.randn(1, 4, 8, 8)], 11
    ),
    "compile, 20 unlike layers (s)": lambda: compile_cost(unlike_layers, tensors(1), 11),
    "compile, 12 instances (s)": twelve_instances_cost,
    "compile, 100 layers (s)": lambda: compile_cost(lambda: Stack(100), tensors(1), 11),
    "compile, 1,000 layers (s)": lambda: compile_cost(lambda: Stack(1000), tensors(1), 5),
    "compile, 2,000 inputs (s)": lambda: compile_cost(
        lambda: stacked, [tensors(1999), *tensors(1)], 11
    ),
    "compile, 24-layer encoder (s)": lambda: compile_cost(encoder, [torch.randn(2, 5, 32)], 7),
    "compile, timm's ViT (s)": lambda: compile_cost(vit, [torch.randn(2, 3, 32, 32)], 7),
    "compile, Llama (s)": lambda: llama_cost(dynamic=False),
    "compile, Llama, dynamic (s)": lambda: llama_cost(dynamic=True),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="?", default="", help="run the cases whose name has this text"
    )
    parser.add_argument("--peak", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.peak:
        print(peak_memory(*options.peak))
        return
    print(f"torch {torch.__version__}\n{'case':36}{'bare':>9}{'wrapped/bare':>14}")
    for name, run in CASES.items():
        if options.only in name:
            bare, ratio = run()
            print(f"{name:36}{bare:9.2f}{ratio:14.3f}", flush=True)


if __name__ == "__main__":
    main()
