"""Random sequences of what users do to several models. `tests/sequences.py` runs more of them."""

import pytest
import sequences
from support import since

pytestmark = since(5)


@pytest.mark.parametrize(
    "seed", [*range(3, 11, 3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(11, 52))]
)
def test_sequence(seed):
    verdict, details = sequences.judge(seed)
    assert verdict == "right", details
