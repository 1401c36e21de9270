"""AOTAutograd as torch 2.3 had it, for backends that compile ATen graphs.

Import these names from here in the place of torch's, and `wrap` the backend that they give:

    backend = wrap(aot_autograd(fw_compiler=..., decompositions=core_aten_decompositions()))
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import fx, nn

from ._aot import calls, decompositions, joint, partition, spellings, splits
from ._aot.lowering import Compiler, Lowering
from ._backend_call import describe_lowering
from ._dynamo import aten
from ._dynamo.aten import Partitioned, Table, make_boxed_func
from ._dynamo.backends import Code
from ._dynamo.release import RELEASE
from .errors import BackendError

__all__ = [
    "aot_autograd",
    "aot_export_joint_simple",
    "aot_module_simplified",
    "core_aten_decompositions",
    "default_partition",
    "get_decompositions",
    "make_boxed_func",
    "min_cut_rematerialization_partition",
    "translate",
]


def default_partition(
    joint_module: fx.GraphModule, _joint_inputs: Any, *, num_fwd_outputs: int, **later_keywords: Any
) -> Partitioned:
    """Split a joint graph so that the backward graph computes nothing a second time."""
    if aten.has_checkpoints(joint_module):
        return min_cut_rematerialization_partition(
            joint_module, _joint_inputs, num_fwd_outputs=num_fwd_outputs, **later_keywords
        )
    if RELEASE.is_reference or aten.has_placement_rules(joint_module):
        return aten.torch_default_partition(  # type: ignore[no-any-return]
            joint_module, _joint_inputs, num_fwd_outputs=num_fwd_outputs, **later_keywords
        )
    saved = partition.saved_by_default(joint_module.graph, num_fwd_outputs)
    return aten.split_joint(joint_module, saved, num_fwd_outputs)


def min_cut_rematerialization_partition(
    joint_module: fx.GraphModule,
    _joint_inputs: Any,
    compiler: str = "inductor",
    recomputable_ops: Collection[object] | None = None,
    *,
    num_fwd_outputs: int,
    **later_keywords: Any,
) -> Partitioned:
    """Split a joint graph so that little is saved, by computing cheap operators a second time."""
    is_special = aten.has_checkpoints(joint_module) or aten.has_placement_rules(joint_module)
    if RELEASE.is_reference or is_special:
        keywords = {"num_fwd_outputs": num_fwd_outputs, "recomputable_ops": recomputable_ops}
        keywords = aten.accepted_keywords(aten.torch_min_cut_partition, keywords | later_keywords)
        return aten.torch_min_cut_partition(joint_module, _joint_inputs, compiler, **keywords)  # type: ignore[no-any-return]
    joint_module.graph.eliminate_dead_code()
    if aten.merges_equal_nodes():
        joint.merge_equal_nodes(joint_module, num_fwd_outputs)
    saved = partition.saved_by_min_cut(
        joint_module.graph, num_fwd_outputs, compiler, recomputable_ops
    )
    return aten.split_joint(joint_module, saved, num_fwd_outputs)


def core_aten_decompositions() -> dict[Any, Callable[..., Any]]:
    """Return a new table with the members of 2.3's core table, which lead to 2.3's operators."""
    if RELEASE.is_reference:
        return dict(aten.torch_core_decompositions())
    return decompositions.core_table()


def get_decompositions(
    aten_ops: Sequence[Any], type: str = "post_autograd"
) -> dict[Any, Callable[..., Any]]:
    """Return a table for these operators, with decompositions that lead to 2.3's operators."""
    table = dict(aten.torch_get_decompositions(aten_ops, type))
    if RELEASE.is_reference or type != "post_autograd":
        return table
    return decompositions.with_old_bodies(table, aten_ops)


def aot_autograd(**kwargs: Any) -> Code:
    """Return a backend that lowers each graph. The keywords are `aot_module_simplified`'s."""
    if not callable(kwargs.get("fw_compiler")):
        raise BackendError(
            f"aot_autograd got fw_compiler={kwargs.get('fw_compiler')!r}. Pass a function such as "
            "`def fw_compiler(gm, example_inputs)`."
        )

    def compiler_fn(gm: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Code:
        lowered, keywords = _prepare(gm, example_inputs, **kwargs)
        return aten.torch_aot_autograd(**keywords)(lowered, example_inputs, **options)  # type: ignore[no-any-return]

    if hasattr(kwargs["fw_compiler"], "_dynamo_backend_init"):
        vars(compiler_fn)["_dynamo_backend_init"] = kwargs["fw_compiler"]._dynamo_backend_init
    return compiler_fn


def aot_module_simplified(
    mod: nn.Module,
    args: Sequence[Any],
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = None,
    partition_fn: Callable[..., Partitioned] = default_partition,
    decompositions: Table | None = None,
    keep_inference_input_mutations: bool = False,
    inference_compiler: Compiler | None = None,
) -> Code:
    """Lower a module to ATen graphs, have the compilers compile them, and return the callable."""
    lowered, keywords = _prepare(
        mod,
        args,
        fw_compiler,
        bw_compiler,
        inference_compiler,
        partition_fn,
        decompositions,
        keep_inference_input_mutations=keep_inference_input_mutations,
    )
    return aten.torch_aot_module_simplified(lowered, args, **keywords)  # type: ignore[no-any-return]


def _prepare(
    module: nn.Module,
    args: Sequence[Any],
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = None,
    inference_compiler: Compiler | None = None,
    partition_fn: Callable[..., Partitioned] = default_partition,
    decompositions: Table | Callable[[], Table] | None = None,
    **other_keywords: Any,
) -> tuple[nn.Module, dict[str, Any]]:
    """Return the module and the keywords to give AOTAutograd."""
    # A backend may still import these two from torch.
    if partition_fn is aten.torch_default_partition:
        partition_fn = default_partition
    elif partition_fn is aten.torch_min_cut_partition:
        partition_fn = min_cut_rematerialization_partition
    table = decompositions() if callable(decompositions) else decompositions
    source = describe_lowering(module, len(args))
    compilers = fw_compiler, bw_compiler, inference_compiler
    lowering = Lowering(source, *compilers, partition_fn, table, splits.pieces_of(module))
    return calls.with_old_calls(module), other_keywords | lowering.options


def aot_export_joint_simple(
    func: Callable[..., Any],
    args: Sequence[Any],
    *,
    trace_joint: bool,
    num_params_buffers: int = 0,
    decompositions: Table | None = None,
) -> fx.GraphModule:
    """Return the function's ATen graph, with its backward pass if `trace_joint`."""
    gm: fx.GraphModule = aten.torch_aot_export_joint_simple(
        calls.with_old_calls(func),
        args,
        trace_joint=trace_joint,
        num_params_buffers=num_params_buffers,
        decompositions=_table_for_tracing(decompositions),
    )
    if not RELEASE.is_reference:
        spellings.respell(gm, decompositions or {}, retraces=True)
    return gm


def _table_for_tracing(table: Table | None) -> Table | None:
    return table if RELEASE.is_reference else decompositions.for_tracing(table or {})


def translate(gm: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a graph from `make_fx` or `torch.export`, in torch 2.3's operators."""
    if not isinstance(gm, fx.GraphModule):
        raise BackendError(
            f"translate() got a {type(gm).__name__}. Pass a GraphModule, such as the result of "
            "make_fx, or of an exported program's module()."
        )
    if RELEASE.is_reference:
        return gm
    result = fx.GraphModule(gm, copy.deepcopy(gm.graph))
    result.meta.update(gm.meta)
    spellings.respell(result, {}, retraces=True)
    return result
