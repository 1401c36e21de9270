"""A fault in one rewrite costs that rewrite alone."""

import pytest
import torch
from support import REORDERED, Counter, check, reordered, since, tensors
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

from compat._rewrite.passes import identities, layers, metadata, operators, sizes, weights
from compat.backend import wrap
from compat.errors import CompatWarning

close = torch.testing.assert_close
may_warn = pytest.mark.filterwarnings("ignore::compat.errors.CompatWarning")


class Everything(nn.Module):
    """Every rewrite has something to do here."""

    def __init__(self):
        super().__init__()
        self.fc, self.skip = nn.Linear(4, 4), nn.Identity()
        self.gain = nn.Parameter(torch.randn(4))

    def forward(self, x, y, z):
        mixed = reordered(x, y, z)
        return nn.Tanh()(self.skip(self.fc(mixed))) * self.gain / x.size(0)


def fail(self, editor):
    raise KeyError("broken")


REWRITES = {
    "identities": (identities.InsertIdentities, ["Linear"]),
    "layers": (layers.FoldLayers, []),
    "operators": (operators.TranslateOperators, ["Linear", "Identity"]),
    "sizes": (sizes.ReadSizes, ["Linear", "Identity"]),
    "weights": (weights.AttachWeights, ["Linear", "Identity"]),
    "metadata": (metadata.RestoreMetadata, ["Linear", "Identity"]),
}


@since(5)
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_that_fails_costs_that_rewrite_alone(monkeypatch, spy, name):
    rewrite, kept = REWRITES[name]
    monkeypatch.setattr(rewrite, "apply", fail)
    monkeypatch.setattr(operators, "has_work", lambda gm: True)
    with pytest.warns(CompatWarning, match=f"the {name} .*broken.*fault in dynamo-compat.*report"):
        for _ in range(2):
            check(Everything(), wrap(spy), *tensors(3, 5, 4), dynamic=True)
    if name == "weights":  # They would be further inputs, which the user must accept.
        assert not spy.graphs
        check(Everything(), wrap(spy, accept="lifted-inputs"), *tensors(3, 5, 4), dynamic=True)
    assert [name for name in spy.names if name in REORDERED] == ["L_x_", "L_z_", "L_y_"]
    assert spy.layers == kept
    assert any("gain" in name for name in spy.names) == (name == "weights")


@since(5)
def test_rewrites_that_fail_leave_no_guard_behind(monkeypatch):
    def guards(backend):
        torch._dynamo.reset()
        found = []
        optimize = torch._dynamo.optimize(backend, guard_export_fn=found.extend)
        optimize(Everything())(*tensors(3))
        return sorted(f"{guard.name} {guard.guard_types}" for guard in found if "L[" in guard.name)

    for rewrite in (layers.FoldLayers, weights.AttachWeights):
        monkeypatch.setattr(rewrite, "apply", fail)
    with pytest.warns(CompatWarning, match="fault in dynamo-compat"):
        assert guards(wrap(Counter())) == guards(Counter()) != []


@since(5)
def test_strict_raises_for_a_rewrite_that_fails(monkeypatch, spy):
    monkeypatch.setattr(layers.FoldLayers, "apply", fail)
    with pytest.raises(BackendCompilerFailed, match="fault in dynamo-compat"):
        check(Everything(), wrap(spy, strict=True), *tensors(3))


@since(5)
def test_a_fault_while_choosing_weights_costs_that_rewrite_alone(monkeypatch, spy):
    monkeypatch.setattr(weights, "is_marked_dynamic", lambda *args: fail(None, None))
    check(Everything(), wrap(spy, accept="lifted-inputs"), *tensors(3))
    assert [name for name in spy.names if name in REORDERED] == ["L_x_", "L_z_", "L_y_"]
    assert spy.layers == ["Linear", "Identity"]
