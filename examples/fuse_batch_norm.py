"""FX's `fuse` looks for `call_module` nodes, which torch 2.5 and later no longer make."""

import torch
from small_models import conv_bn
from torch.fx.experimental.optimization import fuse

from compat.backend import wrap


class FusingBackend:
    def __call__(self, gm, example_inputs):
        fused = fuse(gm, no_trace=True)
        self.batch_norms_left = sum(
            isinstance(fused.get_submodule(node.target), torch.nn.BatchNorm2d)
            if node.op == "call_module"
            else "batch_norm" in str(node.target)
            for node in fused.graph.nodes
        )
        return fused.forward


if __name__ == "__main__":
    model, x, backend = conv_bn(), torch.randn(1, 3, 16, 16), FusingBackend()
    for label, given in (("bare", backend), ("wrapped", wrap(backend))):
        torch.testing.assert_close(torch.compile(model, backend=given)(x), model(x))
        print(f"{label}: {backend.batch_norms_left} of 2 batch norms left")
