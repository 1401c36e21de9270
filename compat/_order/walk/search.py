"""Walk a frame, trying both ways at each branch that the walk cannot compute."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Mapping

from ..._base.paths import Key, local_path
from ..._dynamo.execution.fakes import without_subclass_code
from ..._dynamo.graphs import output_node
from ..._dynamo.release import VERSION
from . import calls, outputs, rules
from .machine import Machine
from .result import Doubt, Trace, WalkResult
from .state import Branch, SharedWork, Walk
from .values import CannotFollow, Function, Keywords, Raised, ReachedBreak, Tensor, Value

MAX_ATTEMPTS = 16


def walk(trace: Trace) -> WalkResult:
    """Walk the frame, and return the result of the attempt that fits the graph best."""
    shared_work = SharedWork()
    with without_subclass_code():
        first = _attempt(trace, shared_work, {})
        if assigned := {key for key in first.findings.changed if key in first.heap.realised}:
            # 2.3 too started again when it met such an assignment.
            trace = dataclasses.replace(trace, assigned=frozenset(assigned))
            first = _attempt(trace, shared_work, {})
        attempts = [first]
        untried = deque(_alternatives(first, 0))
        while untried and len(attempts) < MAX_ATTEMPTS:
            jumps = untried.popleft()
            attempts.append(_attempt(trace, shared_work, jumps))
            if _distance_from_graph(attempts[-1]) < min(map(_distance_from_graph, attempts[:-1])):
                untried = deque(_alternatives(attempts[-1], len(jumps)))
    best = min(attempts, key=_distance_from_graph)
    for rival in attempts:
        if _distance_from_graph(rival) == _distance_from_graph(best) and _input_order(
            rival
        ) != _input_order(best):
            ours = best.choices.jumps
            theirs = rival.choices.jumps
            code, line, _ = next(branch for branch in ours if ours[branch] != theirs.get(branch))
            doubt = Doubt("a branch depends on code outside Python", code, line, 0)
            best.findings.doubt = best.findings.doubt or doubt
    if best.cursor.mismatch and not best.findings.doubt:
        # The way that the code took may be one that could not be followed to its end.
        doubts = (rival.findings.doubt for rival in attempts if not rival.findings.is_complete)
        if lost := next(filter(None, doubts), None):
            best.findings.doubt = lost._replace(certain_count=0)
    return _result(best)


def _result(walk: Walk) -> WalkResult:
    """Return what one attempt has found."""
    findings = walk.findings
    loaded = sorted(findings.loads, key=lambda key: findings.loads[key].number)
    return WalkResult(
        realised=dict(walk.heap.realised),
        loads={key: findings.loads[key].after for key in loaded},
        size_reads=tuple(findings.size_reads),
        mirrored=dict(findings.mirrored),
        calls=tuple(findings.calls),
        function_calls=dict(findings.function_calls),
        operands=dict(findings.operands),
        changed=frozenset(findings.changed),
        measured=frozenset(findings.measured),
        outputs=tuple(findings.outputs),
        variable_names=findings.variable_names,
        store_ranks=outputs.store_ranks(walk),
        doubt=findings.doubt,
        is_complete=findings.is_complete,
        repeats_function_operand=findings.repeats_function_operand,
    )


def _attempt(trace: Trace, shared_work: SharedWork, jumps: Mapping[Branch, bool]) -> Walk:
    """Walk the frame once, jumping as given at the branches that cannot be computed."""
    walk = Walk(trace, shared_work, jumps, calls.call)
    try:
        results = rules.graph_operation(walk, _run_frame(walk), {})
        walk.findings.is_complete = True
        # Dynamo returns a tensor once, so the one that an Identity has passed on stands for all.
        passed_on = [tensor for tensor in results if tensor.via is not None]
        walk.findings.note_use([], results)
        walk.findings.note_use([output_node(trace.frame.graph)], passed_on)
    except Raised as raised:
        walk.note_doubt(f"it seems to raise {raised.args[0].__name__}")
    except CannotFollow as lost:
        walk.note_doubt(str(lost))
    except Exception as error:  # A flaw of the walk may cost the order, and never the compilation.
        walk.note_doubt(f"on torch {VERSION}, following it failed with {error!r}")
    return walk


def _run_frame(walk: Walk) -> list[Value]:
    """Note the frame's outputs. Return its result, or the tensors that are live at its break."""
    frame = walk.trace.frame
    variables = {name: walk.heap.load(frame.locals[name], local_path(name)) for name in frame.names}
    # Dynamo renames the hidden argument of a comprehension.
    variables |= {f".{name[8:]}": v for name, v in variables.items() if name.startswith("implicit")}
    if frame.forwards_to is not None:
        variables["fn"] = walk.heap.load(frame.forwards_to, local_path("fn"))
    if (outer := frame.outer_arguments()) is not None:
        rules.operands(walk, *(variables.get(name) for name in frame.code.co_freevars))
        rules.enter_function(walk, [_first_argument(walk, variables)] if outer else [])
    machine = Machine(walk, Function(frame.code, frame.globals), variables)
    try:
        result = machine.run()
    except ReachedBreak:
        walk.findings.variable_names = tuple(machine.cells)
        walk.findings.outputs = outputs.at_break(walk, machine.stack, machine.cells)
        live = [*machine.stack, *(cell.value for cell in machine.cells.values())]
        return [value for value in live if isinstance(value, Tensor)]
    walk.findings.outputs = outputs.at_return(walk, result, machine.cells)
    return [result]


def _first_argument(walk: Walk, variables: Keywords) -> Value:
    code = walk.trace.frame.code
    if code.co_argcount:
        return variables.get(code.co_varnames[0])
    (rest,) = rules.operands(walk, variables[code.co_varnames[code.co_kwonlyargcount]])
    first: Value = rest[0]
    return first


def _alternatives(walk: Walk, given_count: int) -> list[dict[Branch, bool]]:
    """Return choices that differ at one branch, which was not given and can matter."""
    choices = list(walk.choices.jumps.items())
    fits = walk.findings.is_complete and not walk.cursor.mismatch
    return [
        dict([*choices[:n], (branch, not jumps)])
        for n, (branch, jumps) in enumerate(choices)
        if n >= given_count and (branch in walk.choices.early or not fits)
    ]


def _input_order(walk: Walk) -> list[Key]:
    return [key for key in walk.heap.realised if key in walk.trace.inputs]


def _distance_from_graph(walk: Walk) -> tuple[int, int, bool]:
    """Return a sort key, which is smallest for the attempt that matches the graph best."""
    return walk.cursor.mismatch, -len(_input_order(walk)), not walk.findings.is_complete
