"""The function's declaration: the names that it gives its inputs, and the order that it implies."""

from __future__ import annotations

import inspect
import types
from typing import Any

from torch import nn

from .. import _static
from .._dynamo.frame import Frame
from .._paths import Path


class Declaration:
    def __init__(self, frame: Frame | None) -> None:
        self._frame = frame
        self._positions: dict[int, dict[Any, int]] = {}
        self._values: dict[Path, Any] = {}
        self.code = frame.written_code if frame else None
        self.target = frame.forwards_to if frame else None
        # The declared function, where the frame is only Dynamo's wrapper around it.
        self.function = _declared(self.target)
        if self.function:
            self.code = self.function.__code__
        self._ranks = {name: rank for rank, name in enumerate(_variables(self.code))}

    def rebase(self, path: Path) -> Path:
        """The path from the declared function's variables: `args[0]` of a module is `input`."""
        if not self.function or (path.base is None and path[1:] != ("local", "fn")):
            return path
        code = self.function.__code__
        bound = type(self.target) is not types.FunctionType
        positional = code.co_varnames[bound : code.co_argcount]
        if path.base is None:
            return Path(None, "local", "self") if _static.is_a(self.target, nn.Module) else path
        if path.base == (None, "local", "args"):
            if path.key < len(positional):
                return Path(None, "local", positional[path.key])
            rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
            return Path(Path(None, "local", rest), "item", path.key - len(positional))
        if path.base == (None, "local", "kwargs") and path.key in self._ranks:
            return Path(None, "local", path.key)
        return path._replace(base=self.rebase(path.base))

    def is_argument(self, path: Path) -> bool:
        """It comes from a parameter, or from a variable that was live at a graph break."""
        root = self.rebase(path).chain()[0]
        enclosed = self._frame.code.co_freevars if self._frame else ()
        is_own = root.key in self._ranks or root.key not in enclosed
        return root.step == "local" and is_own

    def earliest(self, path: Path, value: Any) -> Path:
        """A tensor that is passed twice is one input. It counts as the first parameter."""
        variables = self._frame.locals if self._frame and not self.function else {}
        name = next((name for name in self._ranks if variables.get(name) is value), None)
        return Path(None, "local", name) if name else path

    def rank(self, path: Path) -> tuple[Any, ...]:
        """Parameters, other variables, closure variables and globals. Items keep their order."""
        root, *steps = self.rebase(path).chain()
        group = 0 if self.is_argument(path) else 1 if root.step == "local" else 2
        start = (self._ranks.get(root.key, len(self._ranks)), len(root.key) * (not group), root.key)
        prefixes = path.chain()
        return (
            group,
            start,
            [self._position(step) for step in prefixes[len(prefixes) - len(steps) :]],
        )

    def _position(self, path: Path) -> tuple[int, str]:
        assert path.base is not None
        holder = self._value(path.base)
        if id(holder) not in self._positions:
            own = _static.instance_dict(holder)
            stores = [own.get(store, {}) for store in _static.MODULE_STORES]
            keys = [key for key, _ in _static.entries(holder)] or [
                k for s in (*stores, own) for k in s
            ]
            self._positions[id(holder)] = {key: n for n, key in enumerate(keys)}
        key = path.plain_key
        return key if type(key) is int and not _static.is_a(holder, dict) else self._positions[
            id(holder)
        ].get(key, 0), str(key)

    def _value(self, path: Path) -> Any:
        if path not in self._values:
            if path.base is None:
                scope = self._frame and (
                    self._frame.locals if path.step == "local" else self._frame.globals
                )
                found = (scope or {}).get(path.key)
            elif path.step in ("item", "field"):
                key = path.plain_key
                found = dict(_static.entries(self._value(path.base))).get(key)
            else:
                found = _static.stored(self._value(path.base), str(path.plain_key))
            self._values[path] = found
        return self._values[path]


def _declared(target: Any) -> types.FunctionType | None:
    """The Python function behind a module, method or callable object, without its decorators."""
    if type(target) is types.MethodType:
        is_call = _static.is_a(target.__self__, nn.Module) and "call" in target.__name__
        target = target.__self__ if is_call else target.__func__
    if target is not None and type(target) is not types.FunctionType:
        name = "forward" if _static.is_a(target, nn.Module) else "__call__"
        target = _static.class_attribute(type(target), name)
    while type(target) is types.FunctionType and "__wrapped__" in vars(target):
        target = vars(target)["__wrapped__"]
    return target if type(target) is types.FunctionType else None


def _variables(code: types.CodeType | None) -> list[str]:
    """The parameters in declared order, then the other variables by name."""
    if code is None:
        return []
    arguments = inspect.getargs(code)
    count = code.co_argcount
    names = [*arguments.args[:count], arguments.varargs, *arguments.args[count:], arguments.varkw]
    declared = [name for name in names if name]
    return declared + sorted({*code.co_varnames, *code.co_cellvars} - set(declared))
