"""Seeded random modules that share, tie and change their state. `stateful.py SEED` prints one."""

import random
import sys

import nets

HEADER = nets.HEADER + "\n\nimport numpy as np\n"
LAYERS = nets.LAYERS | nets.RARE_LAYERS
LAYERS |= {
    "batch": "nn.BatchNorm1d(3)",
    "clip": "nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))",
    "slope": "nn.PReLU()",
    "encoder": "nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0, batch_first=True)",
    "normed": "nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))",
}
SHARING = [
    "self.out.weight = self.fc.weight",
    "self.mlp[0] = self.fc",
    "self.encoder.norm2 = self.encoder.norm1",
    "self.encoder.norm1 = self.norm",
    "self.encoder.linear1 = self.fc",
    "self.blocks[0] = self.scale",
    "self.b = self.fc.bias",
    "self.w = self.scale.gain",
    "self.table = self.mean",
    "self.fc.requires_grad_(False)",
    "self.fc.register_forward_hook(lambda module, args, result: result * 0.5)",
]
EXPRESSIONS = [
    *nets.EXPRESSIONS,
    *nets.RARE_EXPRESSIONS,
    *["{l}({t})"] * 4,
    "({t} / self.root)",
    "({t} * torch.as_tensor(self.array))",
    "({t} * self.rate)",
    "F.linear({t}, self.fc.weight.T)",
    "({t} - self.batch.running_mean[:, None])",
    "({t} * {w}.data)",
    "self.out.forward({t})",
    "({t}.sin() if self.training else {t}.cos())",
]
STATEMENTS = [
    *nets.STATEMENTS,
    "torch._dynamo.graph_break()",
    "torch._dynamo.graph_break()",
    "self.count += 1",
    "self.mean.mul_(0.5).add_({t}.detach().mean())",
    "self.table = self.table * 0.5 + {t}.detach().mean()",
    "{a} = {t}.clone()\n{a}[0] += {w}",
    "{a} = ({t} * 1).tanh_()",
]
# These come first, so that nothing has saved the weight for the backward pass yet.
UPDATES = [
    "with torch.no_grad():\n    self.fc.weight.clamp_(-0.5, 0.5)",
    "with torch.no_grad():\n    self.out.weight.lerp_(self.fc.weight, 0.1)",
    "self.norm.weight.data.mul_(0.9)",
    "self.w.data.add_(0.1)",
]
MEMBERS = [
    *nets.WEIGHTS.values(),
    "self.blocks = nn.ModuleList([Scale(), nn.Linear(4, 4)])",
    "self.register_buffer('count', torch.zeros(()))",
    "self.root, self.rate = np.sqrt(np.float32(4)), 0.5",
    "self.array = np.linspace(0.5, 1, 4, dtype=np.float32)",
]


def program(seed):
    """The source of the class `Net`, whose `forward` takes two tensors of shape (batch, 3, 4)."""
    rng, tensors = random.Random(seed), ["x", "y"]
    fill = nets.filler(rng, LAYERS, EXPRESSIONS, tensors)
    body = rng.sample(UPDATES, rng.choice([0, 0, 1, 2]))
    for step in range(rng.randint(1, 4)):
        form = rng.choice(STATEMENTS) if rng.random() < 0.5 else "{a} = " + rng.choice(EXPRESSIONS)
        made = [f"{letter}{step}" for letter in "ab" if f"{{{letter}}}" in form]
        body.append(fill(form.replace("{a}", f"a{step}").replace("{b}", f"b{step}"), 1))
        tensors += made
    body.append("return " + " + ".join([fill("{l}({t}) * self.w", 1), *reversed(tensors)]))
    members = [f"self.{name} = {built}" for name, built in LAYERS.items()] + MEMBERS
    members += rng.sample(SHARING, rng.randint(0, 3))
    lines = ["def __init__(self):", *_indented(["super().__init__()", *members])]
    lines += ["def forward(self, x, y):", *_indented(body)]
    return "\n".join([HEADER, "class Net(nn.Module):", *_indented(lines), ""])


def _indented(statements):
    return [f"    {line}" for statement in statements for line in statement.split("\n")]


if __name__ == "__main__":
    print(program(int(sys.argv[1])))
