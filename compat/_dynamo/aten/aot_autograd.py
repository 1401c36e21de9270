"""The private parts of AOTAutograd that `compat.aot` builds on."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..._base.code import Code
from ..graphs import output_node, outputs_of
from ..inputs import placeholders
from ..release import since
from ..tracing import current_context
from .graphs import Table, is_symbolic

Partitioned = tuple[fx.GraphModule, fx.GraphModule]
# Where torch has each of the functions that `compat.aot` stands in for.
MODULE_OF = {
    "aot_autograd": "torch._dynamo.backends.common",
    "aot_module_simplified": "torch._functorch.aot_autograd",
    "aot_export_joint_simple": "torch._functorch.aot_autograd",
    "default_partition": "torch._functorch.partitioners",
    "min_cut_rematerialization_partition": "torch._functorch.partitioners",
    "core_aten_decompositions": "torch._decomp",
    "get_decompositions": "torch._decomp",
    "make_fx": "torch.fx.experimental.proxy_tensor",
    "compile_fx": "torch._inductor.compile_fx",
    "compile_fx_inner": "torch._inductor.compile_fx",
}
# The settings that only this torch's partitioners follow, each with the value that turns it off.
_LATER_SETTINGS = {
    "activation_memory_budget": 1.0,
    "enable_activation_offloading": False,
    "_sync_decision_cross_ranks": False,
}


def torch_function(name: str) -> Code:
    """Return torch's own version of a function of `compat.aot`."""
    function: Code = getattr(importlib.import_module(MODULE_OF[name]), name)
    return function


def torch_decompositions() -> Table:
    """Return every decomposition that is registered with torch."""
    return torch._decomp.decomposition_table  # type: ignore[return-value]


def composite_decompositions() -> dict[Any, Code]:
    """Return the entries without which `torch.export` keeps operators such as `linear` whole.

    On torch 2.3 it lowered these whatever the table said, as AOTAutograd still does.
    """
    table = torch_function("core_aten_decompositions")()
    if type(table) is dict:
        return {}
    utils = importlib.import_module("torch._export.utils")
    return {
        operator: _Composite(utils._get_decomp_for_cia(operator))
        for operator in utils._collect_all_valid_cia_ops()
    }


class _Composite(functools.partial[Any]):
    """An entry of `composite_decompositions`."""


def without_composites(table: Table) -> Table:
    return {operator: body for operator, body in table.items() if type(body) is not _Composite}


def has_checkpoints(joint: fx.GraphModule) -> bool:
    """Tell whether a node is tagged to be saved or to be computed again."""
    return any("recompute" in node.meta for node in joint.graph.nodes)


def convert_numeric_tags(joint: fx.GraphModule) -> None:
    """Turn 2.3's numbers in `meta["recompute"]` into the policies that this torch expects."""
    if not since(5):
        return
    for node in joint.graph.nodes:
        if isinstance(tag := node.meta.get("recompute"), int):
            policy = torch.utils.checkpoint.CheckpointPolicy
            node.meta["recompute"] = policy.PREFER_RECOMPUTE if tag else policy.MUST_SAVE
            node.meta.setdefault("ac_graph_id", tag)


def has_later_settings(joint: fx.GraphModule) -> bool:
    """Tell whether the user has asked the partitioner for something that 2.3's could not do."""
    config = torch._functorch.config
    is_set = any(getattr(config, name, off) != off for name, off in _LATER_SETTINGS.items())
    budget_of = torch._functorch.partitioners._get_memory_budget_annotation if since(13) else None
    return is_set or any(
        "memory_budget" in node.meta or (budget_of and budget_of(node) is not None)
        for node in joint.graph.nodes
    )


def merges_equal_nodes() -> bool:
    return bool(torch._functorch.config.cse)


def recomputes_aggressively() -> bool:
    return bool(torch._functorch.config.aggressive_recomputation)


def is_gradient_input(node: fx.Node) -> bool:
    """Tell whether a placeholder of a joint or backward graph is the gradient of an output."""
    return node.op == "placeholder" and str(node.target).startswith("tangents_")


def is_forward_input(node: fx.Node) -> bool:
    """Tell whether a placeholder of a joint graph is an input of the forward pass."""
    return node.op == "placeholder" and str(node.target).startswith("primals_")


def count_forward_nodes(nodes: Sequence[fx.Node]) -> int | None:
    """Return how many of a joint graph's first nodes the forward pass made. None if no tag says.

    Some nodes of the backward pass lack their tag, so the position decides.
    """
    tags = [
        node.meta.get("partitioner_tag") if node.op != "placeholder" else None for node in nodes
    ]
    if "is_forward" in tags:
        return len(tags) - tags[::-1].index("is_forward")
    return tags.index("is_backward") if "is_backward" in tags else None


def is_forward_write(node: fx.Node) -> bool:
    """Tell whether the node writes an input's new value back at the end of the forward pass."""
    is_write = node.target is torch.ops.aten.copy_.default
    return is_write and "backward" not in str(node.meta.get("partitioner_tag"))


def describes_outputs(joint: fx.Graph) -> bool:
    """Tell whether this release says which outputs are the new values of inputs."""
    return "desc" in output_node(joint).meta


def _is_new_value_of_input(description: object) -> bool:
    return isinstance(
        description, torch._functorch._aot_autograd.descriptors.InputMutationAOTOutput
    )


def written_inputs(joint: fx.Graph) -> list[fx.Node]:
    """Return the inputs that are overwritten at the end of the forward graph, or just after it."""
    targets = [node.args[0] for node in joint.nodes if is_forward_write(node)]
    outputs = output_node(joint).meta.get("desc") or ()
    written = [output.mutated_input for output in outputs if _is_new_value_of_input(output)]
    return [
        node
        for node in placeholders(joint)
        if node in targets
        or node.meta.get("desc") in written
        or node.meta.get("aot_runtime_epilogue_input_mutation")
    ]


def split_joint(
    joint: fx.GraphModule, saved: Sequence[fx.Node], num_fwd_outputs: int
) -> Partitioned:
    """Return the forward and backward graphs, with these nodes passed from one to the other."""
    tensors = [node for node in saved if not is_symbolic(node)]
    numbers = [node for node in saved if is_symbolic(node)]
    modules: Partitioned = torch._functorch.partitioners._extract_fwd_bwd_modules(
        joint, tensors, saved_sym_nodes=numbers, num_fwd_outputs=num_fwd_outputs
    )
    for module in modules:  # 2.3's graphs returned lists.
        outputs: Any = outputs_of(module.graph)
        output_node(module.graph).args = (outputs,)
        module.recompile()
    return modules


def turn_off_donated_buffers() -> None:
    """Turn off donated buffers, so that the backward pass works with `retain_graph=True`."""
    context = current_context()
    if since(5) and context is not None and context.fw_metadata is not None:
        (context.fw_metadata.bw_donated_idxs or []).clear()
