"""Real backends do what they did on torch 2.3.1, and without the shim they do not."""

import importlib
import importlib.util
import re
import sys

import pytest
import torch
from small_models import AttentionBlock, conv_bn, scale
from support import ROOT, TORCH, check, python, since
from torch.fx.experimental.optimization import fuse

from compat.backend import wrap


@pytest.fixture(params=[True, False], ids=["wrapped", "bare"])
def wrapped(request):
    return request.param


def maybe_wrap(backend, wrapped):
    return wrap(backend, strict=True) if wrapped else backend


def example(name, needs):
    pytest.importorskip(needs)
    return importlib.import_module(name)


def scales_right(backend):
    compiled = torch.compile(scale, backend=backend)
    return [compiled(torch.ones(2), s)[0].item() for s in (1.5, 2.5, 3.5)] == [1.5, 2.5, 3.5]


def test_fx_fuse_folds_batch_norms(wrapped):
    backend = example("fuse_batch_norm", "torch").FusingBackend()
    check(conv_bn(), maybe_wrap(backend, wrapped), torch.randn(1, 3, 8, 8))
    assert backend.batch_norms_left == (0 if wrapped or TORCH < (2, 5) else 2)


def test_binding_by_position(wrapped):
    positional = example("positional", "torch")
    compiled = torch.compile(
        positional.gated, backend=maybe_wrap(positional.kernel_backend, wrapped)
    )
    result = compiled(torch.tensor(2.0), torch.tensor(7.0), torch.tensor(3.0))
    assert (result == 8) == (wrapped or TORCH == (2, 3))


def test_fx_quantization_finds_layers_and_takes_a_second_batch_size(wrapped):
    quantize = example("quantize", "torch.ao.quantization.quantize_fx")
    backend, model = quantize.QuantizingBackend(), quantize.Classifier().eval()
    compiled = torch.compile(model, backend=maybe_wrap(backend, wrapped))
    with torch.no_grad():
        for batch in (8, 12, 10) if wrapped else (8,):
            x = torch.rand(batch, 3, 8, 8)
            torch.testing.assert_close(compiled(x), model(x), atol=0.15, rtol=0)
    assert backend.quantized == ([2, 2] if wrapped else [2 if TORCH < (2, 5) else 0])


@pytest.mark.skipif(TORCH >= (2, 16), reason="torch 2.16 has no TorchScript")
def test_jit_trace_takes_a_second_batch_size_without_size_inputs():
    jit = example("jit_trace", "torch")
    model, traces = jit.Flat(), []

    def backend(gm, example_inputs):
        traces.append(jit.tracing_backend(gm, example_inputs))
        return traces[-1]

    for batch in (2, 4, 7):
        check(model, wrap(backend, sizes="tensors"), torch.randn(batch, 2, 3))
    assert len(traces) == 2
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        check(model, wrap(backend), torch.randn(3, 2, 3), dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["distilgpt2", "vit"])
def test_an_operator_table_from_the_reference(wrapped, model):
    pytest.importorskip("diffusers")
    table = example("operator_table", "published")
    backend = maybe_wrap(table.table_backend, wrapped)
    if wrapped or TORCH < (2, 5):
        table.run(getattr(table, model), backend)
    else:
        with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="unsupported"):
            table.run(getattr(table, model), backend)


def test_onnx_folds_batch_norms(wrapped):
    backend = example("onnx_runtime", "onnxruntime").OnnxBackend()
    model, x = conv_bn(), torch.randn(1, 3, 8, 8)
    expected = model(x)
    torch.testing.assert_close(
        torch.compile(model, backend=maybe_wrap(backend, wrapped))(x), expected
    )
    # On 2.3 and 2.4 the exporter leaves the user's layers in training mode.
    assert not model[1].training or TORCH < (2, 5)
    assert backend.operators.count("BatchNormalization") == (0 if wrapped or TORCH < (2, 5) else 2)


def test_onnx_with_a_changing_float(wrapped):
    backend = example("onnx_runtime", "onnxruntime").OnnxBackend()
    assert scales_right(maybe_wrap(backend, wrapped)) == (wrapped or TORCH < (2, 6))


@pytest.mark.slow
def test_openvino_compiles_one_model_with_one_input(wrapped):
    openvino = example("openvino_backend", "openvino")
    model, x = conv_bn(), torch.randn(1, 3, 16, 16)
    result, inputs = openvino.compile_and_run(model, x, openvino.backend if wrapped else "openvino")
    # OpenVINO computes in bfloat16 where the processor has it.
    torch.testing.assert_close(result, model(x), atol=0.03, rtol=0.03)
    assert (inputs == [1]) == (wrapped or TORCH < (2, 5))


@pytest.mark.slow
def test_turbine_with_a_changing_float(wrapped):
    pytest.importorskip("shark_turbine")
    assert scales_right(maybe_wrap("turbine_cpu", wrapped)) == (wrapped or TORCH < (2, 6))


@pytest.mark.slow
def test_turbine_with_attention(wrapped):
    pytest.importorskip("shark_turbine")
    try:
        with torch.no_grad():
            check(AttentionBlock().eval(), maybe_wrap("turbine_cpu", wrapped), torch.randn(2, 4, 8))
    except torch._dynamo.exc.BackendCompilerFailed:
        assert not wrapped
        assert (2, 5) <= TORCH <= (2, 9)
    else:
        assert wrapped or TORCH not in ((2, 5), (2, 9))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "needs", "line"),
    [
        ("positional", "torch", "wrapped: 8.0"),
        ("fuse_batch_norm", "torch", "wrapped: 0 of 2 batch norms left"),
        ("quantize", "torch.ao.quantization.quantize_fx", "wrapped: 2 of 2 layers quantized"),
        ("onnx_runtime", "onnxruntime", "wrapped: 1 * s = [1.5, 2.5, 3.5]"),
        ("openvino_backend", "openvino", "wrapped: inputs per OpenVINO model [1]"),
        ("iree_turbine", "shark_turbine", "1 * s = [1.5, 2.5, 3.5]"),
    ],
)
def test_examples_run(name, needs, line):
    pytest.importorskip(needs)
    assert line in python(ROOT / "examples" / f"{name}.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vendor", "package"), [("turbine", "shark_turbine"), ("openvino", "openvino")]
)
def test_a_vendors_package_runs_as_installed(vendor, package):
    if not importlib.util.find_spec(package) or not importlib.util.find_spec("transformers"):
        pytest.skip(f"needs {package} and transformers")
    output = python(ROOT / "examples" / "vendor_packages.py", vendor)
    errors = [float(error) for error in re.findall(r"largest error (\S+)", output)]
    assert len(errors) == (2 if vendor == "turbine" else 1) and max(errors) < 1e-4
    assert vendor == "turbine" or "2 compilations, left to torch: []" in output


def copying_backend(name):
    if name == "openvino":
        return example("openvino_backend", "openvino").backend
    if name == "onnx":
        return wrap(example("onnx_runtime", "onnxruntime").OnnxBackend())
    return wrap(lambda gm, example_inputs: fuse(gm).forward)


@since(4)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["fuse", "onnx", "openvino"])
def test_a_backend_that_copies_the_weights_follows_updates(name):
    model, x = conv_bn(), torch.randn(1, 3, 16, 16)
    compiled = torch.compile(model, backend=copying_backend(name))
    updates = [
        lambda: model.load_state_dict(conv_bn().state_dict()),
        lambda: model[0].weight.data.mul_(2),
        list,
    ]
    for calls, update in zip((1, 20, 3), updates, strict=True):
        with torch.no_grad():
            for _ in range(calls):
                # OpenVINO computes in bfloat16 where the processor has it.
                torch.testing.assert_close(compiled(x), model(x), atol=0.04, rtol=0.04)
        update()


@since(5)
@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"aot_autograd": True}], ids=["default", "aot"])
def test_openvino_gives_right_numbers_for_a_dynamic_size(options):
    backend = example("openvino_backend", "openvino").backend
    compiled = torch.compile(lambda x: x.sum(0) / x.shape[0], backend=backend, options=options)
    means = [compiled(torch.ones(rows, 1)).item() for rows in (2, 3, 5, 7)]
    sys.modules["openvino.frontend.pytorch.torchdynamo.backend"].openvino_options = {}
    assert means == pytest.approx([1] * 4, abs=0.02)
