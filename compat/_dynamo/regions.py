"""Find the nodes that Dynamo made by tracing through a layer which torch 2.3 kept whole."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils.parametrize import is_parametrized

from .. import _static
from .describe import is_scalar
from .frame import Frame
from .release import RELEASE

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass(eq=False)
class Region:
    """One call of one layer."""

    layer: nn.Module
    source: Any
    nodes: list[fx.Node] = field(default_factory=list)
    # The arguments of each `torch.autocast` that the graph has entered around the call.
    autocasts: tuple[Any, ...] = ()


def module_id(stack_key: str) -> int:
    """A key of `nn_module_stack` is the module's id, then `@n` for a later call. Else gives 0."""
    identity = stack_key.partition("@")[0]
    return int(identity) if identity.isdigit() else 0


def layer_key(layer: nn.Module) -> int:
    """The same for a layer and for its stand-in in Dynamo's graph, which shares its `__dict__`."""
    return id(_static.instance_dict(layer))


def has_hooks(module: nn.Module) -> bool:
    own = _static.instance_dict(module)
    return any(own.get(name) for name in _HOOKS)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{name}", None) for name in _HOOKS)


def called_module(node: fx.Node) -> str | None:
    """The target of the layer that the node calls. 2.4 calls `forward` on a parametrized one."""
    if node.op == "call_module":
        return str(node.target)
    if node.op == "call_method" and node.target == "forward":
        receiver: Any = node.args[0]
        layer = getattr(node.graph.owning_module, str(receiver.target), None)
        if isinstance(layer, nn.Module) and is_parametrized(layer) and not has_hooks(layer):
            return str(receiver.target)
    return None


def is_sharded(module: nn.Module) -> bool:
    """FSDP swaps the module's weights at every step, so 2.3 too passed them as inputs."""
    return bool(_static.instance_dict(module).get("_is_fsdp_managed_module"))


class Layers:
    """The modules that Dynamo met in a frame, and which of them 2.3 made a `call_module` of."""

    def __init__(self, frame: Frame) -> None:
        tracked = frame.output.side_effects.id_to_variable if frame.output else {}
        self._met: dict[int, Any] = {
            key: variable
            for key, variable in tracked.items()
            if _static.is_a(vars(variable).get("value"), nn.Module)
        }
        # A hook on one layer, or an assignment to it, made 2.3 trace through its whole class.
        self._traced = {type(m) for m in self.modules() if has_hooks(m) or frame.assigns_to(m)}

    def __contains__(self, module: nn.Module) -> bool:
        home = _static.home(module)
        return (
            home.startswith(("torch.nn.", "torch.ao."))
            and not home.startswith("torch.nn.parallel")
            and _static.class_attribute(type(module), "forward") is not nn.Sequential.forward
            and type(module) not in self._traced
            and "forward" not in _static.instance_dict(module)
            and not is_sharded(module)
        )

    def modules(self) -> list[nn.Module]:
        return [variable.value for variable in self._met.values()]

    def source(self, module: nn.Module) -> Any:
        return getattr(self._met.get(id(module)), "source", None)

    def regions(self, graph: fx.Graph) -> list[Region]:
        found: list[Region] = []
        inside: set[fx.Node] = set()
        autocasts: tuple[Any, ...] = ()
        last = None
        for node in graph.nodes:
            if node.target is torch.amp.autocast_mode._enter_autocast:
                autocasts += (node.args,)
            elif node.target is torch.amp.autocast_mode._exit_autocast:
                autocasts = autocasts[:-1]
            # Arithmetic and assertions on the sizes of a layer's inputs also serve later nodes.
            on_sizes = is_scalar(node) or node.target is torch.ops.aten._assert_scalar.default
            if not node.op.startswith("call") or (
                on_sizes and inside.isdisjoint(node.all_input_nodes)
            ):
                continue
            key, layer = self._outermost(node)
            if layer is not None and node.op != "call_module":
                if key != last:
                    found.append(Region(layer, self.source(layer), [], autocasts))
                    inside = set()
                found[-1].nodes.append(node)
                inside.add(node)
            last = key
        if RELEASE.numbers_calls:
            return found
        return [call for region in found for call in _split_calls(region)]

    def _outermost(self, node: fx.Node) -> tuple[str | None, nn.Module | None]:
        for key in node.meta.get("nn_module_stack", ()):
            variable = self._met.get(module_id(key))
            if variable is not None and variable.value in self:
                return key, variable.value
        return None, None


def _split_calls(region: Region) -> list[Region]:
    """Cut back-to-back calls of one layer apart: by the calling line, then by repetition."""

    def caller(node: fx.Node) -> list[str]:
        lines = str(node.stack_trace).replace("\\", "/").splitlines()
        return list(itertools.takewhile(lambda line: "/torch/nn/" not in line, lines))

    calls = []
    for _, group in itertools.groupby(region.nodes, caller):
        nodes = list(group)
        # Unused getitem and size nodes are dropped, so they need not repeat.
        starts = [
            index
            for index, node in enumerate(nodes)
            if node.target is not operator.getitem and not is_scalar(node)
        ] or [0]
        steps = [(nodes[i].target, list(nodes[i].meta["nn_module_stack"])) for i in starts]
        period = next(n for n in range(1, len(steps) + 1) if steps == steps[:n] * (len(steps) // n))
        for start, stop in itertools.pairwise([0, *starts[period::period], len(nodes)]):
            calls.append(Region(region.layer, region.source, nodes[start:stop], region.autocasts))
    return calls
