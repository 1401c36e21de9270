"""What torch 2.3.1 knew of ATen operators. `tests/scripts/reference_facts.py` writes the data."""

from __future__ import annotations

import json
from pathlib import Path

from .._dynamo import aten

_FACTS = json.loads(Path(__file__).with_name("reference.json").read_text("utf-8"))
# Names such as `add.Tensor`: all that could reach a graph, and the members of the core table.
OPERATORS = frozenset(_FACTS["operators"])
CORE_TABLE = tuple(_FACTS["core"])
# Names such as `add`.
POINTWISE = frozenset(_FACTS["pointwise"])
_NEW_ELSEWHERE = ("auto_functionalized_v2", "invoke_subgraph", "scan", "flex_attention")


def is_new(target: object) -> bool:
    """Tell whether torch 2.3.1 could not have put this operator into an ATen graph."""
    name = getattr(target, "__name__", "")
    if aten.is_aten_operator(target):
        return name not in OPERATORS and not name.startswith("sym_")
    return aten.is_higher_order(target) and name in _NEW_ELSEWHERE
