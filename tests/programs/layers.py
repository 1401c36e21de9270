"""Modules that use torch's layers and containers in every way that 2.3 told apart."""

import collections

import torch
import torch.nn.functional as F
from cases import Case, T, filled
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

CASES = {}
IMAGE = (2, 3, 6, 6)


class Net(nn.Module):
    """A module made of named members."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def case(inputs=lambda: [T()], train=False, dynamic=None, then=lambda: (), **members):
    """Register a `forward`. Each keyword builds one member of its module."""

    def register(forward):
        def make():
            cls = type("Model", (Net,), {"forward": forward})
            model = filled(cls(**{name: build() for name, build in members.items()}))
            return Case(model.train(train), inputs(), dynamic=dynamic, then=then())

        CASES[forward.__name__] = make
        return forward

    return register


def linear():
    return nn.Linear(4, 4)


def two():
    return [T(), T()]


def sequences():
    return [T(2, 3, 4), T(2, 5, 4)]


def attention():
    return nn.MultiheadAttention(4, 2, batch_first=True)


def encoder():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.gain = linear(), nn.Parameter(T(4))

    def forward(self, x):
        return self.fc(x) * self.gain


class OwnLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


def parametrized():
    return parametrize.register_parametrization(linear(), "weight", Symmetric())


def hooked():
    layer = nn.Bilinear(4, 4, 4)
    layer.register_forward_pre_hook(lambda module, args: (args[1], args[0]))
    layer.register_forward_hook(lambda module, args, result: result * 2)
    return layer


@case(fc=linear, act=nn.ReLU)
def back_to_back(self, x):
    return self.act(self.act(self.fc(self.fc(x))))


@case(fc=linear)
def in_a_loop(self, x):
    for _ in range(3):
        x = self.fc(x)
    return x


@case(two, fc=linear)
def on_two_inputs(self, x, y):
    return torch.sub(self.fc(y), self.fc(x))


@case(fc=linear, skip=nn.Identity)
def identity_shortcut(self, x):
    shortcut = self.skip(x)
    return self.fc(x) + shortcut


@case(fc=linear, a=nn.Identity, b=nn.Identity)
def identities_in_a_row(self, x):
    return self.b(self.fc(self.a(self.b(self.a(x)))))


@case(fc=linear, skip=nn.Identity, act=nn.Tanh)
def identity_around_a_break(self, x):
    x = self.skip(self.fc(x))
    torch._dynamo.graph_break()
    return self.act(self.skip(x))


@case(fc=linear, act=lambda: nn.ReLU(inplace=True))
def in_place_result_unused(self, x):
    y = self.fc(x)
    self.act(y)
    return y * 2


@case(fc=linear, other=linear)
def layer_result_unused(self, x):
    self.other(x)
    return self.fc(x)


@case(two, loss=nn.L1Loss, fc=linear)
def keyword_arguments(self, x, y):
    return self.loss(target=x, input=self.fc(input=y))


@case(lambda: [T(), torch.tensor([1, 0, 3, 2])], loss=lambda: nn.CrossEntropyLoss(T(4).abs()))
def weighted_loss(self, logits, target):
    return self.loss(logits, target)


@case(lambda: [T(), T(), T()], loss=nn.TripletMarginLoss)
def three_inputs(self, a, b, c):
    return self.loss(c, a, b)


@case(lambda: [T(), torch.tensor([1, 0, 3, 2])], fc=linear)
def layer_made_in_forward(self, x, target):
    return nn.CrossEntropyLoss()(self.fc(x), target)


@case(sequences, attention=attention)
def attention_weights(self, x, memory):
    out, weights = self.attention(x, memory, memory, average_attn_weights=False)
    return weights.sum(), out


@case(lambda: [T(2, 3, 4), T(3, 3), T(2, 3)], attention=attention)
def attention_masks(self, x, mask, padding):
    return self.attention(x, x, x, key_padding_mask=padding, attn_mask=mask, need_weights=False)[0]


@case(sequences, attention=attention)
def attention_twice(self, x, memory):
    x = self.attention(x, x, x)[0]
    return self.attention(x, memory, memory)[0]


@case(sequences, attention=attention, layer=encoder)
def fused_path(self, x, y):
    with torch.no_grad():
        return self.attention(y, y, y)[0], self.layer(x)


@case(
    sequences, train=True, layer=lambda: nn.TransformerDecoderLayer(4, 2, 8, 0.0, batch_first=True)
)
def decoder_layer(self, x, memory):
    return self.layer(memory=memory, tgt=x)


@case(lambda: [T(2, 3, 4)], stack=lambda: nn.TransformerEncoder(encoder(), 2, nn.LayerNorm(4)))
def encoder_stack(self, x):
    return self.stack(x)


@case(sequences, whole=lambda: nn.Transformer(4, 2, 1, 1, 8, 0.0, batch_first=True))
def transformer(self, source, target):
    return self.whole(source, target)


@case(lambda: [T(), T(), T()], cell=lambda: nn.LSTMCell(4, 4), gru=lambda: nn.GRUCell(4, 4))
def recurrent_cells(self, x, h, c):
    h, c = self.cell(x, (c, h))
    h, c = self.cell(x, (h, c))
    return self.gru(h), self.gru(c, h)


@case(
    lambda: [T(*IMAGE)],
    pool=lambda: nn.MaxPool2d(2, return_indices=True),
    unpool=lambda: nn.MaxUnpool2d(2),
)
def pool_and_unpool(self, x):
    pooled, indices = self.pool(x)
    return self.unpool(pooled, indices, output_size=x.size())


@case(lambda: [T(*IMAGE)], up=lambda: nn.ConvTranspose2d(3, 2, 3, stride=2))
def output_size(self, x):
    return self.up(x, output_size=[14, 14])


@case(
    lambda: [T(*IMAGE)],
    body=lambda: nn.Sequential(
        nn.ReflectionPad2d(1),
        nn.InstanceNorm2d(3, affine=True),
        nn.Upsample(scale_factor=2.0),
        nn.PixelUnshuffle(2),
        nn.LocalResponseNorm(2),
        nn.AvgPool2d(2),
        nn.Dropout2d(),
        nn.Hardswish(),
        nn.Flatten(),
        nn.Unflatten(1, (2, -1)),
        nn.GLU(),
    ),
)
def assorted(self, x):
    return self.body(x)


@case(lambda: [torch.tensor([1, 2, 4, 5]), torch.tensor([0, 2])], bag=lambda: nn.EmbeddingBag(6, 4))
def embedding_bag(self, ids, offsets):
    return self.bag(ids, offsets)


@case(train=True, norm=lambda: nn.BatchNorm1d(4), other=lambda: nn.BatchNorm1d(4, affine=False))
def batch_norm_training(self, x):
    return self.other(self.norm(x))


@case(fc=linear, act=nn.GELU, out=linear)
def autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        hidden = self.out(self.act(self.fc(x)))
    return (hidden > 9).float()


@case(body=lambda: nn.Sequential(Block(), nn.Sequential(collections.OrderedDict(inner=Block()))))
def nested_sequential(self, x):
    return self.body(x)


@case(body=lambda: nn.Sequential(Block(), linear(), nn.Tanh()))
def sequential_taken_apart(self, x):
    for layer in self.body:
        x = layer(x)
    return self.body[-1](x)


@case(blocks=lambda: nn.ModuleList([linear(), Block(), linear()]))
def sliced_list(self, x):
    for block in self.blocks[1:]:
        x = block(x)
    return self.blocks[-3](x)


@case(heads=lambda: nn.ModuleDict({"a": Block(), "b": linear()}))
def dict_items(self, x):
    return {name: head(x) for name, head in self.heads.items()}


@case(heads=lambda: nn.ModuleDict({"a": Block(), "b": linear()}))
def dict_keys(self, x):
    return [self.heads[name](x) for name in self.heads if name in self.heads]


@case(first=Block, second=linear)
def children(self, x):
    for child in self.children():
        x = child(x)
    return x


@case(fc=linear)
def parameters_listed(self, x):
    return self.fc(x) + sum(p.square().sum() for p in self.parameters())


@case(
    items=lambda: nn.ParameterList([T(), T()]),
    named=lambda: nn.ParameterDict({"k": nn.Parameter(T())}),
)
def parameter_containers(self, x):
    return x @ self.items[1] @ self.items[0] + self.named["k"]


@case(plain=lambda: [T(), {"k": T()}], modules_in_list=lambda: [filled(linear())])
def plain_containers(self, x):
    return self.modules_in_list[0](x) * self.plain[1]["k"] + self.plain[0]


@case(fc=lambda: OwnLinear(4, 4))
def subclass_of_a_layer(self, x):
    return self.fc(x)


@case(fc=parametrized, normed=lambda: nn.utils.parametrizations.weight_norm(linear()))
def parametrizations(self, x):
    return self.normed(self.fc(x))


@case(fc=linear)
def weight_as_argument_of_a_layer(self, x):
    return self.fc(self.fc.weight) + x


@case(two, block=Block, fc=linear)
def checkpointed(self, x, y):
    return self.fc(checkpoint(self.block, y, use_reentrant=False)) + x


@case(two, state=T, fc=linear, gain=lambda: nn.Parameter(T()), then=lambda: [two(), two()])
def assigns_state(self, x, y):
    self.state = torch.addcmul(y, self.state, self.fc(x)).detach()
    return self.state * self.gain


@case(total=T, then=lambda: [[T()]])
def updates_state_in_place(self, x):
    self.total += x
    return self.total * 2


@case(
    lambda: [T(3, 5, 4), T(3, 7, 4)],
    dynamic=True,
    then=lambda: [[T(6, 2, 4), T(6, 9, 4)]],
    attention=attention,
    norm=lambda: nn.LayerNorm(4),
    drop=nn.Dropout,
    flat=nn.Flatten,
    scale=lambda: 0.5,
)
def dynamic_sizes(self, x, memory):
    y = self.drop(self.attention(self.norm(x), memory, memory)[0])
    return self.flat(self.norm(y) * self.scale).reshape(x.shape[1], -1)


@case(
    lambda: [T(2, 3, 7, 9)],
    dynamic=True,
    body=lambda: nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.GroupNorm(2, 4), nn.Identity()
    ),
    pool=lambda: nn.AdaptiveAvgPool2d(1),
)
def dynamic_image(self, x):
    return F.relu(self.pool(self.body(x)))


# Last, because 2.3 remembers a hooked class for the rest of the process.
@case(two, pair=hooked, twin=lambda: nn.Bilinear(4, 4, 4), fc=linear)
def hooks(self, x, y):
    return self.fc(self.twin(x, self.pair(y, x)))
