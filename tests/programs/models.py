"""Architectures from transformers 4.44.2, which imports on every torch from 2.3. No download."""

import torch
import transformers as hf
from cases import Case, T, filled

SMALL = dict(
    vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
)
GROUPED = SMALL | {"num_key_value_heads": 1}
SEQUENCE_TO_SEQUENCE = dict(vocab_size=32, d_model=16) | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}


def ids(start, length=6):
    return (torch.arange(2 * length).reshape(2, length) * 3 + start) % 29 + 3


def text(length=6):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, -2:] = 0
    return {"input_ids": ids(1, length), "attention_mask": mask}


def images():
    return {"pixel_values": T(2, 3, 16, 16)}


def model(kind, config, **inputs):
    built = hf.AutoModel.from_config(
        hf.AutoConfig.for_model(kind, return_dict=False, use_cache=False, **config),
        attn_implementation="eager",
    )
    return Case(filled(built), kwargs=inputs)


CASES = {
    "bert": lambda: model("bert", SMALL, **text(), token_type_ids=ids(2) % 2),
    "gpt2": lambda: model("gpt2", SMALL, **text(), position_ids=ids(5)),
    "llama": lambda: model("llama", SMALL, **text(), position_ids=ids(5)),
    "resnet": lambda: model(
        "resnet",
        dict(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]),
        pixel_values=T(2, 3, 32, 32),
    ),
    "t5": lambda: model(
        "t5",
        dict(vocab_size=32, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2),
        **text(),
        decoder_input_ids=ids(7, 4),
    ),
    "albert": lambda: model("albert", SMALL | {"embedding_size": 8}, **text()),
    "bart": lambda: model("bart", SEQUENCE_TO_SEQUENCE, **text(), decoder_input_ids=ids(7, 4)),
    "convnext": lambda: model(
        "convnext", dict(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]), **images()
    ),
    "distilbert": lambda: model("distilbert", SMALL | {"hidden_dim": 24}, **text()),
    "electra": lambda: model("electra", SMALL | {"embedding_size": 8}, **text()),
    "gemma": lambda: model("gemma", GROUPED | {"head_dim": 8}, **text()),
    "gpt_neox": lambda: model("gpt_neox", SMALL, **text()),
    "mistral": lambda: model("mistral", GROUPED, **text()),
    "mobilenet_v2": lambda: model("mobilenet_v2", dict(depth_multiplier=0.1), **images()),
    "opt": lambda: model("opt", SMALL | {"ffn_dim": 24, "word_embed_proj_dim": 8}, **text()),
    "phi": lambda: model("phi", SMALL, **text()),
    "qwen2": lambda: model("qwen2", GROUPED, **text()),
    "roberta": lambda: model("roberta", SMALL, **text()),
    "vit": lambda: model("vit", SMALL | {"image_size": 16, "patch_size": 8}, **images()),
}
