"""OpenVINO 2024.2 folds weights only if the graph holds them.

OPENVINO_TELEMETRY_OPTOUT=1, after: pip install 'numpy<2' openvino==2024.2.0
"""

import torch
from openvino.frontend.pytorch.torchdynamo import execute
from small_models import conv_bn

from compat.backend import wrap

backend = wrap("openvino")


def compile_and_run(model, x, given):
    """The result, and the number of inputs of each model that OpenVINO compiled."""
    execute.clear_caches()
    with torch.no_grad():
        result = torch.compile(model, backend=given)(x).clone()
    return result, [len(compiled.inputs) for compiled in execute.compiled_cache.values()]


if __name__ == "__main__":
    model, x = conv_bn(), torch.randn(1, 3, 16, 16)
    for label, given in (("bare", "openvino"), ("wrapped", backend)):
        result, inputs = compile_and_run(model, x, given)
        error = (result - model(x)).abs().max()
        print(f"{label}: inputs per OpenVINO model {inputs}, largest error {error:.1e}")
