"""Access paths such as `self.fc.weight`, as a user writes them and as torch 2.3 wrote them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from . import static

# 2.3 named the members of module containers by how they were reached: "child" by calling a
# Sequential, "entry" by index or loop, and "sliced" from a slice. A "field" is a named tuple's.
Step = Literal["local", "global", "attr", "item", "field", "child", "entry", "sliced"]
IMPORTED = "__import_"


class FieldKey(NamedTuple):
    position: int
    name: str


class SliceKey(NamedTuple):
    position: int
    slice_text: str
    position_in_slice: int


class ObjectKey(NamedTuple):
    """Stands for a key that is no literal, such as a dtype, a class or a member of an enum."""

    text: str
    # torch 2.3's spelling of the key, if that treated it as a constant. Other keys went by
    # position.
    constant: str | None
    position: int

    def __repr__(self) -> str:
        return self.text


class AccessPath(NamedTuple):
    """A variable, or one step from another path, such as an attribute or an item."""

    base: AccessPath | None
    step: Step
    key: Any

    @property
    def plain_key(self) -> object:
        return self.key.position if self.step in ("field", "sliced") else self.key

    def chain(self) -> list[AccessPath]:
        """Return every prefix of the path, shortest first."""
        return [*self.base.chain(), self] if self.base else [self]

    def source(self) -> str:
        """Return torch 2.3's spelling, from which it made its names: `L['self'].fc`."""
        if self.base is None:
            return f"{self.step[0].upper()}[{self.key!r}]"
        base = self.base.source()
        if self.step == "sliced":
            return f"{base}[{self.key.slice_text}][{self.key.position_in_slice}]"
        if type(self.key) is ObjectKey:
            return f"{base}[{self.key.constant or f'list({base}.keys())[{self.key.position}]'}]"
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
            return f"{self.base}.{self.key.name}"
        if self.step not in ("attr", "child"):
            return f"{self.base}[{self.plain_key!r}]"
        if self.key.isidentifier():
            return f"{self.base}.{self.key}"
        return f"{self.base}[{self.key if self.key.isdigit() else repr(self.key)}]"


class NumberKey(NamedTuple):
    """Identifies a number by its path, since equal numbers are one object."""

    path: str


# How the stages name a value to each other: a tensor or a module by its `id`, or a number.
Key = int | NumberKey


def local_path(name: str | None) -> AccessPath:
    return AccessPath(None, "local", name)


def attribute_path(base: AccessPath | None, name: str) -> AccessPath | None:
    return base and AccessPath(base, "attr", name)


def item_path(base: AccessPath, container: object, key: object, position: int) -> AccessPath:
    """Return the path of an item, as a field or an attribute where the container has those.

    `position` is the key's place among the container's.
    """
    fields = static.field_names(type(container))
    if fields and type(key) is int and key < len(fields):
        return AccessPath(base, "field", FieldKey(key, fields[key]))
    if type(key) is str and key in static.output_fields(container):
        return AccessPath(base, "attr", key)
    if _is_literal(key):
        return AccessPath(base, "item", key)
    constant = repr(key) if _is_literal(key, torch_constants=True) else None
    return AccessPath(base, "item", ObjectKey(_describe(key, position), constant, position))


def _is_literal(key: object, torch_constants: bool = False) -> bool:
    if type(key) is tuple:
        return all(_is_literal(item, torch_constants) for item in key)
    if torch_constants and static.module_name(type(key)) == "torch":
        return type(key).__name__ in ("dtype", "device")
    return type(key) in (str, int, float, bool, bytes, type(None))


def _describe(key: object, position: int) -> str:
    """Return text that tells a key from the container's others, without running its `__repr__`."""
    kind = type(key).__name__
    member = static.stored(key, "_name_")
    if type(member) is str:  # A member of an enum.
        return repr(f"{kind}.{member}")
    if _is_literal(key, torch_constants=True):
        return f"<{kind} {key}>" if kind == "device" else repr(key)
    if static.is_a(key, type):
        return f"<{kind} {type.__dict__['__qualname__'].__get__(key)}>"
    return f"<{kind} #{position}>"
