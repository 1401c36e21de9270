"""Print what torch 2.3.1 knew of ATen operators. `compat/_aot/reference.json` is its output."""

import json

import torch
import torch._dynamo
from torch._decomp import core_aten_decompositions
from torch._functorch.partitioners import pointwise_ops

Key = torch._C.DispatchKey


def facts():
    operators = []
    for qualified_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified_name.partition("::")
        if namespace != "aten":
            continue
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        # Such an operator was taken apart before it could reach a graph.
        is_composite = operator.has_kernel_for_dispatch_key(Key.CompositeImplicitAutograd)
        if not is_composite and Key.Autograd not in operator.py_kernels:
            operators.append(operator.__name__)
    core = [op.__name__ for op in core_aten_decompositions() if op.namespace == "aten"]
    pointwise = [packet.__name__ for packet in pointwise_ops()]
    return {"operators": sorted(operators), "core": sorted(core), "pointwise": sorted(pointwise)}


if __name__ == "__main__":
    print(json.dumps(facts(), indent=0))
