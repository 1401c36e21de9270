"""The few guards that compat adds, and what it remembers in order not to add too many.

Each time that a guard fails, Dynamo traces again, and after eight times it runs eagerly. So no
guard here tells one model from another while a trace can be shared. The adapter does that.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch import fx, nn
from torch._dynamo import config, exc, symbolic_convert
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import LocalSource
from torch.fx.experimental.symbolic_shapes import guard_int

from .._base.static import is_a
from .examples import example_of, hint, is_symbol
from .frame import Frame, filters_guards
from .modules import FORWARD_HOOKS
from .release import RELEASE
from .sources import Source, attribute_source

# The symbols of the floats that compat has asked Dynamo to trace as constants.
_requested: set[str] = set()


@dataclass
class History:
    """What earlier traces of one function have fixed."""

    # By path: the values of a number, or the shapes of a weight.
    values: dict[str, set[Hashable]] = field(default_factory=dict)
    instances: list[weakref.ref[nn.Module]] = field(default_factory=list)

    def others(self, path: str, value: Hashable) -> int:
        return len(self.values.get(path, set()) - {value})


@dataclass(frozen=True)
class Guards:
    # Symbols to fix at their present value.
    integers: tuple[torch.SymInt, ...] = ()
    # Modules that have no forward hook, and must be traced again when they get one.
    unhooked: tuple[Source, ...] = ()
    # What to add to the history.
    values: Mapping[str, Hashable] = field(default_factory=dict)
    holds_weights: bool = False


def history_of(frame: Frame) -> History:
    """Kept among Dynamo's own notes on the function, so that `torch.compiler.reset` clears it."""
    history: History = frame.output.frame_state.setdefault("compat history", History())
    return history


def install(frame: Frame, guards: Guards) -> None:
    for symbol in guards.integers:
        guard_int(symbol)
    for source in guards.unhooked:
        for store in FORWARD_HOOKS:
            _guard(attribute_source(source, store), "SEQUENCE_LENGTH")
    _remember(frame, guards.values)
    if guards.holds_weights:
        _count_by_instance_when_full(frame)


def _remember(frame: Frame, values: Mapping[str, Hashable]) -> None:
    for path, value in values.items():
        history_of(frame).values.setdefault(path, set()).add(value)


def _count_by_instance_when_full(frame: Frame) -> None:
    """Let unlike instances, such as blocks of twelve widths, go past Dynamo's limit, as on 2.3.

    Dynamo counts a trace that guards a module's identity against that module alone, until the
    module dies. That is worth it only for the last trace that Dynamo would allow anyway.
    """
    name = next((name for name, value in frame.locals.items() if is_a(value, nn.Module)), None)
    if name is None:
        return
    history, module = history_of(frame), frame.locals[name]
    assert isinstance(module, nn.Module)
    others = {id(other) for ref in history.instances if (other := ref()) is not None}
    if len(others - {id(module)}) < config.cache_size_limit - 1:
        history.instances.append(weakref.ref(module))
        return
    _guard(LocalSource(name), "ID_MATCH")
    if sys.version_info >= (3, 12) and getattr(config, "use_recursive_dict_tags_for_guards", False):
        # torch 2.9 to 2.11 skip a module's guards by watching its dictionaries. When the module
        # dies and takes the guards with it, the watcher writes to freed memory. They watch no
        # module that has a guard outside its `__dict__`.
        _guard(attribute_source(LocalSource(name), "__class__"), "ID_MATCH")


def _guard(source: Source, kind: str) -> None:
    install_guard(source.make_guard(getattr(GuardBuilder, kind)))


def can_specialise(node: fx.Node) -> bool:
    """Dynamo could trace again with this float input as a constant, which makes calls cheaper."""
    symbol = _float_symbol(node)
    # FX would write a negative constant there as `-2.0 ** x`.
    is_base = any(
        user.target is operator.pow and user.args[0] is item
        for item in node.users
        for user in item.users
    )
    return (
        symbol is not None
        and not is_base
        and all(user.target == "item" for user in node.users)
        and not symbolic_convert.TensorifyState.should_specialize(symbol)
    )


def may_restart() -> bool:
    """Without `dynamic=True`, a float is an input only once it has changed. A filter could drop
    the guard on a constant."""
    wanted = RELEASE.specialises_floats and not config.assume_static_by_default
    return wanted and not filters_guards()


def restart_with_constants(frame: Frame, floats: Iterable[tuple[str, fx.Node]]) -> NoReturn:
    """Ask for constants in the way that AOTAutograd does. The floats are given by path."""
    for path, node in floats:
        _requested.add(symbol := str(_float_symbol(node)))
        symbolic_convert.TensorifyState.specialize(symbol)
        _remember(frame, {path: hint(example_of(node).item_memo)})
    raise exc.TensorifyScalarRestartAnalysis(restart_reason="compat makes floats constants")


@contextlib.contextmanager
def withdrawing_requests() -> Iterator[None]:
    """Around a compilation. Dynamo would apply a request to every later one, of any backend."""
    is_restarting = False
    try:
        yield
    except exc.RestartAnalysis:
        is_restarting = True
        raise
    finally:
        while _requested and not is_restarting:
            symbolic_convert.TensorifyState.force_specializations.discard(_requested.pop())


def _float_symbol(node: fx.Node) -> str | None:
    memo = getattr(example_of(node), "item_memo", None)
    symbol = memo.node._expr if isinstance(memo, torch.SymFloat) else None
    return str(symbol) if is_symbol(symbol) else None
