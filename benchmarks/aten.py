"""What `compat.aot` costs over torch's own `aot_autograd`, and how much it saves for the backward.

Both are wrapped, and their compilers return the graph itself. Run it on torch 2.3.1 too, to compare
the bytes.
"""

import gc
import itertools
import time

import torch
from functorch import compile as functorch
from overhead import alternate
from torch import nn
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd

from compat import aot
from compat.backend import wrap


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.norm = nn.LayerNorm(64)
        self.qkv = nn.Linear(64, 192)
        self.mlp = nn.Sequential(
            nn.LayerNorm(64), nn.Linear(64, 128), activation(), nn.Linear(128, 64)
        )

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + ((query @ key.mT) / 8).softmax(-1) @ value
        return x + self.mlp(x)


def make_backend(is_compat, lowers, saved_bytes):
    def forward(gm, example_inputs):
        def run(*args):
            results = gm(*args)
            storages = {r.untyped_storage().data_ptr(): r.untyped_storage() for r in results[1:]}
            saved_bytes.append(sum(storage.nbytes() for storage in storages.values()))
            return results

        return aot.make_boxed_func(gm.forward if saved_bytes is None else run)

    options = {}
    if lowers:
        options["decompositions"] = (
            aot.core_aten_decompositions if is_compat else core_aten_decompositions
        )()
        options["partition_fn"] = (
            aot if is_compat else functorch
        ).min_cut_rematerialization_partition
    make = aot.aot_autograd if is_compat else aot_autograd
    return wrap(make(fw_compiler=forward, bw_compiler=functorch.nop, **options))


def measure(activation, lowers):
    """Return the ratios of compile time and of a step's time, and the bytes that are saved."""
    model = nn.Sequential(*(Block(activation) for _ in range(3)))
    x = torch.randn(8, 32, 64)

    def timed(run, steps):
        start = time.perf_counter()
        for _ in range(steps):
            run(x).sum().backward()
        return time.perf_counter() - start

    def compiled(is_compat, saved_bytes=None):
        return torch.compile(model, backend=make_backend(is_compat, lowers, saved_bytes))

    def compile_time(is_compat):
        torch.compiler.reset()
        gc.collect()
        return timed(compiled(is_compat), 1)

    _, compiling = alternate(compile_time, 5)
    runs = [compiled(is_compat) for is_compat in (False, True)]
    saved = []
    for run in (*runs, compiled(True, saved)):
        timed(run, 1)
    _, stepping = alternate(lambda is_compat: timed(runs[is_compat], 2), 100)
    return compiling, stepping, saved[0]


def main():
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}: compat.aot over torch's own")
    # Even with no table, 2.3 spelled out the gradient of SiLU. That of GELU was one operator.
    for activation, lowers in itertools.product((nn.GELU, nn.SiLU), (False, True)):
        compiling, stepping, saved = measure(activation, lowers)
        way = "core table and min-cut" if lowers else "no table, default partition"
        name = f"{activation.__name__}, {way}"
        print(f"{name:35}compile {compiling:.2f}, step {stepping:.3f}, saved {saved:,} bytes")


if __name__ == "__main__":
    main()
