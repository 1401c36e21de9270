"""A vendor's backend: it lowers with AOTAutograd, and knows only the operators that 2.3.1 gave it.

It trains a small transformer unchanged on every release.
"""

import copy
import operator

import torch
from torch import nn

from compat.aot import aot_autograd, core_aten_decompositions, make_boxed_func
from compat.aot import min_cut_rematerialization_partition as min_cut
from compat.backend import wrap

# A real backend has a kernel for each. Here, torch's own stands in.
KERNELS = {
    f"aten.{name}": operator.attrgetter(name)(torch.ops.aten)
    for name in """
    _log_softmax.default _softmax.default _to_copy.default _unsafe_index_put.default add.Scalar
    add.Tensor addmm.default alias.default amax.default
    arange.start_step bmm.default cat.default div.Tensor
    embedding.default empty_permuted.default eq.Scalar exp.default expand.default full.default
    full_like.default gather.default le.Scalar logical_and.default logical_not.default
    mm.default mul.Scalar mul.Tensor native_layer_norm.default ne.Scalar neg.default
    permute.default scalar_tensor.default scatter.value sigmoid.default split_with_sizes.default
    squeeze.dims sub.Tensor sum.dim_IntList unsqueeze.default view.default where.self
    """.split()  # noqa: SIM905
}


def compile_graph(gm, example_inputs):
    for node in gm.graph.nodes:
        if node.op == "call_function" and node.target is not operator.getitem:
            if str(node.target) not in KERNELS:
                raise NotImplementedError(f"no kernel for {node.target}")
            node.target = KERNELS[str(node.target)]
    gm.recompile()
    return make_boxed_func(gm.forward)


backend = wrap(
    aot_autograd(
        fw_compiler=compile_graph, decompositions=core_aten_decompositions(), partition_fn=min_cut
    )
)


class Transformer(nn.Module):
    def __init__(self, words=32, width=16):
        super().__init__()
        self.embed, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, words)
        self.mlp = nn.Sequential(nn.Linear(width, 32), nn.SiLU(), nn.Linear(32, width))

    def forward(self, tokens, targets):
        x = self.embed(tokens)
        query, key, value = self.qkv(self.norm(x)).chunk(3, dim=-1)
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        logits = self.head(x + self.mlp(x))
        return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def train(model, run):
    """Return the loss at each step of learning to count."""
    tokens = torch.arange(24).reshape(4, 6)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for _ in range(20):
        optimizer.zero_grad()
        loss = run(tokens, tokens + 1)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main(backend=backend):
    torch.manual_seed(0)
    model = Transformer()
    reference = copy.deepcopy(model)
    losses = train(model, torch.compile(model, backend=backend))
    torch.testing.assert_close(losses, train(reference, reference), rtol=1e-3, atol=1e-4)
    print(f"the loss fell from {losses[0]:.1f} to {losses[-1]:.1f}, as in eager")


if __name__ == "__main__":
    main()
