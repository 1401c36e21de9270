"""Random programs that combine what AOTAutograd finds hard, and a comparison of them with eager.

    python tests/aot_programs.py SECONDS [SEED]

A fault is compat's if torch's own `aot_autograd` gets the same part of the same program right.
"""

import contextlib
import dataclasses
import linecache
import logging
import sys
import time
import warnings

import hypothesis
import torch
import torch.nn.functional as F
from functorch import compile as functorch
from hypothesis import strategies as st
from torch._decomp import core_aten_decompositions
from torch._dynamo.backends.common import aot_autograd

from compat import aot
from compat.backend import wrap


class UsesSnapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale.clone())
        return x * scale

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class KeepsItsNoise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        noise = torch.rand_like(x)
        ctx.save_for_backward(noise)
        return x * noise

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0]


def attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x, x, x, mask, **options)


def double(grad):
    return grad * 2


# Each step makes a tensor {n} of shape (batch, 4, 4) from two earlier ones, {a} and {b}.
STEPS = {
    "arithmetic": [
        "{n} = {a}.sin()",
        "{n} = {a} * {b}",
        "{n} = {a} + 1",
        "{n} = {a}.clone()",
        "{n} = {a}.exp() / ({b}.exp() + 1)",
        "{n} = {a} @ w",
        "{n} = F.linear({a}, w) @ w",
        "{a} = {a} @ w; {n} = {a} @ w",
        "{n} = F.silu({a}) + F.mish({b})",
        "{n} = F.softshrink({a})",
        "{n} = {a}.clamp(min=0) + {b}.clamp(-0.5, 0.5)",
        "{n} = {a}.max(-1, keepdim=True).values * {b}",
        "{n} = F.cosine_similarity({a}, {b}, -1)[..., None] * {a}",
        "{n} = torch.linalg.solve({a} @ {a}.mT + torch.eye(4), {b})",
        "{n} = torch.ldexp({a}, torch.arange(4))",
    ],
    "attention": [
        "{n} = attend({a})",
        "{n} = attend({a}, {b} > 0)",
        "{n} = attend({a}, {b}.detach())",
        "{n} = attend({a}[:, None], is_causal=True)[:, 0]",
        "{n} = attend({a}.transpose(0, 1)).transpose(0, 1)",
    ],
    "views": [
        "{n} = {a}.mT",
        "{n} = {a}[:, :]",
        "{n} = {a}[:, None, :][:, 0]",
        "{n} = {a}.flatten(1).view_as({a})",
        "{n} = {a}.detach()",
        "{n} = {a}.contiguous()",
        "{n} = torch.cat({a}.chunk(2, -1)[::-1], -1)",
        "first, second = {a}.chunk(2, -1); {a}.relu_(); {n} = (first * second).repeat(1, 1, 2)",
        "first, second = {a}.chunk(2, 1); {a}.add_(1); {n} = (first * second).repeat(1, 2, 1)",
    ],
    "writes": [
        "{n} = {a}.relu_()",
        "{n} = {a}.mul_(2)",
        "{n} = {a}.sin(); {a}.add_(1)",
        "{n} = ({a} + 1).sin(); {a}.mul_(2)",
        "{n} = {a} * 1; {n}[:, 1:3] = {b}[:, :2]",
        "{n} = {a} * 1; {n}.split([1, 3], 1)[1].mul_(3)",
    ],
    "dropout": [
        "{n} = F.dropout({a}, 0.5)",
        "{n} = F.dropout({a}, 0.5, training=False)",
        "{n} = F.dropout({a} + 1, 0.5, inplace=True)",
        "{n} = F.dropout({a}, 0.0).contiguous(); {n} += 1",
        "torch.rand(3); {n} = {a} * torch.rand_like({b})",
    ],
    "autograd": [
        "{n} = UsesSnapshot.apply({a}, {b})",
        "{n} = UsesSnapshot.apply({a}, c); c.add_(1)",
        "{n} = KeepsItsNoise.apply({a})",
        "{n} = F.dropout({a}, 0.0); {n}.requires_grad and {n}.register_hook(double)",
        "{n} = checkpoint(lambda t: (t @ w).sin(), {a}, use_reentrant=False)",
        "{n} = checkpoint(lambda t: F.dropout(t, 0.5) * t, {a}, use_reentrant=False)",
    ],
    "transforms": [
        "{n} = torch.vmap(lambda row: F.dropout(row.sin(), 0.5, False))({a})",
        "{n} = torch.vmap(lambda row: (row @ w).relu_())({a})",
        "{n} = torch.func.grad(lambda t: t.sin().relu_().sum())({a})",
    ],
}
BLOCKS = [None] * 8 + ["torch.no_grad()", "torch.autocast('cpu', torch.bfloat16)"]
ARGUMENTS = ["x", "y", "c"]


@dataclasses.dataclass(frozen=True)
class Program:
    source: str
    batch: int
    is_strided: bool
    mode: str
    min_cut: bool
    core_table: bool
    keeps_writes: bool
    dynamic: bool
    edits_result: bool


def make_program(random):
    names, lines = list(ARGUMENTS), ["def program(x, y, c, w):"]
    # Faults need two things at once, so a program keeps to a few kinds of steps.
    kinds = random.choices(list(STEPS), [3, 1, 3, 3, 2, 3, 0.5], k=random.randint(1, 3))
    for number in range(random.randint(1, 5)):
        a, b = (random.choice([*names, *names[-1:] * 2]) for _ in range(2))
        names.append(f"t{number}")
        step = random.choice(STEPS[random.choice(kinds)]).format(n=names[-1], a=a, b=b)
        block = random.choice(BLOCKS)
        lines.append(f"    with {block}: {step}" if block else f"    {step}")
    returned = [name for name in names[3:] if random.random() < 0.4]
    summed = [name for name in names[3:] if name not in returned]
    results = [" + ".join(f"{name} * y" for name in summed)] * bool(summed) + returned
    lines.append(f"    return {', '.join(results)},")
    return Program(
        "\n".join(lines) + "\n",
        random.choice([2] * 6 + [3, 1, 0]),
        random.random() < 0.3,
        random.choice(["train"] * 8 + ["no_grad", "inference_mode", "autocast"]),
        *(random.random() < 0.5 for _ in range(3)),
        dynamic=random.random() < 0.1,
        edits_result=random.random() < 0.3,
    )


# One draw for each program. Finer draws make hypothesis try many near copies of a slow example.
PROGRAMS = st.randoms(use_true_random=True).map(make_program)


def load(source):
    file = f"<program {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = dict(globals())
    exec(compile(source, file, "exec"), scope)
    return scope["program"]


def make_backend(program, is_compat):
    source = aot if is_compat else functorch
    tables = aot.core_aten_decompositions if is_compat else core_aten_decompositions
    backend = (aot.aot_autograd if is_compat else aot_autograd)(
        fw_compiler=lambda gm, example_inputs: aot.make_boxed_func(gm.forward),
        decompositions=dict(tables()) if program.core_table else {},
        partition_fn=source.min_cut_rematerialization_partition
        if program.min_cut
        else source.default_partition,
        keep_inference_input_mutations=program.keeps_writes,
    )
    # Other warnings are about Dynamo's graph. A fallback to torch's ATen graphs is a fault.
    accepted = ["uncertain-order", "uncertain-outputs", "missing-input"]
    return wrap(backend, strict=True, accept=accepted) if is_compat else backend


def observe(program, backend):
    """Return all that a caller can see of one run, by name. No backend means eager mode."""
    torch.compiler.reset()
    torch.manual_seed(0)
    leaves = [torch.randn(program.batch, 4, 4, requires_grad=True) for _ in range(2)]
    leaves.append(torch.randn(4, 4, requires_grad=True))
    x, y = (leaf.mT * 1 if program.is_strided else leaf * 1 for leaf in leaves[:2])
    args = x, y, torch.randn(program.batch, 4, 4), leaves[2]
    modes = {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}
    modes["autocast"] = lambda: torch.autocast("cpu", torch.bfloat16)
    function = load(program.source)
    if backend:
        function = torch.compile(function, backend=backend, dynamic=program.dynamic)
    with modes.get(program.mode, contextlib.nullcontext)():
        results = function(*args)
    tensors = [*results, *args]
    memory = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    seen = {
        "values": [result.detach().clone() for result in results],
        "inputs": [arg.detach().clone() for arg in args],
        "needs gradient": [result.requires_grad for result in results],
        "strides": [
            [stride for size, stride in zip(r.shape, r.stride(), strict=True) if size > 1]
            for r in results
            if r.numel()
        ],
        "aliasing": list(map(memory.index, memory)) if program.batch else [],
        "next draw": torch.rand(1),
    }
    losses = [result.float().sin().sum() for result in results if result.requires_grad]
    if losses:
        seen["gradients"] = gradients(program, results, leaves)
        seen["draw after backward"] = torch.rand(1)
    return seen


def gradients(program, results, leaves):
    """Return the gradients, or None if autograd refuses because a result has been edited."""
    loss = sum(result.float().mul(1).sin().sum() for result in results if result.requires_grad)
    try:
        if program.edits_result:
            with torch.no_grad():
                results[-1].add_(1)
        found = torch.autograd.grad(loss, leaves, allow_unused=True)
    except RuntimeError as error:
        if program.edits_result and "inplace" in str(error).replace("-", ""):
            return None
        raise
    pairs = zip(found, leaves, strict=True)
    return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in pairs]


def wrong_parts(program, backend, expected):
    """Return by name how each part of a compiled run differs from eager's."""
    try:
        seen = observe(program, backend)
    except Exception as error:
        return dict.fromkeys(["raises", *expected], f"{type(error).__name__}: {error}"[:600])
    if seen.get("gradients", ()) is None:  # Refusing is safe, and partitioners save other tensors.
        expected = {
            k: v for k, v in expected.items() if k not in ("gradients", "draw after backward")
        }
    is_half = program.mode == "autocast" or "autocast" in program.source
    tolerance, wrong = 0.1 if is_half else 1e-3, {}
    for part, value in expected.items():
        try:
            scale = max([1.0, *(largest(item) for item in value if torch.is_tensor(item))])
            torch.testing.assert_close(
                seen.get(part), value, rtol=tolerance, atol=tolerance * scale, equal_nan=True
            )
        except (AssertionError, TypeError) as error:
            wrong[part] = str(error)[:300]
    return wrong


def largest(tensor):
    return float(tensor.float().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def faults(program):
    """Return the parts that only compat.aot gets wrong, or None if the program fails in eager."""
    try:
        expected = observe(program, None)
        if program.edits_result and "gradients" in expected:
            # Whatever does not refuse must give the gradients from before the edit.
            unedited = observe(dataclasses.replace(program, edits_result=False), None)
            expected |= {part: unedited[part] for part in ("gradients", "draw after backward")}
    except Exception:
        return None
    ours = wrong_parts(program, make_backend(program, is_compat=True), expected)
    torchs = wrong_parts(program, make_backend(program, is_compat=False), expected) if ours else {}
    if ours and program.edits_result:  # By refusing the edit, torch may hide a fault of its own.
        plain = dataclasses.replace(program, edits_result=False)
        torchs |= wrong_parts(plain, make_backend(plain, is_compat=False), observe(plain, None))
    if "values" in torchs:  # torch's forward pass is another, as when it drops an unused draw.
        return {part: ours[part] for part in ["raises"] if part in ours and part not in torchs}
    return {part: text for part, text in ours.items() if part not in torchs}


def search(check, count, seed):
    """Call `check` on `count` programs. The same seed gives the same programs."""
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(seed)(settings(hypothesis.given(PROGRAMS)(check)))()


def main(seconds, seed=1000):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    end, counts = time.monotonic() + seconds, {"programs": 0, "eager fails": 0, "faults": 0}

    def check(program):
        found = faults(program)
        counts["programs"] += 1
        counts["eager fails"] += found is None
        if found:
            counts["faults"] += 1
            print(f"FAULT {program!r}\n{program.source}{next(iter(found.items()))}\n", flush=True)

    while time.monotonic() < end:
        search(check, 100, seed := seed + 1)
    print(counts)
    return counts["faults"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
