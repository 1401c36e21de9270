"""Find what a graph of Dynamo's calls and torch 2.3.1 did not have.

`reference_names.json` has that release's functions, methods, layers and keywords.
`tests/scripts/reference_facts.py` writes it.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import fx, nn

from .._base import static
from .._dynamo import operators
from .._dynamo.graphs import attribute_of


@functools.cache
def _facts() -> Any:
    return json.loads(Path(__file__).with_name("reference_names.json").read_text("utf-8"))


def layer_name(layer: nn.Module) -> str:
    """Return the name of a layer's class, such as `torch.nn.Linear`."""
    cls = type(layer)
    is_public = getattr(nn, cls.__name__, None) is cls
    return f"{'torch.nn' if is_public else cls.__module__}.{cls.__name__}"


def in_node(node: fx.Node) -> Iterator[str]:
    """Yield the name of each layer, function, method or keyword of the call that 2.3.1 lacked."""
    if node.op == "call_module":
        yield from _in_layer(attribute_of(node.graph.owning_module, node.target))
        return
    name = operators.display_name(node)
    bare_name = operators.torch_name(node)
    if operators.was_never_traced(node):
        yield name
    elif bare_name is not None:
        earlier_keywords = _facts()["functions"].get(bare_name)
        if earlier_keywords is None:
            yield name
        elif node.kwargs:
            added = operators.keywords_of(node.target) - {*earlier_keywords.split()}
            yield from (f"{name}({keyword}=)" for keyword in node.kwargs if keyword in added)


def _in_layer(layer: nn.Module) -> Iterator[str]:
    for part in layer.modules():
        is_torchs = static.module_name(part).startswith("torch.nn.modules.")
        if is_torchs and type(part).__name__ not in _facts()["layers"]:
            yield layer_name(part)
