"""Compile models, change them and delete them, many times over. The process must survive."""

import gc

import torch
from torch import nn

from compat.backend import wrap


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.norm(self.fc(x)) * self.gain


def one_round(weights, is_in_a_list):
    def keep(gm, example_inputs):
        graphs.append(gm)
        return gm.forward

    def first(models, x):
        return models[0](x)

    graphs, x = [], torch.randn(6, 4)
    backend, models = wrap(keep, weights=weights), [Net().eval() for _ in range(3)]
    for index, model in enumerate(models * 3):
        if index == 7:
            model.fc = nn.Linear(4, 4)
        fn, args = (first, ([model], x)) if is_in_a_list else (model, (x,))
        torch.testing.assert_close(torch.compile(fn, backend=backend)(*args), model(x))


for is_in_a_list in [False] * 3 + [True] * 2:
    for weights in ("modules", "attributes"):
        one_round(weights, is_in_a_list)
        torch._dynamo.reset()
        gc.collect()
for _ in range(4):  # A second model with a dynamic batch size is compiled in a context of ours.
    first, second = Net(), Net()
    for model, batch in ((first, 2), (first, 5), (second, 3)):
        torch.compile(model, backend=wrap("aot_eager"))(torch.randn(batch, 4)).sum().backward()
    torch._dynamo.reset()
    gc.collect()
print("survived")
