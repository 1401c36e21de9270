"""Do random things to several compiled models, and compare each with an eager copy after each step.

python tests/sequences.py FIRST COUNT
"""

import collections
import copy
import gc
import random
import sys
import traceback
import warnings
import weakref

import torch
import torch._dynamo
from copiers import COPIERS, READERS, after_warm_up, caching_by_code, in_a_thread, tracing
from torch import nn

import compat
from compat._dynamo.release import RELEASE
from compat.backend import wrap
from compat.errors import CompatError, CompatWarning

STEPS = 8
BACKENDS = {
    "plain": lambda gm, example_inputs: gm.forward,
    "aot_eager": torch._dynamo.lookup_backend("aot_eager"),
    "interpreting": READERS["interpreter"],
    "copying": COPIERS["at once"],
    "copying late": after_warm_up(2),
    "swapping layers": COPIERS["swapping layers"],
    "packing for each shape": COPIERS["for each shape"],
    "packing at once": COPIERS["packing"],
    "tracing": tracing,
    "in a thread": in_a_thread,
    "caching by code": None,  # Each sequence has a cache of its own.
}
# With eleven backends, the seeds go through every combination with the other settings.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.activation, self.last = nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(()))
        self.scale = 0.5

    def forward(self, x):
        self.total.add_(1)
        return self.last(self.activation(self.first(x))) * self.scale / x.size(0)


HOOKS = {
    "forward": lambda layer: layer.register_forward_hook(lambda m, args, y: y + 1),
    "prepended": lambda layer: layer.register_forward_hook(lambda m, args, y: y * 2, prepend=True),
    "pre": lambda layer: layer.register_forward_pre_hook(lambda m, args: (args[0] - 1,)),
    "backward": lambda layer: layer.register_full_backward_hook(lambda m, g, _: (g[0] * 3,)),
}


class Subject:
    """A model that runs compiled, and its eager reference. Each change is made to both."""

    def __init__(self, model):
        self.model, self.reference = model, copy.deepcopy(model)
        self.handles = []

    @property
    def both(self):
        return self.model, self.reference

    def weak_references(self):
        return [weakref.ref(value) for value in (self.model, *self.model.parameters())]


class Sequence:
    """`do_x` is one thing that users do. It changes `self.subject`, or chooses another."""

    def __init__(self, seed, decorate):
        self.has_warned = False
        self.random, self.log = random.Random(seed), []
        torch.manual_seed(seed)
        self.compile_graph = list(BACKENDS.values())[seed % len(BACKENDS)] or caching_by_code()
        self.compilations = 0
        self.dynamic = [None, True, False][seed % 3]
        self.reads_graph = seed % 2 == 0
        self.backend, self.runs = decorate(self.counting_backend, reads_graph=self.reads_graph), 0
        self.subjects = [Subject(Net())]
        self.subject, self.batch, self.trains = self.subjects[0], 2, False
        # Everything that has ever been a model or a weight.
        self.seen = []

    def counting_backend(self, gm, example_inputs):
        self.compilations += 1
        code = self.compile_graph(gm, example_inputs)

        def run(*args):
            self.runs += 1
            return code(*args)

        return run

    def do_create(self):
        self.subjects.append(Subject(Net()))
        self.subject = self.subjects[-1]

    def do_copy(self):
        self.subjects.append(Subject(copy.deepcopy(self.subject.model)))
        self.subject = self.subjects[-1]

    def do_switch(self):
        self.subject = self.random.choice(self.subjects)

    def do_delete(self):
        self.subjects.remove(self.subject)
        self.do_switch() if self.subjects else self.do_create()

    def do_load(self):
        state, assign = Net().to(self.subject.model.total.dtype).state_dict(), self.coin()
        for model in self.subject.both:
            model.load_state_dict(copy.deepcopy(state), assign=assign)

    def do_write_one_row(self):
        row = self.random.randrange(3)
        for model in self.subject.both:
            model.last.weight.data[row] += 1

    def do_convert(self):
        dtype = self.random.choice([torch.float32, torch.float64])
        for model in self.subject.both:
            model.to(dtype)

    def do_tie(self):
        for model in self.subject.both:
            model.last.weight = model.first.weight

    def do_freeze(self):
        for model in self.subject.both:
            model.first.requires_grad_(not model.first.bias.requires_grad)

    def do_replace_a_layer(self):
        name = self.random.choice(["first", "activation", "last"])
        layer = nn.Tanh() if name == "activation" else nn.Linear(3, 3)
        for model in self.subject.both:
            setattr(model, name, copy.deepcopy(layer).to(model.total.dtype))

    def do_hook(self):
        name, kind = self.random.choice(["activation", "last"]), self.random.choice(list(HOOKS))
        self.log.append(f"({kind} on {name})")
        self.subject.handles.append([HOOKS[kind](getattr(m, name)) for m in self.subject.both])

    def do_unhook(self):
        for handle in self.subject.handles.pop() if self.subject.handles else ():
            handle.remove()

    def do_change_the_float(self):
        self.subject.model.scale = self.subject.reference.scale = self.random.choice(
            [0.5, 1.5, -2.5]
        )

    def do_change_the_batch_size(self):
        self.batch = self.random.choice([2, 3, 5])

    def do_train(self):
        self.trains = not self.trains

    def coin(self):
        return self.random.random() < 0.5

    def step(self):
        actions = sorted(name for name in dir(self) if name.startswith("do_"))
        self.log.append(self.random.choice([*actions, "do_create", "do_switch", "do_unhook"]))
        getattr(self, self.log[-1])()
        before = self.compilations
        for _ in range(self.random.choice([1, 1, 7])):
            self.check_a_call()
        # One for the change, three for updates by training, and two for weights that become inputs.
        assert self.compilations - before <= 6, "it compiles too often"

    def check_a_call(self):
        model, reference = self.subject.both
        self.seen += self.subject.weak_references()
        x, runs = torch.randn(self.batch, 3, dtype=model.total.dtype), self.runs
        compiled = torch.compile(model, backend=self.backend, dynamic=self.dynamic)
        counted = compat.stats().calls_without_backend
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outcome = self.call(compiled, model, x)
        messages = [str(w.message) for w in caught if w.category is CompatWarning]
        assert not any("fault in dynamo-compat" in message for message in messages), messages
        torch.testing.assert_close(outcome, self.call(reference, reference, x))
        self.has_warned |= any("without the backend" in text for text in messages)
        if self.runs == runs:
            is_counted = compat.stats().calls_without_backend != counted
            assert self.has_warned and is_counted, "a silent fallback"
            # A hook is the one thing here that may cost the backend of one that reads its graph.
            has_inputs = self.reads_graph and not RELEASE.keeps_weights
            assert self.has_hooks() or not has_inputs, f"the backend did not run: {messages}"

    def has_hooks(self):
        layers = self.subject.model.modules()
        return any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks for m in layers)

    def call(self, function, model, x):
        """Return the result, the gradients and the state, after a step of training if it trains."""
        x = x.clone().requires_grad_(self.trains)
        with torch.set_grad_enabled(self.trains):
            result = function(x)
        if self.trains:
            result.square().sum().backward()
        gradients = [x.grad, *(weight.grad for weight in model.parameters())]
        for weight in model.parameters():
            if weight.grad is not None:
                weight.data -= 0.01 * weight.grad
        model.zero_grad()
        return result.detach(), gradients, model.state_dict()

    def check_memory(self):
        """Assert that each model and weight which is no longer in use has been freed."""
        in_use = {id(ref()) for subject in self.subjects for ref in subject.weak_references()}
        for _ in range(4):
            self.seen = [ref for ref in self.seen if ref() is not None and id(ref()) not in in_use]
            if self.seen:
                gc.collect()
        assert not any(ref() is not None for ref in self.seen), "something was not freed"


def first_fault(seed, decorate):
    """Return the steps up to the first fault of this sequence and its traceback, or None."""
    torch._dynamo.reset()
    sequence = Sequence(seed, decorate)
    try:
        sequence.check_a_call()
        for _ in range(STEPS):
            sequence.step()
            sequence.check_memory()
    except Exception as error:
        # A copy that the backend makes in the middle of a call with a hook cannot be made good.
        is_late = sequence.compile_graph is BACKENDS["copying late"] and sequence.has_hooks()
        if is_late and isinstance(error, CompatError) and "cannot repeat the call" in str(error):
            return None
        return sequence.log, traceback.format_exc()
    return None


def judge(seed):
    """Return "right", "fails bare" if torch alone has failed by then, or "harm" and a traceback."""
    fault = first_fault(seed, wrap)
    if fault is None:
        return "right", ""
    bare_fault = first_fault(seed, lambda backend, **options: backend)
    verdict = "fails bare" if bare_fault and len(bare_fault[0]) <= len(fault[0]) else "harm"
    return verdict, f"{' '.join(fault[0])}\n{fault[1]}"


def main(first, count):
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        verdict, details = judge(seed)
        gc.collect()
        gc.freeze()  # So that each collection need not go through all of torch again.
        verdicts[verdict] += 1
        if details:
            print(f"seed {seed}, {verdict}: {details}", flush=True)
    print(f"torch {torch.__version__}: {dict(verdicts)}")
    return verdicts["harm"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
