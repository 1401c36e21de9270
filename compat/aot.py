"""AOTAutograd as torch 2.3 had it, for backends that compile ATen graphs.

Import these names from here in the place of torch's, and `wrap` the backend that they give:

    backend = wrap(aot_autograd(fw_compiler=..., decompositions=core_aten_decompositions()))
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Mapping, Sequence

from torch import fx, nn

from ._aten import members, partitioners, returned_graphs
from ._aten.fallback import Keywords, attempt_or_none, lower, partition
from ._aten.lowering import Compiler, Partitioner
from ._base.code import Code, make_boxed_func
from ._dynamo.aten import inner_compile as inductor
from ._dynamo.aten.aot_autograd import MODULE_OF, Partitioned, torch_function
from ._dynamo.aten.graphs import Operator, Table
from .errors import BackendError

__all__ = [
    "aot_autograd",
    "aot_export_joint_simple",
    "aot_module_simplified",
    "compile_fx",
    "compile_fx_inner",
    "core_aten_decompositions",
    "default_partition",
    "get_decompositions",
    "make_boxed_func",
    "make_fx",
    "min_cut_rematerialization_partition",
    "translate",
]


def default_partition(
    joint_module: fx.GraphModule,
    _joint_inputs: object,
    *,
    num_fwd_outputs: int,
    **later_keywords: object,
) -> Partitioned:
    """Split a joint graph so that the backward graph computes nothing a second time.

    >>> def show(gm, example_inputs):
    ...     print([str(node.target) for node in gm.graph.nodes if node.op == "call_function"])
    ...     return make_boxed_func(gm.forward)
    >>> backend = aot_autograd(fw_compiler=show, partition_fn=default_partition)
    >>> compiled = torch.compile(lambda x: x.sin().sin(), backend=compat.backend.wrap(backend))
    >>> y = compiled(torch.ones(2).requires_grad_())
    ['aten.sin.default', 'aten.sin.default']
    >>> y.sum().backward()
    ['aten.cos.default', 'aten.mul.Tensor', 'aten.cos.default', 'aten.mul.Tensor']
    """
    keywords = {"num_fwd_outputs": num_fwd_outputs, **later_keywords}
    return partition(
        partitioners.default, "default_partition", joint_module, _joint_inputs, keywords
    )


def min_cut_rematerialization_partition(
    joint_module: fx.GraphModule,
    _joint_inputs: object,
    compiler: str = "inductor",
    recomputable_ops: Collection[object] | None = None,
    *,
    num_fwd_outputs: int,
    **later_keywords: object,
) -> Partitioned:
    """Split a joint graph so that little is saved, by computing cheap operators a second time.

    >>> def show(gm, example_inputs):
    ...     print(sum(node.target is torch.ops.aten.sin.default for node in gm.graph.nodes))
    ...     return make_boxed_func(gm.forward)
    >>> backend = aot_autograd(fw_compiler=show, partition_fn=min_cut_rematerialization_partition)
    >>> compiled = torch.compile(lambda x: x.sin().sin(), backend=compat.backend.wrap(backend))
    >>> compiled(torch.ones(2).requires_grad_()).sum().backward()
    2
    1
    """
    keywords = {
        "compiler": compiler,
        "recomputable_ops": recomputable_ops,
        "num_fwd_outputs": num_fwd_outputs,
    }
    name = "min_cut_rematerialization_partition"
    return partition(
        partitioners.min_cut, name, joint_module, _joint_inputs, keywords | later_keywords
    )


def core_aten_decompositions() -> dict[Operator, Code]:
    """Return a new table with the members of 2.3's core table, which lead to 2.3's operators.

    >>> torch.ops.aten.silu.default in core_aten_decompositions()
    True
    """
    table = attempt_or_none("read torch's decompositions", "The table is empty", members.core_table)
    return table or {}


def get_decompositions(
    aten_ops: Sequence[object], type: str = "post_autograd"
) -> dict[Operator, Code]:
    """Return a table for these operators, with 2.3's members and bodies.

    >>> torch.ops.aten.gelu.default in get_decompositions([torch.ops.aten.gelu])
    True
    """
    look_up = functools.partial(members.requested_table, list(aten_ops), type)
    return attempt_or_none("read torch's decompositions", "The table is empty", look_up) or {}


class _AotAutograd:
    """The backend that `aot_autograd` returns. It can be pickled if its compilers can."""

    def __init__(self, kwargs: Keywords) -> None:
        self.__name__ = "compiler_fn"
        self.kwargs = kwargs
        if hasattr(kwargs["fw_compiler"], "_dynamo_backend_init"):
            self._dynamo_backend_init = kwargs["fw_compiler"]._dynamo_backend_init

    def __call__(
        self, gm: fx.GraphModule, example_inputs: Sequence[object], **options: object
    ) -> Code:
        def call(aot_autograd: Code, module: nn.Module, keywords: Keywords) -> Code:
            code: Code = aot_autograd(**keywords)(module, example_inputs, **options)
            return code

        return lower("aot_autograd", call, gm, example_inputs, _completed(self.kwargs))

    def __deepcopy__(self, memo: object) -> _AotAutograd:
        """Return the backend itself, as on torch 2.3. A copy would make Dynamo compile again."""
        return self


def aot_autograd(**kwargs: object) -> Code:
    """Return a backend that lowers each graph. The keywords are `aot_module_simplified`'s.

    >>> def show(gm, example_inputs):
    ...     print([str(node.target) for node in gm.graph.nodes if node.op == "call_function"])
    ...     return make_boxed_func(gm.forward)
    >>> backend = compat.backend.wrap(aot_autograd(fw_compiler=show))
    >>> _ = torch.compile(lambda x: x.softmax(0), backend=backend)(torch.ones(2))
    ['aten._softmax.default']
    """
    if not callable(kwargs.get("fw_compiler")):
        raise BackendError(
            f"aot_autograd got fw_compiler={kwargs.get('fw_compiler')!r}. Pass a function such as "
            "`def fw_compiler(gm, example_inputs)`."
        )
    return _AotAutograd(kwargs)


def aot_module_simplified(
    mod: nn.Module,
    args: Sequence[object],
    fw_compiler: Compiler,
    bw_compiler: Compiler | None = None,
    partition_fn: Partitioner = default_partition,
    decompositions: Table | None = None,
    keep_inference_input_mutations: bool = False,
    inference_compiler: Compiler | None = None,
) -> Code:
    """Lower a module to ATen graphs, have the compilers compile them, and return the callable.

    >>> @compat.backend.wrap
    ... def backend(gm, example_inputs):
    ...     return aot_module_simplified(gm, example_inputs, lambda gm, _: make_boxed_func(gm))
    >>> torch.compile(lambda x: x * 2, backend=backend)(torch.ones(2))
    tensor([2., 2.])
    """
    keywords = {
        "fw_compiler": fw_compiler,
        "bw_compiler": bw_compiler,
        "partition_fn": partition_fn,
        "decompositions": decompositions,
        "keep_inference_input_mutations": keep_inference_input_mutations,
        "inference_compiler": inference_compiler,
    }

    def call(simplified: Code, module: nn.Module, keywords: Keywords) -> Code:
        code: Code = simplified(module, args, **keywords)
        return code

    return lower("aot_module_simplified", call, mod, args, _completed(keywords))


def _completed(keywords: Keywords) -> Keywords:
    """Return AOTAutograd's keywords with their defaults, and with compat's partitioners."""
    table = keywords.get("decompositions")
    compiler = keywords["fw_compiler"]
    return keywords | {
        "bw_compiler": keywords.get("bw_compiler") or compiler,
        "inference_compiler": keywords.get("inference_compiler") or compiler,
        "partition_fn": _own_partitioner(keywords.get("partition_fn") or default_partition),
        "decompositions": table() if callable(table) else table,
    }


def _own_partitioner(function: Partitioner) -> Partitioner:
    """Return compat's version of a partitioner of torch's, or of a `partial` of one."""
    if isinstance(function, functools.partial):
        return functools.partial(
            _own_partitioner(function.func), *function.args, **function.keywords
        )
    for own in (default_partition, min_cut_rematerialization_partition):
        module = sys.modules.get(MODULE_OF[own.__name__])
        if function is getattr(module, own.__name__, None):
            return own
    return function


def aot_export_joint_simple(
    func: Code,
    args: Sequence[object],
    *,
    trace_joint: bool,
    num_params_buffers: int = 0,
    decompositions: Table | None = None,
) -> fx.GraphModule:
    """Return the function's ATen graph, with its backward pass if `trace_joint`.

    >>> gm = aot_export_joint_simple(lambda x: (x.sin(),), [torch.ones(2)], trace_joint=False)
    >>> [str(node.target) for node in gm.graph.nodes if node.op == "call_function"]
    ['aten.sin.default']
    """

    def export(function: Code, table: Table | None) -> fx.GraphModule:
        gm: fx.GraphModule = torch_function("aot_export_joint_simple")(
            function,
            args,
            trace_joint=trace_joint,
            num_params_buffers=num_params_buffers,
            decompositions=table,
        )
        return gm

    return returned_graphs.trace(export, func, decompositions)


def make_fx(
    f: Code,
    decomposition_table: Table | None = None,
    tracing_mode: str = "real",
    _allow_non_fake_inputs: bool = False,
    *,
    pre_dispatch: bool = False,
    record_module_stack: bool = False,
    _allow_fake_constant: bool = False,
    _error_on_data_dependent_ops: bool = True,
) -> Callable[..., fx.GraphModule]:
    """Return a function that traces `f` on its arguments, and gives a graph in 2.3's operators.

    >>> gm = make_fx(lambda x: x.sin())(torch.ones(2))
    >>> [str(node.target) for node in gm.graph.nodes if node.op == "call_function"]
    ['aten.sin.default']
    """
    torch_make_fx = functools.partial(
        torch_function("make_fx"),
        tracing_mode=tracing_mode,
        _allow_non_fake_inputs=_allow_non_fake_inputs,
        pre_dispatch=pre_dispatch,
        record_module_stack=record_module_stack,
        _allow_fake_constant=_allow_fake_constant,
        _error_on_data_dependent_ops=_error_on_data_dependent_ops,
    )
    if pre_dispatch:  # Such a graph is above the level at which compat translates.
        return torch_make_fx(f, decomposition_table)  # type: ignore[no-any-return]

    def traced(*args: object) -> fx.GraphModule:
        return returned_graphs.trace(
            lambda function, table: torch_make_fx(function, table)(*args),
            f,
            decomposition_table,
            is_make_fx=True,
        )

    return traced


def translate(gm: fx.GraphModule) -> fx.GraphModule:
    """Return a copy of a graph from `make_fx` or `torch.export`, in torch 2.3's operators.

    >>> from torch.fx.experimental import proxy_tensor
    >>> gm = translate(proxy_tensor.make_fx(lambda x: x.sin())(torch.ones(2)))
    >>> gm(torch.zeros(2))
    tensor([0., 0.])
    """
    if not isinstance(gm, fx.GraphModule):
        raise BackendError(
            f"translate() got a {type(gm).__name__}. Pass a GraphModule, such as the result of "
            "make_fx, or of an exported program's module()."
        )
    return returned_graphs.translated(gm)


def compile_fx(
    model_: fx.GraphModule,
    example_inputs_: Sequence[object],
    inner_compile: Code | None = None,
    config_patches: Mapping[str, object] | None = None,
    decompositions: Table | None = None,
) -> Code:
    """Compile a graph with inductor. An `inner_compile` gets the keywords that 2.3 gave it.

    >>> torch.compile(lambda x: x * 2, backend=compat.backend.wrap(compile_fx))(torch.ones(2))
    tensor([2., 2.])
    """
    keywords: dict[str, object] = {
        "config_patches": config_patches,
        "decompositions": decompositions,
    }
    if inner_compile is not None:
        keywords["inner_compile"] = inductor.with_old_keywords(inner_compile)
    code: Code = torch_function("compile_fx")(model_, example_inputs_, **keywords)
    return code


def compile_fx_inner(
    gm: fx.GraphModule, example_inputs: Sequence[object], *args: object, **kwargs: object
) -> Code:
    """Compile an ATen graph with inductor. It takes 2.3's keywords, such as `num_fixed`.

    >>> def inner(gm, example_inputs, num_fixed=0, **keywords):
    ...     return compile_fx_inner(gm, example_inputs, num_fixed=num_fixed, **keywords)
    >>> backend = compat.backend.wrap(functools.partial(compile_fx, inner_compile=inner))
    >>> torch.compile(lambda x: x * 2, backend=backend)(torch.ones(2))
    tensor([2., 2.])
    """
    positional = "cudagraphs", "num_fixed", "is_backward", "graph_id", "cpp_wrapper", "aot_mode"
    keywords = dict(zip(positional[: len(args)], args, strict=True)) | kwargs
    compile_ = torch_function("compile_fx_inner")
    code: Code = compile_(gm, example_inputs, **inductor.as_new_keywords(keywords))
    return code
