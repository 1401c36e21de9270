"""A reordering closure that `aot_compile` can save. Imports only on torch releases that have it."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from torch._dynamo import aot_compile_types


class Reordered(aot_compile_types.SerializableCallable):
    """Calls compiled code with its arguments reordered, and reorders its results if asked to.

    Saved artifacts name this class, so it must stay here. Older ones have no order of results.
    """

    def __init__(self, compiled: Any, order: list[int], result_order: Sequence[int] = ()) -> None:
        if not isinstance(compiled, aot_compile_types.SerializableCallable):
            compiled = aot_compile_types.BundledAOTAutogradSerializableCallable(compiled)
        self.compiled, self.order, self.result_order = compiled, order, result_order

    def __call__(self, *args: object, **kwargs: object) -> object:
        results = self.compiled(*[args[position] for position in self.order])
        return tuple(results[position] for position in self.result_order) or results

    @classmethod
    def serialize_compile_artifacts(cls, fn: Reordered) -> bytes:
        kind = type(fn.compiled)
        artifacts = kind.serialize_compile_artifacts(fn.compiled)
        return pickle.dumps((kind, artifacts, fn.order, fn.result_order))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Reordered:
        kind, artifacts, *orders = pickle.loads(data)
        return cls(kind.deserialize_compile_artifacts(artifacts), *orders)
