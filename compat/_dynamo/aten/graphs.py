"""Read ATen operators and graphs, and trace new nodes for them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import fx

from ..._base.code import Code
from ..examples import SYMBOLIC, dimensions, hint
from ..sources import is_from_variable
from ..tracing import current_context

if TYPE_CHECKING:
    from torch._ops import OpOverload

Operator: TypeAlias = "OpOverload[..., Any]"
# A table of decompositions.
Table = Mapping[Operator, Code]


def operator_named(name: str) -> Operator | None:
    """Return the ATen operator with a name such as `add.Tensor`, or None if this torch lacks it."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def is_operator(target: object) -> bool:
    """Tell whether the target is an overload of a registered operator, in any namespace."""
    return isinstance(target, torch._ops.OpOverload)


def is_aten_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"


def is_torchs_namespace(operator: object) -> bool:
    """Tell whether torch itself defines the operator, as it does those for communication."""
    namespace = str(getattr(operator, "namespace", "")).lstrip("_")
    return namespace.startswith(("aten", "prims", "c10d", "dtensor", "streams", "symm_mem", "fsdp"))


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def name_of(target: object) -> str:
    """Return `add.Tensor` for that ATen operator, a higher-order operator's name, or else ""."""
    is_known = is_aten_operator(target) or is_higher_order(target)
    return str(getattr(target, "__name__", "")) if is_known else ""


def packet_of(target: object) -> Any:
    """Return `aten.add` for `aten.add.Tensor`. Any other target is returned as it is."""
    return getattr(target, "overloadpacket", target)


def schema_of(operator: Any) -> torch.FunctionSchema:
    schema: torch.FunctionSchema = operator._schema
    return schema


def signature_of(operator: object) -> str:
    """Return an operator's positional types, its keywords and its number of results, as text."""
    schema = schema_of(operator)
    parameters = [a.name if a.kwarg_only else str(a.type) for a in schema.arguments]
    return " ".join([*parameters, str(len(schema.returns))])


def value_of(node: object) -> Any:
    """Return the fake tensor or symbolic number of a node in an ATen graph, or None."""
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def is_symbolic(node: fx.Node) -> bool:
    """Tell whether the node of an ATen graph computes a symbolic number."""
    return isinstance(value_of(node), SYMBOLIC)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pure(node: fx.Node) -> bool:
    """Tell whether the node's value depends on its arguments alone, and it has no other effect."""
    if node.op != "call_function" or is_higher_order(node.target):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return True  # It picks an item, or computes with sizes.
    schema = schema_of(node.target)
    is_torchs = node.target.namespace in ("aten", "prims")
    return is_torchs and bool(schema.returns) and not (is_random(node) or schema.is_mutable)


def is_composite(operator: Any) -> bool:
    """Tell whether torch defines the operator by other operators, above autograd."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    # Some operators on sizes are known only to TorchScript.
    is_dispatched = torch._C._dispatch_has_kernel(operator.name())
    return is_dispatched and bool(operator.has_kernel_for_dispatch_key(key))


def caller_of(node: fx.Node) -> object:
    """Return the function, method name or layer class whose call led to this ATen node."""
    stack = node.meta.get("source_fn_stack")
    return stack[-1][1] if stack else None


def add_tensor_meta(node: fx.Node) -> None:
    """Describe the node's tensor in `meta["tensor_meta"]`, as tracing does."""
    value = value_of(node)
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        node.meta["tensor_meta"] = fx.passes.shape_prop._extract_tensor_metadata(value)


def next_float(value: float, toward: float, dtype: torch.dtype) -> float:
    """Return the number of this type that follows `value`, whatever mode is tracing."""
    with torch.utils._python_dispatch._disable_current_modes():
        start, end = torch.tensor([value, toward], dtype=dtype, device="cpu")
        return float(torch.nextafter(start, end))


def axes_by_stride(tensor: torch.Tensor) -> list[int]:
    """Return the tensor's axes from the outermost in memory to the innermost. It adds no guard."""
    strides = [hint(stride) or 0 for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def untraced() -> contextlib.AbstractContextManager[object]:
    """Return a context manager in which operators run on fake tensors and leave no node."""
    return fx.experimental.proxy_tensor.disable_proxy_modes_tracing()


def torch_make_fx(function: Code, table: Table | None, *args: object, **kwargs: object) -> Code:
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, table, *args, **kwargs)  # type: ignore[arg-type]


def trace_call(node: fx.Node, function: Code, table: Table) -> fx.Graph:
    """Return the graph of `function` on the node's arguments, with one input for each operand."""
    operands = node.all_input_nodes

    def call(*given: Any) -> object:
        by_node = dict(zip(operands, given, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), by_node.__getitem__)
        return function(*args, **kwargs)

    with _in_one_fake_mode(list(map(value_of, operands))) as values:
        graph: fx.Graph = torch_make_fx(call, table)(*values).graph
    return graph


@contextlib.contextmanager
def _in_one_fake_mode(values: Sequence[Any]) -> Iterator[Sequence[object]]:
    """Enter the values' fake mode, below autograd and autocast, and yield them in that mode."""
    from torch._dispatch.python import enable_python_dispatcher

    modes = (getattr(value, "fake_mode", None) for value in values)
    fake_mode = next(filter(None, modes), None) or torch._guards.detect_fake_mode()
    if fake_mode:  # `make_fx` on real tensors gives each node's value a mode of its own.
        values = [
            fake_mode.from_tensor(v) if getattr(v, "fake_mode", fake_mode) is not fake_mode else v
            for v in values
        ]
    with (
        fake_mode or contextlib.nullcontext(),
        sparing_dynamos_guards(values),
        enable_python_dispatcher(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield values


def sparing_dynamos_guards(values: Sequence[object]) -> contextlib.AbstractContextManager[object]:
    """Suppress guards if the values have symbols that `make_fx` has put into Dynamo's ShapeEnv.

    It does so in its fake mode. Dynamo could not evaluate a guard on one of them.
    """
    shape_env = _dynamos_shape_env()
    if shape_env is None:
        return contextlib.nullcontext()
    symbols = (dimension.first_symbol for value in values for dimension in dimensions(value))
    if any(_is_foreign(symbol, shape_env) for symbol in symbols):
        manager: contextlib.AbstractContextManager[object] = shape_env.suppress_guards()
        return manager
    return contextlib.nullcontext()


@contextlib.contextmanager
def dropping_foreign_guards() -> Iterator[None]:
    """Take the guards that the block adds on `make_fx`'s own symbols out of Dynamo's ShapeEnv."""
    shape_env = _dynamos_shape_env()
    if shape_env is None:
        yield
        return
    earlier_count = len(shape_env.guards)
    try:
        yield
    finally:
        shape_env.guards[earlier_count:] = [
            guard
            for guard in shape_env.guards[earlier_count:]
            if not any(_is_foreign(symbol, shape_env) for symbol in guard.expr.free_symbols)
        ]


def _dynamos_shape_env() -> Any:
    """Return the ShapeEnv of the compilation under way, or None."""
    context = current_context()
    if context is None or context.fake_mode is None:
        return None
    return context.fake_mode.shape_env


def _is_foreign(symbol: object, shape_env: Any) -> bool:
    """Tell whether the symbol stands for something other than a value in the traced frame."""
    sources = shape_env.var_to_sources.get(symbol)
    return bool(sources) and not is_from_variable(sources[0])


def allowing_symbolic_sizes(values: Sequence[object]) -> contextlib.AbstractContextManager[object]:
    """Use torch's Python kernels if a size is symbolic. `make_fx` in its fake mode does not."""
    from torch._dispatch.python import enable_python_dispatcher

    if any(map(dimensions, values)):
        manager: contextlib.AbstractContextManager[object] = enable_python_dispatcher()
        return manager
    return contextlib.nullcontext()
