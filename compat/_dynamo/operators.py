"""The operators that Dynamo spells otherwise than 2.3.1 did, and those that it has added."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx
from torch.fx.node import Argument, Target

from .examples import example_of

# Private functions go by their qualified names, so that importing compat does not need them.
ENTER_AUTOCAST = "torch.amp.autocast_mode._enter_autocast"
EXIT_AUTOCAST = "torch.amp.autocast_mode._exit_autocast"
SET_GRAD_ENABLED = "torch._C._set_grad_enabled"
MODE_SWITCHES = (SET_GRAD_ENABLED, ENTER_AUTOCAST, EXIT_AUTOCAST)
ASSERT_SCALAR = "torch.ops.aten._assert_scalar.default"
DATA = "torch._C._autograd._get_data_attr"
FUSED_ENCODER = "torch._transformer_encoder_layer_fwd"
FUNCTION_APPLY = "torch.ops.higher_order.autograd_function_apply"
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
# torch 2.3.1 had these functions and those in the table above, but never put one into a graph.
_NEVER_TRACED = {USAGE_LOG, "torch.ops.aten.sym_constrain_range_for_size.default"}
_OWN_NAMESPACES = ("aten", "prims", "higher_order", "quantized", "_c10d_functional")
_RMS_NORMS = ("torch.rms_norm", "torch.nn.functional.rms_norm")


def qualified_name(node: fx.Node) -> str:
    """Return a function's qualified name, or a dot and a method's name."""
    if node.op != "call_function":
        return f".{node.target}"
    return _function_name(node.target)


def display_name(node: fx.Node) -> str:
    """Return the name by which reports and recordings know a call, such as `aten.mm.default`."""
    return qualified_name(node).removeprefix("torch.ops.")


def public_name(node: fx.Node) -> str:
    """Return the name by which users know a call, such as `torch.nn.functional.gelu`."""
    name = display_name(node)
    bare_name = getattr(node.target, "__name__", "")
    if name.startswith("torch._C."):
        for module in (torch.nn.functional, torch.linalg, torch.fft, torch.special):
            short_name = bare_name.removeprefix(f"{module.__name__.rpartition('.')[2]}_")
            for spelling in (short_name, short_name.replace("_", "")):
                if getattr(module, spelling, None) is node.target:
                    return f"{module.__name__}.{spelling}"
    return name


def _function_name(target: Target) -> str:
    # Other callables may be unhashable, or the user's, which a cache would keep alive.
    is_builtin = type(target) is types.BuiltinFunctionType and target.__self__ is None
    return _cached_name(target) if is_builtin else _look_up_name(target)


def _look_up_name(target: Target) -> str:
    if isinstance(target, torch._ops.HigherOrderOperator):  # Its module differs by release.
        return f"torch.ops.higher_order.{target.name()}"
    if isinstance(target, str) or not hasattr(target, "__name__"):
        return type(target).__name__
    try:
        return fx.node._get_qualified_name(target).replace("_operator.", "operator.", 1)
    except (RuntimeError, AttributeError):  # It belongs to no module.
        return str(target.__name__)


_cached_name = functools.cache(_look_up_name)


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


def written_operands(node: fx.Node) -> list[fx.Node]:
    """Return the operands into which a registered operator writes, by its schema."""
    target: object = node.target
    if isinstance(target, torch._ops.OpOverloadPacket) and len(target.overloads()) == 1:
        target = getattr(target, target.overloads()[0])
    written: list[fx.Node] = []
    if isinstance(target, torch._ops.OpOverload):
        for position, argument in enumerate(target._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = node.args[position : position + 1], node.kwargs.get(argument.name)
                fx.map_arg(given, written.append)
    return written


def was_never_traced(node: fx.Node) -> bool:
    """Tell whether torch 2.3.1 had this function, but wrote something else or nothing for it."""
    name = qualified_name(node)
    return name in _NEVER_TRACED or (name in _SPELLINGS and name.startswith("torch."))


def torch_name(node: fx.Node) -> str | None:
    """Return the bare name of a function or tensor method of torch's, or None for another's."""
    if node.op == "call_method":
        is_tensors = hasattr(torch.Tensor, str(node.target))
        receiver = example_of(node.all_input_nodes[0]) if node.all_input_nodes else None
        return str(node.target) if is_tensors and isinstance(receiver, torch.Tensor) else None
    parts = qualified_name(node).split(".")
    if parts[:2] == ["torch", "ops"]:
        return parts[3] if parts[2] in _OWN_NAMESPACES else None
    # Dynamo's own helpers, as for NumPy, are made while it traces.
    return parts[-1] if parts[0] == "torch" and parts[1] != "_dynamo" else None


def keywords_of(target: object) -> set[str]:
    """Return the names of the parameters of a function or method, and of its ATen operator."""
    function: object = getattr(torch.Tensor, target, None) if isinstance(target, str) else target
    name = getattr(function, "__name__", "").partition(".")[0]
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    keywords = {argument.name for schema in schemas for argument in schema.arguments}
    if inspect.isfunction(function):
        keywords.update(inspect.signature(function, follow_wrapped=False).parameters)
    return keywords


def can_be_spelled_out(node: fx.Node) -> bool:
    """Tell whether the node is an RMS norm, or attention with the keyword `enable_gqa`."""
    name = qualified_name(node)
    is_attention = name.endswith(".scaled_dot_product_attention") and name.startswith("torch.")
    return name in _RMS_NORMS or (is_attention and "enable_gqa" in node.kwargs)


def dynamo_functions(*names: str) -> list[object]:
    """Return the functions with these names that this torch has, such as `is_compiling`."""
    modules = [getattr(torch, name, torch) for name in ("compiler", "_dynamo", "_utils")]
    return [vars(module)[name] for module in modules for name in names if name in vars(module)]


def is_call_of(node: fx.Node, *qualified_names: str) -> bool:
    """Tell whether the node calls one of the functions with these qualified names."""
    return node.op == "call_function" and _function_name(node.target) in qualified_names


# Attributes of a function: Dynamo must not trace it, or traces this other one in its place.
DISABLE = "_torchdynamo_disable"
INLINE = "_torchdynamo_inline"
