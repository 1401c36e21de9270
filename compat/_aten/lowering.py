"""Stand between AOTAutograd and the user's partitioner and compilers, for one graph."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from torch import fx

from .._base.boundary import call_outside
from .._base.code import Code, accepted_keywords
from .._dynamo.aten import aot_autograd
from .._dynamo.aten.aot_autograd import Partitioned
from .._dynamo.graphs import outputs_of
from .._dynamo.release import RELEASE
from .._runtime.origin import GraphOrigin
from . import reporting, results
from .checks import Checks
from .joint import IS_LOWERED_BY_COMPAT, MERGED_GRADIENTS, WRITES_ARGUMENTS
from .translator import Translator

Compiler = Callable[[fx.GraphModule, Sequence[object]], Code]
Partitioner = Callable[..., Partitioned]


@dataclass
class AotHooks:
    """Wraps the user's compilers and partitioner. `keywords()` gives them to AOTAutograd."""

    origin: GraphOrigin
    translator: Translator
    fw_compiler: Compiler
    bw_compiler: Compiler
    inference_compiler: Compiler
    partition_fn: Partitioner
    # These are known once the joint graph has been partitioned.
    _result_count: int | None = None
    _backward: Checks | None = None
    _merged_gradients: Collection[int] = ()

    def keywords(self) -> dict[str, object]:
        return {
            "fw_compiler": self._compile_forward,
            "bw_compiler": self._compile_backward,
            "inference_compiler": self._compile_inference,
            "partition_fn": self._partition,
        }

    def _partition(
        self, joint: fx.GraphModule, inputs: object, *, num_fwd_outputs: int, **later: object
    ) -> Partitioned:
        if not RELEASE.is_reference:
            self.translator.rewrite_nodes(joint, num_fwd_outputs)
        # torch passes no inputs when it partitions a higher-order operator's subgraph.
        joint.meta[IS_LOWERED_BY_COMPAT] = is_whole = bool(inputs)
        joint.meta[WRITES_ARGUMENTS] = self.translator.writes_arguments
        keywords = accepted_keywords(self.partition_fn, later)
        forward, backward = call_outside(
            self.partition_fn, joint, inputs, num_fwd_outputs=num_fwd_outputs, **keywords
        )
        if is_whole:
            self._result_count = num_fwd_outputs
            self._merged_gradients = joint.meta.get(MERGED_GRADIENTS, ())
            # The backward graph is compiled only when it first runs, which may be never.
            self._backward = self.translator.split_off_checks(backward)
        return forward, backward

    def _compile_forward(self, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        aot_autograd.turn_off_donated_buffers()
        checks = self._label("forward", gm)
        if self._backward:
            reporting.label_backward_inputs(self._backward.gm, checks.gm)
            reporting.announce(self.origin.function, "backward", self._backward, None)
        adjustments = results.forward_adjustments(gm, self._result_count)
        return self._compile(self.fw_compiler, checks, self._as_given(examples), adjustments)

    def _compile_backward(self, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        """Compile the backward graph.

        This runs in the backward pass, where compat could not fall back after a failure of its own.
        So `_partition` has already done all the work that can fail.
        """
        checks = self._backward
        if checks is None or checks.check is None:
            reporting.copy_labels(checks.gm if checks else gm, gm)
            checks = Checks(gm, 0)
        adjustments = results.backward_adjustments(self._merged_gradients)
        return self._compile(self.bw_compiler, checks, examples, adjustments)

    def _compile_inference(self, gm: fx.GraphModule, examples: Sequence[object]) -> Code:
        if not RELEASE.is_reference:
            self.translator.rewrite_nodes(gm)
        checks = self._label("inference", gm)
        adjustments = results.forward_adjustments(gm, len(outputs_of(gm.graph)))
        return self._compile(self.inference_compiler, checks, self._as_given(examples), adjustments)

    def _as_given(self, examples: Sequence[object]) -> Sequence[object]:
        """Return the examples as parameters, and with `requires_grad`, where the real ones are."""
        if RELEASE.is_reference or len(examples) != len(self.origin.kinds):
            return examples  # AOTAutograd has added or merged inputs.
        pairs = zip(self.origin.kinds, examples, strict=True)
        return [kind.given_to(example) for kind, example in pairs]

    def _label(self, stage: str, gm: fx.GraphModule) -> Checks:
        """Return a forward or inference graph as its compiler gets it, and report it."""
        checks = self.translator.split_off_checks(gm)
        reporting.label_forward_inputs(checks.gm, self.origin.weights, self.origin.inputs)
        reporting.announce(self.origin.function, stage, checks, self.translator)
        return checks

    def _compile(
        self,
        compiler: Compiler,
        checks: Checks,
        examples: Sequence[object],
        adjustments: results.Adjustments,
    ) -> Code:
        if checks.tokens:
            examples = checks.without_tokens(examples)
        with self.origin.isolation():
            code = call_outside(compiler, checks.gm, examples)
        if checks.check is None and not any(adjustments):
            return code
        return adjustments.around(checks.around(results.as_boxed(code)))
