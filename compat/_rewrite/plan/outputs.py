"""Put the graph's outputs into torch 2.3's order, or into the one that a pin has recorded."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from ..._base.problem import Problem, Reason
from ..._dynamo.end_state import EndState
from ..._dynamo.examples import example_of, hint
from ..._dynamo.graphs import is_ddp_part, outputs_of
from ..._options import Options
from ..._order.result import Analysis, WalkedFrame
from ..._order.walk.result import Output
from .order import RECORD_A_PIN


class OutputOrder(NamedTuple):
    # Where among Dynamo's outputs each of the backend's is. Empty if they stay as they are.
    positions: tuple[int, ...] = ()
    problems: tuple[Problem, ...] = ()


def arrange(analysis: Analysis, options: Options) -> OutputOrder:
    """Return 2.3's order of the outputs. One that the walk cannot place stays where it is."""
    walked = analysis.walked
    if walked is None or options.order == "native" or is_ddp_part(analysis.gm):
        return OutputOrder()
    traced = [output for output in outputs_of(walked.frame.graph) if isinstance(output, fx.Node)]
    names = list(map(str, outputs_of(analysis.gm.graph)))
    # An outer backend may pass a copy of the graph, whose nodes have the same names.
    if len(names) < 2 or sorted(node.name for node in traced) != sorted(names):
        return OutputOrder()
    placed = _placed(walked.walk.outputs, traced)
    lost = [node for node in traced if node not in placed and _is_computed_tensor(node)]
    if not lost or walked.frame.output is None:
        return OutputOrder(_permuted(names, [node.name for node in placed]))
    nodes, is_certain = _as_dynamo_has_them(walked)
    returned = set(traced)
    positions = _permuted(names, [node.name for node in dict.fromkeys(nodes) if node in returned])
    if is_certain:
        return OutputOrder(positions)
    text = (
        "torch 2.3's order of outputs is not certain, because the code stores results in several "
        "objects, and compat could not follow it to them"
    )
    return OutputOrder(positions, (Problem(Reason.UNCERTAIN_OUTPUTS, text, RECORD_A_PIN),))


def _as_dynamo_has_them(walked: WalkedFrame) -> tuple[list[fx.Node], bool]:
    """Return the nodes in Dynamo's final state in 2.3's order, and whether that order is certain.

    Dynamo knows which node each value is. But it meets given objects at other moments than 2.3
    did, so the order of the stores comes from the walk.
    """
    end_state = EndState(walked.frame)
    values = end_state.values(walked.walk.variable_names)
    stores = end_state.stores()
    # Distinct tensors and nothing else were unpacked onto the stack, which takes them in reverse.
    if not stores and not walked.frame.changes_objects and end_state.are_distinct_tensors(values):
        values.reverse()
    returned = end_state.nodes_in(values)
    stores = [store for store in stores if not set(store.nodes).issubset(returned)]
    ranks = walked.walk.store_ranks
    places = {output: place for place, output in enumerate(walked.walk.outputs)}
    ranked = []
    rank = 0
    unmet = []
    for store in stores:
        keys = store.given_id, *store.nodes
        known = [ranks[key] for key in keys if key is not None and key in ranks]
        if known:
            rank = known[0]
        elif not walked.walk.is_complete:
            rank = sys.maxsize
            unmet.append(store)
        # This torch keeps a module's buffers apart from its other attributes.
        first_place = min(places.get(node, len(places)) for node in store.nodes)
        ranked.append(((rank, first_place if known else len(places)), store))
    ranked.sort(key=operator.itemgetter(0))
    # New objects are made in the same order on every release.
    is_certain = len(unmet) < 2 or all(store.given_id is None for store in unmet)
    return returned + [node for _, store in ranked for node in store.nodes], is_certain


def as_pinned(
    positions: Sequence[int], received: Sequence[str], recorded: Sequence[str]
) -> tuple[int, ...] | None:
    """Return the positions that give the recorded outputs, or None if those are other ones.

    Both lists say what makes each output. `received` is what `positions` gives.
    """
    if sorted(received) != sorted(recorded):
        return None
    left = list(zip(positions or range(len(received)), received, strict=True))
    pinned = []
    for wanted in recorded:
        index = [maker for _, maker in left].index(wanted)
        pinned.append(left.pop(index)[0])
    return () if pinned == sorted(pinned) else tuple(pinned)


def _placed(walked_outputs: Sequence[Output], nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Return the graph's outputs that the walk has found, in its order."""
    # After a change in place, or a call that does nothing, two nodes stand for one tensor.
    by_tensor = {id(example_of(node)): node for node in nodes if example_of(node) is not None}
    sizes = [node for node in nodes if isinstance(example_of(node), torch.SymInt)]
    returned = set(nodes)
    placed = []
    for output in walked_outputs:
        if isinstance(output, fx.Node):
            placed.append(output if output in returned else by_tensor.get(id(example_of(output))))
        elif output is not None:
            # The walk knows a size by its value alone, which a constant may have too.
            equal = [size for size in sizes if hint(example_of(size)) == output]
            if len(equal) == walked_outputs.count(output):
                placed.append(next(size for size in equal if size not in placed))
    return list(dict.fromkeys(filter(None, placed)))


def _permuted(names: Sequence[str], wanted: Sequence[str]) -> tuple[int, ...]:
    """Return the permutation that puts the wanted outputs in order, and leaves the others."""
    first_positions = {name: position for position, name in reversed(list(enumerate(names)))}
    moved = [first_positions[name] for name in wanted]
    positions = list(range(len(names)))
    for slot, position in zip(sorted(moved), moved, strict=True):
        positions[slot] = position
    return () if positions == sorted(positions) else tuple(positions)


def _is_computed_tensor(output: fx.Node) -> bool:
    """Tell whether the output is a computed tensor, and no wrapped number (pytorch#131561)."""
    is_computed = output.op.startswith("call") and output.target is not torch.scalar_tensor
    return is_computed and isinstance(example_of(output), torch.Tensor)
