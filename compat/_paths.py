"""The way from a frame's variables to a value, as a user writes it and as torch 2.3 wrote it."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from . import _static

# 2.3 named the members of module containers by how they were reached: "child" by calling a
# Sequential, "entry" by index or loop, and "sliced" from a slice, with the key
# (index, the slice's text, index in it). A "field" is a named tuple's, with the key (index, name).
Step = Literal["local", "global", "attr", "item", "field", "child", "entry", "sliced"]
IMPORTED = "__import_"


class Path(NamedTuple):
    base: Path | None
    step: Step
    key: Any

    @property
    def plain_key(self) -> Any:
        return self.key[0] if self.step in ("field", "sliced") else self.key

    def chain(self) -> list[Path]:
        """Every prefix of the path, shortest first."""
        return [*self.base.chain(), self] if self.base else [self]

    def source(self) -> str:
        """torch 2.3's spelling, from which it made its names: `L['self'].fc`."""
        if self.base is None:
            return f"{self.step[0].upper()}[{self.key!r}]"
        base = self.base.source()
        if self.step == "sliced":
            return f"{base}[{self.key[1]}][{self.key[2]}]"
        if self.step not in ("attr", "child"):
            return f"{base}[{self.plain_key!r}]"
        return f"{base}.{self.key}" if self.key.isidentifier() else f"getattr({base}, {self.key!r})"

    def __str__(self) -> str:
        if self.base is None:
            name: str = self.key
            if name.startswith(IMPORTED):
                return name.removeprefix(IMPORTED).replace("_dot_", ".")
            return f"<{name[3:]}>" if name.startswith("___stack") else name
        if self.step == "field":
            return f"{self.base}.{self.key[1]}"
        if self.step not in ("attr", "child"):
            return f"{self.base}[{self.plain_key!r}]"
        if self.key.isidentifier():
            return f"{self.base}.{self.key}"
        return f"{self.base}[{self.key if self.key.isdigit() else repr(self.key)}]"


def item_path(base: Path, container: Any, key: Any) -> Path:
    fields = _static.field_names(type(container))
    if fields and type(key) is int and key < len(fields):
        return Path(base, "field", (key, fields[key]))
    # The path is printed, and printing an arbitrary key would run its `__repr__`.
    if type(key) not in (str, int, float, bool, bytes, type(None)):
        name = _static.stored(key, "_name_")
        key = type(key).__name__ + (f".{name}" if type(name) is str else "")
    return Path(base, "item", key)
