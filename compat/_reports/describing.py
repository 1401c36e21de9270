"""Describe a backend's graph in terms that are the same on every release."""

from __future__ import annotations

import ast
import collections
import hashlib
import linecache
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import fx

from .._base.function import TracedFunction
from .._dynamo import operators
from .._dynamo.examples import is_scalar, is_unpacking
from .._dynamo.graphs import attribute_of
from .._dynamo.inputs import placeholders
from .._dynamo.operators import display_name
from .._records import Received
from .._rewrite.layout import Layout
from . import novelties
from .report import OperatorUse

SIZE_INPUT = "use of a size input"
# Any backend that took dynamic shapes from 2.3 knew these, and Python's operators on sizes.
_SIZE_READS = (".size", ".numel", ".stride", ".storage_offset", "operator.")
_FRAME = re.compile(r'File "(.*)", line (\d+), in ')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def describe(function: TracedFunction, gm: fx.GraphModule, layout: Layout) -> Received:
    """Return what a recording holds of this graph."""
    names = [str(node.target) for node in placeholders(gm.graph)]
    members = [
        (node.op, node.target, attribute_of(gm, node.target))
        for node in gm.graph.nodes
        if node.op in ("call_module", "get_attr")
    ]
    weights = (
        gm.named_parameters(remove_duplicate=False),
        gm.named_buffers(remove_duplicate=False),
    )
    on_tensors = [display_name(node) for node in _calls(gm) if not is_scalar(node)]
    on_sizes = {display_name(node) for node in _calls(gm) if is_scalar(node)}
    if _size_users(gm, layout):
        on_sizes.add(SIZE_INPUT)
    return Received(
        function.name,
        tuple(zip(names, map(layout.inputs.__getitem__, layout.order), strict=True)),
        tuple((name, type(value).__name__) for op, name, value in members if op == "call_module"),
        tuple(sorted({name for _, name, value in members if isinstance(value, torch.Tensor)})),
        function.module,
        function.first_use,
        weights=tuple(name for listing in weights for name, _ in listing),
        operators=tuple(sorted(collections.Counter(on_tensors).items())),
        operator_order=_digest(on_tensors),
        size_operators=tuple(sorted(name for name in on_sizes if not name.startswith(_SIZE_READS))),
        outputs=output_makers(gm),
        code=code_digests(gm),
    )


def places(gm: fx.GraphModule, layout: Layout) -> dict[str, str]:
    """Return for each operator the line of the user's code that first uses it."""
    uses = [(display_name(node), node) for node in _calls(gm)]
    return first_places([*uses, *((SIZE_INPUT, user) for user in _size_users(gm, layout))])


def first_places(uses: Iterable[tuple[str, fx.Node]]) -> dict[str, str]:
    """Return for each name the line of the user's code that has made its first node."""
    by_name: dict[str, str] = {}
    for name, node in uses:
        if not by_name.get(name):
            file, line = [("", 0), *_user_frames(node)][-1]
            by_name[name] = f"{os.path.basename(file)} line {line}" if file else ""
    return by_name


def operator_uses(names: Iterable[str], places: Mapping[str, str]) -> tuple[OperatorUse, ...]:
    """Return how often each of these names occurs, and where first."""
    counts = sorted(collections.Counter(names).items())
    return tuple(OperatorUse(name, count, places[name]) for name, count in counts)


def report_operators(gm: fx.GraphModule) -> tuple[OperatorUse, ...]:
    """Return each function, method and class of layer that the graph and its subgraphs call."""
    uses = [(operators.public_name(node), node) for node in _calls(gm)]
    uses += [(novelties.layer_name(attribute_of(gm, n.target)), n) for n in _layer_calls(gm)]
    return operator_uses((name for name, _ in uses), first_places(uses))


def new_operators(gm: fx.GraphModule, layout: Layout) -> tuple[tuple[str, str], ...]:
    """Return what torch 2.3.1 could not have given, each with the place of its first use."""
    calls = [*_calls(gm), *_layer_calls(gm)]
    uses = [(name, node) for node in calls for name in novelties.in_node(node)]
    uses += [(SIZE_INPUT, user) for user in _size_users(gm, layout)]
    return tuple(sorted(first_places(uses).items()))


def notes(gm: fx.GraphModule) -> Iterator[str]:
    """Yield what else the reader of a report should know about the graph's calls."""
    calls = list(_calls(gm))
    applied = (node for node in calls if operators.qualified_name(node) == operators.FUNCTION_APPLY)
    if keywords := sorted({keyword for node in applied for keyword in node.kwargs}):
        yield (
            f"autograd_function_apply keeps its new keywords ({', '.join(keywords)}) and this "
            "torch's subgraphs, without which it cannot run"
        )
    has_norm = any(type(layer).__name__ == "RMSNorm" for layer in gm.children())
    if has_norm or any(map(operators.can_be_spelled_out, calls)):
        yield "wrap(..., spell_out=True) writes RMS norms and enable_gqa in operators that 2.3 had"


def _layer_calls(gm: fx.GraphModule) -> list[fx.Node]:
    return [node for node in gm.graph.nodes if node.op == "call_module"]


def _calls(gm: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the calls of functions and methods, in subgraphs too."""
    for node in gm.graph.nodes:
        if node.op in ("call_function", "call_method"):
            yield node
        elif node.op == "get_attr":
            member = attribute_of(gm, node.target)
            yield from _calls(member) if isinstance(member, fx.GraphModule) else ()


def _size_users(gm: fx.GraphModule, layout: Layout) -> list[fx.Node]:
    pairs = zip(placeholders(gm.graph), layout.order, strict=True)
    return [
        user for node, name in pairs if layout.inputs[name].kind == "size" for user in node.users
    ]


def output_makers(gm: fx.GraphModule) -> tuple[str, ...]:
    """Return what makes each output, such as `operator.add #2` for the second addition."""
    makers: dict[object, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for node in gm.graph.nodes:
        if node.op != "output" and is_scalar(node):
            makers[node] = "a number"
        elif node.op in ("placeholder", "get_attr"):
            makers[node] = str(node.target)
        elif is_unpacking(node):
            makers[node] = f"{makers[node.args[0]]}, item {node.args[1]}"
        elif node.op != "output":
            name = str(node.target) if node.op == "call_module" else display_name(node)
            counts[name] += 1
            makers[node] = f"{name} #{counts[name]}"
    (returned,) = node.args
    values = returned if isinstance(returned, (tuple, list)) else [returned]
    return tuple(makers[value] if isinstance(value, fx.Node) else "a number" for value in values)


def _user_frames(node: fx.Node) -> list[tuple[str, int]]:
    """Return the file and line of each caller of a node that is outside torch."""
    frames = _FRAME.findall(node.stack_trace or "")
    return [(file, int(line)) for file, line in frames if not file.startswith(_TORCH)]


def code_digests(gm: fx.GraphModule) -> tuple[tuple[str, str], ...]:
    """Return the name and a digest of each function outside torch that has made a node."""
    lines: dict[str, set[int]] = collections.defaultdict(set)
    for node in gm.graph.nodes:
        if node.op.startswith("call"):
            for file, line in _user_frames(node):
                lines[file].add(line)
    digests = {}
    for file, used in lines.items():
        text = linecache.getlines(file)
        try:
            functions = list(_functions(ast.parse("".join(text)), ""))
        except SyntaxError:  # A notebook's cell, or a file that has been edited since.
            continue
        for line in used:
            for name, first, last in [f for f in functions if f.first_line <= line <= f.last_line][
                -1:
            ]:
                digests[name] = _digest(filter(None, map(str.strip, text[first - 1 : last])))
    return tuple(sorted(digests.items()))


class _Function(NamedTuple):
    name: str
    first_line: int
    last_line: int


def _functions(tree: ast.AST, prefix: str) -> Iterator[_Function]:
    """Yield each function in the tree, outer ones first."""
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, ast.FunctionDef):
            yield _Function(prefix + child.name, child.lineno, child.end_lineno or child.lineno)
        if isinstance(child, ast.stmt):
            is_scope = isinstance(child, (ast.FunctionDef, ast.ClassDef))
            yield from _functions(child, f"{prefix}{child.name}." if is_scope else prefix)  # type: ignore[attr-defined]


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:8]
