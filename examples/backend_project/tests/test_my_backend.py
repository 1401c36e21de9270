import torch
from my_backend import backend


def gated(gate, x, y):
    scale = gate
    return torch.sub(x, y) * scale


def test_function(compat_recording):
    args = torch.randn(3, 4).unbind()
    torch.testing.assert_close(torch.compile(gated, backend=backend)(*args), gated(*args))


def test_model(compat_recording):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), torch.randn(4)
    torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
