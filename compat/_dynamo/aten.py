"""The private parts of AOTAutograd that `compat.aot` builds on."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import _decomp, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import aot_autograd as functorch_aot
from torch._functorch import partitioners
from torch._guards import TracingContext, detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx

from .examples import SYMBOLIC
from .graphs import output_node, outputs_of

Table = Mapping[Any, Callable[..., Any]]
Partitioned = tuple[fx.GraphModule, fx.GraphModule]

torch_aot_autograd: Any = aot_autograd
torch_aot_module_simplified: Any = functorch_aot.aot_module_simplified
torch_aot_export_joint_simple: Any = functorch_aot.aot_export_joint_simple
torch_default_partition: Any = partitioners.default_partition
torch_min_cut_partition: Any = partitioners.min_cut_rematerialization_partition
torch_core_decompositions: Any = _decomp.core_aten_decompositions
torch_get_decompositions: Any = _decomp.get_decompositions
make_boxed_func: Any = functorch_aot.make_boxed_func
DECOMPOSITIONS: Table = _decomp.decomposition_table


def is_aten_operator(target: object) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target.namespace == "aten"


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def packet_of(target: Any) -> Any:
    """Return `aten.add` for `aten.add.Tensor`. Any other target is returned as it is."""
    return getattr(target, "overloadpacket", target)


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_symbolic(node: fx.Node) -> bool:
    """Tell whether the node of an ATen graph computes a symbolic number."""
    return isinstance(node.meta.get("val"), SYMBOLIC)


def has_checkpoints(joint: fx.GraphModule) -> bool:
    return bool(partitioners.has_recomputable_ops(joint))


def has_placement_rules(joint: fx.GraphModule) -> bool:
    """Tell whether the graph has what only this torch's partitioners know how to place.

    That is assertions, effects, communication, writes in the backward pass, and objects other than
    tensors.
    """
    for node in joint.graph.nodes:
        is_write = node.target is torch.ops.aten.copy_.default
        if is_write and "backward" in str(node.meta.get("partitioner_tag")):
            return True
        if getattr(node.target, "namespace", "").lstrip("_").startswith(("c10d", "streams")):
            return True
        if is_higher_order(node.target) and not node.target.__name__.startswith("auto_func"):
            return True
        value = node.meta.get("val")
        if node.op == "call_function" and value is None and not node.users:  # An assertion.
            return True
        if not isinstance(value, (torch.Tensor, tuple, list, type(None), int, float, *SYMBOLIC)):
            return True
    return False


def split_joint(
    joint: fx.GraphModule, saved: Sequence[fx.Node], num_fwd_outputs: int
) -> Partitioned:
    """Return the forward and backward graphs, with these nodes passed from one to the other."""
    tensors = [node for node in saved if not is_symbolic(node)]
    numbers = [node for node in saved if is_symbolic(node)]
    modules: Partitioned = partitioners._extract_fwd_bwd_modules(
        joint, tensors, saved_sym_nodes=numbers, num_fwd_outputs=num_fwd_outputs
    )
    for module in modules:  # 2.3's graphs returned lists.
        outputs: Any = outputs_of(module.graph)
        output_node(module.graph).args = (outputs,)
        module.recompile()
    return modules


def is_pure(node: fx.Node) -> bool:
    """Tell whether the node's value depends on its arguments alone, and it has no other effect."""
    if node.op != "call_function" or is_higher_order(node.target):
        return False
    if not isinstance(node.target, torch._ops.OpOverload):
        return True  # It picks an item, or computes with sizes.
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not (is_random or node.target._schema.is_mutable)


def merges_equal_nodes() -> bool:
    return bool(torch._functorch.config.cse)


def next_float(value: Any, toward: float, dtype: torch.dtype) -> float:
    """Return the number of this type that follows `value`, whatever mode is tracing."""
    with torch.utils._python_dispatch._disable_current_modes():
        start, end = torch.tensor([value, toward], dtype=dtype, device="cpu")
        return float(torch.nextafter(start, end))


def is_composite(operator: Any) -> bool:
    """Tell whether AOTAutograd takes the operator apart by itself."""
    return bool(
        operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    )


def accepted_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the keywords that the function declares by name."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in keywords.items() if name in parameters}


def keep_saved_tensors() -> None:
    """Withdraw the backward graph's leave to overwrite its inputs, which bars `retain_graph`."""
    metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
    (getattr(metadata, "bw_donated_idxs", None) or []).clear()


def trace_call(node: fx.Node, function: Callable[..., Any], table: Table) -> fx.Graph:
    """Return the graph of `function` on the node's arguments, with one input for each operand."""
    operands = node.all_input_nodes
    values = [operand.meta["val"] for operand in operands]

    def call(*given: object) -> Any:
        by_node = dict(zip(operands, given, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), by_node.__getitem__)  # type: ignore[arg-type]
        return function(*args, **kwargs)

    modes = (getattr(value, "fake_mode", None) for value in values)
    fake_mode = next(filter(None, modes), None) or detect_fake_mode()
    if fake_mode:  # `make_fx` on real tensors gives each node's value a mode of its own.
        values = [
            fake_mode.from_tensor(v) if getattr(v, "fake_mode", fake_mode) is not fake_mode else v
            for v in values
        ]
    with fake_mode or contextlib.nullcontext(), enable_python_dispatcher(), torch.no_grad():
        graph: fx.Graph = make_fx(call, table)(*values).graph
    return graph
