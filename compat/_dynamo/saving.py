"""A reordering closure that `aot_compile` can save. Imports only on torch releases that have it."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

from torch._dynamo import aot_compile_types


class Reordered(aot_compile_types.SerializableCallable):
    """Calls compiled code with its arguments reordered, and reorders its results if asked to.

    Saved artifacts name this class, so it must stay here. Older ones lack the last fields.
    Each of the `stand_ins` makes one further argument from Dynamo's.
    """

    def __init__(
        self,
        compiled: Any,
        order: list[int],
        result_order: Sequence[int] = (),
        stand_ins: Sequence[Any] = (),
    ) -> None:
        if not isinstance(compiled, aot_compile_types.SerializableCallable):
            compiled = aot_compile_types.BundledAOTAutogradSerializableCallable(compiled)
        self.compiled = compiled
        self.order = order
        self.result_order = result_order
        self.stand_ins = stand_ins

    def __call__(self, *args: object, **kwargs: object) -> object:
        args = (*args, *(stand_in(args) for stand_in in self.stand_ins))
        results = self.compiled(*[args[position] for position in self.order])
        return tuple(results[position] for position in self.result_order) or results

    @classmethod
    def serialize_compile_artifacts(cls, fn: Reordered) -> bytes:
        kind = type(fn.compiled)
        artifacts = kind.serialize_compile_artifacts(fn.compiled)
        return pickle.dumps((kind, artifacts, fn.order, fn.result_order, fn.stand_ins))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Reordered:
        kind, artifacts, *orders = pickle.loads(data)
        return cls(kind.deserialize_compile_artifacts(artifacts), *orders)
