"""Read dynamic sizes from tensors and compute with Python's operators, as torch 2.3 did."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import fx

from ..._dynamo.examples import example_of, expression, is_scalar
from ..._dynamo.graphs import is_erased
from ..._dynamo.operators import name_of
from ..draft import Draft, Topic, replace_uses

NEW_ARITHMETIC = ("torch.Size", "torch.sym_sum")


@dataclass(frozen=True)
class Read:
    """A way to read a size, a stride or the offset from a tensor."""

    tensor: str
    method: str
    axis: int | None
    # The method's arguments. Without any, `size` gives the whole shape, which is then indexed.
    args: tuple[int | None, ...] = ()
    kwargs: tuple[tuple[str, int], ...] = ()
    # The node that came last before the code asked.
    after: str | None = None


@dataclass(frozen=True)
class ReadSizes:
    topic: ClassVar[Topic] = "sizes"
    # By expression: an input that has it, and then each time that the code asked for it.
    reads: Mapping[Hashable, tuple[Read, ...]]
    size_inputs: frozenset[str]

    def apply(self, draft: Draft) -> None:
        positions = draft.positions()
        # The size inputs, and the numbers that are computed from them alone.
        derived = dict.fromkeys(draft.nodes[name] for name in self.size_inputs)
        made: dict[tuple[object, ...], fx.Node] = {}
        for user in list(positions):
            operands = user.all_input_nodes
            if operands and _is_arithmetic(user) and all(one in derived for one in operands):
                derived[user] = None
            for operand in filter(derived.__contains__, operands):
                if read := self._latest(operand, user, draft, positions):
                    tensor = draft.nodes[read.tensor]
                    key = tensor, read.method, read.axis, read.args, read.kwargs
                    if key not in made:
                        made[key] = _insert_read(tensor, read, operand, user)
                        draft.note_translation("a size input", f".{read.method}")
                    user.replace_input_with(operand, made[key])
        shapes = [node.all_input_nodes[0] for node in made.values() if node.op == "call_function"]
        for node in [*reversed(derived), *made.values(), *shapes]:
            if not node.users and node.op != "placeholder":
                draft.graph.erase_node(node)
        for node in list(draft.graph.nodes):
            if node.op == "call_function" and name_of(node) in NEW_ARITHMETIC:
                _spell_out(node, draft)

    def _latest(
        self, size: fx.Node, user: fx.Node, draft: Draft, positions: dict[fx.Node, int]
    ) -> Read | None:
        value = example_of(size)
        reads = self.reads.get(expression(value), ()) if isinstance(value, torch.SymInt) else ()
        for read in reversed(reads):
            tensor, after = draft.nodes[read.tensor], draft.surviving(read.after)
            # A tensor from inside a layer is gone, and its name now stands for the layer's result.
            is_same = example_of(tensor) is draft.examples[read.tensor] and not is_erased(tensor)
            if is_same and max(positions[tensor], positions[after or tensor]) < positions[user]:
                return read
        return None


def _is_arithmetic(node: fx.Node) -> bool:
    is_builtin = name_of(node).startswith(("operator.", "math.", "torch.sym_", "torch.Size"))
    return node.op == "call_function" and is_builtin and is_scalar(node)


def _insert_read(tensor: fx.Node, read: Read, size: fx.Node, user: fx.Node) -> fx.Node:
    with user.graph.inserting_before(user):
        node = user.graph.call_method(read.method, (tensor, *read.args), dict(read.kwargs))
        if read.axis is not None and not read.args and not read.kwargs:
            shape = _described(node, user, example_of(tensor).shape)
            node = user.graph.call_function(operator.getitem, (shape, read.axis))
    return _described(node, user, example_of(size))


def _described(node: fx.Node, like: fx.Node, example: object) -> fx.Node:
    node.meta = {k: like.meta[k] for k in ("stack_trace", "nn_module_stack") if k in like.meta}
    node.meta.update(example_value=example, source_fn_stack=[(node.name, node.target)])
    return node


def _spell_out(node: fx.Node, draft: Draft) -> None:
    def add(left: fx.Node | int, right: fx.Node | int) -> fx.Node:
        a, b = (example_of(v) if isinstance(v, fx.Node) else v for v in (left, right))
        return _described(node.graph.call_function(operator.add, (left, right)), node, a + b)

    items = node.args[0] if len(node.args) == 1 else node.args
    if not isinstance(items, (list, tuple)) or not items:
        return
    if node.target is not torch.Size:
        with node.graph.inserting_before(node):
            replace_uses(node, functools.reduce(add, items))
    elif all(map(_takes_a_tuple, node.users)):
        replace_uses(node, tuple(items))
    else:
        return
    draft.note_translation(
        name_of(node), "a tuple" if node.target is torch.Size else "operator.add"
    )
    node.graph.erase_node(node)


def _takes_a_tuple(user: fx.Node) -> bool:
    """Constructors such as `x.new` take a `torch.Size` for a shape, and a tuple for data."""
    name = name_of(user)
    is_torch = name.startswith((".", "torch.", "operator.")) and not isinstance(user.target, type)
    return user.op != "output" and is_torch and name not in (".new", ".numel")
