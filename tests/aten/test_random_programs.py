"""Random programs give eager's results with `compat.aot` wherever they do with torch's own."""

import aot_programs
import pytest
from support import since


def check(program):
    assert not aot_programs.faults(program), program.source


@since(8)
@pytest.mark.parametrize(("seed", "count"), [(0, 15), pytest.param(1, 200, marks=pytest.mark.slow)])
def test_programs(seed, count):
    aot_programs.search(check, count, seed)
