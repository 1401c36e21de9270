import os

import pytest
import torch
import torch._dynamo
from support import Spy

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()
    # 2.3 would go on tracing through every class that an earlier test had hooked.
    torch._dynamo.mutation_guard.GenerationTracker.dynamic_classes.clear()
    # 2.6 would go on specialising every float that an earlier test's backend could not take.
    if state := getattr(torch._dynamo.symbolic_convert, "TensorifyState", None):
        state.force_specializations.clear()


@pytest.fixture
def spy():
    return Spy()
