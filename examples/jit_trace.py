"""`torch.jit.trace` takes only tensors, so a dynamic graph needs `sizes="tensors"`.

It needs a torch that has TorchScript, which 2.16 does not.
"""

import torch
from torch import nn

from compat.backend import wrap


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 2)

    def forward(self, x):
        return self.fc(x.reshape(x.size(0), -1))


def tracing_backend(gm, example_inputs):
    return torch.jit.trace(gm, example_inputs)


if __name__ == "__main__":
    model = Flat()
    compiled = torch.compile(model, backend=wrap(tracing_backend, sizes="tensors"))
    for batch in (2, 4, 7):
        x = torch.randn(batch, 2, 3)
        torch.testing.assert_close(compiled(x), model(x))
        print(f"batch of {batch}: right")
