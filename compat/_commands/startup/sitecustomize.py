"""Python imports this at the start of each process that `python -m compat run` leads to."""

import importlib
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    # The parent may have found compat in its working directory, which is not on the path yet.
    file = os.path.join(os.path.dirname(_FOLDER), "loading.py")
    spec = importlib.util.spec_from_file_location("loading", file)
    assert spec is not None and spec.loader is not None
    loading = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loading)
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    # This file hides any other of its name. That runs first, since it may put torch on the path.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)
        # The child may be another environment's Python, which has no use for compat.
        if all(map(importlib.util.find_spec, ("torch", "wrapt", "xxhash"))):
            folder = loading.folder_of_program(sys.argv[0])
            loading.run_module(folder).redirect_in_child(folder)


_start()
