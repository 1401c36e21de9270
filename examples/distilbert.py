"""Run a pretrained model through a backend that quantises its `Linear` layers' weights.

pip install transformers==4.44.2
"""

import copy

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from compat.backend import inputs, wrap

NAME = "distilbert/distilbert-base-uncased"


@wrap(strict=True)
def half_weights(gm, example_inputs):
    gm = copy.deepcopy(gm)
    layers = [layer for layer in gm.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in layers:
        layer.weight.data = layer.weight.data.half().float()
    print(f"inputs {[item.path for item in inputs(gm)]}, {len(layers)} Linear layers rounded")
    return gm.forward


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForMaskedLM.from_pretrained(NAME).eval()
    batch = tokenizer("The capital of France is [MASK].", return_tensors="pt")
    masked = batch["input_ids"] == tokenizer.mask_token_id
    with torch.no_grad():
        for label, run in (
            ("eager", model),
            ("compiled", torch.compile(model, backend=half_weights)),
        ):
            print(f"{label}: {tokenizer.decode(run(**batch).logits[masked].topk(3).indices[0])}")
