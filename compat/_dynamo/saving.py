"""A reordering closure that `aot_compile` can save. Imports only on torch releases that have it."""

from __future__ import annotations

import pickle
from typing import Any

from torch._dynamo import aot_compile_types


class Reordered(aot_compile_types.SerializableCallable):
    """Calls compiled code with its arguments reordered.

    Saved artifacts name this class, so its place and its format must stay as they are.
    """

    def __init__(self, compiled: Any, order: list[int]) -> None:
        if not isinstance(compiled, aot_compile_types.SerializableCallable):
            compiled = aot_compile_types.BundledAOTAutogradSerializableCallable(compiled)
        self.compiled, self.order = compiled, order

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.compiled(*[args[position] for position in self.order])

    @classmethod
    def serialize_compile_artifacts(cls, fn: Reordered) -> bytes:
        kind = type(fn.compiled)
        return pickle.dumps((kind, kind.serialize_compile_artifacts(fn.compiled), fn.order))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Reordered:
        kind, artifacts, order = pickle.loads(data)
        return cls(kind.deserialize_compile_artifacts(artifacts), order)
