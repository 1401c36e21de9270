"""torch's layers and functions, a few in each program, for the ATen level."""

import torch
import torch.nn.functional as F
from cases import Case, T, filled
from torch import nn

LINE, IMAGE, VOLUME, ROWS = (2, 4, 6), (2, 4, 6, 6), (1, 2, 4, 4, 4), (6, 4)
HEADS = (2, 2, 4, 8)


def layer(make, *shapes, training=False, **options):
    return lambda: Case(
        filled(make()).train(training), [T(*s) for s in shapes or [LINE]], **options
    )


def function(fn, *shapes, **options):
    return lambda: Case(fn, [T(*shape) for shape in shapes or [LINE]], **options)


def indices(*shape):
    return (torch.arange(torch.Size(shape).numel()).reshape(shape) * 7 + 1) % 4


def with_indices(fn, shape, *index_shape):
    return lambda: Case(fn, [T(*shape), indices(*index_shape)])


def each(*functions):
    """Return a function that gives the result of each of these."""
    return lambda *args: [fn(*args) for fn in functions]


def edited_output(x, w):
    y = F.linear(x, w)
    torch._dynamo.graph_break()
    return y.add_(1).tanh()


def assignments(x):
    y = x * 2
    y[:, 1] = x[:, 0].sin()
    y[0, :, 2:4] += 1
    return y


attend, resize = F.scaled_dot_product_attention, F.interpolate
CASES = {
    "mlp": layer(lambda: nn.Sequential(nn.Linear(6, 5), nn.SiLU(), nn.Linear(5, 3, bias=False))),
    "mlp_dynamic": layer(
        lambda: nn.Sequential(nn.Linear(6, 5), nn.GELU(), nn.Linear(5, 3)), dynamic=True
    ),
    "edited_output": function(edited_output, LINE, (3, 6)),
    "elu": function(each(F.elu, F.selu, F.celu)),
    "shrinks": function(each(F.softshrink, F.hardshrink, F.tanhshrink)),
    "hard": function(each(F.hardtanh, F.hardsigmoid, F.hardswish, F.relu6)),
    "soft": function(each(F.softplus, F.softsign, F.logsigmoid, F.mish, lambda x: F.softmin(x, 1))),
    "leaky": function(each(F.leaky_relu, F.rrelu, lambda x: F.threshold(x, 0.1, 2.0))),
    "gated": function(each(F.glu, lambda x: F.gelu(x, approximate="tanh"))),
    "batch_norm": layer(
        lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)), training=True
    ),
    "frozen_norm": layer(
        lambda: nn.Sequential(nn.BatchNorm3d(2), nn.Conv3d(2, 2, 3, padding=1)), VOLUME
    ),
    "group_norm": layer(
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.LayerNorm(6), nn.InstanceNorm1d(4))
    ),
    "response_norm": layer(lambda: nn.LocalResponseNorm(2), IMAGE),
    "weight_norm": layer(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 3))),
    "bilinear_layer": layer(lambda: nn.Bilinear(4, 4, 3), ROWS, ROWS),
    "pools_1d": function(
        each(
            lambda x: F.max_pool1d(x, 2),
            lambda x: F.avg_pool1d(x, 2),
            lambda x: F.lp_pool1d(x, 2, 2),
        )
    ),
    "pools_2d": function(
        each(lambda x: F.avg_pool2d(x, 2), lambda x: F.adaptive_avg_pool2d(x, 4)), IMAGE
    ),
    "adaptive_max": function(
        each(lambda x: F.adaptive_max_pool2d(x, 3), lambda x: F.adaptive_max_pool2d(x, 1)), IMAGE
    ),
    "pools_3d": function(
        each(lambda x: F.max_pool3d(x, 2), lambda x: F.adaptive_avg_pool3d(x, 2)), VOLUME
    ),
    "unpool": function(
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2), IMAGE
    ),
    "nearest_1d": function(lambda x: resize(x, scale_factor=2)),
    "nearest_2d": layer(lambda: nn.Upsample(size=(9, 7)), IMAGE),
    "nearest_3d": function(lambda x: resize(x, scale_factor=2.0), VOLUME),
    "nearest_exact": function(lambda x: resize(x, size=(4, 9), mode="nearest-exact"), IMAGE),
    "linear": function(lambda x: resize(x, size=9, mode="linear")),
    "bilinear": function(lambda x: resize(x, scale_factor=2, mode="bilinear"), IMAGE),
    "bilinear_corners": layer(lambda: nn.UpsamplingBilinear2d(size=(4, 9)), IMAGE),
    "trilinear": function(lambda x: resize(x, scale_factor=1.5, mode="trilinear"), VOLUME),
    "bicubic": function(lambda x: resize(x, size=(8, 9), mode="bicubic"), IMAGE),
    "area": function(lambda x: resize(x, size=(3, 3), mode="area"), IMAGE),
    "grid_sample": function(
        lambda x, t: F.grid_sample(x, F.affine_grid(t, IMAGE, False), align_corners=False),
        IMAGE,
        (2, 2, 3),
    ),
    "reflect": function(lambda x: F.pad(x, (1, 2, 2, 1), mode="reflect"), IMAGE),
    "other_pads": function(
        each(
            lambda x: F.pad(x, (1, 2), mode="circular"),
            lambda x: F.pad(x, (1, 2), mode="replicate"),
        )
    ),
    "shuffles": function(
        each(lambda x: F.pixel_unshuffle(x, 2), lambda x: F.pixel_shuffle(x, 2)), IMAGE
    ),
    "fold": function(lambda x: F.fold(F.unfold(x, 2, padding=1), 6, 2, padding=1), IMAGE),
    "embedding": lambda: Case(filled(nn.Embedding(4, 8)), [indices(2, 5)]),
    "embedding_bag": lambda: Case(filled(nn.EmbeddingBag(4, 8, mode="sum")), [indices(2, 5)]),
    "one_hot": with_indices(lambda x, i: x * F.one_hot(i, 4), ROWS, 6),
    "cross_entropy": with_indices(
        lambda x, t: F.cross_entropy(x, t, ignore_index=1, label_smoothing=0.1), ROWS, 6
    ),
    "nll_loss": with_indices(
        lambda x, t: F.nll_loss(x, t, torch.arange(4.0), reduction="none"), ROWS, 6
    ),
    "pixel_loss": with_indices(lambda x, t: F.cross_entropy(x, t), IMAGE, 2, 6, 6),
    "distances": function(each(F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.mse_loss), ROWS, ROWS),
    "divergences": function(
        lambda x, y: F.kl_div(x, y.softmax(1), reduction="sum") + F.poisson_nll_loss(x, y),
        ROWS,
        ROWS,
    ),
    "binary": function(
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()), ROWS, ROWS
    ),
    "logits": function(
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.detach(), pos_weight=torch.ones(4)),
        ROWS,
        ROWS,
    ),
    "margins": function(
        lambda x, y: F.triplet_margin_loss(x, y, x * y) + F.soft_margin_loss(x, y.detach()),
        ROWS,
        ROWS,
    ),
    "attention_3d": function(lambda q, k: attend(q, k, k, is_causal=True), LINE, LINE),
    "attention_masked": function(
        lambda q, k, m: attend(q, k, k, m.detach() > -0.9), HEADS, HEADS, (4, 4)
    ),
    "attention_biased": function(lambda q, k, m: attend(q, k, k, m), HEADS, HEADS, (4, 4)),
    "attention_narrow": function(lambda q, k: attend(q, k, k[..., :2], scale=0.3), HEADS, HEADS),
    "decoder": layer(
        lambda: nn.TransformerDecoderLayer(6, 2, 8, 0.0, batch_first=True), LINE, LINE
    ),
    "lstm_cell": layer(lambda: nn.LSTMCell(4, 3), ROWS),
    "rnn_cell": layer(lambda: nn.RNNCell(4, 3), ROWS),
    "norms": function(
        each(lambda x: x.norm(dim=1), lambda x: x.norm(1), lambda x: F.normalize(x, dim=1))
    ),
    "moments": function(
        each(lambda x: x.var(1), lambda x: x.std(), lambda x: torch.var_mean(x, 2), torch.mean)
    ),
    "extremes": function(
        each(torch.max, lambda x: x.amin(1), lambda x: x.sort(1).values, lambda x: x.argmax(1))
    ),
    "scans": function(
        each(lambda x: x.cumsum(1), lambda x: x.logsumexp(1), lambda x: x.diff(dim=1))
    ),
    "products": function(
        each(
            lambda x, y: x @ y[0, 0],
            lambda x, y: x @ y[0].T,
            lambda x, y: torch.baddbmm(x[..., :4], x, y.mT, beta=0.5),
        ),
        LINE,
        LINE,
    ),
    "outer": function(
        each(
            lambda x, y: torch.outer(x[0], y[0]),
            lambda x, y: x[0] @ y[0],
            lambda x, y: torch.tensordot(x, y, 2),
        ),
        ROWS,
        ROWS,
    ),
    "blends": function(
        each(
            lambda x, y: x.lerp(y, 0.3),
            lambda x, y: x.addcmul(x, y, value=2),
            torch.maximum,
            torch.atan2,
        ),
        ROWS,
        ROWS,
    ),
    "powers": function(
        each(
            lambda x: 2**x,
            lambda x: x.abs() ** 1.5,
            lambda x: 1 - x,
            lambda x: 1 / (x + 3),
            torch.square,
            torch.erf,
        )
    ),
    "rounding": function(
        each(
            lambda x: x % 0.3,
            lambda x: x.clamp(min=0),
            torch.nan_to_num,
            torch.sign,
            lambda x: x.div(2, rounding_mode="floor"),
        )
    ),
    "triangles": function(
        each(torch.tril, torch.triu, lambda x: x.diagonal(), lambda x: x[0].diag(), torch.trace),
        (4, 4),
    ),
    "views": function(
        each(
            lambda x: x.flatten(1).exp(),
            lambda x: x.movedim(0, 2).contiguous(),
            lambda x: x.narrow(1, 1, 2) * 2,
            lambda x: x[None, ..., ::2] * 2,
        )
    ),
    "pieces": function(
        each(
            lambda x: torch.cat(x.chunk(3, 2), 0),
            lambda x: torch.stack(x.unbind(1)),
            lambda x: x.split(4, 2)[1] * 2,
        )
    ),
    "repeats": function(
        each(
            lambda x: x.repeat_interleave(2, 1),
            lambda x: x.tile(2),
            lambda x: x.roll((1, 2), (1, 2)),
            lambda x: x.unfold(2, 2, 2) * 2,
        )
    ),
    "assignments": function(assignments),
    "scatter": with_indices(
        each(
            lambda x, i: x.scatter(1, i, x * 2),
            lambda x, i: x.scatter_add(1, i, x),
            lambda x, i: x.take_along_dim(i, 1),
        ),
        ROWS,
        *ROWS,
    ),
    "index": with_indices(
        each(
            lambda x, i: x.index_select(0, i),
            lambda x, i: x.index_add(0, i, x[:3]),
            lambda x, i: x[i, i],
        ),
        ROWS,
        3,
    ),
    "masks": function(
        each(
            lambda x: x.masked_fill(x > 0, 1.0),
            lambda x: torch.where(x > 0, x, 0.0),
            lambda x: x * ((x > 0) & ~(x > 0.5)),
        )
    ),
    "factories": function(
        lambda x: (
            x
            + torch.arange(6)
            + torch.arange(1, 7)
            + torch.eye(4, 6)
            + x.new_ones(6)
            + torch.full_like(x, 2)
            + torch.tensor(3.0)
        )
    ),
    "casts": function(
        each(
            lambda x: x.half().float(),
            lambda x: x.to(x.device),
            lambda x: x.double().type_as(x),
            lambda x: (x * 3).long(),
        )
    ),
    "fft": function(lambda x: torch.fft.irfft(torch.fft.rfft(x) * 2)),
}
