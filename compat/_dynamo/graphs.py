"""What Dynamo attaches to a graph module, and how that is carried over to a new one."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx, nn

from .describe import placeholders
from .sources import member_source

# `_backend_id` is left out on purpose. Under that id precompile caching would store the backend's
# code without our closure, and another process would call it with Dynamo's arguments.
_CARRIED = ("compile_subgraph_reason", "_source_to_user_stacks", "shape_env")


def is_from_dynamo(gm: Any) -> bool:
    """False for other graphs, such as those that AOTAutograd gives its own compilers."""
    # An exported graph has the user's own signature.
    if not isinstance(gm, fx.GraphModule) or type(gm.graph._codegen) is not fx.graph.CodeGen:
        return False
    marked = ("grapharg" in node.meta for node in placeholders(gm.graph))
    return hasattr(gm, "compile_subgraph_reason") or any(marked)


def is_ddp_part(gm: fx.GraphModule) -> bool:
    reason = getattr(getattr(gm, "compile_subgraph_reason", None), "reason", "")
    return reason.startswith("DDPOptimizer")


def is_compiled_autograd(example_inputs: list[Any]) -> bool:
    """Compiled autograd passes a list of tensors, and asserts that it comes first."""
    from torch._dynamo import compiled_autograd

    inside = getattr(compiled_autograd, "in_compiled_autograd_region", False)
    return inside or any(type(value) is list for value in example_inputs)


def copy_node(graph: fx.Graph, node: fx.Node, translate: Any, target: str | None) -> fx.Node:
    """A copy with all that Dynamo attached. A placeholder may be given a new `target`."""
    if target is None:
        copy = graph.node_copy(node, translate)
    else:
        copy = graph.create_node("placeholder", target, name=target.lower(), type_expr=node.type)
        copy.meta = dict(node.meta)
    if hasattr(node, "_dynamo_source"):  # AOTAutograd finds its static inputs through this.
        copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy


def attribute_of(gm: nn.Module, target: str) -> Any:
    value: Any = gm
    for name in target.split("."):
        value = getattr(value, name)
    return value


def new_module(
    gm: fx.GraphModule, graph: fx.Graph, members: dict[str, tuple[Any, Any]]
) -> fx.GraphModule:
    """A module like `gm` around `graph`, with new members: by name, each value and its source."""
    root = {name: value for name, (value, _) in members.items()}
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module") and node.target not in root:
            root[node.target] = attribute_of(gm, node.target)
    # A lazy module picks up a backend's edits without `recompile()`, and 2.3's modules were lazy.
    lazy = torch.fx._lazy_graph_module._LazyGraphModule
    result = (lazy if isinstance(gm, lazy) else fx.GraphModule)(root, graph)
    for name, child in gm.named_children():
        if name.startswith("saved_tensors_hooks"):  # No node uses these, but AOTAutograd does.
            result.add_module(name, child)
    # Exporters put the module's mode back when they finish, and with it that of its layers.
    layers = [value for value, _ in members.values() if isinstance(value, nn.Module)]
    result.training = any(layer.training for layer in layers) if layers else gm.training
    result.meta.update(gm.meta)
    for name in _CARRIED:
        if hasattr(gm, name):
            setattr(result, name, getattr(gm, name))
    if hasattr(gm, "_param_name_to_source"):
        sources = dict(gm._param_name_to_source or {})  # type: ignore[arg-type]
        for name, (value, source) in members.items():
            if not isinstance(value, nn.Module):
                sources[name] = source
                continue
            for listing in (value.named_parameters, value.named_buffers):
                for weight, _ in listing(remove_duplicate=False):
                    sources[f"{name}.{weight}"] = member_source(source, weight)
        result._param_name_to_source = sources  # type: ignore[assignment]
    return result


def ready(compiled: Any) -> Any:
    """Compile a lazy module now: a `forward` fetched before that compiles it at every call."""
    owner = getattr(compiled, "__self__", compiled)
    lazy = torch.fx._lazy_graph_module._LazyGraphModule
    if isinstance(owner, lazy):
        lazy.force_recompile(owner)
        if getattr(compiled, "__name__", "") == "_lazy_forward":
            return owner.forward
    return compiled
