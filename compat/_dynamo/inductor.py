"""Inductor as a backend that can be wrapped."""

from __future__ import annotations

import functools
from typing import Any

import torch


class _Inductor:
    """Runs inductor as `torch.compile` does. The registered function knows no `mode`."""

    __name__ = compiler_name = "inductor"

    def __init__(self) -> None:
        # One of torch's own wrappers for each different setting. Each resets only what it uses.
        self._wrappers: list[Any] = []

    @functools.cached_property
    def _wrapper_class(self) -> Any:
        return torch._TorchCompileInductorWrapper

    def load(self) -> _Inductor:
        """Return this backend, or raise AttributeError if torch no longer has what it needs."""
        self._wrapper_class  # noqa: B018
        return self

    def __call__(
        self,
        gm: object,
        example_inputs: object,
        mode: str | None = None,
        options: dict[str, object] | None = None,
        **keywords: object,
    ) -> object:
        name_argument = [keywords.pop("name")] if "name" in keywords else []
        inductor = self._wrapper_class(mode, options, None, *name_argument)
        if inductor not in self._wrappers:
            self._wrappers.append(inductor)
        return inductor(gm, example_inputs, **keywords)

    def reset(self) -> None:
        for inductor in self._wrappers:
            inductor.reset()

    def __reduce__(self) -> str:
        return "INDUCTOR"


INDUCTOR = _Inductor()
