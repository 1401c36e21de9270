import os
import sys

import pytest
import torch
import torch._dynamo
from support import Spy

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Inductor in conda-forge's torch 2.6 needs this, which only an activated environment has.
os.environ.setdefault("CONDA_PREFIX", sys.base_prefix)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.manual_seed(0)
    torch._dynamo.reset()
    # 2.3 would go on tracing through every class that an earlier test had hooked.
    torch._dynamo.mutation_guard.GenerationTracker.dynamic_classes.clear()


@pytest.fixture
def spy():
    return Spy()
