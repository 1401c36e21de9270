"""Print what torch 2.3.1 had. Run it there.

python tests/scripts/reference_facts.py aten > compat/_aten/reference.json
python tests/scripts/reference_facts.py names > compat/_reports/reference_names.json
python tests/scripts/reference_facts.py modules | xz > compat/_commands/reference_modules.json.xz
"""

import collections
import contextlib
import importlib
import json
import re
import sys
import types
from pathlib import Path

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


def modules():
    """The names in each module, or "?" if it cannot be imported. Also classes' and backends'."""
    found, in_classes = {}, set()
    backends = torch.compiler.list_backends(exclude_tags=())

    def add(name, module):
        members = dict.fromkeys(dir(module)) | vars(module)
        settings = vars(module).get("_config", ()) if name.endswith(".config") else ()
        for dotted in (f"{name}.{setting}" for setting in settings):
            while dotted != name:
                dotted, _, last = dotted.rpartition(".")
                found.setdefault(dotted, set()).add(last)
        found.setdefault(name, set()).update(members, vars(module).get("_lazy_modules", ()))
        for key, value in members.items():
            if isinstance(value, type):
                in_classes.update(dir(value), dir(type(value)))
            elif isinstance(value, types.ModuleType) and value.__name__ == f"{name}.{key}":
                add(value.__name__, value)

    for package in ("torch", "functorch"):
        root = Path(importlib.import_module(package).__file__).parent
        for file in sorted(root.rglob("*.py")):
            parts = file.relative_to(root.parent).with_suffix("").parts
            name = ".".join(parts).removesuffix(".__init__")
            found.setdefault(name, "?")
    for name in [name for name in found if not re.search("__main__|testing._int|example", name)]:
        with contextlib.suppress(BaseException), contextlib.redirect_stdout(sys.stderr):
            importlib.import_module(name)
    for name in [name for name in found if name in sys.modules]:
        found[name] = set()
    for name in [name for name in found if name in sys.modules]:
        add(name, sys.modules[name])
    operators = torch._C._jit_get_all_schemas()
    found["torch.ops.aten"] = {s.name[6:] for s in operators if s.name.startswith("aten::")}
    found |= {"<classes>": in_classes, "<backends>": backends}
    return {name: " ".join(sorted(found[name])) for name in sorted(found)}


if __name__ == "__main__":
    print(json.dumps({"aten": aten, "names": names, "modules": modules}[sys.argv[1]](), indent=0))
