"""Record what wrapped backends receive on one torch, and check it on any other.

The pytest fixture `compat_recording` does the same for each test. Neither imports torch until used.
"""

from __future__ import annotations

import collections
import contextlib
import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import _recording
from ._records import Received
from .errors import RecordingError

__all__ = ["record", "verify"]

_NOTHING = (
    "nothing was compiled with a wrapped backend. Call the compiled function inside the block, and "
    "give torch.compile a backend from compat.backend"
)


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write what wrapped backends receive in the block. If the block fails, the file is kept."""
    from ._observe import watching

    file = _recording.location(path).absolute()
    with watching() as seen:
        yield
    if not seen:
        raise RecordingError(f"{file} was not written, because {_NOTHING}.")
    _recording.write(file, (graph for graph, _ in seen))


@contextlib.contextmanager
def verify(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise AssertionError unless wrapped backends receive in the block what the file holds."""
    __tracebackhide__ = True
    import torch

    from ._observe import watching

    recorded = _recording.read(path)
    with watching() as seen:
        yield
    if not seen:
        raise AssertionError(f"{Path(path)} cannot be verified, because {_NOTHING}.")
    received = [graph for graph, _ in seen]
    expected, actual = (_lines(graphs, _namesakes(recorded)) for graphs in (recorded, received))
    if expected != actual:
        now = f"torch {torch.__version__}"
        diff = difflib.unified_diff(expected, actual, str(path), now, n=8, lineterm="")
        raise AssertionError(
            f"Backends receive something else on {now} than {Path(path)} holds. If your code has "
            "changed, the recording is stale: record it again.\n" + "\n".join(diff)
        )


def _namesakes(graphs: Sequence[Received]) -> set[object]:
    """The identities that several graphs share. Their first use then tells them apart."""
    counts = collections.Counter(
        identity for identity, _ in {(g.identity, g.first_use) for g in graphs}
    )
    return {identity for identity, count in counts.items() if count > 1}


def _lines(graphs: Sequence[Received], namesakes: set[object]) -> list[str]:
    blocks = set()
    for graph in graphs:
        detail = f", using {', '.join(graph.first_use)}" * (graph.identity in namesakes)
        lines = [f"graph of {graph.function}{detail}"]
        lines += [f"  input {item.path} ({item.kind}) as {name}" for name, item in graph.inputs]
        lines += [f"  layer {name} ({cls})" for name, cls in graph.layers]
        lines += [f"  attribute {name}" for name in sorted(graph.attributes)]
        blocks.add((lines[0], tuple(sorted(graph.identity[1])), tuple(lines)))
    return [line for *_, block in sorted(blocks) for line in block]
