"""torch 2.3's names for placeholders, layers and attributes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Container

from .._base.paths import AccessPath


def placeholder_name(path: AccessPath) -> str:
    """Return a placeholder's target: `L['xs'][0]` gives `L_xs_0_`."""
    return re.sub("[^a-zA-Z0-9]+", "_", path.source())


def member_name(path: AccessPath) -> str:
    """Return a member's name: `L['self'].blocks[0].fc` gives `L__self___blocks_0_fc`."""
    if path.base and path.step in ("child", "entry"):
        text = f"{member_name(path.base)}_{path.key}"
    else:
        text = str(path.plain_key) if path.step == "sliced" else path.source()
        text = text.removesuffix("._orig_mod")
        if text[:2] in ("L[", "G[") and text.endswith("]"):
            text = text[2:-1].removeprefix("'").removesuffix("'")
    return flat_name(text)


def flat_name(text: str) -> str:
    """Return the text as an identifier, as 2.3's `OutputGraph.module_key_name` did."""
    text = re.sub("[^a-zA-Z0-9]", "_", re.sub(r"\[([0-9]+)]", r"_\1", text))
    return text if text[:1].isalpha() else f"sub{text}"


def unused_name(name: str, taken: Container[str]) -> str:
    """Return the name, with a number appended if it is taken."""
    candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count()))
    return next(candidate for candidate in candidates if candidate not in taken)
