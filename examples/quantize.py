"""FX graph-mode quantization finds layers by their `call_module` nodes."""

import copy

import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

from compat.backend import wrap


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(4 * 6 * 6, 5)

    def forward(self, x):
        hidden = self.conv(x).relu()
        return self.fc(hidden.reshape(hidden.size(0), -1))


class QuantizingBackend:
    def __init__(self):
        # For each graph, how many of its layers compute in int8.
        self.quantized = []

    def __call__(self, gm, example_inputs):
        examples = [x if torch.is_tensor(x) else x.node.hint for x in example_inputs]
        mapping = get_default_qconfig_mapping(torch.backends.quantized.engine)
        observed = prepare_fx(copy.deepcopy(gm).eval(), mapping, examples)
        observed(*examples)
        converted = convert_fx(observed)
        homes = [type(layer).__module__ for layer in converted.children()]
        self.quantized.append(sum(".quantized." in home for home in homes))
        return converted.forward


if __name__ == "__main__":
    model = Classifier().eval()
    for label, decorate in (("bare", lambda backend: backend), ("wrapped", wrap)):
        backend = QuantizingBackend()
        torch.compiler.reset()
        with torch.no_grad():
            torch.compile(model, backend=decorate(backend))(torch.rand(8, 3, 8, 8))
        print(f"{label}: {backend.quantized[0]} of 2 layers quantized")
