"""Names come from the function that the user wrote, whatever wraps it."""

import gc

import pytest
import torch
from support import check, needs_setting, tensors
from torch import nn

import compat
from compat.backend import wrap

close = torch.testing.assert_close


@needs_setting("wrap_top_frame")
@pytest.mark.parametrize("is_module", [False, True])
def test_wrap_top_frame(spy, is_module):
    class Net(nn.Module):
        def forward(self, x, y):
            return y.sin() - x

    with torch._dynamo.config.patch(wrap_top_frame=True):
        check(Net() if is_module else lambda x, y: y.sin() - x, wrap(spy), *tensors(2))
    assert spy.names == ["L_y_", "L_x_"]


def test_a_function_keeps_its_qualified_name_after_gc_freeze(spy):
    class Net(nn.Module):
        def forward(self, x):
            return x.sin()

    gc.freeze()
    with compat.watch() as report:
        check(Net(), wrap(spy), *tensors(1))
    assert [graph.function for graph in report.graphs] == [Net.forward.__qualname__]
