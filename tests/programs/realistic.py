"""Functions of the kind that people compile: losses, attention, optimiser steps, geometry."""

import dataclasses
import functools
import math

import torch
import torch.nn.functional as F
from cases import Case, T

CASES = {}
MEAN, STD = T(3, 1, 1, serial=911), T(3, 1, 1, serial=912).abs() + 1


def case(build, **options):
    def register(fn):
        CASES[fn.__name__] = lambda: Case(fn, build(), **options)
        return fn

    return register


def tensors(count, *shape):
    return lambda: [T(*shape) for _ in range(count)]


def labels(count=4):
    return torch.arange(count) * 3 % 4


@case(lambda: [T(2, 5, 4), T(2, 5, 4), T(2, 5, 4), T(5, 5) > -0.9])
def masked_attention(query, key, value, mask=None):
    scores = torch.matmul(query, key.transpose(-2, -1)) / math.sqrt(key.size(-1))
    if mask is not None:
        scores = scores.masked_fill(~mask, -1e4)
    return F.softmax(scores, dim=-1) @ value


def _rotate_half(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((-second, first), dim=-1)


@case(tensors(4))
def rotary(q, k, cos, sin):
    cos, sin = cos.unsqueeze(0), sin.unsqueeze(0)
    return q * cos + _rotate_half(q) * sin, k * cos + _rotate_half(k) * sin


@case(lambda: [T(), T(4)])
def rms_norm(hidden, weight, eps=1e-6):
    dtype = weight.dtype
    variance = hidden.float().pow(2).mean(-1, keepdim=True)
    return weight * (hidden * torch.rsqrt(variance + eps)).to(dtype)


@case(tensors(4))
def swiglu(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@case(lambda: [T(), (T(), T()), T(16, 4), T(16, 4), T(16)])
def lstm_cell(x, state, w_ih, w_hh, bias):
    h, c = state
    i, f, g, o = (torch.addmm(bias, x, w_ih.t()) + h @ w_hh.t()).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


@case(lambda: [T(3, 2, 4), T(2, 4), {"u": T(), "w": T(), "b": T(4)}])
def unrolled_rnn(xs, h, params):
    outputs = []
    for t in range(xs.shape[0]):
        h = torch.tanh(F.linear(xs[t], params["w"], params["b"]) + h @ params["u"])
        outputs.append(h)
    return torch.stack(outputs)


@case(lambda: [[T(), T()], [T(), T()], [T(), T()], [T().abs(), T().abs()]])
def adam_step(params, grads, means, squares, lr=0.1, betas=(0.9, 0.99)):
    beta1, beta2 = betas
    for i, param in enumerate(params):
        grad, mean, square = grads[i], means[i], squares[i]
        mean.lerp_(grad, 1 - beta1)
        square.mul_(beta2).add_(grad * grad, alpha=1 - beta2)
        param.sub_(lr * mean / (square.sqrt() + 1e-3))
    return params


@case(lambda: [[T(), T()], [T(), T()]])
def foreach_average(averages, weights):
    torch._foreach_mul_(averages, 0.9)
    return torch._foreach_add(weights, averages)


@case(lambda: [{"a": T(), "b": T(), "c": T()}, T(1).abs()])
def clip_gradients(grads, limit):
    norm = torch.stack([g.norm() for g in grads.values()]).norm()
    factor = torch.clamp(limit / (norm + 1e-6), max=1.0)
    return {name: g * factor for name, g in grads.items()}


@case(lambda: [T(), T().abs(), T(4).abs()])
def focal_loss(logits, targets, weight, gamma=2.0):
    entropy = F.binary_cross_entropy_with_logits(logits, targets, weight, reduction="none")
    p = torch.sigmoid(logits)
    return (entropy * (1 - (p * targets + (1 - p) * (1 - targets))) ** gamma).mean()


@case(lambda: [T(), T(), labels()])
def distillation(student, teacher, target, temperature=2.0):
    with torch.no_grad():
        soft = F.softmax(teacher / temperature, -1)
    loss = F.kl_div(F.log_softmax(student / temperature, -1), soft, reduction="batchmean")
    return loss + F.cross_entropy(student, target)


@case(lambda: [T(), T(), T(1)])
def contrastive(images, texts, log_scale):
    images, texts = (F.normalize(z, dim=-1) for z in (images, texts))
    logits = log_scale.exp() * images @ texts.T
    target = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)) / 2


@case(tensors(3))
def triplet(anchor, positive, negative):
    def distance(other):
        return (anchor - other).square().sum(-1)

    return F.relu(1 - distance(negative) + distance(positive)).mean()


@dataclasses.dataclass
class Rollout:
    log_probs: torch.Tensor
    rewards: torch.Tensor
    values: torch.Tensor

    @property
    def advantages(self):
        return self.rewards - self.values


@case(lambda: [T(), Rollout(T(), T(), T())])
def ppo(log_probs, rollout, clip=0.2):
    ratio = torch.exp(log_probs - rollout.log_probs)
    return -torch.min(ratio * rollout.advantages, ratio.clamp(1 - clip, 1 + clip)).mean()


@case(tensors(3))
def discounted_advantage(rewards, values, dones):
    last, result = 0, []
    for t in reversed(range(len(dones) - 1)):
        delta = rewards[t] + 0.99 * values[t + 1] * (1 - dones[t]) - values[t]
        last = delta + 0.95 * last
        result.insert(0, last)
    return torch.stack(result)


def _area(box):
    return (box[:, 2] - box[:, 0]) * (box[:, 3] - box[:, 1])


@case(tensors(2))
def box_overlap(first, second):
    size = torch.min(second[:, None, 2:], first[:, 2:]) - torch.max(
        second[:, None, :2], first[:, :2]
    )
    return size.clamp(min=0).prod(-1) - _area(first)[:, None] - _area(second)


@case(tensors(2))
def quaternion_product(a, b):
    bw, bx, by, bz = torch.unbind(b, -1)
    aw, ax, ay, az = a.unbind(-1)
    return torch.stack((aw * bw - ax * bx - ay * by - az * bz, aw * bx + ax * bw + ay * bz), -1)


@case(lambda: [T(5, 3), {"intrinsics": T(3, 3), "pose": (T(3, 3), T(3))}])
def project_points(points, camera):
    rotation, translation = camera["pose"]
    pixels = torch.einsum("ij,nj->ni", camera["intrinsics"], points @ rotation.T + translation)
    return pixels[..., :2] * pixels[..., 2:]


@case(tensors(5))
def kalman_predict(state, covariance, transition, control, noise):
    return (
        torch.addmm(control, transition, state),
        functools.reduce(torch.matmul, [transition, covariance, transition.T]) + noise,
    )


@case(tensors(3))
def runge_kutta(y, matrix, forcing, h=0.1):
    def slope(state):
        return torch.addmm(forcing, matrix, state)

    k1 = slope(y)
    k2 = slope(y + h / 2 * k1)
    return y + h * sum(w * k for w, k in zip((0.5, 0.5), (k1, k2), strict=True))


@case(lambda: [{"image": T(2, 3, 4, 4), "noise": T(2, 3, 4, 4), "label": T(2)}])
def preprocess(batch):
    batch = dict(batch)
    noise = batch.pop("noise", None)
    batch["image"] = (batch["image"] - MEAN) / STD
    if noise is not None:
        batch["image"] = batch["image"] + 0.1 * noise
    return batch["image"], batch.get("label") * 2


@case(lambda: [T(), T(), labels(), T(4).abs() / 2])
def diffuse(clean, noise, step, alphas):
    alpha = alphas[step].view(-1, *[1] * (clean.ndim - 1))
    return alpha.sqrt() * clean + (1 - alpha).sqrt() * noise


@case(tensors(3))
def reparameterise(mean, log_variance, eps):
    divergence = -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())
    return torch.addcmul(mean, eps, torch.exp(0.5 * log_variance)), divergence


@case(lambda: [T(), T(), [T() for _ in range(4)]])
def mixture_of_experts(x, router, experts):
    top = torch.topk(F.linear(x, router).softmax(-1), 2)
    out = torch.zeros_like(x)
    for index, expert in enumerate(experts):
        out += ((top.indices == index) * top.values).sum(-1, keepdim=True) * (x @ expert)
    return out


@case(lambda: [T(), T(), T(2, 4), T(4, 2)])
def low_rank_update(x, weight, down, up, bias=None):
    merged = weight + (up @ down) * (8 / down.shape[0])
    return F.linear(x, merged, bias)


@case(lambda: [T(1, 4), T(1, 4), ((T(), T()), (T(), T())), 1])
def extend_cache(key, value, cache, layer):
    past_key, past_value = cache[layer]
    return torch.cat([past_key, key]), torch.cat([past_value, value]), cache[:layer]


@case(lambda: [T(), torch.tensor([[0, 1, 2], [1, 2, 3]]), T(3), T()])
def message_passing(x, edges, strength, weight):
    source, target = edges
    messages = strength[:, None] * x[source]
    return torch.zeros_like(x).index_add(0, target, messages) @ weight


@case(lambda: [[T(1, 2, 8, 8), T(1, 2, 4, 4), T(1, 2, 2, 2)], T(2, 2, 1, 1)])
def feature_pyramid(levels, kernel):
    *finer, top = levels
    for level in finer[::-1]:
        top = F.conv2d(level, kernel) + F.interpolate(top, size=level.shape[-2:])
    return top


@case(lambda: [T(2, 3, 4), T(2, 3).abs()])
def mean_pool(tokens, mask):
    if mask.dim() != tokens.dim() - 1:
        raise ValueError(f"mask {mask.shape} does not fit {tokens.shape}")
    mask = mask.unsqueeze(-1).expand_as(tokens)
    return (tokens * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


@case(lambda: [T(), T(1).abs() + 0.1, T(1)])
def fake_quantise(x, scale, zero, bits=8):
    low, high = -(2 ** (bits - 1)), 2 ** (bits - 1) - 1
    return (torch.clamp(torch.round(zero + x / scale), low, high) - zero) * scale


@case(lambda: [{"depth": T(), "mask": T()}, {"mask": T(), "depth": T()}])
def multi_task_loss(predictions, targets):
    losses = {"depth": F.l1_loss, "mask": functools.partial(F.mse_loss, reduction="sum")}
    return sum(losses[name](predictions[name], target) for name, target in targets.items())


@case(tensors(3))
def branch_on_intermediate_shape(x, wide, narrow):
    hidden = torch.cat([x, x], 1)
    first, second = (wide, narrow) if hidden.shape[1] > 6 else (narrow, wide)
    return hidden[:, :4] * second + first
