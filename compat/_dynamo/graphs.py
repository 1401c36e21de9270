"""What Dynamo attaches to a graph module, and how that is carried over to a new one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .._base.code import Code
from .._base.static import from_torch
from .examples import is_scalar
from .inputs import placeholders
from .release import RELEASE, since
from .sources import Source, is_from_variable, weight_source

# `_backend_id` is left out on purpose. Under that id precompile caching would store the backend's
# code without our adapter, and another process would call it with Dynamo's arguments.
_CARRIED = ("compile_subgraph_reason", "_source_to_user_stacks", "shape_env")
ORIGINAL_NAMES = "dynamo_flat_name_to_original_fqn"


class PlaceholderName(NamedTuple):
    target: str
    name: str


class Member(NamedTuple):
    """A layer, tensor or subgraph that a graph module holds."""

    value: object
    source: Source = None


def is_from_dynamo(gm: object) -> bool:
    """Tell whether Dynamo made this graph, and not AOTAutograd or an exporter."""
    # An exported graph has the user's own signature.
    if not isinstance(gm, fx.GraphModule) or type(gm.graph._codegen) is not fx.graph.CodeGen:
        return False
    marked = ("grapharg" in node.meta for node in placeholders(gm.graph))
    return hasattr(gm, "compile_subgraph_reason") or any(marked)


def runs_its_graph(gm: fx.GraphModule) -> bool:
    """Tell whether no subclass of the user's can make a call run anything but the graph."""
    # FX gives each module a class of its own, with the generated `forward`.
    own_class, *bases = type(gm).__mro__
    is_generated = own_class.forward.__code__.co_filename.startswith(("<", "fx_"))  # type: ignore[attr-defined]
    is_plain = not any(
        {"__call__", "_call_impl"} & vars(b).keys() for b in bases if not from_torch(b)
    )
    return is_plain and (is_generated or from_torch(own_class.forward))  # type: ignore[attr-defined]


def is_ddp_part(gm: fx.GraphModule) -> bool:
    """Tell whether DDP's splitter has cut this graph from a larger one."""
    reason = vars(gm).get("compile_subgraph_reason")  # An exporter's copy of the graph has none.
    return reason is not None and bool(reason.reason.startswith("DDPOptimizer"))


def is_compiled_autograd(example_inputs: Sequence[object]) -> bool:
    """Tell whether these are compiled autograd's inputs, whose order it asserts."""
    inside = since(5) and torch._dynamo.compiled_autograd.in_compiled_autograd_region
    return inside or any(type(value) is list for value in example_inputs)


def by_first_use(graph: fx.Graph) -> list[fx.Node]:
    """Return the placeholders in the order of their first use, and unused ones last."""
    # Reading a size does not count, as only some releases have a node for that.
    users = (node for node in graph.nodes if node.op == "output" or not is_scalar(node))
    operands = (operand for node in users for operand in node.all_input_nodes)
    return list(
        dict.fromkeys([*(o for o in operands if o.op == "placeholder"), *placeholders(graph)])
    )


def is_empty(graph: fx.Graph) -> bool:
    """Tell whether the graph neither computes nor returns anything."""
    return not outputs_of(graph) and not any(node.op.startswith("call") for node in graph.nodes)


def output_node(graph: fx.Graph) -> fx.Node:
    last: fx.Node = next(iter(reversed(graph.nodes)))
    return last


def outputs_of(graph: fx.Graph) -> list[object]:
    """Return the nodes and constants that a graph returns, as a flat list."""
    outputs: list[object] = []
    fx.node.map_aggregate(output_node(graph).args, outputs.append)  # type: ignore[arg-type]
    return outputs


def copy_node(
    graph: fx.Graph,
    node: fx.Node,
    translate: Callable[[fx.Node], fx.Node],
    renamed: PlaceholderName | None,
) -> fx.Node:
    """Copy a node with all that Dynamo attached. A placeholder may get a new name."""
    if renamed is None:
        copy = graph.node_copy(node, translate)
    else:
        copy = graph.create_node(
            "placeholder", renamed.target, name=renamed.name, type_expr=node.type
        )
        copy.meta = dict(node.meta)
    if hasattr(node, "_dynamo_source"):  # AOTAutograd finds its static inputs through this.
        copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy


class InputWatch:
    """Reads a graph's placeholders again after the backend has returned, as Dynamo does."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._nodes = placeholders(graph)
        self._arguments = [node.meta.get("grapharg") for node in self._nodes]

    def remaining(self) -> Sequence[int]:
        """Return the earlier position of each placeholder that the graph has now."""
        by_node = {node: position for position, node in enumerate(self._nodes)}
        by_argument = {id(a): position for position, a in enumerate(self._arguments) if a}
        positions = [
            by_argument.get(id(node.meta.get("grapharg")), by_node.get(node))
            for node in placeholders(self._graph)
        ]
        known = [position for position in positions if position is not None]
        # Dynamo has no value for a placeholder of the backend's own, so its code must fill that in.
        return known if len(known) == len(positions) else range(len(self._nodes))


def forget_arguments(graph: fx.Graph) -> None:
    """Drop the placeholders' references to one call's tensors, as Dynamo does in its own graph."""
    for node in placeholders(graph):
        node.meta.pop("grapharg", None)


def forget_random_id(gm: fx.GraphModule) -> None:
    """Drop the random name that Dynamo notes, with which no two saved graphs would be equal."""
    gm.meta.pop("backend_id", None)


def is_erased(node: fx.Node) -> bool:
    return node._erased


def attribute_of(gm: object, target: object) -> Any:
    """Return the member that a `get_attr` or `call_module` node names."""
    return functools.reduce(getattr, str(target).split("."), gm)


def source_of(gm: torch.nn.Module, target: object) -> Source:
    """Return the source of a tensor that Dynamo's own graph holds."""
    return (getattr(gm, "_param_name_to_source", None) or {}).get(target)


def unguarded_tensors(gm: fx.GraphModule) -> dict[str, Source]:
    """Return the source of each tensor that Dynamo's graph holds without a guard.

    It does so on torch 2.4, and under `install_free_tensors`. They go by their nodes' names.
    """
    is_installed = since(8) and torch._dynamo.config.install_free_tensors
    return (
        own_tensors(gm) if is_installed or (RELEASE.keeps_weights and not is_ddp_part(gm)) else {}
    )


def own_tensors(gm: fx.GraphModule) -> dict[str, Source]:
    """Return the source of each of the user's tensors that Dynamo's graph holds, by node name.

    Every release holds those with a guarded static address, such as an optimizer's.
    """
    readers = (node for node in gm.graph.nodes if node.op == "get_attr")
    tensors = (node for node in readers if torch.is_tensor(attribute_of(gm, node.target)))
    sources = {node.name: source_of(gm, node.target) for node in tensors}
    return {name: source for name, source in sources.items() if is_from_variable(source)}


def new_module(
    gm: fx.GraphModule, graph: fx.Graph, added: Mapping[str, Member], ranks: Mapping[object, int]
) -> fx.GraphModule:
    """Return a module like `gm` around `graph`, with members in rank order or else node order."""
    root = {}
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            name, *inner = node.target.split(".")
            if name in added:
                root[node.target] = functools.reduce(getattr, inner, added[name].value)
            else:
                root[node.target] = _own_copy(attribute_of(gm, node.target))
    root = {target: root[target] for target in sorted(root, key=lambda t: ranks.get(t, len(ranks)))}
    # A lazy module picks up a backend's edits without `recompile()`, and 2.3's modules were lazy.
    lazy_class = fx._lazy_graph_module._LazyGraphModule
    result = (lazy_class if isinstance(gm, lazy_class) else fx.GraphModule)(root, graph)
    for name, child in gm.named_children():
        if name.startswith("saved_tensors_hooks"):  # No node uses these, but AOTAutograd does.
            result.add_module(name, child)
    # Exporters put the module's mode back when they finish, and with it that of its layers.
    layers = [value for value, _ in added.values() if isinstance(value, nn.Module)]
    result.training = any(layer.training for layer in layers) if layers else gm.training
    result.meta.update(gm.meta)
    for name in _CARRIED:
        if hasattr(gm, name):
            setattr(result, name, getattr(gm, name))
    if hasattr(gm, "_param_name_to_source"):
        vars(result)["_param_name_to_source"] = _sources(gm, added)
    return result


def member_ranks(gm: fx.GraphModule) -> dict[object, int]:
    """Return ranks with which `new_module` lists its members as `gm` does."""
    return {name: rank for rank, name in enumerate([*gm._parameters, *gm._buffers, *gm._modules])}


def _own_copy(member: object) -> object:
    """Return a copy of a subgraph, which a backend may edit. Any other member is returned as is."""
    if (
        not isinstance(member, fx.GraphModule)
        or type(member.graph._codegen) is not fx.graph.CodeGen
    ):
        return member
    graph = fx.Graph()
    output = graph.output(graph.graph_copy(member.graph, {}))
    output.meta = dict(output_node(member.graph).meta)
    copy = new_module(member, graph, {}, {})
    vars(copy).update(
        {name: value for name, value in vars(member).items() if name not in vars(copy)}
    )
    return copy


def _sources(gm: fx.GraphModule, added: Mapping[str, Member]) -> dict[str, Source]:
    """Return the source of each weight of a new module, as AOTAutograd looks them up."""
    sources = dict(vars(gm)["_param_name_to_source"] or {})
    for name, (value, source) in added.items():
        if not isinstance(value, nn.Module):
            sources[name] = source
        elif source is not None:
            for listing in (value.named_parameters, value.named_buffers):
                for weight, _ in listing(remove_duplicate=False):
                    sources[f"{name}.{weight}"] = weight_source(source, weight)
    return sources


def without_lazy_forward(compiled: Code) -> Code:
    """Return the code, after generating a lazy graph module's real `forward`.

    The lazy `forward` that a backend has returned would otherwise recompile at every call.
    """
    owner = getattr(compiled, "__self__", compiled)
    if isinstance(owner, fx._lazy_graph_module._LazyGraphModule):
        type(owner).force_recompile(owner)
        if getattr(compiled, "__name__", "") == "_lazy_forward":
            return owner.forward
    return compiled
