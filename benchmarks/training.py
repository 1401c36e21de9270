"""The time of a training step under the defaults, over that with the bare backend.

None of these backends shows compat that it uses the model's own weights. Only the autograd history
of each call does.
"""

import sys
import time
import warnings

import torch
from overhead import Stack, alternate, twin
from torch import fx, nn
from torch.jit._trace import trace  # torch 2.16 has it only here.
from torch.nn import functional

from compat.backend import wrap


def traced(gm, example_inputs):
    return trace(gm, example_inputs, check_trace=False)


def interpreted(gm, example_inputs):
    return lambda *args: fx.Interpreter(gm).run(*args)


class LinearKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ x, gradient.sum(0)


class KernelInterpreter(fx.Interpreter):
    """Runs a linear layer with a kernel of its own, both as 2.3's layer and as today's function."""

    def call_module(self, target, args, kwargs):
        layer = self.fetch_attr(target)
        assert isinstance(layer, nn.Linear)
        return LinearKernel.apply(*args, layer.weight, layer.bias)

    def call_function(self, target, args, kwargs):
        assert target is functional.linear
        return LinearKernel.apply(*args)


def with_own_kernels(gm, example_inputs):
    return lambda *args: KernelInterpreter(gm).run(*args)


def step_cost(backend, layers, width):
    """Return the bare step's milliseconds, wrapped over bare, and the wrapped compilations."""
    torch.compiler.reset()
    compilations = []

    def counted(gm, example_inputs):
        compilations.append(gm)
        return backend(gm, example_inputs)

    model = Stack(layers, width)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    compiled = [torch.compile(twin(model), backend=b) for b in (backend, wrap(counted))]
    x = torch.randn(32, width)

    def measure(wrapped):
        start = time.perf_counter()
        optimizer.zero_grad()
        compiled[wrapped](x).square().mean().backward()
        optimizer.step()
        return (time.perf_counter() - start) * 1e3

    alternate(measure, rounds=20)
    return *alternate(measure, rounds=200), len(compilations)


def main(layers=20, width=256):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    warnings.filterwarnings("ignore", message=".*torch.jit.*")
    print(f"torch {torch.__version__}, {layers} layers of width {width}")
    for backend in (traced, interpreted, with_own_kernels):
        bare, ratio, count = step_cost(backend, layers, width)
        print(
            f"{backend.__name__:18}bare {bare:6.2f} ms, wrapped/bare {ratio:.2f}, {count} compiled"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
