"""Turn `auto_functionalized_v2` into `auto_functionalized`, as 2.3 wrapped a custom operator.

The second version takes the bases of the written arguments, with keywords that say which part of
each is meant, and returns the new bases. The first takes and returns the parts themselves.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import fx

from .._dynamo.aten import graphs as aten
from .rewriting import Context, Outcome, decompose_if_requested, inherited_meta

ops = torch.ops.aten


class _Part(NamedTuple):
    """How to take a written argument from its base, and how to put its new value back."""

    take: aten.Operator
    put_back: aten.Operator
    args: tuple[fx.node.Argument, ...]


def to_first_version(node: fx.Node, context: Context) -> Outcome:
    """Rewrite the node, unless written arguments share a base or come in a list."""
    keywords: dict[str, Any] = dict(node.kwargs)
    bases = keywords.pop("_all_bases")
    arguments = aten.schema_of(node.args[0]).arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    indices = [keywords.pop(f"_{name}_base_index", None) for name in written]
    parts = [_part(name, keywords) for name in written]
    if indices != list(range(len(bases))) or any(name.startswith("_") for name in keywords):
        return Outcome.KEPT
    values = list(node.meta["val"])
    views = []
    first_base = len(values) - len(bases)
    for position, (name, base, part) in enumerate(
        zip(written, bases, parts, strict=True), first_base
    ):
        keywords[name] = base
        if part is None:
            continue
        with node.graph.inserting_before(node):
            keywords[name] = _call(part.take, (base, *part.args), node)
        views.append(keywords[name])
        values[position] = keywords[name].meta["val"].clone()
        for item in [user for user in node.users if user.args[1] == position]:
            item.meta["val"] = values[position]
            aten.add_tensor_meta(item)
            with node.graph.inserting_after(item):
                whole = _call(part.put_back, (base, item, *part.args), node)
            views.append(whole)
            item.replace_all_uses_with(whole, lambda user, whole=whole: user is not whole)  # type: ignore[misc]
    node.target = torch.ops.higher_order.auto_functionalized
    node.meta["val"] = tuple(values)
    node.kwargs = {a.name: keywords[a.name] for a in arguments if a.name in keywords}
    for added in views:
        decompose_if_requested(added, context)
    return Outcome.DONE


def _part(name: str, keywords: dict[str, Any]) -> _Part | None:
    """Pop the keywords that say which view of its base an argument is. None means all of it."""
    keywords.pop(f"_{name}_alias", None)
    if f"_{name}_slice_dim" in keywords:
        args = [keywords.pop(f"_{name}_slice_{key}") for key in ("dim", "start", "end")]
        return _Part(ops.slice.Tensor, ops.slice_scatter.default, tuple(args))
    if f"_{name}_size" in keywords:
        args = [keywords.pop(f"_{name}_{key}") for key in ("size", "stride", "storage_offset")]
        return _Part(ops.as_strided.default, ops.as_strided_scatter.default, tuple(args))
    return None


def _call(
    operator: aten.Operator, args: tuple[fx.node.Argument, ...], neighbour: fx.Node
) -> fx.Node:
    """Add a node with its example value, and copy the stack trace of the node beside it."""
    node = neighbour.graph.call_function(operator, args)
    node.meta = inherited_meta(neighbour)
    node.meta["val"] = operator(*fx.map_arg(args, lambda operand: operand.meta["val"]))
    aten.add_tensor_meta(node)
    return node
