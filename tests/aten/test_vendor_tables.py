"""What vendors' code asks of torch's decompositions, `make_fx` and inductor."""

import json
import operator

import pytest
import torch
import torch.nn.functional as F
import vendor_tables
from support import TORCH, check
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from compat import aot
from compat._aten import reference
from compat.backend import wrap

aten = torch.ops.aten
RECORDED = json.loads(vendor_tables.RECORDING.read_text())
QUICK = ("group_norm", "chunk", "linear", "batch_norm")
PROBES = [
    pytest.param(key, marks=[] if key.split("/")[1] in QUICK else [pytest.mark.slow])
    for key in RECORDED
]
# A graph that is only returned keeps its check of values.
CHECK = {"_assert_async.msg", "all.default", "bitwise_and.Tensor", "ge.Scalar", "le.Scalar"}
MAKE_FX_DECOMPOSES_UPSAMPLING = (2, 3) < TORCH < (2, 10)


@pytest.mark.parametrize("key", PROBES)
def test_a_vendors_list_leads_to_the_references_operators(key):
    if MAKE_FX_DECOMPOSES_UPSAMPLING and key.endswith("/nearest/make_fx"):
        pytest.skip("torch's make_fx decomposes it")
    new = set(vendor_tables.operators(*key.split("/"))) - set(RECORDED[key].split())
    assert new <= (CHECK if key == "turbine/binary_cross_entropy/make_fx" else set())


def test_any_list_gets_the_references_members():
    packets = [getattr(aten, name) for name in reference.PACKETS if hasattr(aten, name)]
    members = {op.__name__ for op in aot.get_decompositions(packets)}
    # The gradients of these two were taken apart whatever the table.
    assert members - reference.DECOMPOSED <= {"silu_backward.default", "mish_backward.default"}
    assert len(members) > 800


def calls(gm):
    return [node.target for node in gm.graph.nodes if node.op.startswith("call")]


def test_a_translated_program_calls_no_module():
    gm = aot.translate(torch.export.export(nn.Tanh(), (torch.ones(3),)).module())
    assert calls(gm) == [aten.tanh.default]


@pytest.mark.skipif(MAKE_FX_DECOMPOSES_UPSAMPLING, reason="torch's make_fx decomposes it")
@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("trace", [aot.make_fx, lambda f: lambda x: aot.translate(make_fx(f)(x))])
def test_upsampling_stays_whole(trace, mode):
    gm = trace(lambda x: F.interpolate(x, scale_factor=2, mode=mode))(torch.ones(1, 2, 3, 3))
    assert calls(gm) == [getattr(aten, f"upsample_{mode}2d").default]


@pytest.mark.parametrize("tracing_mode", ["real", "fake", "symbolic"])
def test_make_fx_spells_out_attention_on_three_dimensions(tracing_mode):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    gm = aot.make_fx(attend, tracing_mode=tracing_mode)(x := torch.randn(2, 3, 4))
    torch.testing.assert_close(gm(x), attend(x))
    assert not list(filter(reference.is_new, calls(gm)))
    assert aten._softmax.default in calls(gm)


def test_silu_under_inductors_table_is_a_sigmoid_and_a_product():
    from torch._inductor.decomposition import decompositions

    gm = aot.make_fx(lambda x: F.silu(x), decompositions)(torch.ones(3))
    assert calls(gm) == [aten.sigmoid.default, aten.mul.Tensor]


def test_a_backend_can_ask_for_recomputation_with_a_number():
    saved = []

    def compile_backward(gm, example_inputs):
        saved.extend(tuple(example.shape) for example in example_inputs)
        return aot.make_boxed_func(gm.forward)

    def backend(gm, example_inputs):
        next(n for n in gm.graph.nodes if n.target is operator.matmul).meta["recompute"] = 1
        forward = lambda gm, _: aot.make_boxed_func(gm.forward)  # noqa: E731
        return aot.aot_autograd(fw_compiler=forward, bw_compiler=compile_backward)(
            gm, example_inputs
        )

    x, w = torch.randn(2, 3, requires_grad=True), torch.randn(3, 5, requires_grad=True)
    torch.compile(lambda x, w: (x @ w).sin(), backend=wrap(backend))(x, w).sum().backward()
    assert saved == [(2, 3), (3, 5), (2, 5)]


@pytest.mark.slow
def test_an_inner_compiler_gets_and_passes_on_the_old_keywords():
    seen = []

    def inner(
        gm,
        example_inputs,
        cudagraphs=None,
        num_fixed=0,
        is_backward=False,
        graph_id=None,
        cpp_wrapper=False,
        aot_mode=False,
        is_inference=False,
        boxed_forward_device_index=None,
        user_visible_outputs=frozenset(),
        layout_opt=None,
    ):
        keywords = {k: v for k, v in locals().items() if k not in ("gm", "example_inputs", "seen")}
        seen.append((num_fixed, is_backward, len(user_visible_outputs)))
        return aot.compile_fx_inner(gm, example_inputs, **keywords)

    model, x = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), torch.randn(2, 3)
    backend = wrap(lambda gm, examples: aot.compile_fx(gm, examples, inner_compile=inner))
    with (
        torch._inductor.config.patch(force_disable_caches=True)
        if TORCH > (2, 3)
        else torch.enable_grad()
    ):
        results = check(model, backend, x)(x), model(x)
        torch.testing.assert_close(
            *(torch.autograd.grad(r.sum(), model[0].weight) for r in results)
        )
    # On these releases, inductor counts no weight of a graph module as static.
    fixed = 0 if TORCH in ((2, 5), (2, 6)) else 2
    assert (seen[0][:2], seen[1][1:]) == ((fixed, False), (True, 0))
