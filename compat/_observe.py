"""Tell recordings, `explain` and the logger what a wrapped backend is about to receive."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import torch
from torch import fx

from ._dynamo.describe import placeholders
from ._dynamo.graphs import attribute_of
from ._graph.layout import Layout, Use
from ._graph.names import member_name
from ._planning.subject import Subject
from ._records import Received
from ._report import GraphReport, Row

logger = logging.getLogger("compat")
# Shared by all threads, as a test may compile in any.
_watchers: dict[int, list[tuple[Received, GraphReport]]] = {}


@contextlib.contextmanager
def watching() -> Iterator[list[tuple[Received, GraphReport]]]:
    """Collect every graph of the block. Dynamo is reset first, or cached ones would be missed."""
    torch.compiler.reset()
    seen: list[tuple[Received, GraphReport]] = []
    _watchers[id(seen)] = seen
    try:
        yield seen
    finally:
        del _watchers[id(seen)]


def announce(subject: Subject, gm: fx.GraphModule, layout: Layout) -> None:
    if _watchers or logger.isEnabledFor(logging.DEBUG):
        received = _received(subject, gm, layout)
        report = GraphReport(subject.name, layout.basis, _rows(received, layout), received.layers)
        logger.debug("%s", report)
        for seen in list(_watchers.values()):
            seen.append((received, report))


def _received(subject: Subject, gm: fx.GraphModule, layout: Layout) -> Received:
    names = [str(node.target) for node in placeholders(gm.graph)]
    members = [
        (node.op, node.target, attribute_of(gm, node.target))
        for node in gm.graph.nodes
        if node.op in ("call_module", "get_attr")
    ]
    return Received(
        subject.name,
        tuple(zip(names, map(layout.inputs.__getitem__, layout.order), strict=True)),
        tuple((name, type(value).__name__) for op, name, value in members if op == "call_module"),
        tuple(sorted({name for _, name, value in members if isinstance(value, torch.Tensor)})),
        subject.module,
        subject.first_use,
    )


def _rows(received: Received, layout: Layout) -> tuple[Row, ...]:
    kept = {name: position for position, name in enumerate(layout.order)}
    layers = {
        id(t): fold.path
        for fold in layout.folds
        for t in (*fold.layer.parameters(), *fold.layer.buffers())
    }
    rows = []
    for position, (name, item) in enumerate(layout.inputs.items()):
        if name in kept:
            becomes = f"input {received.inputs[kept[name]][0]}"
        elif weight := layout.weights.get(name):
            becomes = f"attribute {member_name(weight.path)}"
            if id(weight.tensor) in layers and member_name(weight.path) not in received.attributes:
                becomes = f"attribute of layer {member_name(layers[id(weight.tensor)])}"
        elif type(value := layout.floats.get(name, layout.constants.get(name))) is Use:
            becomes = f"same as {layout.inputs[value.name].path}"
        else:
            becomes = f"constant {value!r}"
        rows.append(Row(item.path, item.kind, position, kept.get(name), becomes))
    return tuple(rows)
