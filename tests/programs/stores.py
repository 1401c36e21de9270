"""Seeded random functions that store tensors and break. `stores.py SEED` prints one."""

import random
import sys

HEADER = """\
import collections
import dataclasses

import torch
from cases import Case, T

FIRST = SECOND = None
Pair = collections.namedtuple("Pair", "left right")


class Box:
    def __init__(self):
        self.items, self.table = [], {}

    def keep(self, first, second):
        self.second = second
        self.first = first


@dataclasses.dataclass
class State:
    hidden: object
    cell: object


@torch._dynamo.disable
def outside(first, second):
    return first + second
"""
STATEMENTS = [
    "{new} = {t}",
    "{new} = {t}",
    "{name} = {t}",
    "{box}.{field} = {value}",
    "{box}.{field} = {value}",
    "{box}.keep({t}, {t})",
    "{box}.items.append({value})",
    "{box}.table['{field}'] = {value}",
    "items.append({value})",
    "items.insert(0, {t})",
    "table['{field}'] = {value}",
    "FIRST = {t}",
    "SECOND = {value}",
    "{new_box} = Box()",
    "torch._dynamo.graph_break()",
    "{new} = {t} * outside({t}, {t})",
]
VALUES = ["{t}"] * 4 + ["({t}, {t})", "[{t}, {t}]", "dict(b={t}, a={t})", "Pair({t}, {t})"]
VALUES += ["State({t}, {t})", "State(cell={t}, hidden=[{t}])"]


def program(seed):
    rng = random.Random(seed)
    names, boxes, numbers = ["x", "y"], ["p", "q"], iter(range(2, 1000))

    def tensor():
        name = rng.choice(names)
        return name if name[0] == "v" and rng.random() < 0.4 else f"({name} + {next(numbers)})"

    def fill(text):
        text = text.replace("{value}", rng.choice(VALUES))
        while "{t}" in text:
            text = text.replace("{t}", tensor(), 1)
        chosen = dict(name=rng.choice(names), box=rng.choice(boxes), field=rng.choice("abc"))
        if "{new}" in text:
            names.append(chosen.setdefault("new", f"v{next(numbers)}"))
        if "{new_box}" in text:
            boxes.append(chosen.setdefault("new_box", f"b{next(numbers)}"))
        return text.format(**chosen)

    body = ["global FIRST, SECOND"]
    body += [fill(rng.choice(STATEMENTS)) for _ in range(rng.randint(2, 8))]
    body.append(fill("return {value}, {box}, x * " + " * ".join(rng.sample(names, 2))))
    return "\n    ".join([f"def stores_{seed}(x, y, p, q, items, table):", *body])


def suite(seeds):
    arguments = "[T(), T(), Box(), Box(), [], {}]"
    cases = [f"    'stores_{seed}': lambda: Case(stores_{seed}, {arguments})," for seed in seeds]
    return "\n\n".join([HEADER, *map(program, seeds), "\n".join(["CASES = {", *cases, "}\n"])])


if __name__ == "__main__":
    print(program(int(sys.argv[1])))
