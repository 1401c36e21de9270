"""A graph's operators and body, in words that no release's naming or code generation shows in."""

import hashlib
import re

import torch
from torch import fx

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# With Python's arithmetic, these are what any backend for dynamic shapes knew on 2.3.
ON_SIZES = re.compile(r"\.(size|numel|stride)$|_operator\.")


def operator_name(node):
    if node.op == "call_module":
        return type(node.graph.owning_module.get_submodule(node.target)).__name__
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return node.target.name()
    if node.op == "call_function":
        return fx.node._get_qualified_name(node.target)
    return f".{node.target}"


def size_text(example):
    """A size or a shape counts by its value in this call. Anything else gives None."""
    if isinstance(example, SYMBOLIC):
        return "?" if example.node.hint is None else str(example.node.hint)
    if isinstance(example, (tuple, list)):
        parts = list(map(size_text, example))
        return f"[{', '.join(parts)}]" if parts and None not in parts else None
    return str(example) if isinstance(example, int) else None


def argument_text(value, names):
    if isinstance(value, fx.Node):
        return names[value]
    if isinstance(value, slice):
        value = ["slice", value.start, value.stop, value.step]
    if isinstance(value, dict):
        value = sorted(value.items())
    if isinstance(value, (tuple, list)):
        return f"[{', '.join(argument_text(item, names) for item in value)}]"
    return re.sub(r" at 0x\w+", "", repr(value))


def describe(gm):
    """The operators that a backend must know, and one line for each operation on tensors."""
    names, operators, lines, inputs = {}, set(), [], 0
    for node in gm.graph.nodes:
        size = names[node] = size_text(node.meta.get("example_value"))
        if node.op == "get_attr":
            names[node] = node.target
        elif node.op == "placeholder" and size is None:
            names[node], inputs = f"input {inputs}", inputs + 1
        elif node.op == "placeholder":
            if node.users and re.fullmatch(r"s\d+", node.target):
                operators.add("a size input")
        elif size is None:
            names[node] = f"line {len(lines)}"
            operators.add(operator_name(node))
            lines.append(f"{operator_name(node)} {argument_text((node.args, node.kwargs), names)}")
        elif not ON_SIZES.match(operator_name(node)):
            operators.add(operator_name(node))
    return sorted(operators), lines


def digest(lines):
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]
