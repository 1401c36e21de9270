"""Put back the tensors that a graph writes, after a run of it that must not count."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..._dynamo.execution.dispatch import is_view, version_of
from .digest import digests
from .gradients import tensors_in


class Backup:
    """The contents of some tensors, before a graph may change them in place."""

    def __init__(self, values: Iterable[object]) -> None:
        self._tensors = tensors_in(list(values))
        self._signs = _signs_of(self._tensors)
        self._versions = {id(tensor): version_of(tensor) for tensor in self._tensors}
        self._histories = [tensor.grad_fn for tensor in self._tensors]
        self._contents = [tensor.detach().clone() for tensor in self._tensors]

    def unwritten(self) -> set[int]:
        """Return the ids of the tensors that show no sign of a write."""
        rows = zip(self._tensors, self._signs, _signs_of(self._tensors), strict=True)
        return {id(tensor) for tensor, before, now in rows if before == now}

    def has_moved_version(self, tensor: torch.Tensor) -> bool:
        """Tell whether the version counter of one of the tensors shows a write."""
        return version_of(tensor) != self._versions[id(tensor)]

    def can_restore(self) -> bool:
        """Tell whether autograd has recorded no write that would stay."""
        return all(
            tensor.grad_fn is history or (history is None and not is_view(tensor))
            for tensor, history in zip(self._tensors, self._histories, strict=True)
        )

    def restore(self) -> None:
        """Undo the writes. A tensor that has had none is left alone."""
        unwritten = self.unwritten()
        rows = zip(self._tensors, self._histories, self._contents, strict=True)
        for tensor, history, contents in rows:
            if id(tensor) in unwritten or tensor.shape != contents.shape:
                continue
            if history is None and tensor.grad_fn is not None and not is_view(tensor):
                tensor.detach_()
            tensor.data.copy_(contents)


def _signs_of(tensors: list[torch.Tensor]) -> list[object]:
    """Return for each tensor what a write changes. Some writes move no version counter."""
    by_number = digests({str(number): tensor for number, tensor in enumerate(tensors)})
    return [(by_number[str(number)], version_of(tensor)) for number, tensor in enumerate(tensors)]
