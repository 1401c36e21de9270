"""The operators that Dynamo spells otherwise than 2.3.1 did, and those that it has added."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx
from torch.amp import autocast_mode
from torch.fx.node import Argument, Target

from .examples import example_of

ENTER_AUTOCAST, EXIT_AUTOCAST = autocast_mode._enter_autocast, autocast_mode._exit_autocast
MODE_SWITCHES = (torch._C._set_grad_enabled, ENTER_AUTOCAST, EXIT_AUTOCAST)
ASSERT_SCALAR = torch.ops.aten._assert_scalar.default
DATA = "torch._C._autograd._get_data_attr"
FUSED_ENCODER = "torch._transformer_encoder_layer_fwd"
FMA = "torch.ops.prims.fma.default"
# Dynamo traces the line of `nn.Module.__init__` that logs usage. It does nothing in a graph.
USAGE_LOG = "torch._C._log_api_usage_once"
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
# For `+=` and its like, the operator that makes a new value.
OUT_OF_PLACE: dict[object, Target] = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift")
}


class Call(NamedTuple):
    op: str
    target: Target
    args: tuple[Argument, ...]


Spelling = Callable[..., Call]


def _attribute(name: str) -> Spelling:
    return lambda tensor: Call("call_function", getattr, (tensor, name))


def _function(target: Target) -> Spelling:
    return lambda *args: Call("call_function", target, args)


def _method(name: str) -> Spelling:
    return lambda *args: Call("call_method", name, args)


# By today's name, what 2.3.1 made of the same code. Each computes the same, but for DATA, whose
# result has a version counter of its own.
_SPELLINGS: dict[str, Spelling] = {
    DATA: _method("detach"),
    "torch.ops.aten.numpy_T": _attribute("T"),
    "torch.ops.aten.mT": _attribute("mT"),
    "torch.ops.aten.matrix_H": _attribute("H"),
    "torch.ops.aten.mH": _attribute("mH"),
    "torch.ops.aten.real": _attribute("real"),
    "torch.ops.aten.imag": _attribute("imag"),
    "torch.ops.aten.sym_size.int": _method("size"),
    "torch.ops.aten.sym_stride.int": _method("stride"),
    "torch.ops.aten.sym_numel.default": _method("numel"),
    "torch.ops.aten.sym_storage_offset.default": _method("storage_offset"),
    "operator.abs": _method("__abs__"),
    **{f".__{n}__": _function(getattr(operator, n)) for n in ("eq", "ne", "lt", "le", "gt", "ge")},
}
# What 2.3.1 never put into a graph, beside the above.
_NEW = {
    USAGE_LOG,
    "torch.sym_sum",
    FMA,
    "torch.ops.aten.sym_constrain_range_for_size.default",
    *(f"torch.ops.higher_order.{name}" for name in ("invoke_subgraph", "scan", "flex_attention")),
}


def qualified_name(node: fx.Node) -> str:
    """Return a function's qualified name, or a dot and a method's name."""
    if node.op != "call_function":
        return f".{node.target}"
    return _function_name(node.target)


def _function_name(target: Target) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):  # Its module differs by release.
        return f"torch.ops.higher_order.{target.name()}"
    if isinstance(target, str) or not hasattr(target, "__name__"):
        return type(target).__name__
    try:
        return fx.node._get_qualified_name(target).replace("_operator.", "operator.", 1)
    except (RuntimeError, AttributeError):  # It belongs to no module.
        return str(target.__name__)


def old_spelling(node: fx.Node) -> Call | None:
    """Return the call that torch 2.3.1 made of the same code, if that was another."""
    spell = _SPELLINGS.get(qualified_name(node)) if node.op.startswith("call") else None
    if spell is None or node.kwargs or node.op == "call_module":
        return None
    # A method such as `__eq__` is the operator only when it is a tensor's.
    first = node.args[0]
    is_tensor = isinstance(first, fx.Node) and isinstance(example_of(first), torch.Tensor)
    return spell(*node.args) if is_tensor else None


def is_opaque(node: fx.Node) -> bool:
    """Tell whether the node runs code that the graph does not show: the user's, or a subgraph."""
    if node.op != "call_function":
        return False
    is_builtin = (
        qualified_name(node).startswith(("torch.", "operator.", "math.")) or node.target is getattr
    )
    return not is_builtin or isinstance(node.target, torch._ops.HigherOrderOperator)


def is_new(name: str) -> bool:
    """Tell whether compat knows that torch 2.3.1 could not have given this operator."""
    return name in _NEW or (name in _SPELLINGS and name.startswith("torch."))


def compile_queries() -> list[object]:
    """Return the functions of this release that answer True while Dynamo traces."""
    modules = (torch.compiler, torch._dynamo, torch._utils)
    names = ("is_compiling", "is_dynamo_compiling")
    return [vars(module)[name] for module in modules for name in names if name in vars(module)]


GRAPH_BREAK = torch._dynamo.graph_break
# Attributes of a function: Dynamo must not trace it, or traces this other one in its place.
DISABLE, INLINE = "_torchdynamo_disable", "_torchdynamo_inline"
