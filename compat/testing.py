"""Record what wrapped backends receive on one torch, and check it on any other.

The pytest fixture `compat_recording` does the same for each test. Neither imports torch until used.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ._reports.recordings import comparing, failure, file
from .errors import OptionError, RecordingError

if TYPE_CHECKING:
    from ._reports.watching import Seen

__all__ = ["record", "verify"]

_NOTHING = (
    "nothing was compiled with a wrapped backend. Call the compiled function inside the block, and "
    "give torch.compile a backend from compat.backend"
)


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write what wrapped backends receive in the block. If the block fails, the file is kept.

    >>> with record("sine.json"):
    ...     _ = torch.compile(lambda x: x.sin(), backend=compat.backend.eager)(torch.ones(2))
    >>> os.path.exists("sine.json")
    True
    """
    from ._dynamo.release import RELEASE, VERSION
    from ._reports.watching import watching

    target = file.location(path).absolute()
    if not RELEASE.is_reference and _is_from_2_3(target):
        raise RecordingError(
            f"{target} was recorded on torch 2.3.1, which is the reference, and this is torch "
            f"{VERSION}. Record on 2.3.1, or delete the file if you mean to replace it."
        )
    seen: list[Seen] = []
    with watching(seen.append):
        yield
    if obstacle := _obstacle(seen):
        raise RecordingError(f"{target} was not written, because {obstacle}.")
    file.write(target, file.Recording(tuple(item.graph for item in seen if item.graph), VERSION))


@contextlib.contextmanager
def verify(path: str | os.PathLike[str], *, accept: Iterable[str] | str = ()) -> Iterator[None]:
    """Raise AssertionError unless wrapped backends receive in the block what the file holds.

    `accept` names the differences to let pass, as a failure lists them.

    >>> sine = torch.compile(lambda x: x.sin(), backend=compat.backend.eager)
    >>> with record("sine.json"):
    ...     _ = sine(torch.ones(2))
    >>> with verify("sine.json"):
    ...     _ = sine(torch.ones(2))
    """
    __tracebackhide__ = True
    from ._dynamo.release import VERSION
    from ._reports.recordings.accepting import check_names
    from ._reports.watching import watching

    accepted = (
        list(accept) if isinstance(accept, Iterable) and not isinstance(accept, str) else [accept]
    )
    if not all(isinstance(item, str) for item in accepted):
        raise OptionError(
            f"accept={accept!r} must list names, such as ['weights', 'torch.sym_sum']."
        )
    recording = file.read(path)
    check_names(accepted, recording.graphs)
    seen: list[Seen] = []
    with watching(seen.append):
        yield
    if obstacle := _obstacle(seen):
        raise AssertionError(f"{Path(path)} cannot be verified, because {obstacle}.")
    places = {item.graph: item.places for item in seen if item.graph}
    graphs = [graph for graph in places if recording.has_aten_graphs or graph.stage == "dynamo"]
    if findings := comparing.compare(recording.graphs, graphs, accepted):
        raise AssertionError(failure.message(findings, recording, places, str(path), VERSION))


def _is_from_2_3(path: Path) -> bool:
    """Tell whether the file is a recording from torch 2.3. Format 1 does not say, and may be."""
    try:
        version = file.read(path).torch
    except RecordingError:  # There is none, or it is of no use any more.
        return False
    return version is None or version.startswith("2.3.")


def _obstacle(seen: list[Seen]) -> str | None:
    """Return why these are not all the graphs that backends should have received, or None."""
    for item in seen:
        if item.graph is None:
            return f"of a graph of {item.report.function}: {'. '.join(item.report.notes)}"
    return None if seen else _NOTHING
