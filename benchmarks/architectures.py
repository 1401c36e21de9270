"""Wrapped over bare for whole architectures: a first compilation, a call and a further model.

It needs transformers and timm. The weights are random, and the backend interprets its graph, so
compat compares the weights before each call.
"""

import functools
import gc
import sys
import time
import warnings
from pathlib import Path

import torch
import transformers
from overhead import alternate
from training import interpreted

from compat.backend import wrap

sys.path.append(str(Path(__file__).parent.parent / "tests" / "programs"))
from published import timm

COMPILATIONS = 3
CALLS = 40


def image_model(name):
    return timm.create_model(name).eval(), torch.randn(1, 3, 224, 224)


def text_model(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes)
    return transformers.AutoModel.from_config(config).eval(), torch.randint(1000, (1, 16))


MODELS = {
    "MobileNetV3 small": functools.partial(image_model, "mobilenetv3_small_050"),
    "ConvNeXt atto": functools.partial(image_model, "convnext_atto"),
    "ELECTRA small": functools.partial(text_model, "electra"),
    "OPT, 125 million": functools.partial(text_model, "opt"),
}


def seconds_of(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def compiled_caller(wrapped):
    """Return a compiled function that calls a model. Each has its own cache of Dynamo's."""

    def call(model, x):
        return model(x)

    call.__code__ = call.__code__.replace()
    return torch.compile(call, backend=wrap(interpreted) if wrapped else interpreted)


def costs(make):
    """Return the bare seconds and wrapped over bare, for each of the three things."""
    first, x = make()
    second, _ = make()

    def compiling(earlier_model, wrapped):
        torch.compiler.reset()
        call = compiled_caller(wrapped)
        if earlier_model is not None:
            call(earlier_model, x)
        gc.collect()
        return seconds_of(call, second, x)

    first_compilation = alternate(functools.partial(compiling, None), COMPILATIONS)
    further_model = alternate(functools.partial(compiling, first), COMPILATIONS)
    torch.compiler.reset()
    callers = [compiled_caller(wrapped) for wrapped in (False, True)]
    for call in callers * 8:
        call(first, x)
    steady_call = alternate(lambda wrapped: seconds_of(callers[wrapped], first, x), CALLS)
    return first_compilation, steady_call, further_model


def main(only=""):
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore", FutureWarning)
    print(f"torch {torch.__version__}: bare, and wrapped over bare")
    print(f"{'':20}{'first compilation':>22}{'call':>22}{'further model':>22}")
    for name, make in MODELS.items():
        if only in name:
            cells = [f"{bare * 1e3:11.1f} ms{ratio:8.2f}" for bare, ratio in costs(make)]
            print(f"{name:20}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
