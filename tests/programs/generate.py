"""Seeded random programs that mix the other suites' constructs. `generate.py SEED` prints one."""

from __future__ import annotations

import random
import sys

HEADER = """\
import collections
import dataclasses
import functools

import torch
import torch.nn.functional as F
from cases import Case, T, filled
from torch import nn

G = T(3, 4, serial=901)
Pair = collections.namedtuple("Pair", "u v")


def X():
    return T(3, 4)


@dataclasses.dataclass
class Box:
    u: torch.Tensor
    v: torch.Tensor

    @property
    def gap(self):
        return self.v - self.u

    def blend(self, a, b):
        return torch.addcmul(b, self.v, a)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.skip, self.gain = nn.Linear(4, 4), nn.Identity(), nn.Parameter(T(4))
        self.body = nn.Sequential(nn.LayerNorm(4), nn.Tanh())
        self.attention = nn.MultiheadAttention(4, 2)

    def forward(self, a, b):
        return self.body(b) * self.gain - self.skip(a)


def mix(a, b):
    return b.tanh() - a


def gate(a, b, *, c=None):
    if c is not None:
        a = torch.sub(a, c)
    return torch.mul(b, a)


def total(*items, **named):
    return sum([*named.values(), *items[::-1]])


def each(items):
    for item in items:
        yield item
"""

# Parameter name -> (the expression that builds it, its tensors, the expressions that it allows).
CONTAINERS = {
    "xs": ("[X(), X()]", ["xs[0]", "xs[-1]"], ["torch.stack(xs).sum(0)", "mix(*xs)"]),
    "d": ("{'a': X(), 'b': X()}", ["d['a']", "d.get('b')"], ["mix(**d)", "total({}, **d)"]),
    "box": ("Box(X(), X())", ["box.u", "box.v"], ["box.gap", "box.blend({}, {})"]),
    "pair": ("Pair(X(), X())", ["pair.u", "pair[1]"], ["torch.sub(*pair)"]),
    "net": (
        "filled(Net())",
        [],
        ["net({}, {})", "net.fc({})", "net.skip({}).cos()", "net.attention({}, {}, {})[0]"],
    ),
}
EXPRESSIONS = [
    "torch.sub({}, {})",
    "torch.addcmul({}, {}, {}).tanh()",
    "torch.add(other={}, input={})",
    "torch.stack([{}, {}, {}]).mean(0)",
    "torch.where({} > 0, {}, {})",
    "F.mse_loss({}, target={}, reduction='none').tanh()",
    "({} - {})",
    "({} * {}).sin()",
    "{}.sub({})",
    "{}.lerp(weight={}, end={}).sin()",
    "{}.to({}.dtype).neg()",
    "mix({}, {})",
    "mix(b={}, a={})",
    "gate({}, {}, c={})",
    "total({}, {}, k={})",
    "functools.partial(mix, b={})({})",
    "(lambda a, b: b - a)({}, {})",
    "Box({}, v={}).gap",
    "Pair({}, {}).v.cos()",
    "[a.cos() for a in ({}, {})][1]",
    "({} if flag else {}).abs()",
]
# Each binds NAME.
STATEMENTS = [
    "NAME = {}",
    "NAME = {}",
    "NAME, _ = {}, {}",
    "_, (NAME, *_) = {}, [{}, {}]",
    "assert {}.ndim == 2\nNAME = {}",
    "if flag:\n    NAME = {}\nelse:\n    NAME = {}",
    "if isinstance({}, torch.Tensor) and {} is not None:\n    NAME = {}",
    "NAME = {}\nif torch.cat([NAME, NAME]).dim() > 2:\n    NAME = {}",
    "NAME = {}\nfor item in each([{}, {}]):\n    NAME = torch.sub(item, NAME)",
    "NAME = {}\nfor a, b in zip([{}], [{}]):\n    NAME = NAME + b * a",
    "with torch.no_grad():\n    NAME = {}",
    "try:\n    NAME = {}\nfinally:\n    pass",
    "table = dict(k={})\ntable['m'] = {}\nNAME = table['m'] - table['k']",
    "NAME = {} * rate",
    "NAME = {}.sin()\ntorch._dynamo.graph_break()",
]


def program(seed: int) -> str:
    """The source of `fn_SEED` and of `case_SEED`, which builds its arguments."""
    rng = random.Random(seed)
    builders = dict.fromkeys("pqrs"[: rng.randint(2, 4)], "X()")
    leaves, forms = [*builders, *["G"] * (rng.random() < 0.2)], list(EXPRESSIONS)
    for name, (builder, reached, allowed) in CONTAINERS.items():
        if rng.random() < 0.3:
            builders[name] = builder
            leaves += reached
            forms += allowed * 2
    builders |= {"flag": str(rng.random() < 0.5), "rate": "0.75"}
    parameters = rng.sample(list(builders), len(builders))

    def fill(form: str, depth: int, chance: float) -> str:
        return form.format(*(operand(depth, chance) for _ in range(form.count("{}"))))

    def operand(depth: int, chance: float) -> str:
        nests = depth and rng.random() < chance
        return fill(rng.choice(forms), depth - 1, 0.25) if nests else rng.choice(leaves)

    body, results = [], []
    for step in range(rng.randint(0, 4)):
        body += fill(rng.choice(STATEMENTS), 2, 0.5).replace("NAME", f"t{step}").splitlines()
        leaves.append(f"t{step}")
        results.append(f"t{step}")
    body.append("return " + " + ".join([operand(2, 1), *results]))
    arguments = ", ".join(builders[name] for name in parameters)
    dynamic = rng.random() < 0.15 or None
    return (
        f"\n\ndef fn_{seed}({', '.join(parameters)}):\n"
        + "".join(f"    {line}\n" for line in body)
        + f"\n\ndef case_{seed}():\n    return Case(fn_{seed}, [{arguments}], dynamic={dynamic})\n"
    )


def suite(seeds: range) -> str:
    table = "".join(f"    '{seed}': case_{seed},\n" for seed in seeds)
    return HEADER + "".join(map(program, seeds)) + f"\n\nCASES = {{\n{table}}}\n"


if __name__ == "__main__":
    print(program(int(sys.argv[1])))
