"""Backends that hold the weights in different ways."""

import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from support import copying
from torch import fx, nn
from torch.jit._trace import trace


def packed(layer):
    """Return a kernel that has its own transposed weight, as a native one would."""
    weight = layer.weight.detach().T.clone().requires_grad_(layer.weight.requires_grad)
    bias = 0 if layer.bias is None else copy.deepcopy(layer.bias)
    return lambda x: x @ weight + bias


class Packing(fx.Interpreter):
    def __init__(self, gm):
        super().__init__(gm)
        self.kernels = {n: packed(m) for n, m in gm.named_modules() if type(m) is nn.Linear}

    def call_module(self, target, args, kwargs):
        kernel = self.kernels.get(target)
        return kernel(*args) if kernel else super().call_module(target, args, kwargs)


def packing(gm, examples):
    return Packing(gm).run


def for_each_shape(build):
    def backend(gm, examples):
        codes = {}

        def run(*args):
            key = tuple(arg.shape for arg in args if torch.is_tensor(arg))
            if key not in codes:
                codes[key] = build(gm, args)
            return codes[key](*args)

        return run

    return backend


def after_warm_up(calls):
    def backend(gm, examples):
        codes = []

        def run(*args):
            codes.append(copy.deepcopy(gm) if len(codes) == calls else None)
            return (codes[calls] if len(codes) > calls else gm)(*args)

        return run

    return backend


class Swapped(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias, self.kernel = layer.weight, layer.bias, packed(layer)

    def forward(self, x):
        return self.kernel(x)


def swapping(gm, examples):
    for name, layer in list(gm.named_children()):
        if type(layer) is nn.Linear:
            setattr(gm, name, Swapped(layer))
    return gm.forward


def packing_one_call(gm, examples):
    node = next(node for node in gm.graph.nodes if node.op == "call_module")
    gm.packed = Swapped(gm.get_submodule(node.target))
    node.target = "packed"
    gm.recompile()
    return gm.forward


def inlining_scalars(gm, examples):
    for node in gm.graph.nodes:
        for user in list(node.users) if node.op == "get_attr" else ():
            value = getattr(gm, node.target).item()
            user.args = tuple(value if arg is node else arg for arg in user.args)
    gm.recompile()
    return gm.forward


def in_half_precision(convert):
    def backend(gm, examples):
        convert(gm)
        return lambda *args: [
            result.float() for result in gm(*(a.half() if torch.is_tensor(a) else a for a in args))
        ]

    return backend


def convert_by_hand(gm):
    for weight in gm.parameters():
        weight.data = weight.data.half()
    gm.requires_grad_(False)


def tracing(gm, examples):
    """Trace at each new set of sizes, which TorchScript cannot take as inputs."""
    codes = {}

    def run(*args):
        tensors = [arg for arg in args if torch.is_tensor(arg)]

        def on_tensors(*given):
            left = iter(given)
            return gm(*(next(left) if torch.is_tensor(arg) else arg for arg in args))

        key = tuple(arg.shape if torch.is_tensor(arg) else arg for arg in args)
        if key not in codes:
            with putting_back(gm, tensors):
                codes[key] = trace(Calling(gm, on_tensors), tensors, check_trace=False)
        return codes[key](*tensors)

    return run


class Calling(nn.Module):
    def __init__(self, gm, function):
        super().__init__()
        self.gm, self.function = gm, function

    def forward(self, *args):
        return self.function(*args)


@contextlib.contextmanager
def putting_back(gm, inputs):
    saved = [(tensor, tensor.detach().clone()) for tensor in (*gm.buffers(), *inputs)]
    yield
    for tensor, values in saved:
        tensor.data.copy_(values)


def in_a_thread(gm, examples):
    def run(*args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.set_grad_enabled(torch.is_grad_enabled())(gm), *args).result()

    return run


def caching_by_code():
    """Return a backend that keeps its copies by the graph's text and its weights' kinds."""
    cache = {}

    def backend(gm, examples):
        kinds = [(weight.dtype, weight.requires_grad) for weight in gm.parameters()]
        return cache.setdefault((gm.code, *kinds), copying(gm, examples))

    return backend


COPIERS = {
    "at once": copying,
    "packing": packing,
    "for each shape": for_each_shape(packing),
    "after a warm-up": after_warm_up(4),
    "swapping layers": swapping,
    "packing one call": packing_one_call,
    "inlining scalars": inlining_scalars,
    "half": in_half_precision(lambda gm: gm.half()),
    "half, lazily": for_each_shape(in_half_precision(lambda gm: gm.to(torch.half))),
    "half, by hand": in_half_precision(convert_by_hand),
}
READERS = {
    "forward": lambda gm, examples: gm.forward,
    "closure": lambda gm, examples: lambda *args: gm(*args),
    "interpreter": lambda gm, examples: lambda *args: fx.Interpreter(gm).run(*args),
    "transformed": lambda gm, examples: fx.GraphModule(gm, copy.deepcopy(gm.graph)),
}
