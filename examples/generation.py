"""Generate text with published weights, and count the steps that run on a backend of your own.

pip install transformers
"""

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import compat
from compat.backend import wrap

MODELS = {
    "google-t5/t5-small": AutoModelForSeq2SeqLM,
    "distilbert/distilgpt2": AutoModelForCausalLM,
}
PROMPTS = ["translate English to German: The house is small.", "translate English to French: Hello"]


def backend(gm, example_inputs):
    return gm.forward


def generate(name, chosen=None):
    """Return the tokens for each prompt, from the model as it is or compiled with this backend."""
    tokenizer, model = AutoTokenizer.from_pretrained(name), MODELS[name].from_pretrained(name)
    if chosen:
        model.forward = torch.compile(model.forward, backend=chosen)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    batches = (tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS)
    return [model.generate(**batch, **options).tolist() for batch in batches]


if __name__ == "__main__":
    for name in MODELS:
        with compat.watch() as report:
            tokens = generate(name, wrap(backend))
        print(f"{name}: eager's tokens: {tokens == generate(name)}")
        print(f"  calls on the backend: {report.calls_on_backend}")
        print(f"  calls without it: {report.calls_without_backend or 0}")
