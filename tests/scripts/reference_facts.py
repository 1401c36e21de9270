"""Print what torch 2.3.1 had. Run it there.

python tests/scripts/reference_facts.py aten > compat/_aten/reference.json
python tests/scripts/reference_facts.py names > compat/_reports/reference_names.json
"""

import collections
import json
import sys
import types

import torch
import torch._dynamo
import torch._functorch.autograd_function
import torch._higher_order_ops.triton_kernel_wrap
import torch._higher_order_ops.while_loop
import torch._higher_order_ops.wrap
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._functorch.partitioners import pointwise_ops

from compat._dynamo.aten.graphs import signature_of
from compat._dynamo.operators import keywords_of

Key = torch._C.DispatchKey


def aten():
    operators, python_composites = {}, []
    names = torch._C._dispatch_get_all_op_names()
    for qualified_name in sorted(name for name in names if name.startswith("aten::")):
        packet, _, overload = qualified_name.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        # Such an operator was taken apart before it could reach a graph.
        if operator.has_kernel_for_dispatch_key(Key.CompositeImplicitAutograd):
            continue
        if Key.Autograd in operator.py_kernels:
            python_composites.append(operator.__name__)
        else:
            operators[operator.__name__] = signature_of(operator)
    core = [op.__name__ for op in core_aten_decompositions() if op.namespace == "aten"]
    decomposed = [op.__name__ for op in decomposition_table if op.namespace == "aten"]
    packets = {name.removeprefix("aten::").partition(".")[0] for name in names if "aten::" in name}
    return {
        "operators": operators,
        "python_composites": python_composites,
        "packets": sorted(packets),
        "core": sorted(core),
        "decomposed": sorted(decomposed),
        "pointwise": sorted(packet.__name__ for packet in pointwise_ops()),
    }


def names():
    """By bare name, since a function's module differs from one release to the next."""
    namespaces = [
        torch,
        torch.Tensor,
        torch.nn.functional,
        torch.nn.init,
        torch.nested,
        torch.sparse,
    ]
    namespaces += [torch._C._nn, torch._C._linalg, torch._C._fft, torch._C._special]
    namespaces += [torch._C._functorch, torch.amp.autocast_mode, torch.autograd.function]
    functions = [getattr(space, name, None) for space in namespaces for name in dir(space)]
    keywords = collections.defaultdict(set)
    for function in filter(callable, functions):
        keywords[getattr(function, "__name__", "")] |= keywords_of(function)
    for name in dir(torch.Tensor):
        keywords[name] |= keywords_of(name)
    for name in torch._C._dispatch_get_all_op_names() + [
        s.name for s in torch._C._jit_get_all_schemas()
    ]:
        bare_name = name.partition("::")[2].partition(".")[0]
        keywords[bare_name] |= keywords_of(types.SimpleNamespace(__name__=bare_name))
    # Dynamo kept these in its graphs too.
    traced = [name for rules in torch._dynamo.trace_rules.torch_name_rule_map for name in rules]
    for name in [*traced, *torch._ops._higher_order_ops]:
        keywords[name.rpartition(".")[2]] |= set()
    modules = [
        module for name, module in sys.modules.items() if name.startswith("torch.nn.modules.")
    ]
    classes = {cls for module in modules for cls in vars(module).values() if isinstance(cls, type)}
    return {
        "functions": {name: " ".join(sorted(keywords[name])) for name in sorted(keywords) if name},
        "layers": sorted(cls.__name__ for cls in classes if issubclass(cls, torch.nn.Module)),
    }


if __name__ == "__main__":
    print(json.dumps({"aten": aten, "names": names}[sys.argv[1]](), indent=0))
