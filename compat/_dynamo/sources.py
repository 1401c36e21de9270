"""Turn Dynamo's `Source` objects, which differ by release, into paths and live values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import nn
from torch._dynamo.source import AttrSource, ParamBufferSource

from .._base import static
from .._base.paths import AccessPath, item_path, local_path
from .._base.static import MISSING, is_a

# Dynamo's own account of where a value comes from. Other packages only hand it back.
Source: TypeAlias = Any

# Sources that tell Dynamo how to guard or convert a value, and lead nowhere new.
_TRANSPARENT = (
    "NNModuleSource",
    "NumpyTensorSource",
    "FloatTensorSource",
    "OptimizerSource",
    "SkipGuardSource",
    "AttrProxySource",
    "ConvertIntSource",
    "DynamicScalarSource",
)
# Sources that stand for one fixed attribute.
_ATTRIBUTES = {
    "TypeSource": "__class__",
    "TypeDictSource": "__dict__",
    "TypeMROSource": "__mro__",
    "ClosureSource": "__closure__",
    "GradSource": "grad",
}


class Location(NamedTuple):
    path: AccessPath | None = None
    value: Any = MISSING
    # The way leads through a module.
    owned: bool = False
    # The first and the last module on the way, if the frame is at hand.
    owner: nn.Module | None = None
    holder: nn.Module | None = None


class Locator:
    """Follows sources through a frame's variables. Without any it gives paths alone."""

    def __init__(self, variables: Mapping[str, object], globals_: Mapping[str, object]) -> None:
        self._locals, self._globals = variables, globals_
        self._known: dict[int, tuple[Source, Location]] = {}

    def __call__(self, source: Source) -> Location:
        if id(source) not in self._known:
            self._known[id(source)] = source, self._follow(source)
        return self._known[id(source)][1]

    def dimension(self, source: Source) -> tuple[AccessPath | None, str, int | None]:
        """For the source of a size: the tensor's path, what is read of it, and on which axis."""
        return self(source.base).path, source.prop.name, source.idx

    def containers(self, source: Source) -> list[object]:
        """The objects on the way to a value, nearest first."""
        found = []
        while (source := getattr(source, "base", None)) is not None:
            found.append(self(source).value)
        return found

    def _follow(self, source: Source) -> Location:
        kind = type(source).__name__
        if kind == "LocalSource":
            name = source.local_name
            return Location(local_path(name), self._locals.get(name, MISSING))
        if kind == "GlobalSource":
            name = source.global_name
            return Location(AccessPath(None, "global", name), self._globals.get(name, MISSING))
        if getattr(source, "base", None) is None:
            return Location()
        base = self(source.base)
        if base.path is None or kind.endswith(_TRANSPARENT):
            return base
        if is_a(base.value, nn.Module):
            owner = base.value if base.owner is None else base.owner
            base = Location(base.path, base.value, True, owner, base.value)
        elif not base.owned and type(source.base).__name__.endswith("NNModuleSource"):
            base = base._replace(owned=True)
        if kind == "DefaultsSource":
            return _item(_attribute(base, source.field), source.idx_key)
        if kind == "TensorPropertySource":
            return base._replace(path=size_path(*self.dimension(source)))
        if hasattr(source, "member") or kind in _ATTRIBUTES:
            return _attribute(base, _ATTRIBUTES.get(kind) or source.member)
        if not hasattr(source, "index"):
            return Location()
        key = source.index
        if type(key).__name__ == "ConstDictKeySource":
            keys = static.entries(base.value)
            key = keys[key.index][0] if keys else key.index
        if base.path and base.path.base and base.path.key in (*static.MODULE_STORES, "__dict__"):
            holder = source.base
            while type(holder).__name__.endswith(_TRANSPARENT):
                holder = holder.base
            path = _member_path(base.path.base, self(holder.base).value, key)
            return _item(base, key)._replace(path=path)
        return _item(base, key)


def size_path(tensor: AccessPath | None, what: str, index: int | None) -> AccessPath:
    """The path of a tensor's "SIZE", "STRIDE" or "STORAGE_OFFSET"."""
    spelled = {"SIZE": f"shape[{index}]", "STRIDE": f"stride({index})"}
    return local_path(f"{tensor}.{spelled.get(what, 'storage_offset()')}")


def _member_path(base: AccessPath, module: object, name: str) -> AccessPath:
    """The path of a module's weight or submodule, as its kind of container is used."""
    if is_a(module, nn.ModuleList, nn.ParameterList) and name.isdigit():
        return AccessPath(base, "entry", int(name))
    if is_a(module, nn.ModuleDict, nn.ParameterDict):
        return AccessPath(base, "entry", name)
    return AccessPath(base, "child" if is_a(module, nn.Sequential) else "attr", name)


def _attribute(base: Location, name: str) -> Location:
    assert base.path is not None
    if name in (fields := static.field_names(type(base.value))):
        return _item(base, fields.index(name))
    value = static.stored(base.value, name)
    if value is MISSING and base.value is not MISSING:
        cls = base.value if is_a(base.value, type) else type(base.value)
        value = static.class_attribute(cls, name)
    return Location(AccessPath(base.path, "attr", name), value, *base[2:])


def _item(base: Location, key: object) -> Location:
    assert base.path is not None
    container, value = base.value, MISSING
    if is_a(container, dict):
        value = dict.get(container, key, MISSING)
    elif is_a(container, list, tuple) and type(key) is int:
        kind = list if is_a(container, list) else tuple
        if key < kind.__len__(container):
            value = kind.__getitem__(container, key)
    elif is_a(container, nn.Module):  # Up to 2.4, containers are indexed as the user does.
        path = AccessPath(base.path, "entry", key)
        return base._replace(path=path, value=static.stored(container, str(key)))
    return Location(item_path(base.path, container, key), value, *base[2:])


def attribute_source(source: Source, name: str) -> Source:
    return AttrSource(source, name)


def weight_source(layer_source: Source, dotted_name: str) -> Source:
    """A source for a layer's weight. AOTAutograd wants it unlike that of any direct use."""
    *children, name = dotted_name.split(".")
    for child in children:
        layer_source = AttrSource(layer_source, child)
    return ParamBufferSource(layer_source, name)
