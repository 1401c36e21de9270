"""Give a later compilation the symbols of an earlier trace, with the values of another call."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import fx

from ..examples import SYMBOLIC, storages

if TYPE_CHECKING:
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

# The attributes in which a ShapeEnv keeps what it knows of its symbols. No release has them all.
_VALUE_TABLES = ("var_to_val", "backed_var_to_val")
_TABLES = (
    *_VALUE_TABLES,
    *("var_to_range", "var_to_range_sloc", "var_to_sources", "var_to_stack", "source_to_var"),
    *("replacements", "replacements_slocs", "divisible", "size_like", "var_to_hint_override"),
    *("unique_ids", "name_to_symbol", "unbacked_inputs", "unbacked_alloc_order"),
    *("unbacked_renamings", "unbacked_symint_counter", "unbacked_symfloat_counter"),
    *("_replacements_version_counter", "_var_to_range_version_counter"),
)


def detached_like(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Return an alias without history. It requires a gradient, and is a leaf, if `model` does."""
    alias = tensor.detach().requires_grad_(model.requires_grad)
    with torch.enable_grad():  # Any `grad_fn` will do, and this one keeps the storage.
        return alias if model.is_leaf else torch._C._functions.DelayedError("fake", 1)(alias)  # type: ignore[no-any-return]


def guarded_symbols(old_env: ShapeEnv, new_env: ShapeEnv) -> set[sympy.Symbol]:
    """Return the symbols on whose values the new ShapeEnv relies, and the old one did not."""
    symbols = {symbol for guard in new_env.guards for symbol in guard.expr.free_symbols}
    symbols |= {
        s for s, span in old_env.var_to_range.items() if new_env.var_to_range.get(s) != span
    }
    symbols |= new_env.replacements.keys() - old_env.replacements.keys()
    return {symbol for symbol in symbols if not new_env.is_unbacked_symint(symbol)}


class SymbolCopier:
    """Copies symbolic numbers and fake tensors from an old ShapeEnv to that of `fake_mode`.

    The symbols stay the same, and so does all that is known of them, since the old trace's guards
    still hold. Only their values change, to those in `values`.
    """

    def __init__(
        self, old_env: ShapeEnv, fake_mode: Any, values: Mapping[sympy.Symbol, float]
    ) -> None:
        self._old_env = old_env
        self._env = fake_mode.shape_env
        self.fake_mode = fake_mode
        for name in vars(old_env).keys() & _TABLES:
            setattr(self._env, name, copy.copy(getattr(old_env, name)))
        (self._values,) = (vars(self._env)[name] for name in vars(self._env).keys() & _VALUE_TABLES)
        self._values.update({s: _to_sympy(v) for s, v in values.items() if s in self._values})
        # A jagged tensor's ragged size is no number, but a SymInt that only equals itself.
        self._ragged_sizes = {s: v for s, v in values.items() if isinstance(v, torch.SymInt)}
        self._env._update_version_counter()
        self._tensors: dict[int, torch.Tensor] = {}
        self._storages: dict[object, torch.Tensor] = {}

    def number(self, expression: sympy.Basic, kind: type) -> Any:
        """Return a symbolic int, float or bool for a sympy expression."""
        value = sympy.sympify(expression.xreplace(self._values))
        hint = None if value.free_symbols or value.has(_ragged_size_class()) else kind(value)
        hint = self._ragged_sizes.get(expression, hint)
        symbolic_class = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind]
        return symbolic_class(fx.experimental.sym_node.SymNode(expression, self._env, kind, hint))

    def example(self, value: object) -> Any:
        """Return a copy of a node's example value. Tensor subclasses and sparse tensors stay."""
        if isinstance(value, SYMBOLIC):
            return self.number(value.node._expr, value.node.pytype)
        if type(value) is torch._subclasses.FakeTensor and value.layout is torch.strided:
            if id(value) not in self._tensors:
                self._tensors[id(value)] = self._tensor(value)
            return self._tensors[id(value)]
        if type(value) is torch.Size:
            return torch.Size(map(self.example, value))
        return (
            torch.utils._pytree.tree_map(self.example, value)
            if isinstance(value, (tuple, list)) and value
            else value
        )

    def _tensor(self, old: torch.Tensor) -> torch.Tensor:
        shape, strides, offset = self.example((list(old.shape), old.stride(), old.storage_offset()))
        storage = *storages(old), old.dtype
        with self.fake_mode, self._env.suppress_guards():
            if storage in self._storages:
                new = self._storages[storage].as_strided(shape, strides, offset)
            else:
                new = torch.empty_strided(shape, strides, dtype=old.dtype, device=old.device)
                self._storages[storage] = new
            return detached_like(new, old)

    def renew_examples(self, gm: fx.GraphModule) -> None:
        """Replace the example value of each node, in subgraphs too."""
        for part in gm.modules():
            if not isinstance(part, fx.GraphModule):
                continue
            for node in part.graph.nodes:
                if "example_value" in node.meta:
                    node.meta["example_value"] = self.example(node.meta["example_value"])

    def symbolic_context(self, old: Any, old_fake: torch.Tensor, tensor: torch.Tensor) -> Any:
        """Return a context with which a real tensor gets the symbols that `old_fake` has."""
        symbols = old.shape_env_to_source_to_symbol_cache.get(id(self._old_env), {})
        is_dynamic = any(getattr(value, "free_symbols", ()) for value in symbols.values())
        cache = {id(self._env): dict(symbols) if is_dynamic else {}}
        changes: dict[str, Any] = {"shape_env_to_source_to_symbol_cache": cache}
        changes["view_base_context"] = self._base_context(old, old_fake._base, tensor._base)
        if isinstance(old, fx.experimental.symbolic_shapes.SubclassSymbolicContext):
            changes["inner_contexts"] = {
                name: self.symbolic_context(inner, getattr(old_fake, name), getattr(tensor, name))
                for name, inner in old.inner_contexts.items()
            }
        return dataclasses.replace(old, **changes)

    def _base_context(
        self, old: Any, old_base: torch.Tensor | None, base: torch.Tensor | None
    ) -> object:
        """Return the context for a view's base, whose shape no guard has compared with the old."""
        if base is None:
            return None
        if old_base is not None and old.view_base_context is not None:
            with self._env.suppress_guards():
                if self.example(old_base.shape) == base.shape:
                    return self.symbolic_context(old.view_base_context, old_base, base)
        shapes = fx.experimental.symbolic_shapes
        return shapes.StatelessSymbolicContext([shapes.DimDynamic.STATIC] * base.dim())


def _to_sympy(value: object) -> sympy.Basic:
    if isinstance(value, torch.SymInt):
        return _ragged_size_class()(value.node.nested_int(), coeff=value.node.nested_int_coeff())
    return sympy.sympify(value)


def _ragged_size_class() -> type[sympy.Basic]:
    """Return the sympy class that stands for the ragged size of a jagged tensor."""
    from torch.utils._sympy.singleton_int import SingletonInt

    return SingletonInt
