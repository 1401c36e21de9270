"""Run two vendors' packages of mid-2024 as pip installed them.

OPENVINO_TELEMETRY_OPTOUT=1, after: pip install 'numpy<2' openvino==2024.2.0 transformers==4.44.2
iree-turbine==2.3.0 iree-compiler==20240410.859 iree-runtime==20240410.859

    python examples/vendor_packages.py turbine|openvino
"""

import sys

import torch
from torch import nn

import compat
from compat.backend import wrap


def largest_error(compiled, model, x):
    with torch.no_grad():
        return float((compiled(x) - model(x)).abs().max())


class SmallGpt2(nn.Module):
    def __init__(self):
        from transformers import GPT2Config, GPT2Model

        super().__init__()
        config = GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2)
        # This turbine cannot lower fused attention, on torch 2.3.1 either.
        self.gpt2 = GPT2Model._from_config(config, attn_implementation="eager")

    def forward(self, tokens):
        return self.gpt2(tokens, use_cache=False)[0]


def turbine():
    compat.redirect_imports("shark_turbine")
    backend = wrap("turbine_cpu", strict=True)

    layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Upsample(scale_factor=2)
    bilinear = nn.Upsample(scale_factor=2, mode="bilinear")
    cases = {
        "GPT-2": (SmallGpt2(), torch.randint(50, (1, 8))),
        "convolutions": (
            nn.Sequential(*layers, nn.Conv2d(8, 4, 1), bilinear),
            torch.randn(1, 3, 8, 8),
        ),
    }
    for name, (model, x) in cases.items():
        compiled = torch.compile(model.eval(), backend=backend, fullgraph=True)
        print(f"{name}: largest error {largest_error(compiled, model, x):.1e}")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (6, 8)).transpose(1, 2)
        attended = nn.functional.scaled_dot_product_attention(*heads.chunk(3, dim=1))
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def openvino():
    compat.redirect_imports("openvino")
    backend = wrap("openvino", strict=True)

    from openvino.frontend.pytorch.torchdynamo import execute

    # Without the hint, OpenVINO computes in bfloat16 where the processor has it.
    options = {"aot_autograd": True, "config": {"INFERENCE_PRECISION_HINT": "f32"}}
    model = Block().eval()
    compiled = torch.compile(model, backend=backend, options=options)
    error = max(largest_error(compiled, model, torch.randn(batch, 5, 16)) for batch in (2, 3, 4))
    print(f"transformer block: largest error {error:.1e}")

    # OpenVINO leaves to torch, without a word, whatever it cannot compile.
    graphs = execute.partitioned_modules.values()
    nodes = [node for gm in graphs for node in gm.graph.nodes]
    left = [node.target for node in nodes if hasattr(node.target, "namespace")]
    left += [
        part for gm in graphs for part in gm.children() if getattr(part, "perm_fallback", False)
    ]
    print(f"{len(execute.compiled_cache)} compilations, left to torch: {left}")


if __name__ == "__main__":
    {"turbine": turbine, "openvino": openvino}[sys.argv[1]]()
