"""The file that holds a recording. It is JSON, and nothing in it is ever evaluated."""

from __future__ import annotations

import array
import contextlib
import itertools
import json
import os
import re
import reprlib
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..._records import Received
from ...errors import RecordingError
from .fields import FIELDS, brief, entry

FORMAT = "dynamo-compat recording"
VERSION = 3
MAX_BYTES = 16 * 2**20
MAX_NESTING = 16
_SMALL_FILE = 2**18

_AGAIN = "Restore it from version control, or record it again with compat.testing.record"
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)', re.DOTALL)
# For `bytes.translate`: an opening bracket becomes 1, a closing one -1, and all else goes.
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})(?:\s|$)", re.MULTILINE)


class Recording(NamedTuple):
    graphs: tuple[Received, ...]
    # The release that it was made on. Format 1 did not say.
    torch: str | None

    @property
    def has_aten_graphs(self) -> bool:
        return any(graph.stage != "dynamo" for graph in self.graphs)


def location(path: object) -> Path:
    """Return the path of a recording, or raise RecordingError if it is none."""
    if not isinstance(path, (str, os.PathLike)):
        raise RecordingError(
            f"A recording is named by its path, and {reprlib.repr(path)} is not one."
        )
    return Path(path)


def in_order(graphs: Iterable[Received]) -> list[Received]:
    """Return the graphs sorted and without repeats, so that their order never shows in a diff."""
    return sorted(set(graphs), key=lambda graph: (graph.function, graph.module, repr(graph)))


def write(path: Path, recording: Recording) -> None:
    """Replace the file at once, or not at all."""
    header = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n'
    header += f'  "torch": {json.dumps(recording.torch)},\n'
    body = ",\n".join(map(_format, in_order(recording.graphs)))
    data = f'{header}  "graphs": [\n{body}\n  ]\n}}\n'.encode()
    if len(data) > MAX_BYTES:
        raise RecordingError(
            f"{path} would be larger than {MAX_BYTES:,} bytes. Record fewer graphs."
        )
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # Fails on a loop of links, which `realpath` passes over.
        target.parent.mkdir(parents=True, exist_ok=True)
        with scratch.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, scratch)
        os.replace(scratch, target)
    except OSError as error:
        raise RecordingError(
            f"Cannot write {path}: {error.strerror}. Choose another path."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def _format(graph: Received) -> str:
    """Return a graph as JSON with one line for each item, so that a change is a small diff."""
    lines = []
    for field in FIELDS:
        value = field.write(getattr(graph, field.name))
        text = json.dumps(value, ensure_ascii=False)
        if isinstance(value, list) and value:
            items = ",\n".join(f"        {json.dumps(item, ensure_ascii=False)}" for item in value)
            text = f"[\n{items}\n      ]"
        lines.append(f'      "{field.name}": {text}')
    return "    {\n" + ",\n".join(lines) + "\n    }"


def read(path: object) -> Recording:
    """Return the recording in a file, or raise RecordingError with the cause."""
    path = location(path)
    text = _text(path)
    if len(text) > _SMALL_FILE and FORMAT not in text:  # Parsing it would take seconds.
        raise RecordingError(f"{path} is not a recording. Check the path.")
    document = _parse(path, text)
    if type(document) is not dict or document.get("format") != FORMAT:
        raise RecordingError(f"{path} is JSON, but not a recording. Check the path.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise RecordingError(
            f"{path} has the newer format version {brief(version)}, and this release reads up to "
            f"{VERSION}. Upgrade dynamo-compat."
        )
    try:
        if type(version) is not int or version < 1:
            raise ValueError(f"{brief(version)!r} is not a format version")
        graphs = tuple(_graph(graph, version) for graph in entry(document, "graphs", list))
        return Recording(graphs, entry(document, "torch", str) if version > 1 else None)
    except ValueError as error:
        raise RecordingError(f"{path} is damaged: {error}. {_AGAIN}.") from None


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise RecordingError(
            f"The recording {path} is missing. Check the path, or record it on torch 2.3.1 with "
            "compat.testing.record (in pytest: --compat-record)."
        ) from None
    except OSError as error:
        raise RecordingError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > MAX_BYTES:
        raise RecordingError(
            f"{path} is larger than the size limit of {MAX_BYTES:,} bytes. Check the path."
        )
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        cause = "truncated" if error.end == len(data) else f"not UTF-8 text (byte {error.start})"
        raise RecordingError(f"{path} is {cause}. {_AGAIN}.") from None


def _parse(path: Path, text: str) -> object:
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise RecordingError(
            f"{path} has a merge conflict at line {line}. Resolve it, or record again."
        )
    steps = _STRING.sub("", text).encode(errors="replace").translate(_DEPTH_STEPS, _NOT_BRACKETS)
    if max(itertools.accumulate(array.array("b", steps)), default=0) > MAX_NESTING:
        raise RecordingError(f"{path} is past the nesting limit of {MAX_NESTING}. Check the path.")
    depth = 2 * steps.count(1) - len(steps)
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        cause = "empty or truncated" if depth > 0 or not text.strip() else "not valid JSON"
        raise RecordingError(f"{path} is {cause} ({error}). {_AGAIN}.") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


def _graph(graph: Any, version: int) -> Received:
    function = brief(entry(graph, "function", str))
    values: dict[str, Any] = {}
    for field in (field for field in FIELDS if field.since <= version):
        if field.name not in graph:
            raise ValueError(f"{function} lacks {field.name!r}")
        try:
            values[field.name] = field.read(graph[field.name])
        except ValueError as error:
            raise ValueError(f"in the {field.name} of {function}, {error}") from None
    return Received(**values)
