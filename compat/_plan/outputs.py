"""Put the graph's outputs into torch 2.3's order, or into the one that a pin has recorded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from .._analysis.result import Analysis
from .._dynamo.examples import example_of, hint
from .._dynamo.graphs import is_ddp_part, outputs_of
from .._options import Options
from .._problems.problem import Problem
from .._walk.result import Output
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
    expected = walked.walk.outputs
    placed = _placed(expected, traced)
    lost = [node for node in traced if node not in placed and _is_computed_tensor(node)]
    # One output is left, and so is one value whose node the walk does not know.
    if len(lost) == 1 and expected.count(None) == 1:
        placed = _placed([lost[0] if output is None else output for output in expected], traced)
        lost = []
    positions = _permuted(names, [node.name for node in placed])
    # Without stores, every release returns the values in the order of the result.
    if lost and walked.frame.fills_objects:
        text = (
            "torch 2.3's order of outputs is not certain, because no code was seen to return or "
            f"store the result of {lost[0].name}"
        )
        return OutputOrder(positions, (Problem("uncertain-outputs", text, RECORD_A_PIN),))
    return OutputOrder(positions)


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
    returned, placed = set(nodes), []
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
