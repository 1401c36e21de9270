"""`python -m compat diagnose`: find out what a backend needs, on a small program of compat's."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from .. import diagnose
from .._base.code import Code


class Net(nn.Module):
    """Has layers, a weight of its own, a float, two results, and inputs out of their order."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.fc = nn.Linear(8, 8)
        self.gain = nn.Parameter(torch.rand(8) + 0.5)

    def forward(self, x: Tensor, y: Tensor, gate: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        kept = gate
        features = self.norm(self.conv(torch.sub(x, y))).relu()
        return self.fc(features) * self.gain * kept * scale, features


def program(backend: Code) -> list[Tensor]:
    """Call one model three times with each of three values of its float."""
    torch.manual_seed(0)
    compiled = torch.compile(Net().eval(), backend=backend)
    results = []
    with torch.no_grad():
        for scale in sorted([0.5, 1.5, 2.5] * 3):
            images = torch.randn(2, 3, 8, 8), torch.randn(2, 3, 8, 8)
            # OpenVINO, for one, writes the next call's results into the same memory.
            results += [result.clone() for result in compiled(*images, torch.randn(8), scale)]
    return results


def print_diagnosis(backend: str) -> int:
    """Print what the named backend needs. Return the exit status."""
    diagnosis = diagnose(backend, program)
    print(diagnosis)
    return int(bool(diagnosis.failure))
