"""Refuse a misspelt name in `verify(accept=...)`, which would otherwise do nothing."""

from __future__ import annotations

import builtins
import difflib
import operator
from collections.abc import Collection, Sequence

import torch

from ..._records import Received
from ...errors import OptionError
from ..describing import SIZE_INPUT
from .fields import FIELDS

_KINDS = ("graphs", *(field.name for field in FIELDS if field.compare))
_NAMESPACES = {"": torch.Tensor, "torch": torch, "operator": operator}


def check_names(accepted: Collection[str], recorded: Sequence[Received]) -> None:
    """Raise OptionError for a name that can stand for no difference from these graphs.

    One list serves every torch release, so an operator that this torch lacks is no mistake.
    """
    functions = {graph.function for graph in recorded if not graph.module.startswith("torch.")}
    operators = {name for graph in recorded for name in _operators(graph)}
    for name in accepted:
        function, _, key = name.rpartition(": ")
        namespace, dot, bare_name = key.rpartition(".")
        if function and function not in functions and key != "graphs":
            _refuse_near_miss(name, function, functions)
        if key in (*_KINDS, SIZE_INPUT, *operators) or hasattr(builtins, key):
            continue
        if not dot:
            near = difflib.get_close_matches(key, _KINDS, n=1)
            hint = f"Did you mean {near[0]!r}?" if near else f"Known: {', '.join(_KINDS)}."
            raise OptionError(
                f"accept= has {name!r}, which names no difference. {hint} An operator goes by the "
                "name that a failure shows, such as 'torch.sub' or '.sin'."
            )
        if namespace in _NAMESPACES and not hasattr(_NAMESPACES[namespace], bare_name):
            _refuse_near_miss(name, key, operators)


def _operators(graph: Received) -> set[str]:
    makers = (maker.partition(" ")[0] for maker in graph.outputs or ())
    return {*dict(graph.operators or ()), *(graph.size_operators or ()), *makers}


def _refuse_near_miss(name: str, part: str, known: Collection[str]) -> None:
    alike = [other for other in known if abs(len(other) - len(part)) <= 1]
    if near := difflib.get_close_matches(part, alike, n=1, cutoff=0.8):
        raise OptionError(
            f"accept= has {name!r}, but the recording has no {part!r}. Did you mean {near[0]!r}?"
        )
