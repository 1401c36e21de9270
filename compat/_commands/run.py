"""`python -m compat run`: run a program with packages redirected, also in its child processes."""

from __future__ import annotations

import functools
import json
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .._redirect import hook, sources
from .._redirect.names import is_dotted_name, with_own_rows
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
    if is_module:
        if not is_dotted_name(target) or sources.locate(target) is None:
            raise OptionError(f"There is no module {target!r}. Check its name, and install it.")
        program = functools.partial(runpy.run_module, target, run_name="__main__", alter_sys=True)
    else:
        _put_script_on_path(target)
        program = functools.partial(runpy.run_path, target, run_name="__main__")
    hook.redirect(packages, with_own_rows(names), {})
    os.environ[_VARIABLE] = json.dumps([*_inherited(), [packages, names]])
    inherited_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), inherited_path]))
    sys.argv[:] = command
    return program


def _put_script_on_path(script: str) -> None:
    """Put the script's folder on the import path, in the place of the working directory."""
    if not os.path.exists(script):
        raise OptionError(f"There is no file {script!r}. For a module, write -m before its name.")
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        is_file = pkgutil.get_importer(script) is None  # Else a folder or an archive.
        sys.path[0] = str(Path(script).resolve().parent) if is_file else os.path.abspath(script)


def _inherited() -> list[tuple[list[str], dict[str, str]]]:
    requests: list[tuple[list[str], dict[str, str]]] = json.loads(os.environ.get(_VARIABLE, "[]"))
    return requests


def redirect_in_child() -> None:
    """Redirect what the parent process does. The packages may not be on the import path yet."""
    for packages, names in _inherited():
        hook.install(packages, with_own_rows(names), {})
