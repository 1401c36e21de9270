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
        self._members: dict[Path, dict[Any, tuple[int, Any]]] = {}
        # The compiled callable, where the frame is Dynamo's wrapper around it.
        self.target = frame.forwards_to if frame else None
        self.code = frame.written_code if frame else None
        # The declared function, where the frame only passes `*args` and `**kwargs` on to it.
        self.function = _forwarded_to(frame) if frame else None
        if self.code and self.function:
            self._passed = inspect.getargs(self.code)
            is_bound = self.target is not None and type(self.target) is not types.FunctionType
            self._skipped = self.code.co_argcount + is_bound
            self.code = self.function.__code__
        self._ranks = {name: rank for rank, name in enumerate(_variables(self.code))}
        variables = frame.locals if frame and not self.function else {}
        self._first_names = {id(variables[n]): n for n in reversed(self._ranks) if n in variables}

    def rebase(self, path: Path) -> Path:
        """The path from the declared function's variables: `args[0]` of a module is `input`."""
        if self.function is None:
            return path
        if path.base is None:
            is_module = path == _local("fn") and _static.is_a(self.target, nn.Module)
            return _local("self") if is_module else path
        if path.base == _local(self._passed.varargs):
            declared = inspect.getargs(self.function.__code__)
            positional = declared.args[self._skipped : self.function.__code__.co_argcount]
            if path.key < len(positional):
                return _local(positional[path.key])
            return Path(_local(declared.varargs or "args"), "item", path.key - len(positional))
        if path.base == _local(self._passed.varkw) and path.key in self._ranks:
            return _local(path.key)
        return path._replace(base=self.rebase(path.base))

    def is_argument(self, path: Path) -> bool:
        """It comes from a parameter, or from a variable that was live at a graph break."""
        root = self.rebase(path).chain()[0]
        enclosed = self._frame.code.co_freevars if self._frame else ()
        return root.step == "local" and (root.key in self._ranks or root.key not in enclosed)

    def earliest(self, path: Path, tensor: Any) -> Path:
        """A tensor that is passed twice is one input. It counts as the first parameter."""
        return _local(self._first_names[id(tensor)]) if id(tensor) in self._first_names else path

    def rank(self, path: Path) -> tuple[Any, ...]:
        """Parameters, other variables, closure variables and globals. Items keep their order."""
        root, *steps = self.rebase(path).chain()
        group = 0 if self.is_argument(path) else 1 if root.step == "local" else 2
        declared = self._ranks.get(root.key, len(self._ranks)) if group == 0 else 0
        own_steps = path.chain()[-len(steps) :] if steps else []
        positions = [(self._member(step)[0], str(step.plain_key)) for step in own_steps]
        return group, declared, root.key, positions

    def _member(self, path: Path) -> tuple[int, Any]:
        """The place of the path's last step in its container, and the value there."""
        if path.base is None:
            frame = self._frame
            scope = {} if frame is None else frame.locals if path.step == "local" else frame.globals
            return 0, scope.get(path.key)
        if path.base not in self._members:
            holder = self._member(path.base)[1]
            own = _static.instance_dict(holder)
            stores = [*(own.get(name, {}) for name in _static.MODULE_STORES), own]
            items = [
                *_static.entries(holder),
                *(item for store in stores for item in store.items()),
            ]
            self._members[path.base] = {key: (n, value) for n, (key, value) in enumerate(items)}
        members, key = self._members[path.base], path.plain_key
        return members.get(key) or members.get(str(key), (0, None))


def _local(name: str | None) -> Path:
    return Path(None, "local", name)


def _forwarded_to(frame: Frame) -> types.FunctionType | None:
    if frame.forwards_to is not None:
        return next(reversed(_decorations(frame.forwards_to)), None)
    code = frame.written_code
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        for target in frame.compiled_callables():
            functions = _decorations(target)
            if any(function.__code__ is code for function in functions[:-1]):
                return functions[-1]
    return None


def _decorations(target: Any) -> list[types.FunctionType]:
    """The function behind a module, method or callable object, then each that it `wraps`."""
    if type(target) is types.MethodType:
        is_call = _static.is_a(target.__self__, nn.Module) and _static.from_torch(target.__func__)
        target = target.__self__ if is_call else target.__func__
    if type(target) is not types.FunctionType:
        name = "forward" if _static.is_a(target, nn.Module) else "__call__"
        target = _static.class_attribute(type(target), name)
    functions: list[types.FunctionType] = []
    while type(target) is types.FunctionType and target not in functions:
        functions.append(target)
        target = vars(target).get("__wrapped__")
    return functions


def _variables(code: types.CodeType | None) -> list[str]:
    """The parameters in declared order, then the other variables by name."""
    if code is None:
        return []
    arguments = inspect.getargs(code)
    count = code.co_argcount
    names = [*arguments.args[:count], arguments.varargs, *arguments.args[count:], arguments.varkw]
    declared = [name for name in names if name]
    return declared + sorted({*code.co_varnames, *code.co_cellvars} - set(declared))
