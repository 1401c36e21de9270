"""Find each of a graph's outputs in the state that Dynamo rebuilds after the graph has run."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from .._base import static
from .frame import Frame
from .release import since

if TYPE_CHECKING:
    from torch._dynamo.variables.base import VariableTracker

# torch 2.3 built a new container, a subclass too, in one piece where it was used.
_CONTAINERS = (dict, list, tuple, collections.deque)


class Assignment(NamedTuple):
    """One object, closure cell or global variable that the traced code has assigned to."""

    # The id of the object, or None if the traced code has made it.
    given_id: int | None
    nodes: list[fx.Node]


class EndState:
    """The nodes in Dynamo's stack, variables and side effects at the end of a trace."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._effects = frame.output.side_effects
        self._tracked = {id(variable) for variable in self._effects.id_to_variable.values()}
        root = frame.output.root_tx
        # The frame's own closure variables, by name. Up to torch 2.5 those are plain variables.
        self._cells = {
            variable.local_name: variable
            for variable in self._effects.id_to_variable.values()
            if type(variable).__name__ == "CellVariable" and variable.local_name
        }
        self._own_cells = {id(cell) for cell in self._cells.values()}
        # Under `nested_graph_breaks`, a graph may end inside a helper.
        self._translators = [frame.output.current_tx]
        while self._translators[-1] is not root:
            self._translators.append(self._translators[-1].parent)

    def values(self, order_of_names: Iterable[str]) -> list[VariableTracker]:
        """Return the stack and then the assigned variables, with the named ones in this order."""
        ranks = {name: rank for rank, name in enumerate(order_of_names)}
        values = []
        for translator in self._translators:
            values += translator.stack
            variables = dict(translator.symbolic_locals)
            if translator is self._frame.output.root_tx:
                variables.update(self._cells)
            for name in sorted(variables, key=lambda name: ranks.get(name, len(ranks))):
                values += self._assigned_value(name, variables[name])
        return values

    def _assigned_value(self, name: str, variable: VariableTracker) -> list[VariableTracker]:
        """Return a variable's value in a list, which is empty if the frame was given that value."""
        if id(variable) in self._own_cells:
            return self._assigned_to(variable)
        if getattr(variable.source, "local_name", None) == name:
            return []
        return [variable]

    def are_distinct_tensors(self, values: list[Any]) -> bool:
        """Tell whether each value is another tensor, and no NumPy array or number."""
        kinds = {type(value.unwrap()) for value in values}
        is_plain = kinds == {torch._dynamo.variables.TensorVariable}
        return is_plain and len({id(value.unwrap()) for value in values}) == len(values)

    def stores(self) -> list[Assignment]:
        """Return what the code has stored, object by object, in the order that Dynamo met them."""
        stores = []
        for key, variable in self._effects.id_to_variable.items():
            if self._is_stored_apart(variable) and self._effects.is_modified(variable):
                given_id = None if _is_new(variable) else key
                if nodes := self.nodes_in(self._contents(variable)):
                    stores.append(Assignment(given_id, nodes))
        return stores

    def nodes_in(self, values: Sequence[object]) -> list[fx.Node]:
        """Return the nodes that the values hold, depth first. Stores are not entered."""
        nodes = []
        seen = set()
        pending: list[Any] = list(reversed(values))
        while pending:
            value = pending.pop()
            if static.is_a(value, torch._dynamo.variables.base.VariableTracker):
                value = value.unwrap()
            if id(value) in seen:
                continue
            seen.add(id(value))
            proxy = static.instance_dict(value).get("proxy")
            if isinstance(proxy, fx.Proxy):
                nodes.append(proxy.node)
            elif not self._is_stored_apart(value):
                pending += self._contents(value)[::-1]
        return nodes

    def _is_stored_apart(self, value: object) -> bool:
        """Tell whether 2.3 filled this object after the result, and not where it was used."""
        if id(value) not in self._tracked or id(value) in self._own_cells:
            return False
        cls = static.instance_dict(value).get("value_type", object)
        return not (_is_new(value) and static.inherits(cls, *_CONTAINERS))

    def _contents(self, value: object) -> list[object]:
        """Return the variables, and the lists of them, that one variable or list holds."""
        if static.is_a(value, torch._dynamo.variables.base.VariableTracker):
            return [*_fields(value), *self._assigned_to(value)]
        return [item for _, item in static.entries(value)]

    def _assigned_to(self, variable: Any) -> list[VariableTracker]:
        """Return the values that the code has assigned to the variable's attributes."""
        key = variable if since(6) else variable.mutable_local
        return list(self._effects.store_attr_mutations.get(key, {}).values())


def _fields(variable: Any) -> Iterator[object]:
    """Yield the fields of a variable in which Dynamo keeps other variables."""
    for name, value in vars(variable).items():
        if name not in variable._nonvar_fields:
            yield value


def _is_new(variable: Any) -> bool:
    """Tell whether the traced code has made the object."""
    mutation = variable.mutation_type if since(6) else variable.mutable_local
    return type(mutation).__name__.endswith("New")
