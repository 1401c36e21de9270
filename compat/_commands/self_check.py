"""`python -m compat`: show what this torch gives a backend, and try each of compat's features."""

from __future__ import annotations

import warnings
from collections.abc import Callable

import torch

from .. import __version__
from .._base.code import Code
from .._runtime.weights import written_pages
from ..backend import wrap
from ..errors import CompatWarning
from .features import FEATURES, Gated


def fn(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.matmul(x, y)


def observe(program: Code, args: list[torch.Tensor], decorate: Callable[[Code], Code]) -> str:
    """Return the signature and the layers of the graph that a backend gets for the program."""
    seen = ["the backend was not called"]

    def backend(gm: torch.fx.GraphModule, example_inputs: object) -> Code:
        names = [node.target for node in gm.graph.nodes if node.op == "placeholder"]
        layers = [node.target for node in gm.graph.nodes if node.op == "call_module"]
        signature = f"forward(self, {', '.join(names)})"
        seen.append(f"{signature}, layers {', '.join(layers)}" if layers else signature)
        return gm.forward

    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", CompatWarning)  # The list of features gives the cause.
        torch.compile(program, backend=decorate(backend))(*args)
    return seen[-1]


def failure_of(feature: Callable[[], None]) -> str | None:
    """Try a feature, and return why it does not work, or None if it does."""
    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", CompatWarning)
            feature()
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        return f"{type(cause).__name__}: {' '.join(str(cause).split())[:400]}"
    return None


def check_features() -> int:
    """Print two examples and whether each feature works. Return the exit status."""
    examples: dict[str, tuple[Code, list[torch.Tensor]]] = {
        "torch.matmul(x, y)": (fn, [torch.randn(2, 4), torch.randn(4, 8)]),
        "a model: scale = gate; return self.fc(torch.sub(x, y)) * scale": (
            Gated(),
            [torch.randn(2, 4), torch.randn(1, 4), torch.randn(4)],
        ),
    }
    print(f"dynamo-compat {__version__} on torch {torch.__version__}")
    if written_pages.is_available():
        print("Copied weights are compared where the kernel says that they have been written.")
    else:
        print("Copied weights are compared by whole digests, since the kernel reports no writes.")
    for title, (program, args) in examples.items():
        print(f"\n{title}")
        print(f"without the shim: {observe(program, args, lambda backend: backend)}")
        print(f"with the shim:    {observe(program, args, wrap)}")
    print()
    failures = {name: failure_of(feature) for name, feature in FEATURES.items()}
    for name, failure in failures.items():
        print(f"{name:28}{f'FAILED  {failure}' if failure else 'works'}")
    has_failed = any(failures.values())
    print("\nFAILED" if has_failed else "\nOK")
    return int(has_failed)
