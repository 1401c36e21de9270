"""The time of a call of three published models under OpenVINO, here and on torch 2.3.1.

    python benchmarks/published_models.py PYTHON_WITH_TORCH_2_3_1 [MODEL ...]

Both interpreters need openvino==2024.2.0, transformers==4.44.2 and numpy<2. The workers take turns.
"""

import os
import sys
import warnings

from turns import serve, take_turns

ROUNDS = 40
CALLS = 3
MODELS = ("microsoft/resnet-50", "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2")
# For each row, the options of `wrap`.
ROWS = {
    "bare": None,
    "wrapped": {},
    "without the kernel": {},
    "watch_weights=False": {"watch_weights": False},
}


def load(name):
    """Return the model and its arguments: one image, one sentence, or one token after 32."""
    import torch
    import transformers

    torch.manual_seed(0)
    if "resnet" in name:
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model, {"pixel_values": torch.randn(1, 3, 224, 224)}
    tokens = torch.randint(1000, 20000, (1, 32))
    if "gpt" not in name:
        return transformers.AutoModel.from_pretrained(name), {"input_ids": tokens}
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, {"input_ids": tokens[:, :1], "past_key_values": model(tokens).past_key_values}


def work(name, row):
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    warnings.filterwarnings("ignore", category=FutureWarning)
    import openvino.torch  # noqa: F401
    import torch
    from openvino.frontend.pytorch.torchdynamo import execute

    from compat._runtime.weights import written_pages
    from compat.backend import wrap

    if row == "without the kernel":  # As where Linux does not report the written pages.
        written_pages._record = written_pages._Record(os.getpid())
    torch.set_grad_enabled(False)
    model, arguments = load(name)
    backend = "openvino" if ROWS[row] is None else wrap("openvino", **ROWS[row])
    # Without the hint, OpenVINO computes in bfloat16 where the processor has it.
    options = {"config": {"INFERENCE_PRECISION_HINT": "f32"}}
    compiled = torch.compile(model, backend=backend, options=options)
    results = compiled(**arguments)[0], model(**arguments)[0]
    torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)
    print(f"  {row}: {len(execute.compiled_cache)} parts run on OpenVINO", file=sys.stderr)
    serve(lambda: compiled(**arguments), CALLS)


def main(reference, *names):
    for name in names or MODELS:
        print(name, flush=True)
        workers = [(reference, "bare"), *((sys.executable, row) for row in ROWS)]
        commands = [[python, __file__, "--work", name, row] for python, row in workers]
        # The last worker's threads spin for a while, hence the pause.
        figures = take_turns(commands, ROUNDS, pause=0.05)
        for row, (seconds, ratio) in zip(["torch 2.3.1", *ROWS], figures, strict=True):
            share = ratio / figures[1][1]
            print(f"  {row:22}{seconds * 1e3:7.1f} ms{ratio:6.2f} of 2.3.1{share:6.2f} of bare")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--work"]:
        work(*sys.argv[2:])
    elif len(sys.argv) > 1:
        main(*sys.argv[1:])
    else:
        sys.exit(__doc__)
