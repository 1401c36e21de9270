"""The modules that Dynamo traced in a frame, and how torch 2.3 treated each."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from .._base import static
from .._base.code import Code
from .execution.fakes import is_being_traced
from .frame import Frame
from .sources import Source

_FORWARD_HOOK_STORES = ("_forward_pre_hooks", "_forward_hooks")
HOOK_STORES = (*_FORWARD_HOOK_STORES, "_backward_pre_hooks", "_backward_hooks")
_hook_stores_of = operator.attrgetter(*HOOK_STORES)


class Modules:
    """Tells how torch 2.3 treated each traced module: as one node, inlined or unspecialised."""

    def __init__(self, frame: Frame) -> None:
        tracked = frame.output.side_effects.id_to_variable if frame.output else {}
        module_variables = [
            v for v in tracked.values() if static.is_a(vars(v).get("value"), nn.Module)
        ]
        self.by_id: dict[int, nn.Module] = {id(v.value): v.value for v in module_variables}
        self._sources = {id(v.value): v.source for v in module_variables}
        # A hook on one layer, or an assignment to it, made 2.3 trace through its whole class.
        self._inlined_classes = {
            type(m) for m in self.by_id.values() if has_hooks(m) or frame.assigns_to(m)
        }

    def source(self, module: nn.Module) -> Source:
        return self._sources.get(id(module))

    def is_layer(self, module: nn.Module) -> bool:
        """Tell whether a call was a `call_module` node, as in `NNModuleVariable`."""
        return (
            _is_torch_class(module)
            and not _is_sequence(module)
            and not self.is_unspecialised(module)
            and type(module) not in self._inlined_classes
        )

    def has_torch_forward(self, module: nn.Module) -> bool:
        """Tell whether `forward` was a `call_method` node, as in `UserMethodVariable`."""
        forward = static.class_attribute(type(module), "forward")
        defined_in = static.module_name(forward)
        return (
            # Libraries such as unit-scaling patch this method, to have Dynamo trace into `forward`.
            static.from_torch(torch._dynamo.variables.functions.UserMethodVariable.call_function)
            and defined_in.startswith("torch.nn.")
            and not defined_in.startswith("torch.nn.parallel")
            and forward is not nn.Module.forward
            and not self.is_unspecialised(module)
        )

    def is_one_node(self, module: nn.Module) -> bool:
        """Tell whether the module is a layer, or a subclass of one that inherits `forward`."""
        if _is_torch_class(module) or _is_sequence(module) or type(module) in self._inlined_classes:
            return self.is_layer(module)
        return self.has_torch_forward(module)

    def is_unspecialised(self, module: nn.Module) -> bool:
        """Tell whether 2.3 passed the module's tensors as inputs (its `is_dynamic_nn_module`)."""
        attributes = static.instance_dict(module)
        forced = static.class_attribute(type(module), "torchdynamo_force_dynamic")
        is_hooked = has_hooks(module) or type(module) in self._inlined_classes
        return (
            "forward" in attributes
            or attributes.get("torchdynamo_force_dynamic", forced) is True
            or is_sharded(module)
            or is_made_in_this_call(module)
            or (is_hooked and (_is_torch_class(module) or _is_sequence(module)))
        )


def _is_torch_class(module: nn.Module) -> bool:
    defined_in = static.module_name(module)
    return defined_in.startswith(("torch.nn.", "torch.ao.")) and not defined_in.startswith(
        "torch.nn.parallel"
    )


def _is_sequence(module: nn.Module) -> bool:
    return static.class_attribute(type(module), "forward") is nn.Sequential.forward


def is_made_in_this_call(module: nn.Module) -> bool:
    """Tell whether the compiled function itself created the module, before a graph break."""
    return bool(torch._dynamo.mutation_guard.GenerationTracker.check(module))


def is_container(module: nn.Module) -> bool:
    """Tell whether the module only holds data, as the caches of transformers 4.44 do."""
    has_forward = static.class_attribute(type(module), "forward") is not nn.Module.forward
    return not has_forward and next(nn.Module.parameters(module), None) is None


def is_replica(module: nn.Module) -> bool:
    """Tell whether `nn.parallel.replicate` made the module, as in a step of `DataParallel`."""
    return bool(static.instance_dict(module).get("_is_replica"))


def is_sharded(module: nn.Module | None) -> bool:
    """Tell whether FSDP manages the module. torch 2.3 passed such weights as inputs too."""
    return bool(static.instance_dict(module).get("_is_fsdp_managed_module"))


def has_hooks(module: nn.Module) -> bool:
    attributes = static.instance_dict(module)
    return any(attributes.get(name) for name in HOOK_STORES)


def hook_ids(module: nn.Module) -> tuple[int, ...]:
    return tuple(key for name in HOOK_STORES for key in static.instance_dict(module).get(name, ()))


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{name}") for name in HOOK_STORES)


def has_hooks_inside(layer: nn.Module) -> bool:
    """Tell whether the layer or one of its parts has a hook."""
    parts = (part for part in layer._modules.values() if part is not None)
    return has_hooks(layer) or any(map(has_hooks_inside, parts))


def forward_hook_stores(layer: nn.Module) -> list[object]:
    """Return the dictionaries that hold the forward hooks of the layer and of its parts."""
    return [vars(part)[name] for part in layer.modules() for name in _FORWARD_HOOK_STORES]


def any_hooks(parts: Iterable[nn.Module | None]) -> bool:
    """Tell quickly whether one of these modules has a hook. Their children are not looked at."""
    return any(map(any, map(_hook_stores_of, parts)))


def intercept_calls(layer: nn.Module, function: Code) -> Callable[[], object]:
    """Send calls of the layer to `function`, and return the function that ends this.

    Copies and pickles of the layer are unaffected.
    """
    vars(layer)["_compiled_call_impl"] = function
    return functools.partial(vars(layer).pop, "_compiled_call_impl", None)


def unintercepted(layer: nn.Module) -> Code:
    """Return the function that calls the layer itself, whatever intercepts its calls."""
    return layer._call_impl


def keep_fused_kernels(layer: nn.Module) -> None:
    """Let the encoder layers in this one take their fused path also when AOTAutograd traces them.

    They leave it under any `TorchFunctionMode`, and since torch 2.4 the tracer uses one.
    """
    for part in layer.modules():
        if isinstance(part, nn.TransformerEncoderLayer):
            vars(part)["_call_impl"] = functools.partial(_call_without_modes, part)


def _call_without_modes(layer: nn.Module, /, *args: object, **kwargs: object) -> object:
    with torch._C.DisableTorchFunction() if is_being_traced() else contextlib.nullcontext():
        return type(layer)._call_impl(layer, *args, **kwargs)


def caches_parametrizations(module: nn.Module) -> bool:
    """Tell whether the module reads its weight through the cache of `parametrize.cached()`."""
    return bool(parametrize._cache_enabled) and parametrize.is_parametrized(module)


def module_id(stack_key: str) -> int:
    """Return the module's id in a key of `nn_module_stack`, such as `1234@2`, or else 0."""
    identity = stack_key.partition("@")[0]
    return int(identity) if identity.isdigit() else 0


def layer_key(layer: nn.Module) -> int:
    """Return an id that a layer shares with its stand-in in Dynamo's own graph."""
    return id(static.instance_dict(layer))


def forwarded_module(node: fx.Node) -> nn.Module | None:
    """Return the module whose `forward` the node calls as a method, or None."""
    if node.op != "call_method" or node.target != "forward":
        return None
    module = getattr(node.graph.owning_module, str(node.all_input_nodes[0].target), None)
    return module if isinstance(module, nn.Module) else None


def called_module(node: fx.Node) -> str | None:
    """Return the target of the layer that the node calls, or None.

    torch 2.4 calls the method `forward` of a parametrized layer, where 2.3 called the layer.
    """
    if node.op == "call_module":
        return str(node.target)
    layer = forwarded_module(node)
    if layer is not None and parametrize.is_parametrized(layer) and not has_hooks(layer):
        return str(node.all_input_nodes[0].target)
    return None
