"""`precompile.py cache|save|load FILE`: compiled code that outlives its process."""

import dataclasses
import sys

import torch
from torch import nn

from compat.backend import wrap


def fn(x, y):
    kept = y
    return x.sin() - kept


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(1, 1)

    def forward(self, x, y):
        return self.fc(fn(x, y))


def through_model(model, x, y):
    return model(x, y)


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    cell: torch.Tensor


def with_state(x, y):
    return State(x.sin(), x - y)


def signature_of(gm, example_inputs):
    print([node.target for node in gm.graph.nodes if node.op == "placeholder"])
    return inductor(gm, example_inputs)


inductor = torch._TorchCompileInductorWrapper(None, None, None)
action, file = sys.argv[1:]
args = torch.tensor([5.0]), torch.tensor([1.0])
if action == "cache":
    torch._dynamo.config.caching_precompile = True
    models = [Net(), Net()]
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(fn, backend=wrap("inductor"))(*args), fn(*args))
        compiled = torch.compile(through_model, backend=wrap("inductor"))
        for model in models * 2:
            torch.testing.assert_close(compiled(model, *args), model(*args))
else:
    torch._dynamo.config.enable_aot_compile = True
    for target, given in ((fn, args), (through_model, (Net(), *args)), (with_state, args)):
        path = f"{file}.{target.__name__}"
        with torch.no_grad():
            if action == "save":
                compiled = torch.compile(target, backend=wrap(signature_of), fullgraph=True)
                compiled = compiled.aot_compile((given, {}))
                compiled.save_compiled_function(path)
            else:
                with open(path, "rb") as saved:
                    compiled = torch.compiler.load_compiled_function(saved, f_globals=globals())
            results = compiled(*given), target(*given)
            torch.testing.assert_close(*(map(vars, results) if target is with_state else results))
print("right")
