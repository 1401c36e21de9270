"""What only a GPU shows: streams, CUDA graphs, freed memory and CUDA's own operators."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from support import Chain, Counter, check, since
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from compat import aot
from compat._aten import reference
from compat._runtime.weights.digest import Snapshot
from compat.backend import inductor, wrap

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
pytestmark = [needs_cuda, since(10), pytest.mark.slow]


def lowering(operators, **options):
    """Return a backend on `compat.aot` that adds the operators of its graphs to this set."""

    def compiler(gm, example_inputs):
        operators.update(node.target for node in gm.graph.nodes if node.op == "call_function")
        return aot.make_boxed_func(gm.forward)

    return aot.aot_autograd(fw_compiler=compiler, **options)


def leaf(*shape, **options):
    return torch.randn(shape, device="cuda", requires_grad=True, **options)


class TwoStreams(nn.Module):
    def __init__(self, side):
        super().__init__()
        self.left, self.right, self.side = nn.Linear(8, 8), nn.Linear(8, 8), side

    def forward(self, x):
        main = torch.accelerator.current_stream()
        self.side.wait_stream(main)
        with self.side:
            left = self.left(x).sin()
        right = self.right(x).sin()
        main.wait_stream(self.side)
        return left + right


@since(12)  # On torch 2.11 the next compilation can crash, also without the shim.
@pytest.mark.parametrize("partition", ["default_partition", "min_cut_rematerialization_partition"])
def test_further_models_train_on_two_streams(partition):
    backend, side = wrap(lowering(set(), partition_fn=getattr(aot, partition))), torch.Stream()
    for _ in range(3):
        model, x = TwoStreams(side).cuda(), leaf(4, 8)
        results = torch.compile(model, backend=backend)(x), model(x)
        assert_close(*(torch.autograd.grad(y.sum(), [x, *model.parameters()]) for y in results))


def test_cuda_graphs_serve_three_models():
    models = [Chain(nn.Linear(8, 8), nn.Tanh()).cuda() for _ in range(3)]
    compiled = [torch.compile(m, backend=inductor, mode="reduce-overhead") for m in models]
    with torch.no_grad():
        for _ in range(4):
            for model, run in zip(models, compiled, strict=True):
                x = torch.randn(4, 8, device="cuda")
                assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)
                model.layers[0].weight.mul_(0.5)


def test_offloading_a_watched_weight_frees_it_and_an_edit_meanwhile_is_seen():
    model, x = Chain(nn.Linear(2048, 2048)).cuda(), torch.ones(2, 2048, device="cuda")
    backend = wrap(lambda gm, example_inputs: copy.deepcopy(gm).forward)
    weight = model.layers[0].weight
    with torch.no_grad():
        for _ in range(3):
            check(model, backend, x)
        gc.collect()
        before = torch.cuda.memory_allocated()
        weight.data = weight.data.cpu()
        assert before - torch.cuda.memory_allocated() == weight.nbytes
        weight.data = (weight.data * 2).cuda()  # The allocator may give it the old address.
        check(model, backend, x)


def test_replicas_are_not_compiled_without_end():
    model, x, counter = Chain(nn.Linear(8, 8)).cuda(), leaf(4, 8), Counter()
    compiled = torch.compile(lambda m, x: m(x), backend=wrap(counter, accept="replaced-weight"))
    for _ in range(8):
        assert_close(compiled(nn.parallel.replicate(model, [0])[0], x), model(x))
    assert (counter.compiles, counter.calls) == (4, 8)


# The remedies that docs/differences.md gives for CUDA's new operators.


def new_operators(function, x, **options):
    operators = set()
    torch.compile(function, backend=wrap(lowering(operators), **options))(x).sum().backward()
    assert operators
    return [op for op in operators if reference.is_new(op) or "graphsafe" in str(op)]


def test_attention_without_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        x = leaf(2, 2, 16, 64, dtype=torch.float16)
        assert not new_operators(lambda x: F.scaled_dot_product_attention(x, x, x), x)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def test_rms_norm_spelled_out():
    assert not new_operators(lambda x: F.rms_norm(x, (8,)), leaf(4, 8), spell_out=True)


def test_checkpointed_dropout_without_generators():
    def function(x):
        return checkpoint(lambda x: F.dropout(x.sin()).sin(), x, use_reentrant=False)

    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        assert not new_operators(function, leaf(32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_snapshot_sees_any_change_on_the_device(dtype):
    sizes = [1, 3, 4, 1000, 16384, 16385, 70_001, 2**21]
    weights = {str(n): (torch.rand(n, device="cuda") * 100 + 1).to(dtype) for n in sizes}
    weights["strided"] = torch.ones(1, device="cuda", dtype=dtype).expand(4)
    weights["transposed"] = weights["16384"].clone().view(128, 128).T
    for name, weight in weights.items():
        for index in {0, len(weight) // 2, len(weight) - 1}:
            snapshot = Snapshot(weights)
            assert not snapshot.updated() and not snapshot.updated()
            weight[index] += 1
            assert snapshot.updated() == {name}
    snapshot = Snapshot(weights)
    assert not snapshot.updated()
    weights["2097152"].copy_(weights["2097152"].roll(65536))
    assert snapshot.updated() == {"2097152"}
