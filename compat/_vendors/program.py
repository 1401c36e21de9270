"""Wrap a redirected package's backend where the user's own program gives it to torch.

Only calls such as `torch.compile(model, backend=vendor.backend)` change. The program's other uses
of torch are not redirected.
"""

from __future__ import annotations

import ast
import functools
import os
from pathlib import Path
from types import CodeType
from typing import Any

from .._base.problem import Problem, Reason
from .._base.reporter import Reporter
from . import calls
from .fallbacks import last_name
from .names import ROOT, TORCH_PACKAGES
from .packages import Package, package_of

_TAKE_A_BACKEND = ("compile", "optimize", "optimize_assert", "register_backend")
# The folders of the scripts that `python -m compat run` has led to.
folders: set[Path] = set()


def may_have(module: str) -> bool:
    """Tell quickly whether a module of this name may be beside the script."""
    first = module.partition(".")[0]
    return any(
        os.path.lexists(f"{folder / first}{end}") for folder in folders for end in ("", ".py")
    )


def may_give_a_backend(source: str) -> bool:
    """Tell quickly whether a file could need rewriting."""
    return any(word in source for word in ("backend", *_TAKE_A_BACKEND))


def is_part(file: str, module: str) -> bool:
    """Tell whether this module was found beside the script, or in a package that is beside it."""
    if module.partition(".")[0] in (ROOT, *TORCH_PACKAGES):
        return False
    path = Path(file).absolute()
    depth = module.count(".") + (path.stem == "__init__")
    return depth < len(path.parents) and path.parents[depth].resolve() in folders


def rewrite(tree: ast.Module) -> bool:
    """Have each call that may give torch a backend go through `adapted`. Return if there is one."""
    if not folders:  # On torch 2.3 nothing is redirected.
        return False
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and _may_pass(node)]
    for call in found:
        # The program gets no new global, since its functions may be pickled by value.
        source = f"__import__({__name__!r}, fromlist=['*']).adapted(None)"
        adapter: Any = ast.parse(source, mode="eval").body
        for node in ast.walk(adapter):
            ast.copy_location(node, call.func)
        adapter.args = [call.func]
        call.func = adapter
    return bool(found)


def _may_pass(call: ast.Call) -> bool:
    """Tell whether the call may give torch a backend as an object."""
    name = last_name(call.func)
    given = [keyword.value for keyword in call.keywords if keyword.arg == "backend"]
    if name in _TAKE_A_BACKEND:
        given += [keyword.value for keyword in call.keywords if keyword.arg is None]
    if name in _TAKE_A_BACKEND[1:]:
        given += call.args[:1]
    return not all(isinstance(value, ast.Constant) for value in given)


def adapted(callee: Any) -> Any:
    """Return the function to call in the place of this one."""
    return calls.with_wrapped_backend(callee, _wrapped_if_redirected)


def _wrapped_if_redirected(backend: Any) -> Any:
    package = _package_of_backend(backend)
    return calls.wrapped(package, backend) if package else backend


def _package_of_backend(backend: object) -> Package | None:
    """Return the redirected package that defines this backend, unless it is wrapped."""
    from .._dynamo import registry
    from ..backend import Backend

    if type(backend) is Backend:
        return None
    return next(filter(None, map(package_of, registry.defining_modules(backend))), None)


@functools.cache
def warn_of_bare_backends(_: object) -> None:
    """Have Dynamo tell compat of each function that it compiles, before that code runs."""
    from .._dynamo import registry

    registry.after_each_compilation(_warn_if_bare)


def _warn_if_bare(code: CodeType, backend: object) -> None:
    from .._base.function import TracedFunction
    from .._dynamo.release import RELEASE

    package = None if RELEASE.is_reference else _package_of_backend(backend)
    if package is not None:
        text = (
            f"a backend of {package.name} has reached Dynamo without compat, so it gets this "
            "torch's graph and may compute wrong numbers"
        )
        remedy = "pass compat.backend.wrap(backend) where the backend is given to torch"
        function = TracedFunction(code, code.co_filename, code.co_firstlineno, code.co_name)
        _reporter_of(package.name).report(function, [Problem(Reason.BARE_BACKEND, text, remedy)])


@functools.cache
def _reporter_of(name: str) -> Reporter:
    package = package_of(name)
    options: Any = package.options if package else {}
    return Reporter(options.get("accept", ()), options.get("strict", False))
