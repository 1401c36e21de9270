"""Random modules give eager's results, gradients and state through a wrapped backend."""

import differential
import pytest
from support import since, slow

pytestmark = since(5)  # Before that, Dynamo itself misses changes to a module.
SEEDS = [0, *slow(*range(1, 30))]


@pytest.mark.parametrize("backend", differential.BACKENDS)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_module(seed, backend):
    verdict, trace = differential.judge(seed, backend)
    if verdict.startswith("fails"):
        pytest.skip(f"this module {verdict} too")
    assert verdict == "same", trace
