"""Small models for the examples."""

import torch
from torch import nn


def conv_bn(blocks=2, channels=8):
    """Convolutions with batch norms whose statistics are worth folding."""
    layers = []
    for block in range(blocks):
        norm = nn.BatchNorm2d(channels)
        norm.running_mean.uniform_(-0.5, 0.5)
        norm.running_var.uniform_(0.5, 2)
        layers += [nn.Conv2d(channels if block else 3, channels, 3, padding=1), norm, nn.ReLU()]
    return nn.Sequential(*layers).eval()


class AttentionBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = nn.MultiheadAttention(8, 2, batch_first=True), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x + self.attention(x, x, x)[0])


def scale(x: torch.Tensor, s: float):
    return x * s
