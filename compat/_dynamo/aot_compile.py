"""Keep the reordering of inputs in code that `aot_compile` saves."""

from __future__ import annotations

from collections.abc import Sequence

from .._base.code import Code
from .frame import ahead_of_time_caller


def will_be_saved(compiled: object) -> bool:
    """Tell whether `aot_compile` is the caller, and could save this code by itself."""
    is_serializable = hasattr(compiled, "serialize") or hasattr(
        compiled, "serialize_compile_artifacts"
    )
    return is_serializable and ahead_of_time_caller() is not None


def serializable(
    compiled: Code, order: list[int], result_order: list[int], stand_ins: Sequence[Code]
) -> Code:
    """Return code that `aot_compile` can save, and that picks arguments and results so."""
    from .saving import Reordered

    return Reordered(compiled, order, result_order, stand_ins)
