"""A backend that was written for torch 2.3."""

from compat.backend import wrap


@wrap
def backend(gm, example_inputs):
    return gm.forward
