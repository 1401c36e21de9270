"""Give a custom `torch.compile` backend what torch 2.3 gave it. See `compat.backend`.

Importing this package does not import torch. `python -m compat run -m pytest` imports it before
pytest can, and this word keeps pytest from warning of that: PYTEST_DONT_REWRITE.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._reports.counts import Stats, snapshot
from ._reports.report import Report

if TYPE_CHECKING:
    from ._diagnosis import Diagnosis

__all__ = ["Report", "Stats", "diagnose", "explain", "redirect_imports", "stats", "watch"]
__version__ = "1.5.0"


@contextlib.contextmanager
def watch() -> Iterator[Report]:
    """Collect every graph that wrapped backends receive in the block, also if it raises.

    Dynamo's caches are reset first, so that what has been compiled before is seen too.

    >>> with compat.watch() as report:
    ...     _ = torch.compile(lambda x: x.sin(), backend=compat.backend.eager)(torch.ones(2))
    >>> len(report.graphs)
    1
    """
    from ._reports.watching import reporting

    with reporting() as report:
        yield report


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Call `fn` once, and report what a wrapped backend receives for each of its graphs.

    A function or module that is already compiled keeps its backend and options. Any other gets
    the defaults of `wrap`. Dynamo's caches are reset first, so that every graph is seen.

    >>> report = compat.explain(lambda x, y: y - x, torch.ones(2), torch.zeros(2))
    >>> len(report.graphs)
    1
    """
    import torch

    from ._dynamo.registry import is_compiled
    from .backend import wrap
    from .errors import BackendError

    if not callable(fn):
        raise BackendError(f"Cannot explain {fn!r}. Pass a function or module, then its arguments.")
    with watch() as report:
        (fn if is_compiled(fn) else torch.compile(fn, backend=wrap("eager")))(*args, **kwargs)
    return report


def diagnose(backend: Callable[..., object] | str, program: Callable[[Any], object]) -> Diagnosis:
    """Find out by trial what a backend needs, and which options of `wrap` suit it.

    `program(backend)` compiles with the backend that it is given, and returns tensors. It runs
    about ten times, each after a reset of Dynamo's caches.

    >>> def program(backend):
    ...     return torch.compile(torch.nn.Linear(4, 4), backend=backend)(torch.ones(4))
    >>> compat.diagnose("eager", program).options
    {'reads_graph': True, 'watch_weights': False}
    """
    from . import _diagnosis
    from .errors import BackendError

    if not callable(program):
        raise BackendError(
            f"diagnose got the program {program!r}. Pass a function that takes a backend, compiles "
            "with it, and returns tensors."
        )
    return _diagnosis.diagnose(backend, program, watch)


def stats() -> Stats:
    """Return what wrapped backends have done since the process began. It resets nothing.

    >>> before = compat.stats()
    >>> _ = torch.compile(lambda x: x.sin(), backend=compat.backend.eager)(torch.ones(2))
    >>> compat.stats().compilations - before.compilations
    1
    """
    return snapshot()


def redirect_imports(
    *packages: str, names: Mapping[str, str] | None = None, **options: Any
) -> None:
    """Wrap these packages' backends, and give them `compat.aot` and the names that torch has moved.

    Call it before the packages are imported. Other packages, torch and the files stay as they are.

    Args:
        packages: the names by which the packages are imported.
        names: further rows of the table, from a dotted name in torch to that of its replacement.
        options: those of `wrap`, for the packages' backends.

    >>> compat.redirect_imports("vendor")
    >>> import vendor  # It passes its own backend to torch.compile.
    >>> with compat.watch() as report:
    ...     _ = vendor.optimise(lambda x: x.sin())(torch.ones(2))
    >>> len(report.graphs)
    1
    """
    from ._vendors.hook import redirect
    from ._vendors.names import with_own_rows

    if options:
        from .backend import wrap
        from .errors import OptionError

        try:
            wrap(**options)
        except TypeError as error:
            raise OptionError(
                f"{error}. redirect_imports takes names=, and wrap's options."
            ) from None
    redirect(packages, with_own_rows({} if names is None else names), options)


def __getattr__(name: str) -> Any:
    if name in ("aot", "backend", "errors", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
