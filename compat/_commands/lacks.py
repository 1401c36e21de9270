"""Ask this torch whether it has a name, and whether a function takes a keyword."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import inspect
import json
import lzma
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .._dynamo.registry import registered_names
from .._vendors.names import ROOT, is_torchs

# Below these, packages register operators and classes of their own.
_OPEN = ("ops", "classes")
_UNKNOWN = object()


class Found(NamedTuple):
    """How far a dotted name leads."""

    # The shortest start of the name that torch lacks, or "" if it lacks none.
    missing: str
    # The name's value, or else that of the part before the missing one.
    value: Any


@functools.cache
def look_up(name: str) -> Found:
    """Follow a dotted name through modules and classes, importing torch's modules on the way."""
    parent, _, last = name.rpartition(".")
    if not parent:
        return Found("", importlib.import_module(name))
    found = look_up(parent)
    if found.missing:
        return found
    is_open = name.split(".")[1] in _OPEN and not f"{name}.".startswith("torch.ops.aten.")
    if name in ("torch.ops", "torch.ops.aten"):
        return Found("", getattr(found.value, last))
    if is_open or found.value is _UNKNOWN:
        return Found("", _UNKNOWN)
    # A function may hide a module of its name, as `torch.export.export` would.
    for owner in (found.value, sys.modules.get(parent)):
        with contextlib.suppress(Exception):  # torch's `__getattr__` raises several kinds.
            return Found("", getattr(owner, last))
    try:
        return Found("", importlib.import_module(name))
    except ModuleNotFoundError as error:
        is_searchable = isinstance(found.value, (ModuleType, type))
        if is_searchable and is_torchs(error.name or ""):
            return Found(name, found.value)
    except Exception:  # The module exists, and cannot be imported on this machine.
        pass
    return Found("", _UNKNOWN)


@functools.cache
def _reference() -> dict[str, str]:
    """Return by module the names that torch 2.3.1 had. `reference_facts.py` lists them."""
    content = Path(__file__).with_name("reference_modules.json.xz").read_bytes()
    names: dict[str, str] = json.loads(lzma.decompress(content))
    return names


def was_never_there(missing: str) -> bool:
    """Tell whether it is certain that torch 2.3.1 lacked this name too."""
    parent, _, last = missing.rpartition(".")
    if missing in _reference():
        return False
    if parent in _reference():
        return _reference()[parent] != "?" and last not in _reference()[parent].split()
    owner = look_up(parent).value
    if "." in parent and was_never_there(parent):
        return True
    if isinstance(owner, type):  # The list does not say which class had an attribute.
        return last not in _reference()["<classes>"].split()
    return False


def has_lost_backend(name: str) -> bool:
    """Tell whether torch 2.3.1 came with a backend of this name, and this torch does not."""
    return name in _reference()["<backends>"].split() and name not in registered_names()


def resolves(target: str) -> bool:
    """Tell whether a row's target exists. One outside torch and compat is taken on trust."""
    return not (_is_known(target) and look_up(target).missing)


def _is_known(name: str) -> bool:
    return is_torchs(name) or name.startswith(f"{ROOT}.")


@functools.cache
def parameters_of(name: str) -> tuple[str, ...] | None:
    """Return the keywords that the named function takes. None if it takes any, or does not say."""
    if not _is_known(name):
        return None
    try:
        parameters = inspect.signature(look_up(name).value, follow_wrapped=False).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            parameters = inspect.signature(look_up(name).value).parameters  # Maybe a decorator's.
    except (TypeError, ValueError):
        return None
    kinds = {parameter.kind for parameter in parameters.values()}
    if inspect.Parameter.VAR_KEYWORD in kinds:
        return None
    return tuple(
        n for n, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
    )


@functools.cache
def advice_for(missing: str) -> str:
    """Say what to use for a name that the table does not know."""
    parent, _, last = missing.rpartition(".")
    homes = [
        f"{name}.{last}"
        for name, module in sorted(sys.modules.items())
        if is_torchs(name) and _is_defined_in(name, getattr(module, "__dict__", {}).get(last))
    ]
    if homes:
        best = difflib.get_close_matches(missing, homes, n=1, cutoff=0)[0]
        return f"if {best} is the same thing, use that, or pass --name {missing}={best}"
    if near := difflib.get_close_matches(last, dir(look_up(parent).value), n=1, cutoff=0.8):
        return f"the nearest name is {parent}.{near[0]}"
    return "compat knows no replacement. Look for one in torch's release notes"


def _is_defined_in(module: str, value: object) -> bool:
    return (inspect.isfunction(value) or isinstance(value, type)) and value.__module__ == module
