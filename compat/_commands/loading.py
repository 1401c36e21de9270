"""Load compat for a program that may have a module named `compat` of its own.

A child process runs this file before it can import compat, so it uses the standard library alone.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_INIT_FILE = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "__init__.py"
)
_OTHER_NAME = "dynamo_compat"


def folder_of_program(first_argument: str) -> str:
    """Return the folder that Python puts first on the import path, given its `sys.argv[0]`."""
    if first_argument in ("", "-", "-c", "-m"):
        return os.getcwd()
    path = os.path.realpath(first_argument)
    return path if os.path.isdir(path) else os.path.dirname(path)


def run_module(folder: str) -> ModuleType:
    """Return compat's module `run`, under another name if the program in this folder needs ours."""
    found = importlib.machinery.PathFinder.find_spec("compat", [folder, *sys.path])
    is_ours = found is None or not found.origin or os.path.samefile(found.origin, _INIT_FILE)
    name = "compat" if is_ours else _OTHER_NAME
    if not is_ours:
        for loaded in [key for key in sys.modules if key.partition(".")[0] == "compat"]:
            del sys.modules[loaded]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, _INIT_FILE)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return importlib.import_module(f"{name}._commands.run")
