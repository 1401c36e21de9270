"""Replay a traced frame under torch 2.3's rules, to learn in which order 2.3 met its inputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any

import torch

from .._paths import Path
from . import rules
from .machine import Machine
from .state import Choices, Task, Walk
from .values import Ended, Function, Lost, Raised, Tensor

MAX_ATTEMPTS = 16


def walk(task: Task) -> Walk:
    """The walk that fits the graph best. Its `doubt` says why its order may not be 2.3's.

    A branch on something that the walk cannot compute is tried both ways.
    """
    with torch._C.DisableTorchFunctionSubclass():
        first = _attempt(task, {})
        if assigned := {key for key in first.changed if key in first.touched}:
            task.assigned = assigned  # 2.3 too started again when it met such an assignment.
            first = _attempt(task, {})
        attempts = [first]
        untried = deque(_alternatives(first, 0))
        while untried and len(attempts) < MAX_ATTEMPTS:
            choices = untried.popleft()
            attempts.append(_attempt(task, choices))
            if _misfit(attempts[-1]) < min(map(_misfit, attempts[:-1])):
                untried = deque(_alternatives(attempts[-1], len(choices)))
    best = min(attempts, key=_misfit)
    for rival in attempts:
        if _misfit(rival) == _misfit(best) and _order(rival) != _order(best):
            code, line, _ = next(s for s in best.choices if best.choices[s] != rival.choices.get(s))
            best.doubt = best.doubt or ("a branch depends on code outside Python", code, line, 0)
    return best


def _attempt(task: Task, choices: Choices) -> Walk:
    walk, frame = Walk(task, choices), task.frame
    variables = {
        name: walk.load(value, Path(None, "local", name)) for name, value in frame.locals.items()
    }
    # Dynamo renames the hidden argument of a comprehension.
    variables |= {
        f".{name[8:]}": variables[name] for name in variables if name.startswith("implicit")
    }
    try:
        if (outer := frame.outer_arguments()) is not None:
            rules.operands(walk, *(variables.get(name) for name in frame.code.co_freevars))
            rules.enter_function(walk, [_first_argument(walk, variables) for _ in outer[:1]])
        machine = Machine(walk, Function(frame.code, frame.globals), variables)
        try:
            live = [machine.run()]
        except Ended:
            live = [*machine.stack, *(cell.value for cell in machine.cells.values())]
            live = [value for value in live if type(value) is Tensor]
        walk.completed = True
        for tensor in walk.tensors(live):
            if tensor.via:
                tensor.via.users.append(next(iter(reversed(frame.graph.nodes))))
    except Raised as raised:
        walk.suspect(f"it seems to raise {raised.args[0].__name__}")
    except Lost as lost:
        walk.suspect(str(lost))
    except Exception as error:  # A flaw of the walk may cost the order, and never the compilation.
        walk.suspect(f"following it failed with {error!r}")
    return walk


def _first_argument(walk: Walk, variables: dict[str, Any]) -> Any:
    code = walk.task.frame.code
    if code.co_argcount:
        return variables.get(code.co_varnames[0])
    return walk.touch(variables[code.co_varnames[code.co_kwonlyargcount]])[0]


def _alternatives(walk: Walk, given: int) -> list[Choices]:
    """Choices that differ at one branch that the walk was not given, and where it can matter."""
    made = list(walk.choices.items())
    fits = walk.completed and not walk.cursor.mismatch
    return [
        dict([*made[:n], (branch, not jumps)])
        for n, (branch, jumps) in enumerate(made)
        if n >= given and (branch in walk.early or not fits)
    ]


def _order(walk: Walk) -> list[Hashable]:
    return [key for key in walk.touched if key in walk.task.inputs]


def _misfit(walk: Walk) -> tuple[int, int, bool]:
    return walk.cursor.mismatch, -len(_order(walk)), not walk.completed
