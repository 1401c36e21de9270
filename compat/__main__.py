"""`python -m compat`: show what this torch gives a backend, and check that the shim restores it."""

from __future__ import annotations

import argparse
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from . import __version__

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # Nothing here needs it.
    import torch

    from .backend import wrap


def fn(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.matmul(x, y)


class Gated(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = torch.nn.Linear(4, 4)

    def forward(self, x: torch.Tensor, y: torch.Tensor, gate: torch.Tensor) -> Any:
        scale = gate
        return self.fc(torch.sub(x, y)) * scale


class Seen(NamedTuple):
    # Each placeholder's target, with the shape of its example.
    inputs: list[tuple[str, tuple[int, ...]]]
    layers: list[str]
    is_right: bool = True

    def __str__(self) -> str:
        signature = f"forward(self, {', '.join(name for name, _ in self.inputs)})"
        return f"{signature}, layers {', '.join(self.layers)}" if self.layers else signature


def observe(
    program: Callable[..., Any], args: list[torch.Tensor], decorate: Callable[..., Any]
) -> Seen:
    inputs: list[tuple[str, tuple[int, ...]]] = []
    layers: list[str] = []

    def old_backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        names = [node.target for node in gm.graph.nodes if node.op == "placeholder"]
        inputs.extend(zip(names, (tuple(example.shape) for example in example_inputs), strict=True))
        layers.extend(node.target for node in gm.graph.nodes if node.op == "call_module")
        return gm.forward

    torch.compiler.reset()
    result = torch.compile(program, backend=decorate(old_backend))(*args)
    return Seen(inputs, layers, torch.equal(result, program(*args)))


def main() -> int:
    argparse.ArgumentParser(prog="python -m compat", description=__doc__).parse_args()
    checks: dict[str, tuple[Callable[..., Any], list[torch.Tensor], Seen]] = {
        "torch.matmul(x, y)": (
            fn,
            [torch.randn(2, 4), torch.randn(4, 8)],
            Seen([("L_x_", (2, 4)), ("L_y_", (4, 8))], []),
        ),
        "a model: scale = gate; return self.fc(torch.sub(x, y)) * scale": (
            Gated(),
            [torch.randn(2, 4), torch.randn(1, 4), torch.randn(4)],
            Seen([("L_gate_", (4,)), ("L_x_", (2, 4)), ("L_y_", (1, 4))], ["L__self___fc"]),
        ),
    }
    print(f"dynamo-compat {__version__} on torch {torch.__version__}")
    for title, (program, args, expected) in checks.items():
        print(f"\n{title}")
        print(f"without the shim: {observe(program, args, lambda backend: backend)}")
        seen = observe(program, args, lambda backend: wrap(backend, strict=True))
        print(f"with the shim:    {seen}")
        if seen != expected:
            print(f"FAILED: torch 2.3 gives {expected} and eager's result")
            return 1
    print("\nOK")
    return 0


if __name__ == "__main__":
    sys.exit(main())
