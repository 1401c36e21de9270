"""Give a `torch.compile` backend the arguments that torch 2.3 gave it.

`wrap(backend)` stands in for a backend. `from compat.backend import NAME` gives any backend that
is registered with Dynamo, wrapped. `inputs(gm)` tells a backend what each placeholder is.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
from collections.abc import Callable, Iterable
from typing import overload

from torch import fx

from ._options import Floats, Order, Sizes, Weights, options_from
from ._records import Input
from ._reports.recordings.pins import read_pins
from ._runtime.origin import graph_inputs
from ._wrapper import Backend, wrapper_for
from .errors import BackendError, OptionError

__all__ = ["Backend", "Input", "inputs", "wrap"]

Pins = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_DECORATOR = object()


@overload
def wrap(
    backend: Callable[..., object] | str,
    *,
    order: Order = ...,
    weights: Weights = ...,
    floats: Floats = ...,
    sizes: Sizes = ...,
    pins: Pins | None = ...,
    strict: bool = ...,
    isolate: bool | None = ...,
    accept: Iterable[str] | str = ...,
    spell_out: bool = ...,
    watch_weights: bool = ...,
    reads_graph: bool | None = ...,
) -> Backend: ...


@overload
def wrap(
    *,
    order: Order = ...,
    weights: Weights = ...,
    floats: Floats = ...,
    sizes: Sizes = ...,
    pins: Pins | None = ...,
    strict: bool = ...,
    isolate: bool | None = ...,
    accept: Iterable[str] | str = ...,
    spell_out: bool = ...,
    watch_weights: bool = ...,
    reads_graph: bool | None = ...,
) -> Callable[[Callable[..., object]], Backend]: ...


def wrap(
    backend: object = _DECORATOR,
    *,
    order: Order = "2.3",
    weights: Weights = "modules",
    floats: Floats = "constants",
    sizes: Sizes = "inputs",
    pins: Pins | None = None,
    strict: bool = False,
    isolate: bool | None = None,
    accept: Iterable[str] | str = (),
    spell_out: bool = False,
    watch_weights: bool = True,
    reads_graph: bool | None = None,
) -> object:
    """Wrap a backend, so that it receives torch 2.3's arguments. Also a decorator.

    Args:
        backend: a callable, a name registered with Dynamo, or "package.module:attribute".
        order: "2.3", "signature" (the function's declaration) or "native" (this torch's).
        weights: "modules" (`call_module` and `get_attr` nodes), "attributes" (`get_attr` only)
            or "inputs" (as this torch gives them).
        floats: "constants", or "inputs" (as this torch gives them).
        sizes: "inputs" (as on 2.3), or "tensors" (no input for a size that a tensor has).
        pins: a recording, a folder of them or a list of either, whose orders win over `order`.
        strict: raise CompatError instead of warning with CompatWarning.
        isolate: call the backend outside Dynamo's tracing context, for one that makes its own
            FakeTensorMode. The default is True for OpenVINO.
        accept: the names of warnings to let pass, also under `strict`.
        spell_out: write RMS norms and grouped-query attention in operators that 2.3 had.
        watch_weights: compile again when weights that the backend has copied are updated. Pass
            False if it reads the model's own tensors, or if the weights never change.
        reads_graph: the backend binds no input or output by position, so it also gets the graphs
            that are not as on 2.3. The default is True for torch's own and for known vendors'.

    >>> @wrap
    ... def backend(gm, example_inputs):
    ...     print([node.target for node in gm.graph.nodes if node.op == "placeholder"])
    ...     return gm.forward
    >>> matmul = torch.compile(lambda x, y: torch.matmul(x, y), backend=backend)
    >>> _ = matmul(torch.ones(2, 3), torch.ones(3, 4))
    ['L_x_', 'L_y_']
    """
    options = options_from(
        order=order,
        weights=weights,
        floats=floats,
        sizes=sizes,
        pins=() if pins is None else read_pins(pins),
        strict=strict,
        isolate=isolate,
        accept=accept,
        spell_out=spell_out,
        watch_weights=watch_weights,
        reads_graph=reads_graph,
    )
    if backend is _DECORATOR:
        return functools.partial(wrapper_for, options=options)
    return wrapper_for(backend, options)


def inputs(gm: fx.GraphModule) -> list[Input]:
    """Return one record for each placeholder, in order. Call it inside any backend.

    >>> @wrap
    ... def backend(gm, example_inputs):
    ...     print([(item.kind, item.path) for item in inputs(gm)])
    ...     return gm.forward
    >>> _ = torch.compile(lambda xs: xs[0] + xs[1], backend=backend)([torch.ones(2), torch.ones(2)])
    [('argument', 'xs[0]'), ('argument', 'xs[1]')]
    """
    if not isinstance(gm, fx.GraphModule):
        raise BackendError(
            f"inputs() got a {type(gm).__name__}. Pass the GraphModule that the backend receives."
        )
    return graph_inputs(gm)


def __getattr__(name: str) -> Backend:
    if name.startswith("__"):
        raise AttributeError(name)
    try:
        return wrap(name)
    except OptionError as error:
        # `from ... import` would replace an AttributeError, and its suggestions with it.
        caller = sys._getframe(1)
        importing = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "IMPORT_FROM"
        raise (ImportError if importing else AttributeError)(str(error)) from None
