"""Python imports this at the start of each process that `python -m compat run` leads to."""

import importlib
import importlib.util
import os
import sys


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    # The child may be another environment's Python, which has no use for compat.
    if all(map(importlib.util.find_spec, ("torch", "wrapt"))):
        # The parent may have found compat in its working directory, which is not on the path yet.
        sys.path.append(os.path.normpath(os.path.join(folder, "..", "..", "..")))
        try:
            run = importlib.import_module("compat._commands.run")
        finally:
            sys.path.pop()
        run.redirect_in_child()
    # This file hides any other of its name, which must still run.
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = this


_start()
