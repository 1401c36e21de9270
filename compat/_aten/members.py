"""Build tables of decompositions with the members that they had on torch 2.3."""

from __future__ import annotations

from collections.abc import Sequence

from .._base import static
from .._base.boundary import call_outside
from .._base.code import Code
from .._dynamo.aten import graphs as aten
from .._dynamo.aten.aot_autograd import torch_decompositions, torch_function
from .._dynamo.release import RELEASE
from . import reference
from .table import Translation, rows_by_target


def is_torchs(decomposition: object) -> bool:
    """Tell whether torch has written the decomposition, and not a vendor."""
    return static.from_torch(getattr(decomposition, "func", decomposition))


def may_replace(row: Translation, operator: aten.Operator, body: object) -> bool:
    """Tell whether the row stands for this entry of a user's table. The user's own always stay."""
    if body is None or row.mechanism == "default":
        return False
    is_registered = body is torch_decompositions().get(operator)
    return body is row.function or (is_torchs(body) and (is_registered or row.replaces_inductors))


def core_table() -> dict[aten.Operator, Code]:
    """Return decompositions for the members of 2.3's core table."""
    if RELEASE.is_reference:
        return dict(torch_function("core_aten_decompositions")())
    members = list(filter(None, map(aten.operator_named, reference.CORE_TABLE)))
    known = torch_decompositions()
    return _as_on_2_3({member: known[member] for member in members if member in known}, members)


def requested_table(asked: Sequence[object], kind: str) -> dict[aten.Operator, Code]:
    """Return the table that 2.3's `get_decompositions` gave for these operators."""
    table = dict(call_outside(torch_function("get_decompositions"), asked, kind))
    is_translated = kind == "post_autograd" and not RELEASE.is_reference
    return _as_on_2_3(table, asked) if is_translated else table


def _as_on_2_3(table: aten.Table, asked: Sequence[object]) -> dict[aten.Operator, Code]:
    """Return torch's table for the operators that were asked for, with 2.3's members and bodies."""
    result = {
        operator: body
        for operator, body in table.items()
        if _was_decomposed(operator) or not is_torchs(body)
    }
    wanted = set(asked)
    for name, row in rows_by_target("requested", "both").items():
        operator = aten.operator_named(str(name))
        if operator is None:
            continue
        is_wanted = operator in wanted or aten.packet_of(operator) in wanted
        is_vendors = operator in table and not is_torchs(table[operator])
        if row.function and is_wanted and not is_vendors:
            result[operator] = row.function
    return result


def _was_decomposed(operator: aten.Operator) -> bool:
    """Tell whether 2.3 had a decomposition for it. Whoever names a later operator wants one too."""
    name = aten.name_of(operator)
    return name in reference.DECOMPOSED or name.partition(".")[0] not in reference.PACKETS
