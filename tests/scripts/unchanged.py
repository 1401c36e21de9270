"""Print what importing and using compat has changed in torch's modules, classes and settings."""

import sys
import types

import torch


def work(decorate):
    torch.compiler.reset()
    for name in ("eager", "aot_eager"):
        for scale in (1.5, 2.5):
            model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LeakyReLU(scale))
            torch.compile(model, backend=decorate(name), dynamic=True)(torch.ones(3, 4))


def state():
    """Every function and class that a module of torch's has, or a class in one. Then settings."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and type(module) is types.ModuleType:
            classes = {f"{name}.{k}": v for k, v in vars(module).items() if type(v) is type}
            for owner, holder in (classes | {name: module}).items():
                for key, value in vars(holder).items():
                    if key[:2] == "__" and key[-2:] != "__":  # Dynamo keeps compiled code so.
                        continue
                    if type(value) in (types.FunctionType, types.BuiltinFunctionType, type):
                        found[f"{owner}.{key}"] = value
    for config in (torch._dynamo.config, torch._functorch.config):
        found |= {f"{config.__name__}.{k}": v for k, v in config.get_config_copy().items()}
    return found


work(lambda name: name)
before = state()
assert len(before) > 10_000 and "compat" not in sys.modules

from compat.backend import wrap  # noqa: E402

work(wrap)
after = state()
print([name for name, value in before.items() if after.get(name, "gone") != value])
