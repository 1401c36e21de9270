"""Stand between AOTAutograd and the user's partitioner and compilers, for one graph."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._backend_call import Lowered
from .._dynamo import aten
from .._dynamo.backends import Code
from .._dynamo.graphs import outputs_of
from .._dynamo.release import RELEASE
from . import decompositions, reporting, spellings
from .joint import IS_LOWERED_BY_COMPAT, MERGED_GRADIENTS, NEEDS_A_COPY, memory_of
from .splits import Piece, Slice

ops = torch.ops.aten
Compiler = Callable[[fx.GraphModule, Sequence[Any]], Code]


class Lowering:
    """Its `options` are those to give AOTAutograd in the place of the user's."""

    def __init__(
        self,
        source: Lowered,
        fw_compiler: Compiler,
        bw_compiler: Compiler | None,
        inference_compiler: Compiler | None,
        partition_fn: Callable[..., aten.Partitioned],
        table: aten.Table | None,
        pieces: Mapping[Slice, Piece],
    ) -> None:
        self._fw_compiler, self._inference_compiler = fw_compiler, inference_compiler or fw_compiler
        self._partition_fn, self._table = partition_fn, dict(table or {})
        self._source, self._pieces = source, pieces
        self._bw_compiler = bw_compiler or fw_compiler
        self._merged_gradients: Collection[int] = ()
        self._translations: collections.Counter[str] = collections.Counter()
        if not RELEASE.is_reference:
            table = decompositions.for_tracing(self._table, self._translations)
        self.options = {
            "fw_compiler": self._compile_forward,
            "bw_compiler": self._compile_backward,
            "inference_compiler": self._compile_inference,
            "partition_fn": self._partition,
            "decompositions": table,
        }

    def _translate(self, gm: fx.GraphModule, num_fwd_outputs: int | None = None) -> None:
        if not RELEASE.is_reference:
            translations = spellings.respell(gm, self._table, num_fwd_outputs, pieces=self._pieces)
            self._translations.update(translations)

    def _partition(
        self, joint: fx.GraphModule, inputs: Any, *, num_fwd_outputs: int, **later_keywords: Any
    ) -> aten.Partitioned:
        self._translate(joint, num_fwd_outputs)
        joint.meta[IS_LOWERED_BY_COMPAT] = bool(inputs)
        keywords = aten.accepted_keywords(self._partition_fn, later_keywords)
        forward, backward = self._partition_fn(
            joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords
        )
        if inputs:  # A subgraph is partitioned without.
            self._merged_gradients = joint.meta.get(MERGED_GRADIENTS, ())
            reporting.label_forward_inputs(forward, self._source.weights, self._source.inputs)
            reporting.label_backward_inputs(backward, forward)
            # The backward graph is compiled only when it first runs, which may be never.
            reporting.announce(self._source.function, "forward", forward, self._translations)
            reporting.announce(self._source.function, "backward", backward, {})
        return forward, backward

    def _compile_forward(self, gm: fx.GraphModule, examples: Sequence[Any]) -> Code:
        aten.keep_saved_tensors()
        return _compile(self._fw_compiler, gm, examples)

    def _compile_backward(self, gm: fx.GraphModule, examples: Sequence[Any]) -> Code:
        return _with_fresh_results(self._bw_compiler(gm, examples), [], self._merged_gradients)

    def _compile_inference(self, gm: fx.GraphModule, examples: Sequence[Any]) -> Code:
        self._translate(gm)
        reporting.label_forward_inputs(gm, self._source.weights, self._source.inputs)
        reporting.announce(self._source.function, "inference", gm, self._translations)
        return _compile(self._inference_compiler, gm, examples)


def _compile(compiler: Compiler, gm: fx.GraphModule, examples: Sequence[Any]) -> Code:
    """Return the compiler's code, with outputs that the user can still edit in place.

    Autograd refuses that for a view, which a translation may have made of an output. It also
    does for a saved tensor, which an output may have become by merging equal nodes.
    """
    outputs: list[Any] = outputs_of(gm.graph)
    views: dict[fx.Node, list[int]] = collections.defaultdict(list)
    copies = []
    for position, output in enumerate(outputs):
        meta = getattr(output, "meta", {})
        if meta.get(spellings.WAS_NO_VIEW):
            views[output].append(position)
        if meta.get(NEEDS_A_COPY) and memory_of(output) in map(memory_of, outputs[position + 1 :]):
            copies.append(position)
    return _with_fresh_results(compiler(gm, examples), list(views.values()), copies)


def _with_fresh_results(
    code: Code, view_positions: Sequence[Sequence[int]], copies: Collection[int]
) -> Code:
    """Return code whose results at these positions are no views to autograd, or are copies."""
    if not view_positions and not copies:
        return code

    def run(*args: object) -> list[Any]:
        results = list(code(*args))
        for positions in view_positions:  # A saved output shares its version counter, as in eager.
            view = results[positions[0]]
            tensor = ops._unsafe_view.default(view, view.shape)
            for position in positions:
                results[position] = tensor
        for position in copies:
            results[position] = results[position].clone()
        return results

    if hasattr(code, "_boxed_call"):
        vars(run)["_boxed_call"] = code._boxed_call
    return run
