"""Watch one call of a backend's code, to see which of the model's weights it reads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from .._base.code import Call
from .._dynamo.aten import Operator
from .._dynamo.dispatch import intercepting, storage_id


class Trial:
    """Notes the memory that the call's operators read. Native kernels do not show here."""

    def __init__(self, given: Iterable[object]) -> None:
        """Start with the call's arguments, and the tensors of the backend's graph."""
        self._known = set(map(storage_id, tensors_in(list(given))))
        self._read: set[int] = set()
        # The call has used a tensor that it was not given and did not compute.
        self._uses_own_tensors = False

    def watching(self, run: Call) -> Call:
        """Return a call of `run` that this trial watches."""
        with intercepting(self._run_operator):  # If this fails, it must do so before the call.
            pass

        def run_watched() -> object:
            with intercepting(self._run_operator):
                results = run()
            self._note_reads(tensors_in(results))
            return results

        return run_watched

    def unread(self, weights: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Return the weights of which the code may have a copy."""
        # A tensor of the code's own may have been computed from any weight.
        return [w for w in weights if self._uses_own_tensors or storage_id(w) not in self._read]

    def _run_operator(
        self, operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        operands = list(tensors_in([args, list(kwargs.values())]))
        # `torch.tensor` makes its constant with `lift_fresh`. So does `torch.from_numpy`, whose
        # memory may be a weight's, and is not resizable.
        is_lifted = operator is torch.ops.aten.lift_fresh.default
        if not (is_lifted and operands[0].untyped_storage().resizable()):
            self._note_reads(operands)
        result = operator(*args, **kwargs)
        self._known.update(map(storage_id, tensors_in(result)))
        return result

    def _note_reads(self, tensors: Iterable[torch.Tensor]) -> None:
        for memory in map(storage_id, tensors):
            self._read.add(memory)
            self._uses_own_tensors |= memory not in self._known


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensor, or those in nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_in(item)
