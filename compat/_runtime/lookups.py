"""Notice that a weight or a layer has been replaced, where Dynamo neither passes nor guards it.

That is the case on torch 2.4, and under `torch._dynamo.config.install_free_tensors`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from .._base.code import generate
from .._dynamo.guards import dict_version_reader
from .._dynamo.sources import Step


def lookup_check(steps: Iterable[Step]) -> Callable[[], bool]:
    """Return a function that tells whether one of these lookups now gives another value.

    Reading a dictionary's version is several times faster than looking up its items. So the
    lookups in a dictionary that has a version are repeated only after a write to one of those.
    """
    unique = {(id(step.container), step.key): step for step in steps}.values()
    versioned = [step for step in unique if step.versioned_stores]
    by_id = {id(store): store for step in versioned for store in step.versioned_stores}
    stores: list[Any] = list(by_id.values())
    differs_in_stores = _repeating(versioned)
    differs_elsewhere = _repeating(step for step in unique if not step.versioned_stores)
    version_of = dict_version_reader()
    checked_versions: list[int] | None = None

    def detect_change() -> bool:
        nonlocal checked_versions
        versions = list(map(version_of, stores))
        if versions != checked_versions:
            if differs_in_stores():
                return True
            checked_versions = versions
        return differs_elsewhere()

    return detect_change


def _repeating(steps: Iterable[Step]) -> Callable[[], bool]:
    """Generate a function that repeats every lookup, and tells whether one gives another value."""
    scope: dict[str, object] = {}
    differences = []
    for number, step in enumerate(steps):
        scope |= {f"container{number}": step.container, f"key{number}": step.key}
        scope[f"value{number}"] = step.value
        differences.append(f"container{number}[key{number}] is not value{number}")
    source = f"""def differs():
    try: return {" or ".join(differences) or False}
    except (LookupError, AttributeError): return True"""
    return generate(source, scope)
