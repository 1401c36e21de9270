"""Turn Dynamo's `Source` objects, which differ by release, into paths and live values."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from .. import _static
from .._paths import Path, item_path
from .._static import MISSING, is_a
from .frame import Frame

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
}


class Place(NamedTuple):
    path: Path | None = None
    value: Any = MISSING
    # The way leads through a module, and the first of them, if the frame is at hand.
    owned: bool = False
    owner: nn.Module | None = None


class Locator:
    """Follows sources through a frame's values. Without a frame it gives paths alone."""

    def __init__(self, frame: Frame | None) -> None:
        self._locals = frame.locals if frame else {}
        self._globals = frame.globals if frame else {}
        self._known: dict[int, tuple[Any, Place]] = {}

    def __call__(self, source: Any) -> Place:
        if id(source) not in self._known:
            self._known[id(source)] = source, self._follow(source)
        return self._known[id(source)][1]

    def dimension(self, source: Any) -> tuple[Path | None, str, int | None]:
        """For the source of a size: the tensor's path, what is read of it, and on which axis."""
        return self(source.base).path, source.prop.name, source.idx

    def _follow(self, source: Any) -> Place:
        kind = type(source).__name__
        if kind == "LocalSource":
            name = source.local_name
            return Place(Path(None, "local", name), self._locals.get(name, MISSING))
        if kind == "GlobalSource":
            name = source.global_name
            return Place(Path(None, "global", name), self._globals.get(name, MISSING))
        if getattr(source, "base", None) is None:
            return Place()
        base = self(source.base)
        if base.path is None or kind.endswith(_TRANSPARENT):
            return base
        if base.owner is None and is_a(base.value, nn.Module):
            base = base._replace(owned=True, owner=base.value)
        elif not base.owned and type(source.base).__name__.endswith("NNModuleSource"):
            base = base._replace(owned=True)
        if kind == "DefaultsSource":
            return _item(_attribute(base, source.field), source.idx_key)
        if kind == "TensorPropertySource":
            return base._replace(path=size_path(*self.dimension(source)))
        if hasattr(source, "member") or kind in _ATTRIBUTES:
            return _attribute(base, _ATTRIBUTES.get(kind) or source.member)
        if not hasattr(source, "index"):
            return Place()
        key = source.index
        if type(key).__name__ == "ConstDictKeySource":
            keys = _static.entries(base.value)
            key = keys[key.index][0] if keys else key.index
        if base.path and base.path.base and base.path.key in (*_static.MODULE_STORES, "__dict__"):
            holder = source.base
            while type(holder).__name__.endswith(_TRANSPARENT):
                holder = holder.base
            path = member_path(base.path.base, self(holder.base).value, key)
            return _item(base, key)._replace(path=path)
        return _item(base, key)


def size_path(tensor: Path | None, what: str, index: int | None) -> Path:
    """The path of a tensor's "SIZE", "STRIDE" or "STORAGE_OFFSET"."""
    spelled = {"SIZE": f"shape[{index}]", "STRIDE": f"stride({index})"}
    return Path(None, "local", f"{tensor}.{spelled.get(what, 'storage_offset()')}")


def member_path(base: Path, module: Any, name: str) -> Path:
    """The path of a module's weight or submodule, as its kind of container is used."""
    if is_a(module, nn.ModuleList, nn.ParameterList) and name.isdigit():
        return Path(base, "entry", int(name))
    if is_a(module, nn.ModuleDict, nn.ParameterDict):
        return Path(base, "entry", name)
    return Path(base, "child" if is_a(module, nn.Sequential) else "attr", name)


def _attribute(base: Place, name: str) -> Place:
    assert base.path is not None
    if name in (fields := _static.field_names(type(base.value))):
        return _item(base, fields.index(name))
    value = _static.stored(base.value, name)
    if value is MISSING and base.value is not MISSING:
        cls = base.value if is_a(base.value, type) else type(base.value)
        value = _static.class_attribute(cls, name)
    return base._replace(path=Path(base.path, "attr", name), value=value)


def _item(base: Place, key: Any) -> Place:
    assert base.path is not None
    container, value = base.value, MISSING
    if is_a(container, dict):
        value = dict.get(container, key, MISSING)
    elif is_a(container, list, tuple) and type(key) is int:
        value = (list if is_a(container, list) else tuple).__getitem__(container, key)
    elif is_a(container, nn.Module):  # Up to 2.4, containers are indexed as the user does.
        path = Path(base.path, "entry", key)
        return base._replace(path=path, value=_static.stored(container, str(key)))
    return base._replace(path=item_path(base.path, container, key), value=value)


def root_of(source: Any) -> Any:
    while getattr(source, "base", None) is not None:
        source = source.base
    return source


def member_source(module_source: Any, dotted_name: str) -> Any:
    """A source for a weight of the module, as `_param_name_to_source` wants it."""
    from torch._dynamo.source import AttrSource

    for name in dotted_name.split("."):
        module_source = AttrSource(module_source, name)
    return module_source
