"""Take back what a call has done, so that its effects happen once when it is repeated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from ..._dynamo.execution.dispatch import is_view, version_of
from .digest import digests
from .gradients import tensors_in


class RandomState:
    """The state of the default generators of the CPU, and of the GPUs that these tensors are on."""

    def __init__(self, operands: Iterable[object]) -> None:
        indices = {tensor.device.index for tensor in tensors_in(list(operands)) if tensor.is_cuda}
        generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in indices)]
        self._states = [(generator, generator.get_state()) for generator in generators]

    def has_changed(self) -> bool:
        return not all(generator.get_state().equal(state) for generator, state in self._states)

    def restore(self) -> None:
        for generator, state in self._states:
            generator.set_state(state)


class Backup:
    """The contents of the tensors that a call is about to change in place."""

    def __init__(self, weights: Mapping[str, torch.Tensor], inputs: Iterable[object]) -> None:
        self._weights = weights
        self._marks = self._read_marks()
        tensors = [*weights.values(), *tensors_in(list(inputs))]
        self._saved = [(tensor, tensor.detach().clone(), tensor.grad_fn) for tensor in tensors]

    def _read_marks(self) -> dict[str, object]:
        by_name = digests(self._weights)
        return {name: (by_name[name], version_of(w)) for name, w in self._weights.items()}

    def has_unwritten_weight(self) -> bool:
        """Tell whether one of the weights shows no sign of a write."""
        return any(mark == self._marks[name] for name, mark in self._read_marks().items())

    def can_restore(self) -> bool:
        """Tell whether autograd has recorded no write that would stay."""
        return all(
            tensor.grad_fn is history or (history is None and not is_view(tensor))
            for tensor, _, history in self._saved
        )

    def restore(self) -> None:
        for tensor, contents, history in self._saved:
            if tensor.grad_fn is not history:
                tensor.detach_()
            tensor.data.copy_(contents)
