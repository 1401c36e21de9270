"""A backend that binds its inputs by position, as a code generator does."""

import torch

from compat.backend import wrap


def gated(gate, x, y):
    """torch 2.3 passes (gate, x, y). Later releases swap x and y, or pass the alias last."""
    scale = gate
    return torch.sub(x, y) * scale


def kernel_backend(gm, example_inputs):
    def kernel(*buffers):
        return [(buffers[1] - buffers[2]) * buffers[0]]

    return kernel


if __name__ == "__main__":
    args = torch.tensor(2.0), torch.tensor(7.0), torch.tensor(3.0)
    print(f"eager: {gated(*args).item()}")
    for label, given in (("bare", kernel_backend), ("wrapped", wrap(kernel_backend))):
        print(f"{label}: {torch.compile(gated, backend=given)(*args).item()}")
