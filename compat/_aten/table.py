"""Every translation that `compat.aot` makes. docs/translations.md is checked against it."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Literal

from torch.nn import functional

from .._base.code import Code
from . import attention, custom_operators, decompositions, indexing, nodes, splits

# "call": a call in Dynamo's graph is replaced, above autograd.
# "default": the operator is decomposed, unless the user's table has a decomposition for it.
# "requested": the function stands in for torch's decomposition, in a table that has the operator.
# "both": "default" and "requested".
# "node": a node of the finished ATen graph is rewritten.
# "check": the node is taken out of the compiler's graph, and run after its code. See `checks.py`.
Mechanism = Literal["call", "default", "requested", "both", "node", "check"]


@dataclass(frozen=True)
class Translation:
    today: str
    on_2_3: str
    condition: str
    # An expression that shows it. tests/aot/test_table.py says which names it may use.
    program: str
    mechanism: Mechanism
    # Functions for a "call", and otherwise the names of operators.
    targets: tuple[object, ...]
    function: Code | None = None
    # From this minor release of torch 2 on, the program shows today's form.
    since: int = 4
    # The result may depend on the device's kernels, and has been checked on the CPU alone.
    is_cpu_only: bool = False
    # It also stands in for inductor's own decomposition of the operator.
    replaces_inductors: bool = False
    # The change in torch that caused the difference, where that is known.
    cause: str = ""


TRANSLATIONS = (
    Translation(
        today="attention on other than four dimensions, in a fused kernel",
        since=14,
        on_2_3="products and a softmax",
        condition="the tensors are not empty, no transform or subclass wraps them, autocast is "
        "off, and a causal call has no mask",
        program="F.scaled_dot_product_attention(x, x, x)",
        mechanism="call",
        targets=(functional.scaled_dot_product_attention,),
        function=attention.call_without_kernel,
        is_cpu_only=True,
    ),
    Translation(
        today="no node for a `:` in an index",
        since=9,
        on_2_3="`slice`",
        condition="the index is a constant tuple, and the tensor is plain and needs no gradient",
        program="x.detach()[:, None, :] * x",
        mechanism="call",
        targets=(operator.getitem,),
        function=indexing.call_with_whole_slices,
    ),
    Translation(
        today="`silu_backward`",
        since=10,
        on_2_3="`sigmoid` and arithmetic",
        condition="always",
        program="F.silu(x)",
        mechanism="both",
        targets=("silu_backward.default",),
        function=decompositions.silu_backward,
    ),
    Translation(
        today="`mish_backward`",
        since=10,
        on_2_3="`softplus`, `tanh`, `sigmoid` and arithmetic",
        condition="always",
        program="F.mish(x)",
        mechanism="both",
        targets=("mish_backward.default",),
        function=decompositions.mish_backward,
    ),
    Translation(
        today="`softshrink`",
        since=16,
        on_2_3="`where` and arithmetic",
        condition="always",
        program="F.softshrink(x)",
        mechanism="both",
        targets=("softshrink.default",),
        function=decompositions.softshrink,
    ),
    Translation(
        today="`softshrink_backward`",
        since=16,
        on_2_3="`where`",
        condition="always",
        program="F.softshrink(x)",
        mechanism="default",
        targets=("softshrink_backward.default",),
        function=decompositions.softshrink_backward,
        is_cpu_only=True,
    ),
    Translation(
        today="`_embedding_bag_backward`",
        since=5,
        on_2_3="`_embedding_bag_dense_backward`",
        condition="the gradient is dense",
        program="F.embedding_bag(index[None], w, mode='sum')",
        mechanism="default",
        targets=("_embedding_bag_backward.default",),
        function=decompositions.embedding_bag_backward,
        is_cpu_only=True,
    ),
    Translation(
        today="`rrelu_with_noise_functional`",
        since=6,
        on_2_3="`leaky_relu`",
        condition="the layer is in evaluation mode",
        program="F.rrelu(x)",
        mechanism="default",
        targets=("rrelu_with_noise_functional.default",),
        function=decompositions.rrelu,
    ),
    Translation(
        today="`_assert_tensor_metadata`",
        since=6,
        on_2_3="nothing",
        condition="always",
        program="(aten._assert_tensor_metadata(x, dtype=x.dtype), x + 1)[1]",
        mechanism="default",
        targets=("_assert_tensor_metadata.default",),
        function=decompositions.nothing,
    ),
    Translation(
        today="`_unsafe_masked_index`",
        since=5,
        on_2_3="torch's decomposition of it",
        condition="always",
        program="aten._unsafe_masked_index(w, (index > 0)[:, None], [index], 0)",
        mechanism="default",
        targets=("_unsafe_masked_index.default",),
        function=decompositions.torchs_own("_unsafe_masked_index"),
    ),
    Translation(
        today="`_unsafe_masked_index_put_accumulate`",
        since=5,
        on_2_3="torch's decomposition of it",
        condition="always",
        program="aten._unsafe_masked_index(w, (index > 0)[:, None], [index], 0)",
        mechanism="default",
        targets=("_unsafe_masked_index_put_accumulate.default",),
        function=decompositions.torchs_own("_unsafe_masked_index_put_accumulate"),
    ),
    Translation(
        today="torch's decomposition of the CPU's fused attention",
        on_2_3="products and a softmax, with the log-sum-exp that the gradient needs",
        condition="your table has the operator",
        program="F.scaled_dot_product_attention(x[None], x[None], x[None])",
        mechanism="requested",
        targets=("_scaled_dot_product_flash_attention_for_cpu.default",),
        function=attention.flash_attention,
    ),
    Translation(
        today="torch's decomposition of `embedding_dense_backward`",
        since=13,
        on_2_3="`_unsafe_index_put`",
        condition="your table has the operator",
        program="F.embedding(index, w)",
        mechanism="requested",
        targets=("embedding_dense_backward.default",),
        function=decompositions.embedding_backward,
    ),
    Translation(
        today="torch's decomposition of `eye`",
        since=10,
        on_2_3="`where`",
        condition="your table has the operator",
        program="w * torch.eye(4)",
        mechanism="requested",
        targets=("eye.default", "eye.m"),
        function=decompositions.eye,
    ),
    Translation(
        today="`as_strided` in the decomposition of `split_with_sizes`",
        since=6,
        on_2_3="`slice`",
        condition="your table has the operator, and the sizes do not depend on data",
        program="x.split([1, 3], -1)[1].sin()",
        mechanism="requested",
        targets=("split_with_sizes.default",),
        function=decompositions.split_with_sizes,
    ),
    Translation(
        today="`as_strided` in the decomposition of `native_group_norm`",
        since=8,
        on_2_3="`sub` and `mul`",
        condition="your table has the operator, and the tensor is contiguous or channels-last, "
        "and not empty",
        program="F.group_norm(x, 3, w[0, :3], w[1, :3])",
        mechanism="requested",
        targets=("native_group_norm.default",),
        function=decompositions.group_norm,
    ),
    Translation(
        today="`addcmul` in the decomposition of `native_group_norm_backward`",
        since=14,
        on_2_3="`mul` and `add`",
        condition="your table has the operator",
        program="F.group_norm(x, 3, w[0, :3], w[1, :3])",
        mechanism="requested",
        targets=("native_group_norm_backward.default",),
        function=decompositions.group_norm_backward,
    ),
    Translation(
        today="`expand` in the decomposition of `addmm`",
        since=15,
        on_2_3="nothing",
        condition="your table has the operator",
        program="F.linear(x, w, w[0])",
        mechanism="requested",
        targets=("addmm.default",),
        function=decompositions.addmm,
    ),
    Translation(
        today="`rsqrt` in the decomposition of `_native_batch_norm_legit`",
        since=14,
        on_2_3="`sqrt` and `reciprocal`, in evaluation mode",
        condition="your table has the operator",
        program="F.batch_norm(x, torch.zeros(3), torch.ones(3))",
        mechanism="requested",
        targets=("_native_batch_norm_legit.default",),
        function=decompositions.batch_norm("_native_batch_norm_legit"),
    ),
    Translation(
        today="`exp` in the decomposition of `silu`",
        since=11,
        on_2_3="`sigmoid` and `mul`",
        condition="your table has the operator",
        program="F.silu(x)",
        mechanism="requested",
        targets=("silu.default",),
        function=decompositions.silu,
        replaces_inductors=True,
    ),
    Translation(
        today="`_unsafe_view`, but for the reshaping of a copy",
        since=6,
        on_2_3="`view`",
        condition="it is not returned together with a view of itself",
        program="(x @ w).sin()",
        mechanism="node",
        targets=("_unsafe_view.default",),
        function=nodes.unsafe_view_to_view,
    ),
    Translation(
        today="`_safe_softmax`",
        cause="attention now gives zeros for a row that is all `-inf`",
        since=5,
        on_2_3="`_softmax`, `amax`, `eq` and `masked_fill`",
        condition="its size does not depend on data",
        program="aten._safe_softmax(x, -1)",
        mechanism="node",
        targets=("_safe_softmax.default",),
        function=attention.plain_softmax,
    ),
    Translation(
        today="attention's `where` on a boolean mask",
        since=5,
        on_2_3="`logical_not`, `zeros_like` and `masked_fill`",
        condition="torch's attention has made it, or in `make_fx` only attention uses it",
        program="F.scaled_dot_product_attention(x, x, x, x[..., :3] > 0)",
        mechanism="node",
        targets=("where.self",),
        function=attention.mask_by_filling,
    ),
    Translation(
        today="`gt` and `lt` in the gradient of `clamp`",
        cause="the gradient at a bound is now zero",
        since=14,
        on_2_3="`ge` and `le`, against the next float past the bound",
        condition="the tensor is float32 or float64, and the bound is a number neither next to "
        "zero nor near overflow",
        program="x.clamp(-0.5, 0.5)",
        mechanism="node",
        targets=("gt.Scalar", "lt.Scalar"),
        function=nodes.inclusive_comparison,
        is_cpu_only=True,
    ),
    Translation(
        today="`new_zeros` in the gradient of `max`, `topk` and their like",
        since=12,
        on_2_3="`zeros`",
        condition="always",
        program="x.topk(2).values",
        mechanism="node",
        targets=("new_zeros.default",),
        function=nodes.new_zeros_to_zeros,
    ),
    Translation(
        today="`clamp` by a tensor in `cosine_similarity`",
        since=11,
        on_2_3="`clamp` by a number",
        condition="the tensors are all float32, or all float64",
        program="F.cosine_similarity(x, x.sin())",
        mechanism="node",
        targets=("clamp.Tensor", "clamp_min.Tensor"),
        function=nodes.clamp_by_number,
    ),
    Translation(
        today="`alias` for an index that takes everything",
        since=16,
        on_2_3="nothing",
        condition="only operators without effects use it",
        program="x[:, :].sin()",
        mechanism="node",
        targets=("alias.default",),
        function=nodes.drop_alias,
    ),
    Translation(
        today="`slice` for a piece of a split, once the tensor has been changed in place",
        since=15,
        on_2_3="`split`",
        condition="the pieces have fixed sizes, and none is empty",
        program="torch.mul(*(x * 2).relu_().chunk(2, -1))",
        mechanism="node",
        targets=("slice.Tensor",),
        function=splits.slice_to_split,
    ),
    Translation(
        today="`select` for a piece of `unbind`, once the tensor has been changed in place",
        since=15,
        on_2_3="`unbind`",
        condition="the number of pieces is fixed",
        program="torch.mul(*(lambda y: (y.unbind(0), y.relu_())[0])(x.detach() * 2)) * x",
        mechanism="node",
        targets=("select.int",),
        function=splits.slice_to_split,
    ),
    Translation(
        today="`auto_functionalized_v2`",
        cause="`enable_auto_functionalized_v2` is now on by default",
        since=6,
        on_2_3="`auto_functionalized`",
        condition="no two written arguments share memory, and none comes in a list",
        program="(store(kept := torch.zeros(4, 4), w.detach()), kept * w)[1]",
        mechanism="node",
        targets=("auto_functionalized_v2",),
        function=custom_operators.to_first_version,
    ),
    Translation(
        today="`_linalg_check_errors`, and its effect token among the inputs",
        cause="it is now registered as having an effect",
        since=13,
        on_2_3="nothing. compat runs the check after the compiler's code",
        condition="a compiler gets the graph",
        program="torch.linalg.inv(w + 4 * torch.eye(4))",
        mechanism="check",
        targets=("with_effects", "_linalg_check_errors.default"),
    ),
    Translation(
        today="`_assert_async` in `one_hot` and `binary_cross_entropy`",
        since=12,
        on_2_3="nothing. compat runs the check after the compiler's code",
        condition="a compiler gets the graph",
        program="F.one_hot(index, 4) * w",
        mechanism="check",
        targets=("_assert_async.msg",),
    ),
)


def rows_by_target(*mechanisms: Mechanism) -> dict[object, Translation]:
    """Return the translations that have one of these mechanisms, by each of their targets."""
    rows = (row for row in TRANSLATIONS if row.mechanism in mechanisms)
    return {target: row for row in rows for target in row.targets}
