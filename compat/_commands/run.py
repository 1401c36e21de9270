"""`python -m compat run`: run a program with packages redirected, also in its child processes."""

from __future__ import annotations

import builtins
import functools
import io
import json
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .._vendors import hook, sources
from .._vendors.names import is_dotted_name, with_own_rows
from ..errors import OptionError

# Tells a child process what to redirect.
_VARIABLE = "COMPAT_REDIRECT"
# On a child's import path, this folder has Python call `redirect_in_child` when it starts.
_STARTUP = Path(__file__).with_name("startup")


def prepare(
    packages: Sequence[str], names: Mapping[str, str], command: Sequence[str], is_module: bool
) -> Callable[[], object]:
    """Set the process up as `python` would for the command, and return the program to call."""
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        raise OptionError("There is nothing to run. Name a script, or a module after -m.")
    target = command[0]
    if not is_module:
        _put_script_on_path(target)
    elif not is_dotted_name(target) or sources.locate(target) is None:
        raise OptionError(f"There is no module {target!r}. Check its name, and install it.")
    hook.redirect(packages, with_own_rows(names), {})
    os.environ[_VARIABLE] = json.dumps([*_inherited(), [packages, names]])
    inherited_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), inherited_path]))
    sys.argv[:] = command
    return functools.partial(_run_as_main, target, is_module)


def _run_as_main(target: str, is_module: bool) -> None:
    """Run the program in a new `__main__`, which stays for its threads and exit handlers.

    The public functions of `runpy` would take that module away when its last line has run.
    """
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        run_module(target)
    elif not _is_one_file(target):
        run_module("__main__", alter_argv=False)
    else:
        main.__file__ = path = os.path.abspath(target)
        content = Path(path).read_bytes()
        code = pkgutil.read_code(io.BytesIO(content))  # None unless it is a `.pyc` file.
        exec(code or compile(content, path, "exec", dont_inherit=True), vars(main))


def _is_one_file(script: str) -> bool:
    """Tell a plain script from a folder or an archive that has a `__main__.py`."""
    return pkgutil.get_importer(script) is None


def _put_script_on_path(script: str) -> None:
    """Put the script's folder on the import path, in the place of the working directory."""
    if not os.path.exists(script):
        raise OptionError(f"There is no file {script!r}. For a module, write -m before its name.")
    folder = str(Path(script).resolve().parent) if _is_one_file(script) else os.path.abspath(script)
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif not _is_one_file(script):
        sys.path.insert(0, folder)


def _inherited() -> list[tuple[list[str], dict[str, str]]]:
    requests: list[tuple[list[str], dict[str, str]]] = json.loads(os.environ.get(_VARIABLE, "[]"))
    return requests


def redirect_in_child() -> None:
    """Redirect what the parent process does. The packages may not be on the import path yet."""
    for packages, names in _inherited():
        hook.install(packages, with_own_rows(names), {})
