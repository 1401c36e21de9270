"""One rank of two: `distributed.py ddp|fsdp RANK STORE`. Prints what its backend received."""

import copy
import datetime
import json
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

from compat.backend import wrap
from compat.errors import CompatWarning


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(600, 600)

    def forward(self, x):
        return self.fc(x) * 0.5


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))
        self.act = nn.Sequential(nn.Tanh(), nn.Identity())

    def forward(self, x, y):
        kept = y
        for layer in self.layers:
            x = torch.sub(self.act(layer(x)), kept)
        return x


def noting(gm, example_inputs):
    ops = [node.op for node in gm.graph.nodes]
    graphs.append([ops.count("placeholder"), ops.count("call_module")])
    return gm.forward


def distribute(model):
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


kind, rank, store = sys.argv[1:]
warnings.simplefilter("error", CompatWarning)
minute = datetime.timedelta(minutes=1)
dist.init_process_group("gloo", f"file://{store}", minute, world_size=2, rank=int(rank))
graphs = []
for backend in (noting, "aot_eager", "aot_eager"):  # The last is a second model on one trace.
    torch.manual_seed(0)
    model = Net()
    model, reference = distribute(copy.deepcopy(model)), distribute(model)
    runs = [torch.compile(model, backend=wrap(backend)), reference]
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in (model, reference)]
    torch.manual_seed(int(rank))
    for _ in range(3):
        args, results = (torch.randn(2, 600), torch.randn(2, 600)), []
        for run, optimizer in zip(runs, optimizers, strict=True):
            optimizer.zero_grad()
            results.append(run(*args))
            results[-1].square().sum().backward()
            optimizer.step()
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
print(json.dumps(graphs))
dist.barrier()
dist.destroy_process_group()
