"""The walk follows what Dynamo traces of the standard library and of NumPy's scalars."""

import pytest
import torch
from standard_library import PROGRAMS
from support import TORCH, since, tensors

from compat.backend import wrap

# Where torch 2.3.1 made one graph this is its order, and elsewhere its rules give it.
ORDERS = {
    "groupby": "y x z",
    "getters": "y x z",
    "selections": "y x z",
    "move_to_end": "y x z",
    "deque": "x z y",
    "shallow_copies": "x z y",
    "replaced": "x y z",
    "operators": "y x z",
    "parameter": "SYNTHETIC_LOCAL_tmp_0 x y",
    "draws": "random_value_0 z random_value_1 y x",
}


@since(8)
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_order_is_certain(name, spy):
    program, args = PROGRAMS[name], tensors(3, 4)
    if TORCH < (2, 16):
        try:
            torch.compile(program, backend="eager")(*args)
        except (AssertionError, RuntimeError):
            pytest.skip("Dynamo itself fails at this")
        torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(program, backend=wrap(spy, strict=True))(*args), program(*args)
    )
    assert spy.calls == len(spy.graphs)
    if TORCH >= (2, 16):  # Older releases break some of these graphs.
        names = " ".join(target.removeprefix("L_").rstrip("_") for target in spy.names)
        assert names == ORDERS.get(name, "z y x")
