"""A backend that knows a fixed table of operators and raises on any other, as a vendor's does.

The table is what torch 2.3.1 gives for distilgpt2 and for timm's ViT.
pip install transformers==4.44.2 timm==1.0.7
"""

import operator

import torch
from torch import nn

from compat.backend import wrap

LAYERS = {nn.Conv2d, nn.Dropout, nn.Embedding, nn.GELU, nn.Identity, nn.LayerNorm, nn.Linear}
METHODS = {"contiguous", "expand", "flatten", "masked_fill_", "permute", "reshape", "size", "split"}
METHODS |= {"to", "transpose", "unbind", "unsqueeze", "view"}
FUNCTIONS = {operator.add, operator.getitem, operator.gt, operator.lt, operator.mul, operator.sub}
FUNCTIONS |= {torch.addmm, torch.arange, torch.cat, torch.full, torch.pow, torch.tanh}
FUNCTIONS |= {nn.functional.scaled_dot_product_attention}


def table_backend(gm, example_inputs):
    for node in gm.graph.nodes:
        if node.op == "call_module":
            is_known = type(gm.get_submodule(node.target)) in LAYERS
        elif node.op == "placeholder":  # Sizes are dropped, so nothing may use one.
            is_known = torch.is_tensor(node.meta["example_value"]) or not node.users
        else:
            is_known = not node.op.startswith("call") or node.target in METHODS | FUNCTIONS
        if not is_known:
            raise NotImplementedError(f"unsupported: {node.op} {node.target}")
    return gm.forward


def distilgpt2():
    """A model, and a function that makes a batch for it."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    return lambda ids: model(ids).logits, lambda batch: torch.randint(1000, (batch, batch + 4))


def vit():
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2).eval()
    return model, lambda batch: torch.randn(batch, 3, 32, 32)


def run(build, backend):
    model, make_batch = build()
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.no_grad():
        for x in map(make_batch, (2, 3)):
            torch.testing.assert_close(compiled(x), model(x))


if __name__ == "__main__":
    for build in (distilgpt2, vit):
        for label, given in (("bare", table_backend), ("wrapped", wrap(table_backend))):
            try:
                run(build, given)
                print(f"{build.__name__}, {label}: right")
            except torch._dynamo.exc.BackendCompilerFailed as error:
                print(f"{build.__name__}, {label}: {error.inner_exception}")
