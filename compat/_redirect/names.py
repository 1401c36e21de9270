"""The names that a redirected package gets from elsewhere, as docs/vendors.md lists them."""

from __future__ import annotations

from typing import NamedTuple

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


class Row(NamedTuple):
    """What stands for one of torch 2.3's names, or for a module and all that was in it."""

    # The dotted name of the replacement. Without one, the name is gone for good.
    target: str = ""
    # For a name that is gone: where it went.
    advice: str = ""
    # For a module that is gone: another one, whose import has the effect that this one's had.
    also_imports: str = ""

    @property
    def is_compats(self) -> bool:
        """Tell whether it applies also while torch has the name. Any other row does not."""
        return self.target.startswith("compat.")


_SHAPES = "torch.fx.experimental.symbolic_shapes"
_TORCHAO = "the package torchao has it, in torchao.quantization.pt2e"
ROWS = {
    **{
        f"{module}.{name}": Row(f"compat.aot.{name}")
        for name, modules in REPLACED.items()
        for module in modules
    },
    "torch._export.ExportedProgram": Row("torch.export.ExportedProgram"),
    "torch._inductor.codecache.AsyncCompile": Row("torch._inductor.async_compile.AsyncCompile"),
    f"{_PROXY_TENSOR}.maybe_disable_fake_tensor_mode": Row(
        "torch._subclasses.fake_tensor.unset_fake_temporarily"
    ),
    f"{_SHAPES}.definitely_true": Row(f"{_SHAPES}.guard_or_false"),
    f"{_SHAPES}.hint_int": Row(f"{_SHAPES}.optimization_hint"),
    "torch.jit.trace": Row("torch.jit._trace.trace"),
    "torch.jit.freeze": Row("torch.jit._freeze.freeze"),
    "torch.jit.script": Row("torch.jit._script.script"),
    "torch.jit.load": Row("torch.jit._serialization.load"),
    "torch.jit.save": Row("torch.jit._serialization.save"),
    "torch.ao.quantization.quantize_pt2e": Row(
        advice=_TORCHAO, also_imports="torch.ao.quantization.fx._decomposed"
    ),
    "torch.ao.quantization.quantizer": Row(advice=_TORCHAO),
    "torch._export.capture_pre_autograd_graph": Row(
        advice="use the module() of torch.export.export, and compat.aot.translate"
    ),
    "torch.export.dynamic_dim": Row(advice="use torch.export.Dim, in dynamic_shapes="),
    "torch._functorch.aot_autograd.create_aot_dispatcher_function": Row(
        advice="use compat.aot.aot_module_simplified"
    ),
    "torch._inductor.compile_fx.count_bytes_inner": Row(
        advice="read num_bytes_accessed in torch._inductor.metrics"
    ),
}


def row_for(dotted_name: str) -> Row | None:
    """Return the row for a name, or for a module that is gone and had the name in it."""
    if dotted_name in ROWS:
        return ROWS[dotted_name]
    parent = dotted_name.rpartition(".")[0]
    row = row_for(parent) if parent else None
    return row if row and not row.target else None
