"""The graph lists its weights in the order in which the code loaded them."""

import torch
from support import check, needs_setting, tensors
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from compat.backend import wrap

close = torch.testing.assert_close


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.scale = (
            nn.Parameter(torch.tensor([3.0])),
            nn.Parameter(torch.tensor([2.0])),
        )

    def forward(self, x):
        return self.scale * (x + self.shift)


def test_aot_autograd_passes_weights_in_the_order_of_loading():
    def forward(gm, example_inputs):
        def kernel(scale, shift, x):
            assert (scale.item(), shift.item(), x.item()) == (2, 3, 8)
            return gm(scale, shift, x)

        return kernel

    def backward(gm, example_inputs):
        return lambda *args: gradients.extend(results := gm(*args)) or results

    gradients, model = [], Affine()
    compiled = torch.compile(
        model, backend=wrap(aot_autograd(fw_compiler=forward, bw_compiler=backward))
    )
    result = compiled(torch.tensor([8.0]))
    result.backward()
    assert [result.item(), *(one.item() for one in gradients[:2])] == [22, 11, 2]
    assert (model.scale.grad.item(), model.shift.grad.item()) == (11, 2)


def test_buffers_and_children_are_listed_as_on_the_reference(spy):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.outer = nn.Linear(4, 4), nn.Linear(4, 4)
            self.register_buffer("mean", torch.randn(4))
            self.register_buffer("std", torch.randn(4))

        def forward(self, x):
            return self.outer(self.std * (self.inner(x) - self.mean))

    check(Net(), wrap(spy), *tensors(1))
    (gm,) = spy.graphs
    assert [name for name, _ in gm.named_buffers()] == ["L__self___std", "L__self___mean"]
    assert [name for name, _ in gm.named_children()] == ["L__self___inner", "L__self___outer"]


@needs_setting("install_free_tensors")
def test_install_free_tensors_leaves_no_dead_attribute(spy):
    with torch._dynamo.config.patch(install_free_tensors=True):
        check(nn.Sequential(nn.Linear(4, 4), Affine()), wrap(spy), *tensors(1))
    assert (spy.layers, len(spy.targets("get_attr"))) == (["Linear"], 2)


def test_flat_names_lead_to_the_original_ones(spy):
    check(Affine(), wrap(spy), torch.ones(1))
    original = spy.graphs[0].meta["dynamo_flat_name_to_original_fqn"]
    assert [original[name] for name in spy.targets("get_attr")] == ["scale", "shift"]
