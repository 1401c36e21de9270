"""The migration page, followed with other people's models and recordings from torch 2.3.1.

python tests/whole/test_published.py, on torch 2.3.1, records them again.
"""

import sys

import pytest
import torch
from support import ROOT, TORCH

from compat.backend import wrap
from compat.testing import record, verify

pytestmark = pytest.mark.slow
FOLDER = ROOT / "tests" / "recordings" / "published"


def generate(backend):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    prompts = [torch.tensor([[464, 3139, 286]]), torch.tensor([[464, 3139, 286, 4881, 318]])]
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    expected = [model.generate(prompt, **options) for prompt in prompts]
    model.forward = torch.compile(model.forward, backend=backend)
    torch.testing.assert_close([model.generate(prompt, **options) for prompt in prompts], expected)


def llama(backend):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)).eval()
    ids = torch.randint(32, (2, 5))
    torch.testing.assert_close(torch.compile(model, backend=backend)(ids).logits, model(ids).logits)


def vit(backend):
    from published import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2).eval()
    for x in (torch.randn(2, 3, 32, 32), torch.randn(5, 3, 32, 32)):
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))


def training(backend):
    from published import timm

    model = timm.create_model("resnet10t", num_classes=3)
    compiled = torch.compile(model, backend=backend)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    x, labels = torch.randn(6, 3, 32, 32), torch.arange(6) % 3
    for batch in (6, 6, 6, 4):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(compiled(x[:batch]), labels[:batch]))
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[0]


PROGRAMS = [generate, llama, vit, training]


@pytest.mark.parametrize("program", PROGRAMS)
def test_verify_and_pin(program):
    pytest.importorskip("diffusers")
    path = FOLDER / f"{program.__name__}.json"
    for options in ({}, {"pins": FOLDER}):
        with verify(path):
            program(wrap("eager", strict=True, **options))


if __name__ == "__main__":
    assert TORCH == (2, 3)
    sys.path.append(str(ROOT / "tests" / "programs"))
    for program in PROGRAMS:
        with record(FOLDER / f"{program.__name__}.json"):
            program(wrap("eager"))
