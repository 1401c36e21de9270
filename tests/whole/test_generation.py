"""`generate` with published weights gives eager's tokens, and stays on a backend of the user's."""

import pytest
import torch
from support import Counter, since

from compat.backend import wrap

pytestmark = [pytest.mark.slow, since(8)]


@pytest.fixture
def hf():
    return pytest.importorskip("transformers")


@pytest.mark.parametrize("name", ["google-t5/t5-small", "distilbert/distilgpt2"])
def test_every_step_runs_on_the_backend(hf, name):
    from generation import generate

    bare, counter, expected = Counter(), Counter(), generate(name)
    assert generate(name, wrap(counter)) == expected
    torch.compiler.reset()
    generate(name, bare)
    print(f"{name}: {counter.calls} calls, {bare.calls} bare; {counter.compiles}, {bare.compiles}")
    assert counter.calls >= bare.calls >= 24


def interpreted(gm, example_inputs):
    return lambda *args: torch.fx.Interpreter(gm).run(*args)


@pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")
@pytest.mark.parametrize("reads_graph", [True, None])
def test_whisper_stops_compiling(hf, reads_graph):
    def transcribe(backend, counter):
        """Return each request's tokens, and the counts of compilations and calls after it."""
        torch.compiler.reset()
        torch.manual_seed(0)
        model = hf.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
        if backend:
            model.forward = torch.compile(model.forward, backend=backend)
        options = {"min_new_tokens": 20, "max_new_tokens": 20, "language": "en"}
        return [
            (
                model.generate(torch.randn(1, 80, 3000), **options).tolist(),
                counter.compiles,
                counter.calls,
            )
            for _ in range(9)
        ]

    counter, bare = Counter(interpreted), Counter()
    requests = transcribe(wrap(counter, reads_graph=reads_graph), counter)
    tokens, compilations, calls = zip(*requests, strict=True)
    transcribe(bare, bare)
    print(f"compilations {compilations}, calls {calls[-1]}; bare {bare.compiles}, {bare.calls}")
    assert list(tokens) == [row[0] for row in transcribe(None, Counter())]
    assert compilations[5] == compilations[-1]
    assert calls[-1] >= bare.calls or not reads_graph
