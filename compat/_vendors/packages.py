"""The packages that are redirected, each with its table and its options."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass

from .._reports import report
from . import sources
from .names import DROPPED_KEYWORDS, Rows, last_part
from .reading import patched_names
from .rewriter import ADAPTED_CALLS


@dataclass
class Package:
    name: str
    rows: Rows
    # The keywords of `wrap`, for the package's backends.
    options: Mapping[str, object]

    def may_use_names(self, source: str) -> bool:
        """Tell quickly whether a file could need rewriting."""
        return self._spellings.search(source) is not None

    @functools.cached_property
    def _spellings(self) -> re.Pattern[str]:
        words = {*map(last_part, self.rows), *ADAPTED_CALLS, *DROPPED_KEYWORDS}
        return re.compile(rf"\b({'|'.join(words)})\b|import\s*\*")

    @functools.cached_property
    def patched(self) -> frozenset[str]:
        """Return the names that the package may replace inside torch.

        It keeps torch's own for these. It would otherwise save compat's function, call it from
        its patch, and put it into torch when it undoes the patch.
        """
        replaced = [name for name, row in self.rows.items() if row.always]
        words = re.compile("|".join(map(last_part, replaced)).encode())
        modules = re.compile("|".join(name.split(".")[-2] for name in replaced).encode())
        spec = sources.locate(self.name)
        if spec is None:
            return frozenset()
        found = set[str]()
        for source in sources.of_package(self.name, spec):
            with contextlib.suppress(*sources.UNREADABLE):  # It cannot be imported.
                if words.search(text := source.file.read_bytes()):
                    assigned, quoted = patched_names(sources.parse(text, str(source.file)))
                    found |= assigned | (quoted if modules.search(text) else set())
        return frozenset(name for name in replaced if last_part(name) in found)

    def note(self, text: str) -> None:
        """Tell `watch` and the logger what the package gets."""
        if report.add_standing_note(f"{self.name} {text}"):
            logging.getLogger("compat").info("%s %s", self.name, text)


redirected: dict[str, Package] = {}


def package_of(module: str) -> Package | None:
    """Return the innermost redirected package that the module belongs to, or None."""
    while module and module not in redirected:
        module = module.rpartition(".")[0]
    return redirected.get(module)
