"""The file that holds a recording. It is JSON, and nothing in it is ever evaluated."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, get_args

from ._records import Input, Kind, Received
from .errors import RecordingError

FORMAT = "dynamo-compat recording"
VERSION = 1
MAX_BYTES = 16 * 2**20
MAX_NESTING = 16

_AGAIN = "Restore it from version control, or record it again with compat.testing.record"
_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)', re.DOTALL)
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})(?:\s|$)", re.MULTILINE)


def location(path: Any) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise RecordingError(f"A recording is named by its path, and {path!r} is not one.")
    return Path(path)


def in_order(graphs: Iterable[Received]) -> list[Received]:
    """Sorted and without repeats, so that the order of compilation never shows in a diff."""
    return sorted(set(graphs), key=lambda graph: (graph.function, graph.module, repr(graph)))


def write(path: Path, graphs: Iterable[Received]) -> None:
    """Replace the file at once, or not at all."""
    header = f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n'
    body = ",\n".join(map(_format, in_order(graphs)))
    data = f'{header}  "graphs": [\n{body}\n  ]\n}}\n'.encode()
    if len(data) > MAX_BYTES:
        raise RecordingError(
            f"{path} would be larger than {MAX_BYTES:,} bytes. Record fewer graphs."
        )
    target = path.resolve()
    scratch = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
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
    """One line for each input, layer and attribute."""

    def listed(items: Iterable[Any]) -> str:
        lines = ",\n".join(f"        {json.dumps(item, ensure_ascii=False)}" for item in items)
        return f"[\n{lines}\n      ]" if lines else "[]"

    fields = {
        "function": json.dumps(graph.function, ensure_ascii=False),
        "module": json.dumps(graph.module, ensure_ascii=False),
        "inputs": listed({"name": n, "kind": i.kind, "path": i.path} for n, i in graph.inputs),
        "layers": listed({"name": name, "class": cls} for name, cls in graph.layers),
        "attributes": listed(graph.attributes),
        "first_use": listed(graph.first_use),
    }
    return (
        "    {\n" + ",\n".join(f'      "{key}": {text}' for key, text in fields.items()) + "\n    }"
    )


def read(path: Any) -> tuple[Received, ...]:
    path = location(path)
    document = _parse(path, _text(path))
    if type(document) is not dict or document.get("format") != FORMAT:
        raise RecordingError(f"{path} is JSON, but not a recording. Check the path.")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise RecordingError(
            f"{path} has the newer format version {version}, and this release reads version "
            f"{VERSION}. Upgrade dynamo-compat."
        )
    try:
        if version != VERSION:
            raise ValueError(f"{version!r} is not a format version")
        return tuple(map(_graph, _field(document, "graphs", list)))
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


def _parse(path: Path, text: str) -> Any:
    if conflict := _CONFLICT.search(text):
        line = text.count("\n", 0, conflict.start()) + 1
        raise RecordingError(
            f"{path} has a merge conflict at line {line}. Resolve it, or record again."
        )
    depth = 0
    brackets = re.sub(r"[^][{}]+", "", _STRING.sub("", text))
    for depth in itertools.accumulate(1 if bracket in "[{" else -1 for bracket in brackets):
        if depth > MAX_NESTING:
            raise RecordingError(
                f"{path} is past the nesting limit of {MAX_NESTING}. Check the path."
            )
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        cause = "empty or truncated" if depth > 0 or not text.strip() else "not valid JSON"
        raise RecordingError(f"{path} is {cause} ({error}). {_AGAIN}.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return result


def _graph(entry: Any) -> Received:
    function = _field(entry, "function", str)
    inputs = []
    for item in _field(entry, "inputs", list):
        if (kind := _field(item, "kind", str)) not in get_args(Kind):
            raise ValueError(f"{kind!r} in {function} is not a kind of input")
        inputs.append((_field(item, "name", str), Input(kind, _field(item, "path", str))))
    if len({name for name, _ in inputs}) < len(inputs):
        raise ValueError(f"{function} lists an input twice")
    layers = [
        (_field(x, "name", str), _field(x, "class", str)) for x in _field(entry, "layers", list)
    ]
    attributes, first_use = (tuple(_field(entry, key, list)) for key in ("attributes", "first_use"))
    if any(type(name) is not str for name in (*attributes, *first_use)):
        raise ValueError(f"the attributes and first_use of {function} must be strings")
    module = _field(entry, "module", str)
    return Received(function, tuple(inputs), tuple(layers), attributes, module, first_use)


def _field(entry: Any, key: str, kind: type) -> Any:
    if type(entry) is not dict or type(entry.get(key)) is not kind:
        raise ValueError(
            f"{str(entry)[:80]} lacks {key!r}, a {'string' if kind is str else 'list'}"
        )
    return entry[key]
