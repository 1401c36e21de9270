"""Trace small programs with the decompositions that two vendors ask for, and list the operators.

On torch 2.3.1, `python tests/vendor_tables.py` writes the recording.
"""

import functools
import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from compat import aot
from compat.backend import wrap

RECORDING = Path(__file__).parent / "recordings" / "vendor-tables.json"
aten = torch.ops.aten
# The operators for which iree-turbine 2.3.0 and OpenVINO 2024.2 ask torch for decompositions.
LISTS = {
    "turbine": """embedding_dense_backward native_layer_norm_backward slice_backward select_backward
        norm.ScalarOpt_dim native_group_norm upsample_bilinear2d.vec split.Tensor split_with_sizes
        native_layer_norm masked_fill.Tensor masked_fill.Scalar t addmm
        _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
        _native_batch_norm_legit squeeze.dims soft_margin_loss im2col _euclidean_dist index_copy
        index_copy_ grid_sampler_2d log_sigmoid_forward unsafe_split.Tensor binary_cross_entropy dot
        _adaptive_avg_pool2d _prelu_kernel full _log_softmax nll_loss_forward nll_loss_backward
        _to_copy _log_softmax_backward_data lift_fresh_copy.default _unsafe_index.Tensor
        unbind.int""",
    "openvino": """nll_loss_forward.default _softmax.default _softmax_backward_data.default
        gelu_backward.default native_group_norm.default native_group_norm_backward.default
        native_layer_norm.default native_layer_norm_backward.default slice_backward.default""",
}
# Each takes an image of shape (2, 4, 6, 6), four weights, and two classes.
PROBES = {
    "embedding": lambda x, w, i: F.embedding(i, x[0, 0]),
    "layer_norm": lambda x, w, i: F.layer_norm(x.transpose(1, 3), (4,), w, w * 2),
    "plain_layer_norm": lambda x, w, i: F.layer_norm(x, (6, 6)),
    "slice": lambda x, w, i: x[..., 1:3] * 2,
    "select": lambda x, w, i: x[1] * 2,
    "norm": lambda x, w, i: aten.norm.ScalarOpt_dim(x, 2, [1]),
    "group_norm": lambda x, w, i: F.group_norm(x, 2, w, w * 2),
    "plain_group_norm": lambda x, w, i: F.group_norm(x, 2),
    "bilinear": lambda x, w, i: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear_corners": lambda x, w, i: F.interpolate(x, 9, mode="bilinear", align_corners=True),
    "nearest": lambda x, w, i: F.interpolate(x, scale_factor=2),
    "chunk": lambda x, w, i: torch.mul(*x.chunk(2, 1)),
    "split": lambda x, w, i: x.split([1, 3], 1)[1] * 2,
    "unsafe_split": lambda x, w, i: torch.mul(*x.unsafe_split(2, 1)),
    "unbind": lambda x, w, i: torch.mul(*x.unbind(0)),
    "masked_fill": lambda x, w, i: x.masked_fill(x > 0, 2.0),
    "masked_fill_tensor": lambda x, w, i: x.masked_fill(x > 0, w[0]),
    "linear": lambda x, w, i: F.linear(x[0, 0], x[1, 0, :4], w),
    "batch_norm": lambda x, w, i: F.batch_norm(x, torch.zeros(4), torch.ones(4), w, w * 2),
    "batch_norm_training": lambda x, w, i: F.batch_norm(
        x, torch.zeros(4), torch.ones(4), w, w, True
    ),
    "instance_norm": lambda x, w, i: F.instance_norm(x),
    "squeeze": lambda x, w, i: x[:1, :1].squeeze((0, 1)) * 2,
    "soft_margin": lambda x, w, i: F.soft_margin_loss(x, x.detach().sign()),
    "unfold": lambda x, w, i: F.unfold(x, 2),
    "distance": lambda x, w, i: aten._euclidean_dist(x[0, 0], x[1, 0]),
    "index_copy": lambda x, w, i: x.index_copy(1, i, x[:, :2] * 2),
    "grid_sample": lambda x, w, i: F.grid_sample(x, x[:, :, :, :2].tanh(), align_corners=False),
    "log_sigmoid": lambda x, w, i: F.logsigmoid(x),
    "binary_cross_entropy": lambda x, w, i: F.binary_cross_entropy(
        x.sigmoid(), x.detach().cos() ** 2
    ),
    "dot": lambda x, w, i: w.dot(w.sin()),
    "adaptive_pool": lambda x, w, i: F.adaptive_avg_pool2d(x, 3),
    "uneven_pool": lambda x, w, i: F.adaptive_avg_pool2d(x, 4),
    "prelu": lambda x, w, i: F.prelu(x, w),
    "full": lambda x, w, i: x + torch.full((6,), 2.0),
    "log_softmax": lambda x, w, i: x.log_softmax(1),
    "softmax": lambda x, w, i: x.softmax(1),
    "cross_entropy": lambda x, w, i: F.cross_entropy(x[:, :, 0, 0], i),
    "weighted_loss": lambda x, w, i: F.nll_loss(x[:, :, 0, 0], i, w.detach().exp()),
    "cast": lambda x, w, i: x.double() + torch.tensor([1.0]),
    "gelu": lambda x, w, i: F.gelu(x),
    "gelu_tanh": lambda x, w, i: F.gelu(x, approximate="tanh"),
}
WAYS = ("inference", "training", "make_fx")


def table(vendor):
    names = LISTS[vendor].split()
    return aot.get_decompositions([functools.reduce(getattr, n.split("."), aten) for n in names])


def arguments(way):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, requires_grad=way == "training") for shape in ((2, 4, 6, 6), 4))
    return x, w, torch.tensor([3, 1])


def run(function, way):
    """Return the result, and in training the gradients."""
    args = arguments(way)
    result = function(*args)
    if way != "training":
        return [result]
    return [result, *torch.autograd.grad(result.sin().sum(), args[:2], allow_unused=True)]


def operators(vendor, probe, way):
    """Return the ATen operators that the vendor gets, after checking the results against eager."""
    graphs = []

    def compiler(gm, example_inputs):
        graphs.append(gm)
        return aot.make_boxed_func(gm.forward)

    torch.compiler.reset()
    if way == "make_fx":
        graphs.append(function := aot.make_fx(PROBES[probe], table(vendor))(*arguments(way)))
    else:
        backend = wrap(aot.aot_autograd(fw_compiler=compiler, decompositions=table(vendor)))
        function = torch.compile(PROBES[probe], backend=backend)
    torch.testing.assert_close(run(function, way), run(PROBES[probe], way), atol=1e-3, rtol=1e-3)
    nodes = [node for gm in graphs for node in gm.graph.nodes if hasattr(node.target, "namespace")]
    return sorted({str(node.target).removeprefix("aten.") for node in nodes})


if __name__ == "__main__":
    if not torch.__version__.startswith("2.3.1"):
        sys.exit(f"Recordings are made on torch 2.3.1, and this is {torch.__version__}.")
    keys = [(vendor, probe, way) for vendor in LISTS for probe in PROBES for way in WAYS]
    lines = [f'"{"/".join(key)}": {json.dumps(" ".join(operators(*key)))}' for key in keys]
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
