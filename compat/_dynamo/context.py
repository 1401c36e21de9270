"""Call a backend after Dynamo has finished, in the surroundings that Dynamo gave it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx
from torch._dynamo import config, convert_frame, exc, utils
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._subclasses.fake_tensor import FakeTensorMode

from .fakes import any_fake
from .frame import is_only_backend
from .inputs import placeholders

Result = TypeVar("Result")
# Dynamo compiles in one thread at a time, and so must whoever calls a backend in its place.
LOCK = convert_frame.compile_lock
# Raised through a backend, to have the frame traced again.
RESTART = exc.RestartAnalysis


class _TensorExample(NamedTuple):
    """What is kept of a real example. The tensor itself belongs to the user."""

    shape: torch.Size | None
    strides: tuple[int, ...]
    # Which of its sizes are which symbols.
    symbolic_context: object


class SavedContext:
    """Dynamo's own context is not kept, because AOTAutograd leaves the first model in it."""

    def __init__(self, gm: fx.GraphModule, example_inputs: Sequence[object]) -> None:
        context: Any = TracingContext.get()
        self._shape_env = context.fake_mode.shape_env
        self._compile_id = CompileContext.current_compile_id()
        self._examples = [_kept(value, context) for value in example_inputs]
        self._arguments = [_emptied(node.meta.get("grapharg")) for node in placeholders(gm.graph)]
        # DDP's splitter gives fake examples, which work only in their own mode.
        self._fake_mode = context.fake_mode if any_fake(example_inputs) else None

    def run(
        self, gm: fx.GraphModule, args: Sequence[object], work: Callable[[list[object]], Result]
    ) -> Result:
        """Call `work` with example inputs that are made from the arguments of a call."""
        context = TracingContext(self._fake_mode or FakeTensorMode(shape_env=self._shape_env))
        examples: list[object] = []
        for kept, value in zip(self._examples, args, strict=True):
            if isinstance(kept, _TensorExample) and isinstance(value, torch.Tensor):
                examples.append(tensor := _with_first_sizes(value, kept))
                if kept.symbolic_context is not None:
                    context.tensor_to_context[tensor] = kept.symbolic_context
            else:
                examples.append(kept)
        with contextlib.ExitStack() as stack:
            stack.callback(_forget_tensors, context)
            stack.callback(drop_arguments, gm)
            self._attach_arguments(gm, examples)
            stack.enter_context(compile_context(CompileContext(self._compile_id)))
            stack.enter_context(tracing(context))
            # With the first sizes, the backend asks only for guards that it has already been given.
            stack.enter_context(self._shape_env.suppress_guards())
            if hasattr(utils, "get_metrics_context"):
                stack.enter_context(utils.get_metrics_context())
            result: Result = convert_frame.preserve_global_state(work)(examples)
            return result

    def _attach_arguments(self, gm: fx.GraphModule, examples: Sequence[object]) -> None:
        nodes = placeholders(gm.graph)
        for node, argument, example in zip(nodes, self._arguments, examples, strict=True):
            if argument is not None:
                node.meta["grapharg"] = copy.copy(argument)
                node.meta["grapharg"]._example = example


def _kept(value: object, context: Any) -> object:
    if not isinstance(value, torch.Tensor) or any_fake([value]):
        return value
    symbolic_context = context.tensor_to_context.get(value)
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return _TensorExample(None, (), symbolic_context)
    return _TensorExample(value.shape, value.stride(), symbolic_context)


def _emptied(argument: Any) -> Any:
    if not hasattr(argument, "example_strong_ref"):
        return None
    argument = copy.copy(argument)
    argument._example = argument.example_strong_ref = None
    return argument


def _with_first_sizes(tensor: torch.Tensor, kept: _TensorExample) -> torch.Tensor:
    """The symbols stand for the sizes of the first call, so other sizes are repeated or cut."""
    if kept.shape is None or (tensor.shape == kept.shape and tensor.stride() == kept.strides):
        return tensor
    values = tensor.detach()
    for axis, size in enumerate(kept.shape):
        if values.shape[axis] == 0:
            values = values.new_zeros(kept.shape)
        indices = torch.arange(size, device=values.device) % max(values.shape[axis], 1)
        values = values.index_select(axis, indices)
    # An expanded axis has one element in memory, which cannot be written several times.
    stored = tuple(slice(None) if stride else slice(1) for stride in kept.strides)
    made = values.new_empty_strided(kept.shape, kept.strides)
    made[stored] = values[stored]
    if tensor.is_leaf:
        return made.requires_grad_(tensor.requires_grad)
    with torch.enable_grad():
        return made.requires_grad_().clone()


def drop_arguments(gm: fx.GraphModule) -> None:
    """As Dynamo does with its own graph. They refer to the tensors of one call."""
    for node in placeholders(gm.graph):
        node.meta.pop("grapharg", None)


def _forget_tensors(context: Any) -> None:
    """`swap_tensors` refuses a tensor that anything refers to weakly.

    The table of storages must be left alone: emptying it revives dead ones, and crashes torch 2.8.
    """
    context.tensor_to_context.clear()
    converter = context.fake_mode.fake_tensor_converter.meta_converter
    if hasattr(converter, "describer"):
        converter.describer.lookup_tensor.clear()


def release_tensors(backend: Any, gm: fx.GraphModule) -> None:
    """Dynamo does this for a registered backend, and cannot tell that a wrapped one is."""
    context = TracingContext.try_get()
    is_left_to_dynamo = getattr(config, "invalidate_compile_context_weakrefs", False) is None
    if context and is_left_to_dynamo and is_only_backend(gm):
        from torch._dynamo.backends.registry import _is_registered_backend

        if _is_registered_backend(backend) or getattr(backend, "compiler_name", "") == "inductor":
            _forget_tensors(context)


def failure(backend: object, error: Exception) -> Exception | None:
    """What Dynamo raises for a backend's error. None where it would go on without the backend."""
    if config.suppress_errors or isinstance(error, (exc.SkipFrame, exc.RestartAnalysis)):
        return None
    kind: Any = exc.BackendCompilerFailed
    wants_frame = "first_useful_frame" in kind.__init__.__code__.co_varnames
    made: Exception = kind(backend, error, None) if wants_frame else kind(backend, error)
    return made
