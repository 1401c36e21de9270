"""Today's transformers and peft, which do not import on torch 2.3 and so have no recording."""

import copy

import pytest
import torch
from support import Counter, since

import compat
from compat import aot
from compat.backend import wrap

pytestmark = [pytest.mark.slow, since(13)]
GREEDY = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
BACKENDS = {
    "plain": lambda: "eager",
    "aot_eager": lambda: "aot_eager",
    "compat.aot": lambda: aot.aot_autograd(fw_compiler=lambda gm, _: aot.make_boxed_func(gm)),
}
each_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def hf():
    return pytest.importorskip("transformers", minversion="5")


def llama(hf):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads)).eval()


def check_generate(model, backend, **options):
    """Generate from two batches, and compare every step's scores with eager's."""
    options |= GREEDY | {"output_scores": True, "return_dict_in_generate": True}
    compiled = copy.deepcopy(model)
    compiled.forward = torch.compile(compiled.forward, backend=backend)
    for prompt in (torch.randint(1, 64, (1, 5)), torch.randint(1, 64, (2, 7))):
        torch.testing.assert_close(
            *(m.generate(prompt, **options).scores for m in (compiled, model))
        )


@each_backend
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_llama_generates(hf, cache, backend):
    counter = Counter(BACKENDS[backend]())
    wrapped = wrap(counter, strict=True, spell_out=True)
    with compat.watch() as report:
        check_generate(llama(hf), wrapped, cache_implementation=cache)
    assert counter.calls == 8
    assert [graph.new_operators for graph in report.graphs] == [()] * len(report.graphs)


def test_the_report_names_llamas_new_keyword(hf):
    (graph,) = compat.explain(llama(hf), torch.randint(64, (1, 5))).graphs
    assert [name.rpartition(".")[2] for name, _ in graph.new_operators] == [
        "scaled_dot_product_attention(enable_gqa=)"
    ]


@each_backend
def test_t5_generates(hf, backend):
    sizes = {
        "vocab_size": 64,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_layers": 1,
        "num_heads": 2,
    }
    model = hf.T5ForConditionalGeneration(hf.T5Config(**sizes, decoder_start_token_id=0)).eval()
    counter = Counter(BACKENDS[backend]())
    check_generate(model, wrap(counter, strict=True))
    assert counter.calls == 8


@each_backend
def test_a_lora_step(hf, backend):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    counter = Counter(BACKENDS[backend]())
    for batch in (2, 3):
        model = peft.get_peft_model(llama(hf), config).train()
        ids, sides = torch.randint(64, (batch, 6)), []
        for run in (torch.compile(model, backend=wrap(counter, strict=True)), model):
            loss = run(input_ids=ids, labels=ids).loss
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            sides.append((loss, torch.autograd.grad(loss, trained)))
        torch.testing.assert_close(*sides)
    assert counter.calls == 2
