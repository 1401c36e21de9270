"""The names that a redirected package gets from elsewhere, as docs/vendors.md lists them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..errors import OptionError

# The name of this package, which is another one in a program that has its own `compat`.
ROOT = __name__.partition(".")[0]
TORCH_PACKAGES = ("torch", "functorch")
# By each function of `compat.aot`, the modules from which a package may take torch's.
_PROXY_TENSOR = "torch.fx.experimental.proxy_tensor"
_FUNCTORCH = ("torch._functorch.aot_autograd", "functorch.compile")
_TABLES = ("torch._decomp", "torch._inductor.decomposition")
REPLACED = {
    "aot_autograd": ("torch._dynamo.backends.common",),
    "aot_module_simplified": (*_FUNCTORCH, "torch._dynamo.backends.common"),
    "aot_export_joint_simple": ("torch._functorch.aot_autograd",),
    "default_partition": ("torch._functorch.partitioners", *_FUNCTORCH),
    "min_cut_rematerialization_partition": ("torch._functorch.partitioners", "functorch.compile"),
    "core_aten_decompositions": _TABLES,
    "get_decompositions": _TABLES,
    "make_fx": (_PROXY_TENSOR, "functorch"),
    "compile_fx": ("torch._inductor.compile_fx",),
    "compile_fx_inner": ("torch._inductor.compile_fx",),
}
# By the module that had them and the one that has them now, the names that have only moved.
_MOVED = {
    ("torch._dynamo.utils", "torch._dynamo.convert_frame"): ("maybe_cprofile",),
    ("torch._export", "torch._guards"): ("detect_fake_mode",),
    ("torch._export", "torch._subclasses.fake_tensor"): ("FakeTensor", "FakeTensorMode"),
    ("torch._export", "torch.export"): ("ExportedProgram", "dims", "load", "save"),
    ("torch._inductor.codecache", "torch._inductor.async_compile"): ("AsyncCompile",),
    ("torch._inductor.codecache", "torch._inductor.cpu_vec_isa"): (
        "VecAVX2",
        "VecAVX512",
        "VecISA",
    ),
    ("torch.jit", "torch.jit._async"): ("fork", "wait"),
    ("torch.jit", "torch.jit._freeze"): ("freeze", "optimize_for_inference"),
    ("torch.jit", "torch.jit._fuser"): ("set_fusion_strategy",),
    ("torch.jit", "torch.jit._script"): ("interface", "script", "script_method"),
    ("torch.jit", "torch.jit._serialization"): ("load", "save"),
    ("torch.jit", "torch.jit._trace"): ("trace", "trace_module"),
}
# Functions of symbolic sizes that compat provides with their old meaning.
_REWRITTEN = (
    "definitely_false",
    "definitely_true",
    "has_hint",
    "hint_int",
    "parallel_and",
    "parallel_or",
)
# By each keyword that is left out where this torch refuses it, the module whose classes took it.
DROPPED_KEYWORDS = {
    "prevent_match_across_mutations": "torch._inductor.pattern_matcher",
    "verbose": "torch.optim.lr_scheduler",
}


class Row(NamedTuple):
    """What stands for one of torch 2.3's names, or for a module and all that was in it."""

    # The dotted name of the replacement. Without one, the name is gone for good.
    target: str = ""
    # The row also applies while torch has the name.
    always: bool = False
    # For a name that is gone: where it went.
    advice: str = ""
    # For a module that is gone: another one, whose import has the effect that this one's had.
    also_imports: str = ""


Rows = Mapping[str, Row]
_TORCHAO = "the package torchao has it, in torchao.quantization.pt2e"
ROWS: Rows = {
    **{
        f"{module}.{name}": Row(f"{ROOT}.aot.{name}", always=True)
        for name, modules in REPLACED.items()
        for module in modules
    },
    **{f"{old}.{n}": Row(f"{new}.{n}") for (old, new), names in _MOVED.items() for n in names},
    **{
        f"torch.fx.experimental.symbolic_shapes.{name}": Row(f"{ROOT}._dynamo.hints.{name}")
        for name in _REWRITTEN
    },
    f"{_PROXY_TENSOR}.maybe_disable_fake_tensor_mode": Row(
        "torch._subclasses.fake_tensor.unset_fake_temporarily"
    ),
    "torch.ao.quantization.quantize_pt2e": Row(
        advice=_TORCHAO, also_imports="torch.ao.quantization.fx._decomposed"
    ),
    "torch.ao.quantization.quantizer": Row(advice=_TORCHAO),
    "torch.ao.quantization.pt2e": Row(advice=_TORCHAO),
    "torch._export.capture_pre_autograd_graph": Row(
        advice="use the module() of torch.export.export, and compat.aot.translate"
    ),
    "torch._export.dynamic_dim": Row(advice="use torch.export.Dim, in dynamic_shapes="),
    "torch.export.dynamic_dim": Row(advice="use torch.export.Dim, in dynamic_shapes="),
    "torch.onnx.ExportOptions": Row(advice="use the keywords of torch.onnx.export"),
    "torch.onnx.dynamo_export": Row(advice="use torch.onnx.export, with dynamo=True"),
    "torch._functorch.aot_autograd.create_aot_dispatcher_function": Row(
        advice="use compat.aot.aot_module_simplified"
    ),
    "torch._inductor.compile_fx.count_bytes_inner": Row(
        advice="read num_bytes_accessed in torch._inductor.metrics"
    ),
}


def row_for(dotted_name: str, rows: Rows) -> Row | None:
    """Return the row for a name, or for a module that is gone and had the name in it."""
    if dotted_name in rows:
        return rows[dotted_name]
    parent = dotted_name.rpartition(".")[0]
    row = row_for(parent, rows) if parent else None
    return row if row and not row.target else None


def last_part(dotted_name: str) -> str:
    return dotted_name.rpartition(".")[2]


def is_dropped(keyword: str, class_name: str) -> bool:
    return DROPPED_KEYWORDS.get(keyword) == class_name.rpartition(".")[0]


def is_dotted_name(value: object) -> bool:
    return isinstance(value, str) and all(map(str.isidentifier, value.split(".")))


def is_torchs(dotted_name: str) -> bool:
    return dotted_name.partition(".")[0] in TORCH_PACKAGES


def with_own_rows(names: object) -> Rows:
    """Return the table with a user's rows. Raise OptionError if one is not two dotted names."""
    example = "such as {'torch.jit.trace': 'torch.jit._trace.trace'}"
    if not isinstance(names, Mapping):
        raise OptionError(f"names= got {names!r}. Pass a dict, {example}.")
    for old, new in names.items():
        if not (is_dotted_name(old) and is_dotted_name(new) and is_torchs(old) and "." in old):
            raise OptionError(
                f"Cannot redirect {old!r} to {new!r}. Give a name inside torch and the dotted "
                f"name of its replacement, {example}."
            )
    return {**ROWS, **{old: Row(new, always=True) for old, new in names.items()}}
