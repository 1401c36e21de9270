"""`python -m compat run`: run a program with packages redirected, also in its child processes."""

from __future__ import annotations

import argparse
import atexit
import builtins
import io
import json
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._options import Options, options_from
from .._reports import counts
from .._reports.recordings.pins import read_pins
from .._vendors import hook, loaders, program, sources
from .._vendors.names import is_dotted_name, with_own_rows
from ..errors import CompatError, OptionError

# Tells a child process what to redirect.
_VARIABLE = "COMPAT_REDIRECT"
# On a child's import path, this folder has Python call `redirect_in_child` when it starts.
_STARTUP = Path(__file__).with_name("startup")
_CONSTANTS = {"True": True, "False": False, "None": None}


class Request(NamedTuple):
    """What one `run` command asks of its process and of all their children."""

    packages: Sequence[str]
    names: Mapping[str, str]
    options: Mapping[str, object]
    reports: bool


def run(arguments: argparse.Namespace) -> int:
    """Run the program that the command line names, and return the exit status."""
    command = arguments.program
    command = command[1:] if command[:1] == ["--"] else command
    try:
        options = _parse_options(arguments.option)
        request = Request(arguments.redirect, dict(arguments.name), options, arguments.report)
        _prepare(request, command, arguments.m)
    except CompatError as error:
        print(f"python -m compat: {error}", file=sys.stderr)
        return 2
    try:
        _run_as_main(command[0], arguments.m)
    except BaseException:
        _hide_own_frames()
        raise
    return 0


def _parse_options(texts: Sequence[str]) -> dict[str, object]:
    """Return `wrap`'s options from texts such as `strict=True` or `accept=a,b`."""
    options: dict[str, Any] = {}
    for text in texts:
        name, has_value, value = text.partition("=")
        if not has_value or name not in vars(Options()):
            raise OptionError(
                f"--option got {text!r}. Write NAME=VALUE, such as reads_graph=True, with one of "
                f"wrap's options: {', '.join(sorted(vars(Options())))}."
            )
        if name == "accept":
            options.setdefault(name, []).extend(part.strip() for part in value.split(","))
        elif name == "pins":  # A child may have another working directory.
            options.setdefault(name, []).append(os.path.abspath(value))
        else:
            options[name] = _CONSTANTS.get(value.capitalize(), value)
    options_from(**{**options, "pins": read_pins(options.get("pins", ()))})
    return options


def _prepare(request: Request, command: Sequence[str], is_module: bool) -> None:
    """Set the process up as `python` would for the command, and redirect the packages."""
    if not command:
        raise OptionError("There is nothing to run. Name a script, or a module after -m.")
    target = command[0]
    folder = os.getcwd()
    if not is_module:
        folder = _put_script_on_path(target)
    elif not is_dotted_name(target) or sources.locate(target) is None:
        raise OptionError(f"There is no module {target!r}. Check its name, and install it.")
    hook.redirect(request.packages, with_own_rows(request.names), request.options)
    hook.include_program(folder)
    if request.reports:
        atexit.register(_print_stats, in_child=False)
    os.environ[_VARIABLE] = json.dumps([*_inherited(), request])
    inherited_path = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), inherited_path]))
    sys.argv[:] = command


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
        main.__file__ = os.path.abspath(target)
        exec(_code_of_script(main.__file__), vars(main))


def _code_of_script(path: str) -> types.CodeType:
    content = Path(path).read_bytes()
    compiled: types.CodeType | None = pkgutil.read_code(io.BytesIO(content))
    if compiled:  # It is a `.pyc` file.
        return compiled
    # This gives the warnings and errors that `python` would.
    code = compile(content, path, "exec", dont_inherit=True)
    tree = sources.parse(content, path)
    return loaders.compile_tree(tree, path) if program.rewrite(tree) else code


def _hide_own_frames() -> None:
    """Have Python print the traceback of the program's exception from the program's first frame."""
    print_exception = sys.excepthook

    def print_without_own_frames(
        kind: type[BaseException], error: BaseException, traceback: types.TracebackType | None
    ) -> None:
        while traceback and traceback.tb_frame.f_globals is not globals():
            traceback = traceback.tb_next
        while traceback and traceback.tb_frame.f_globals is globals():
            traceback = traceback.tb_next
        print_exception(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = print_without_own_frames


def _is_one_file(script: str) -> bool:
    """Tell a plain script from a folder or an archive that has a `__main__.py`."""
    return pkgutil.get_importer(script) is None


def _put_script_on_path(script: str) -> str:
    """Put the script's folder on the import path for the working directory, and return it."""
    if not os.path.exists(script):
        raise OptionError(f"There is no file {script!r}. For a module, write -m before its name.")
    folder = str(Path(script).resolve().parent) if _is_one_file(script) else os.path.abspath(script)
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif not _is_one_file(script):
        sys.path.insert(0, folder)
    return folder


def _print_stats(in_child: bool) -> None:
    stats = counts.snapshot()
    if not in_child:
        print(f"compat: {stats}", file=sys.stderr)
    elif stats.compilations or stats.calls_without_backend:
        print(f"compat, in process {os.getpid()}: {stats}", file=sys.stderr)


def _inherited() -> list[Request]:
    return [Request(*fields) for fields in json.loads(os.environ.get(_VARIABLE, "[]"))]


def redirect_in_child(folder: str) -> None:
    """Redirect what the parent process does. The packages may not be on the import path yet."""
    requests = _inherited()
    for request in requests:
        hook.install(request.packages, with_own_rows(request.names), request.options)
    hook.include_program(folder)
    if any(request.reports for request in requests):
        atexit.register(_print_stats, in_child=True)
