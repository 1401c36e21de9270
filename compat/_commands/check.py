"""`python -m compat check`: list what a package uses and this torch lacks."""

from __future__ import annotations

import ast
import collections
import contextlib
import gc
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from .._dynamo.release import VERSION
from .._vendors import sources
from .._vendors.names import Rows, is_dotted_name, is_dropped, row_for, with_own_rows
from .._vendors.sources import Source
from ..errors import OptionError
from .lacks import advice_for, has_lost_backend, look_up, parameters_of, resolves, was_never_there
from .uses import GuardedLines, Use, assigned_in, backends_named_in, uses_in

# The last is for a name that torch 2.3.1 lacked too, such as one that a device's package adds.
State = Literal["redirected", "guarded", "NOT MENDED", "never there"]
_FOR_A_NAME = (AttributeError, ImportError, ModuleNotFoundError)


class Lack(NamedTuple):
    """Something that one line uses and this torch lacks."""

    name: str
    text: str
    is_mended: bool
    error: type[Exception]


class Alarm(NamedTuple):
    line: int
    state: State
    lack: Lack


def check(targets: Sequence[str], names: Mapping[str, str]) -> int:
    """Print what these packages or folders use and this torch lacks. Return the exit status."""
    rows = with_own_rows(names)
    counts = collections.Counter[str]()
    for files in [_files_of(target) for target in targets]:
        counts["files"] += len(files)
        with _without_the_collector(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns when a deprecated name is read.
            for state, line in _report(files, rows):
                counts[state] += 1
                if state != "never there":
                    print(line)
    print(
        f"{counts['files']} files on torch {VERSION}: {counts['NOT MENDED']} not mended, "
        f"{counts['redirected']} redirected, {counts['guarded']} guarded by the code, "
        f"{counts['never there']} that torch 2.3.1 lacked too, {counts['skipped']} files skipped"
    )
    return int(counts["NOT MENDED"] > 0)


@contextlib.contextmanager
def _without_the_collector() -> Iterator[None]:
    """Keep the collector from visiting all of torch again and again while files are parsed."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _files_of(target: str) -> list[Source]:
    path = Path(target)
    spec = sources.locate(target) if is_dotted_name(target) else None
    if path.is_file():
        files = [Source(path.stem, path)]
    elif spec is not None and (spec.origin or not path.is_dir()):
        files = list(sources.of_package(target, spec))
    elif path.is_dir():
        is_package = (path / "__init__.py").exists()
        files = list(sources.in_folder(path.resolve().name if is_package else "", path))
    else:
        raise OptionError(
            f"{target!r} is neither an installed package nor a folder. Give the name by which the "
            "package is imported, which may differ from the name that pip knows."
        )
    if not files:
        raise OptionError(f"{target!r} has no Python source to read. Name a package that has.")
    return files


def _report(files: Sequence[Source], rows: Rows) -> Iterator[tuple[str, str]]:
    """Yield the state and the text of each line of the report."""
    alarms: dict[Source, list[Alarm]] = {}
    added: set[str] = set()
    for source in files:
        try:
            text = source.file.read_bytes()
            tree = sources.parse(text, str(source.file))
        except sources.UNREADABLE as error:
            yield "skipped", f"{source.file}: skipped, since it cannot be parsed: {error}"
            continue
        if b"torch" in text:
            alarms[source] = _alarms_in(tree, rows)
            added.update(assigned_in(tree))
    for source, found in alarms.items():
        for line, state, lack in found:
            if lack.name in added and lack.error is AttributeError:
                continue
            yield state, f"{source.file}:{line}: [{state}] {lack.text}"


def _alarms_in(tree: ast.Module, rows: Rows) -> list[Alarm]:
    lacks = [
        (use.line, lack, use.has_default) for use in uses_in(tree) for lack in _lacks_of(use, rows)
    ]
    for name, line in backends_named_in(tree):
        if has_lost_backend(name):
            text = f"the backend {name!r} is gone: torch.compiler.list_backends() has the others"
            lacks.append((line, Lack(name, text, False, RuntimeError), False))
    guards = GuardedLines(tree) if lacks else None
    alarms = set()
    for line, lack, has_default in lacks:
        state: State = "NOT MENDED"
        if lack.is_mended:
            state = "redirected"
        elif (
            lack.error in _FOR_A_NAME
            and not row_for(lack.name, rows)
            and was_never_there(lack.name)
        ):
            state = "never there"
        elif has_default or (guards and guards.cover(line, lack.name, lack.error)):
            state = "guarded"
        alarms.add(Alarm(line, state, lack))
    return sorted(alarms, key=lambda alarm: (alarm.line, alarm.lack.text))


def _lacks_of(use: Use, rows: Rows) -> Iterator[Lack]:
    missing = look_up(use.name).missing
    name = use.name
    is_told_at_its_import = use.imported and look_up(use.imported).missing
    if missing and not is_told_at_its_import:
        yield _missing_name(use, missing, rows)
    row = row_for(name, rows)
    target = row.target if row and row.target and resolves(row.target) else ""
    if missing and not target:
        return
    taken = parameters_of(target if missing else name) if use.keywords else None
    if taken is None:
        return
    for keyword in use.keywords:
        if keyword not in taken:
            yield _lost_keyword(name, keyword, taken, target)


def _missing_name(use: Use, missing: str, rows: Rows) -> Lack:
    name = use.name if use.name in rows else missing
    row = row_for(name, rows)
    error = use.error
    if error is ImportError and missing != use.name:
        error = ModuleNotFoundError
    if row and row.target and resolves(row.target):
        if not use.can_be_redirected:
            text = f"{name} is gone, and is not redirected in a string: use {row.target}"
            return Lack(missing, text, False, error)
        return Lack(missing, f"{name} is gone. compat gives {row.target}", True, error)
    advice = advice_for(missing)
    if row:
        advice = row.advice or f"it is redirected to {row.target}, which does not exist either"
    return Lack(missing, f"{use.name} is gone: {advice}", False, error)


def _lost_keyword(name: str, keyword: str, taken: Sequence[str], target: str) -> Lack:
    text = f"{name} takes no keyword {keyword}"
    if is_dropped(keyword, name):
        return Lack(name, f"{text}. compat leaves it out", True, TypeError)
    if target and keyword in (parameters_of(target) or [keyword]):
        return Lack(name, f"{text}. compat gives {target}, which does", True, TypeError)
    return Lack(name, f"{text}: it takes {', '.join(taken) or 'none'}", False, TypeError)
