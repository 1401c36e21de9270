"""Export each graph to ONNX and run it with onnxruntime.

pip install 'numpy<2' onnx==1.16.1 onnxruntime==1.18.1 'protobuf<5'
"""

import inspect
import io

import onnx
import onnxruntime
import torch
from small_models import conv_bn, scale

from compat.backend import wrap

onnxruntime.disable_telemetry_events()
TRACING_EXPORT = (
    {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
)


class OnnxBackend:
    def __call__(self, gm, example_inputs):
        file, names = io.BytesIO(), [f"input{n}" for n in range(len(example_inputs))]
        torch.onnx.export(gm, tuple(example_inputs), file, input_names=names, **TRACING_EXPORT)
        self.operators = [
            node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node
        ]
        session = onnxruntime.InferenceSession(file.getvalue())
        used = {entry.name for entry in session.get_inputs()}

        def run(*args):
            feed = {
                n: arg.detach().numpy() for n, arg in zip(names, args, strict=True) if n in used
            }
            return [torch.from_numpy(output) for output in session.run(None, feed)]

        return run


if __name__ == "__main__":
    model, x, backend = conv_bn(), torch.randn(1, 3, 16, 16), OnnxBackend()
    for label, given in (("bare", backend), ("wrapped", wrap(backend))):
        torch.compiler.reset()
        torch.compile(model, backend=given)(x)
        print(f"{label}: {backend.operators}")
        scaled = torch.compile(scale, backend=given)
        print(f"{label}: 1 * s = {[scaled(torch.ones(1), s).item() for s in (1.5, 2.5, 3.5)]}")
