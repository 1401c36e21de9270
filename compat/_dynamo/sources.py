"""Turn Dynamo's `Source` objects, which differ by release, into paths and live values."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from .._base import static
from .._base.code import generate
from .._base.paths import AccessPath, item_path, local_path
from .._base.static import MISSING, is_a
from .release import since

# A `torch._guards.Source`, which says where a value comes from. It is opaque outside `_dynamo`.
Source: TypeAlias = Any

# What following a source raises if the compiled function is not the caller, or if a guard filter
# has let another kind of model through.
NOT_FOUND = (LookupError, AttributeError, TypeError)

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
    """The access path and the live value of a source."""

    path: AccessPath | None = None
    value: Any = MISSING
    # The access path goes through a module.
    is_owned: bool = False
    # The first and the last module on the way. Both are None if the frame is not at hand.
    outermost_module: nn.Module | None = None
    nearest_module: nn.Module | None = None

    def weak_place(self) -> tuple[Callable[[], nn.Module | None], str]:
        """Return a weak reference to the last module on the way, and the last step's name."""
        reference = type(None) if self.nearest_module is None else weakref.ref(self.nearest_module)
        return reference, str(self.path and self.path.key)


class Step(NamedTuple):
    """One lookup: `container[key]` gave `value`."""

    container: object
    key: object
    value: object
    # The dictionaries whose versions show every write that can change the value, if there are
    # such. An object's `__dict__` is none: Python may skip its version for an attribute.
    versioned_stores: Sequence[object] = ()


class _Slice(NamedTuple):
    """Stands for a slice of a `ModuleList` or the like, which would be a new module."""

    whole: Any
    indices: range


class SizeOrigin(NamedTuple):
    tensor: AccessPath | None
    # "SIZE", "STRIDE" or "STORAGE_OFFSET".
    kind: str
    axis: int | None


class Locator:
    """Follows sources through a frame's variables. Without any it gives paths alone."""

    def __init__(self, variables: Mapping[str, object], globals_: Mapping[str, object]) -> None:
        self.variables = variables
        self.globals = globals_
        # By a source's id. The source is kept too, so that its id stays its own.
        self._locations: dict[int, Location] = {}
        self._sources: list[Source] = []

    def __call__(self, source: Source) -> Location:
        if id(source) not in self._locations:
            self._sources.append(source)
            self._locations[id(source)] = self._follow(source)
        return self._locations[id(source)]

    def dimension(self, source: Source) -> SizeOrigin:
        """Return what the source of a size reads, and from which tensor."""
        return SizeOrigin(self(source.base).path, source.prop.name, source.idx)

    def owner_source(self, source: Source) -> Source:
        """Return the source of the object that owns a weight or a layer, or None.

        That is the outermost module on the way, or else the nearest object such as an optimizer.
        """
        way = prefixes(source)
        modules = [step for step in way if is_a(self(step).value, nn.Module)]
        if modules:
            return modules[-1]
        objects = (step for step in way if type(self(step).value).__weakrefoffset__)
        return next((step for step in objects if not is_a(self(step).value, torch.Tensor)), None)

    def steps(self, source: Source) -> list[Step] | None:
        """Return each lookup on the way from a variable to the source's value, last one first.

        None means that one of them runs code of the user's, such as a property.
        """
        steps = []
        while (base := _base_of(source)) is not None:
            holder = self(base).value
            value = self(source).value
            if value is not holder:
                if _is_item(source):
                    found = _item_steps(holder, source.index, value)
                else:
                    found = _attribute_steps(holder, _member_of(source), value)
                if not found:
                    return None
                steps += found
            source = base
        return steps

    def _follow(self, source: Source) -> Location:
        kind = type(source).__name__
        if kind == "LocalSource":
            name = source.local_name
            return Location(local_path(name), self.variables.get(name, MISSING))
        if kind == "GlobalSource":
            name = source.global_name
            return Location(AccessPath(None, "global", name), self.globals.get(name, MISSING))
        if _base_of(source) is None:
            return Location()
        base = self(source.base)
        if base.path is None or kind.endswith(_TRANSPARENT):
            return base
        if is_a(base.value, nn.Module):
            owner = base.value if base.outermost_module is None else base.outermost_module
            base = Location(base.path, base.value, True, owner, base.value)
        elif not base.is_owned and type(source.base).__name__.endswith("NNModuleSource"):
            base = base._replace(is_owned=True)
        if kind == "DefaultsSource":
            return _item(_attribute(base, source.field), source.idx_key)
        if kind == "TensorPropertySource":
            return base._replace(path=size_path(*self.dimension(source)))
        if (member := _member_of(source)) is not None:
            return _attribute(base, member)
        if not _is_item(source):
            return Location()
        key = source.index
        position = 0
        if type(key).__name__ == "ConstDictKeySource":
            position = key.index
            entries = static.entries(base.value)
            key = entries[position][0] if entries else position
        if base.path and base.path.base and base.path.key in (*static.MODULE_STORES, "__dict__"):
            module_source = source.base
            while type(module_source).__name__.endswith(_TRANSPARENT):
                module_source = module_source.base
            path = _member_path(base.path.base, self(module_source.base).value, key)
            return _item(base, key)._replace(path=path)
        return _item(base, key, position)


def _base_of(source: Source) -> Source:
    """Return the source from which this one takes a step, or None."""
    return source.base if isinstance(source, torch._guards.ChainedSource) else None


def _member_of(source: Source) -> str | None:
    """Return the name of the attribute that the source reads, or None.

    A known kind of source is read plainly, so that a moved field fails. Any other is probed.
    """
    kind = type(source).__name__
    if kind.endswith(("AttrSource", "ParamBufferSource")) or hasattr(source, "member"):
        return str(source.member)
    return _ATTRIBUTES.get(kind)


def _is_item(source: Source) -> bool:
    return type(source).__name__.endswith("GetItemSource") or hasattr(source, "index")


def follower(sources: Sequence[Source]) -> Callable[[Any, Any], list[Any]]:
    """Return a function from a frame's locals and globals to the values of these sources.

    It runs at every call, so it is generated, and takes each step that sources share only once.
    """
    lines = ["def follow(L, G):"]
    variables = dict[str, str]()

    def variable(source: Source) -> str:
        text = expression = _python_of(source)
        if text not in variables and _base_of(source) is not None:
            expression = text.replace(_python_of(source.base), variable(source.base), 1)
        if text not in variables:  # A source that only marks its base has the base's text.
            variables[text] = f"v{len(variables)}"
            lines.append(f"{variables[text]} = {expression}")
        return variables[text]

    results = ", ".join(map(variable, sources))
    guards = torch._dynamo.guards
    scope: dict[str, Any] = dict(
        guards._get_closure_vars() if since(6) else vars(guards)["CLOSURE_VARS"]
    )
    return generate("\n    ".join([*lines, f"return [{results}]"]), scope)


def _python_of(source: Source) -> str:
    """Return the expression that guards use for a source. `name` is a method up to torch 2.9."""
    return str(source.name() if callable(source.name) else source.name)


def _item_steps(container: object, key: object, value: object) -> list[Step]:
    """Return the lookups that decide `container[key]`, or none if they are not known."""
    if type(value) is _Slice:  # Its last member stands for the length of the whole.
        return _item_steps(value.whole, -1, value.whole[-1])
    if type(key) not in (str, int):
        return []
    if type(container) in (list, tuple):
        return [Step(container, key, value)]
    if type(container) in (dict, collections.OrderedDict):
        return [Step(container, key, value, [container])]
    if type(container) is _Slice and type(key) is int:
        return _item_steps(container.whole, container.indices[key], value)
    if not _is_torchs_container(container):
        return []
    attributes = static.instance_dict(container)
    # A `ParameterList` keeps whatever is no parameter as a plain attribute.
    stores = [] if str(key) in attributes else [attributes[name] for name in static.MODULE_STORES]
    # Deleting a layer gives the container a new dictionary of children.
    children = Step(attributes, "_modules", attributes["_modules"])
    return [Step(container, key, value, stores), children]


def _attribute_steps(holder: object, name: str | None, value: object) -> list[Step]:
    """Return the lookup of a stored attribute, or none if the object does not store it."""
    attributes = static.instance_dict(holder)
    if name in attributes:
        return [Step(attributes, name, value)]
    for store_name in static.MODULE_STORES:
        store = attributes.get(store_name, {})
        if name in store:
            return [Step(store, name, value, [store] if is_a(store, dict) else [])]
    return []


def _is_torchs_container(value: object) -> bool:
    """Tell whether this is a module that torch's own code indexes, such as a `ModuleList`."""
    getter = static.class_attribute(type(value), "__getitem__")
    return is_a(value, nn.Module) and getter is not MISSING and static.from_torch(getter)


def size_path(tensor: AccessPath | None, kind: str, axis: int | None) -> AccessPath:
    """Return the path of a tensor's "SIZE", "STRIDE" or "STORAGE_OFFSET"."""
    spellings = {"SIZE": f"shape[{axis}]", "STRIDE": f"stride({axis})"}
    return local_path(f"{tensor}.{spellings.get(kind, 'storage_offset()')}")


def _member_path(base: AccessPath, module: object, name: str) -> AccessPath:
    """Return the path of a module's weight or child, as its kind of container is used."""
    if is_a(module, nn.ModuleList, nn.ParameterList) and name.isdigit():
        return AccessPath(base, "entry", int(name))
    if is_a(module, nn.ModuleDict, nn.ParameterDict):
        return AccessPath(base, "entry", name)
    return AccessPath(base, "child" if is_a(module, nn.Sequential) else "attr", name)


def _attribute(base: Location, name: str) -> Location:
    if base.path is None:
        return base
    if name in (fields := static.field_names(type(base.value))):
        return _item(base, fields.index(name))
    value = static.stored(base.value, name)
    if value is MISSING and base.value is not MISSING:
        cls = base.value if is_a(base.value, type) else type(base.value)
        value = static.class_attribute(cls, name)
    return base._replace(path=AccessPath(base.path, "attr", name), value=value)


def _item(base: Location, key: object, position: int = 0) -> Location:
    if base.path is None:
        return base
    container = base.value
    if is_a(container, nn.Module, _Slice):  # Up to 2.4, containers are indexed as the user does.
        return base._replace(
            path=AccessPath(base.path, "entry", key), value=_member(container, key)
        )
    value = MISSING
    if is_a(container, dict):
        value = dict.get(container, key, MISSING)
    elif is_a(container, list, tuple) and type(key) is int:
        kind = list if is_a(container, list) else tuple
        if key < kind.__len__(container):
            value = kind.__getitem__(container, key)
    return base._replace(path=item_path(base.path, container, key, position), value=value)


def _member(container: Any, key: Any) -> object:
    """Return what indexing a module gives, without running code of the user's."""
    is_slice = type(key) is tuple and key[:1] == (slice,)  # Dynamo stores its class and arguments.
    if type(container) is not _Slice:
        if not _is_torchs_container(container) or not (is_slice or type(key) is int):
            return static.stored(container, str(key))
        container = _Slice(container, range(len(container)))
    try:
        if is_slice:
            return container._replace(indices=container.indices[slice(*key[1])])
        return container.whole[container.indices[key]]
    except NOT_FOUND:
        return MISSING


def prefixes(source: Source) -> list[Source]:
    """Return the source and each one that it builds on. The last is that of a variable."""
    way = [source]
    while is_chained(way[-1]):
        way.append(way[-1].base)
    return way


def is_chained(source: Source) -> bool:
    """Tell whether the source is a step from another one, which is its `base`."""
    return isinstance(source, torch._guards.ChainedSource)


def variable_of(source: Source) -> Source:
    """Return the source of the variable at which this one starts."""
    return prefixes(source)[-1]


def is_from_variable(source: Source) -> bool:
    """Tell whether the source starts at a local or a global variable, and is no constant."""
    return Locator({}, {})(source).path is not None


def is_gradient(source: Source) -> bool:
    """Tell whether the source is the `grad` of a tensor."""
    while type(source).__name__.endswith(_TRANSPARENT):
        source = source.base
    return _member_of(source) in ("grad", "_grad")


def attribute_source(source: Source, name: str) -> Source:
    return torch._dynamo.source.AttrSource(source, name)


def dimension_source(tensor: Source, kind: str, axis: int | None) -> Source:
    """Return the source of a tensor's "SIZE", "STRIDE" or "STORAGE_OFFSET"."""
    sources = torch._dynamo.source
    return sources.TensorPropertySource(tensor, sources.TensorProperty[kind], axis)


def weight_source(layer_source: Source, dotted_name: str) -> Source:
    """Return a source for a layer's weight. AOTAutograd wants it unlike any direct use's."""
    *children, name = dotted_name.split(".")
    for child in children:
        layer_source = torch._dynamo.source.AttrSource(layer_source, child)
    return torch._dynamo.source.ParamBufferSource(layer_source, name)
