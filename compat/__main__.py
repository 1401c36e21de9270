"""`python -m compat`: check that the shim works on the installed torch."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

import torch

from . import __version__
from .backend import wrap


def fn(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.matmul(x, y)


def observe(decorate: Callable[[Any], Any]) -> tuple[str, bool]:
    """The signature that a backend sees, and whether it and the result are 2.3's."""
    seen: list[Any] = []

    def old_backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        names = [node.target for node in gm.graph.nodes if node.op == "placeholder"]
        seen.extend(zip(names, (tuple(example.shape) for example in example_inputs), strict=True))
        return gm.forward

    x, y = torch.arange(8.0).reshape(2, 4), torch.ones(4, 8)
    torch.compiler.reset()
    result = torch.compile(fn, backend=decorate(old_backend))(x, y)
    holds = seen == [("L_x_", (2, 4)), ("L_y_", (4, 8))] and torch.equal(result, fn(x, y))
    return f"forward(self, {', '.join(name for name, _ in seen)})", holds


def main() -> int:
    argparse.ArgumentParser(prog="python -m compat", description=__doc__).parse_args()
    print(f"dynamo-compat {__version__} on torch {torch.__version__}: torch.matmul(x, y)")
    print(f"without the shim: {observe(lambda backend: backend)[0]}")
    signature, holds = observe(lambda backend: wrap(backend, strict=True))
    print(f"with the shim:    {signature}")
    print("OK" if holds else "FAILED: torch 2.3 gives forward(self, L_x_, L_y_) and eager's result")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
