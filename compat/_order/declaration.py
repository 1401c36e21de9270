"""The function's declaration: the names that it gives its inputs, and the order that it implies."""

from __future__ import annotations

import inspect
import itertools
import types
from typing import NamedTuple

from torch import nn

from .._base import static
from .._base.paths import AccessPath, ObjectKey, local_path
from .._dynamo.frame import Frame, has_source_file


class _Member(NamedTuple):
    """An item or attribute, and its place in its container."""

    position: int
    value: object


class Declaration:
    """Translates paths from the traced frame's variables to those that the user declared.

    They differ where the frame is a wrapper that passes on `*args` and `**kwargs`.
    """

    def __init__(self, frame: Frame | None) -> None:
        self._frame = frame
        self._members: dict[AccessPath, dict[object, _Member]] = {}
        # The compiled callable, where the frame is Dynamo's wrapper around it.
        self.target = frame.forwards_to if frame else None
        self._wrapper_arguments = frame.outer_arguments() if frame else None
        self.code = frame.written_code if frame else None
        # The declared function, where the frame only passes `*args` and `**kwargs` on to it.
        self.function = _forwarded_to(frame) if frame else None
        if self.code and self.function:
            self._wrapper_parameters = inspect.getargs(self.code)
            is_bound = self.target is not None and type(self.target) is not types.FunctionType
            self._bound_count = self.code.co_argcount + is_bound
            self.code = self.function.__code__
        self._ranks = {name: rank for rank, name in enumerate(_variables(self.code))}
        variables = frame.locals if frame and not self.function else {}
        self._first_names = {id(variables[n]): n for n in reversed(self._ranks) if n in variables}

    def declared_path(self, path: AccessPath) -> AccessPath:
        """Return the path from the declared variables: a module's `args[0]` is `input`."""
        if self.function is None:
            return path
        if path.base is None:
            is_module = path == local_path("fn") and static.is_a(self.target, nn.Module)
            return local_path("self") if is_module else path
        if path.base == local_path(self._wrapper_parameters.varargs):
            declared = inspect.getargs(self.function.__code__)
            positional = declared.args[self._bound_count : self.function.__code__.co_argcount]
            if path.key < len(positional):
                return local_path(positional[path.key])
            return AccessPath(
                local_path(declared.varargs or "args"), "item", path.key - len(positional)
            )
        if path.base == local_path(self._wrapper_parameters.varkw) and path.key in self._ranks:
            return local_path(path.key)
        return path._replace(base=self.declared_path(path.base))

    def naming_path(self, path: AccessPath) -> AccessPath:
        """Return the path from which 2.3 made a name.

        It traced a function with a source file directly, and a module whose `forward` is the
        user's. Anything else it traced through a wrapper, which had `args` and `kwargs`.
        """
        if self._wrapper_arguments is not None and self.code is not None:
            return _through_wrapper(path, self.code, len(self._wrapper_arguments))
        if static.is_a(self.target, nn.Module):
            forward = static.class_attribute(type(self.target), "forward")
            is_direct = forward is nn.Module.forward or not static.from_torch(forward)
        else:
            is_function = type(self.target) is types.FunctionType and self.target is self.function
            is_direct = is_function and not static.from_torch(self.target)
            is_direct = is_direct and self.function is not None and has_source_file(self.function)
        return self.declared_path(path) if is_direct else path

    def is_argument(self, path: AccessPath) -> bool:
        """Tell whether the path starts at a parameter, or at a variable live at a graph break."""
        root = self.declared_path(path).chain()[0]
        enclosed = self._frame.code.co_freevars if self._frame else ()
        return root.step == "local" and (root.key in self._ranks or root.key not in enclosed)

    def first_parameter(self, path: AccessPath, tensor: object) -> AccessPath:
        """Return the path of the first parameter that is this tensor, or `path`."""
        return (
            local_path(self._first_names[id(tensor)]) if id(tensor) in self._first_names else path
        )

    def rank(self, path: AccessPath) -> tuple[int, int, str, list[tuple[int, str]]]:
        """Return a key that sorts parameters, other variables, closures, then globals."""
        root, *steps = self.declared_path(path).chain()
        if self.is_argument(path):
            group = 0
            declared = self._ranks.get(root.key, len(self._ranks))
        else:
            group = 1 if root.step == "local" else 2
            declared = 0
        given_steps = path.chain()[-len(steps) :] if steps else []
        positions = [(self._member(step).position, str(step.plain_key)) for step in given_steps]
        return group, declared, root.key, positions

    def _member(self, path: AccessPath) -> _Member:
        """Return the value at a path, and its place in its container."""
        if path.base is None:
            if self._frame is None:
                return _Member(0, None)
            scope = self._frame.locals if path.step == "local" else self._frame.globals
            return _Member(0, scope.get(path.key))
        if path.base not in self._members:
            container = self._member(path.base).value
            attributes = static.instance_dict(container)
            stores = [*(attributes.get(name, {}) for name in static.MODULE_STORES), attributes]
            items = [
                *static.entries(container),
                *(item for store in stores for item in store.items()),
            ]
            self._members[path.base] = {
                key: _Member(n, value) for n, (key, value) in enumerate(items)
            }
        members = self._members[path.base]
        key = path.plain_key
        if type(key) is ObjectKey:
            return next(itertools.islice(members.values(), key.position, None), _Member(0, None))
        return members.get(key) or members.get(str(key), _Member(0, None))


def _through_wrapper(path: AccessPath, code: types.CodeType, positional: int) -> AccessPath:
    """Rewrite a parameter's path as `args[n]` or `kwargs[name]`, as a wrapper would see it."""
    if path.base is not None:
        return path._replace(base=_through_wrapper(path.base, code, positional))
    parameters = inspect.getargs(code).args
    if path.step != "local" or path.key not in parameters:
        return path
    if parameters.index(path.key) < min(positional, code.co_argcount):
        return AccessPath(local_path("args"), "item", parameters.index(path.key))
    return AccessPath(local_path("kwargs"), "item", path.key)


def _forwarded_to(frame: Frame) -> types.FunctionType | None:
    """Return the function that the frame only passes its arguments on to, if any."""
    if frame.forwards_to is not None:
        return next(reversed(_decorations(frame.forwards_to)), None)
    code = frame.written_code
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        for target in frame.compiled_callables():
            functions = _decorations(target)
            if any(function.__code__ is code for function in functions[:-1]):
                return functions[-1]
    return None


def _decorations(target: object) -> list[types.FunctionType]:
    """Return the function behind a callable, and then each function that it `wraps`."""
    if type(target) is types.MethodType:
        is_call = static.is_a(target.__self__, nn.Module) and static.from_torch(target.__func__)
        target = target.__self__ if is_call else target.__func__
    if type(target) is not types.FunctionType:
        call = static.class_attribute(type(target), "__call__")
        is_forward = static.is_a(target, nn.Module) and static.from_torch(call)
        target = static.class_attribute(type(target), "forward") if is_forward else call
    functions: list[types.FunctionType] = []
    while type(target) is types.FunctionType and target not in functions:
        functions.append(target)
        target = vars(target).get("__wrapped__")
    return functions


def _variables(code: types.CodeType | None) -> list[str]:
    """Return the parameters in declared order, then the other variables by name."""
    if code is None:
        return []
    arguments = inspect.getargs(code)
    count = code.co_argcount
    names = [*arguments.args[:count], arguments.varargs, *arguments.args[count:], arguments.varkw]
    declared = [name for name in names if name]
    return declared + sorted({*code.co_varnames, *code.co_cellvars} - set(declared))
