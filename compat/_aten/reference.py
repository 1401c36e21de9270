"""What torch 2.3.1 knew of ATen operators. `tests/scripts/reference_facts.py` writes the data."""

from __future__ import annotations

import json
from pathlib import Path

from .._dynamo.aten import graphs as aten

_FACTS = json.loads(Path(__file__).with_name("reference.json").read_text("utf-8"))
# The signature of each operator that could reach a graph of AOTAutograd's, by a name like `mm.out`.
OPERATORS: dict[str, str] = _FACTS["operators"]
# The operators that AOTAutograd decomposed and `make_fx` kept whole.
PYTHON_COMPOSITES = frozenset(_FACTS["python_composites"])
# The members of the core table, and all the operators that had a decomposition.
CORE_TABLE = tuple(_FACTS["core"])
DECOMPOSED = frozenset(_FACTS["decomposed"])
# Names without an overload, such as `add`.
PACKETS = frozenset(_FACTS["packets"])
POINTWISE = frozenset(_FACTS["pointwise"])
_NEW_HIGHER_ORDER = (
    "auto_functionalized_v2",
    "flex_attention",
    "graphsafe_run_with_rng_state",
    "invoke_subgraph",
    "scan",
)


def is_new(target: object) -> bool:
    """Tell whether torch 2.3.1 lacked this operator, or had it with another signature."""
    name = aten.name_of(target)
    if aten.is_aten_operator(target):
        return OPERATORS.get(name) != aten.signature_of(target) and not name.startswith("sym_")
    return name in _NEW_HIGHER_ORDER
