"""Each operation against torch, at sizes other than the example's. One export serves a family."""

import pytest
import torch
from exported import Formulas, assert_like_torch, thinned
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from wolfling.export import export


def overwritten(x):
    y = x.clone()
    y[:, 1:3] = 2 * x[:, :2]
    y[..., 0] += 1
    y[y > 1] = 0.5
    return y


def indices(x, count):
    return (x.abs() * 100).long() % count


def elementwise():
    unary = "exp exp2 expm1 erf erfc tanh sigmoid sin cos atan floor ceil round trunc sign abs neg"
    positive = "sqrt rsqrt log log2 log10 log1p reciprocal"
    layers = (
        "ReLU ReLU6 GELU SiLU ELU SELU Mish Softplus Hardswish Hardsigmoid LeakyReLU LogSigmoid"
    )
    return {
        **{name: getattr(torch, name) for name in unary.split()},
        "positive": lambda x: {name: getattr(torch, name)(x.abs()) for name in positive.split()},
        **{name: getattr(nn, name)() for name in layers.split()},
        "tanh gelu": nn.GELU("tanh"),
        "powers": lambda x: x**3 + x.abs() ** 1.7 + 2**x,
        "clamp": lambda x: x.clamp(-1, 0.5) + x.clamp(min=x.flip(-1)) + x.maximum(-x),
        "masks": lambda x: x.masked_fill((x > 0) & ~(x >= 1) | (x == 0), -3),
        "remainders": lambda x: (x % 0.7, x.fmod(-0.7), x // 0.7),
        "integers": lambda x: ((i := (x * 9).long()) // 4, i % -3, i.div(3, rounding_mode="trunc")),
        "narrow": lambda x: ((x.abs() * 40).to(torch.uint8) * 7, (x * 9).int() - 1, x.bool()),
        "by length": lambda x: (
            x * x.shape[1] ** -0.5 + torch.arange(x.shape[1])[:, None] / len(x[0, 0])
        ),
    }


def moving():
    return {
        "reshape": lambda x: x.transpose(1, 2).reshape(x.shape[0], -1) + 1,
        "slices": lambda x: (x[:, -2:, 1::3], x[:, -1], x[0]),
        "split": lambda x: x.relu().chunk(3, -1),
        "cat": lambda x: (torch.cat([x, x.exp()], 1), torch.stack([x, -x], -1)),
        "pads": lambda x: (F.pad(x, (2, -1, 0, 3), value=7), F.pad(x, (2, 3), "reflect")),
        "repeat": lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1)),
        "roll": lambda x: x.roll(3, -1).flip(1),
        "unfold": lambda x: x.unfold(2, 4, 3).sum(-1),
        "triangles": lambda x: (x.tril(1), x[:, :3, :4].diagonal(1, 1, 2)),
        "in place": overwritten,
        "gather": lambda x: x.gather(2, indices(x[..., :5], 21)),
        "index": lambda x: (
            x[:, :, [3, -1]],
            x[torch.arange(x.shape[0]), :, indices(x[:, 0, 0], 21)],
        ),
        "scatter": lambda x: (x.scatter(2, i := indices(x, 5), 1.5), x.scatter_add(2, i, x)),
        "index_add": lambda x: x.index_add(2, indices(x[0, 0], 4), x),
        "one_hot": lambda x: F.one_hot(indices(x, 6), 6),
    }


def reducing():
    return {
        "sums": lambda x: (x.sum(), x.sum(1), x.mean((0, 2), keepdim=True), (x > 0).sum(-1)),
        "extremes": lambda x: (x.amax(1), x.min(), *x.max(-1), x.round().argmin(1), x.argmax()),
        "logic": lambda x: ((x > 2).any(-1), (x > -2).all(1)),
        "spread": lambda x: (
            x.var(-1),
            x.std(1),
            x.norm(dim=-1),
            F.normalize(x),
            x[..., :4].prod(2),
        ),
        "softmax": lambda x: (x.softmax(1), x.log_softmax(-1), x.logsumexp(-1)),
        "top": lambda x: tuple(x.topk(3)),
        "cumsum": lambda x: (x.cumsum(1), (x > 0).cumsum(-1)),
        "layer norm": nn.LayerNorm(21),
        "rms norm": nn.RMSNorm(21),
    }


def multiplying():
    def attend(**options):
        return lambda x: F.scaled_dot_product_attention(x, x.flip(1), x[..., :9], **options)

    def masked(x):
        return F.scaled_dot_product_attention(x, x, x, x @ x.mT > 21)

    def grouped(x):
        keys = x[:, None, :, :8].expand(-1, 2, -1, -1)
        heads = x[..., :16].unflatten(-1, (2, 8)).transpose(1, 2).repeat(1, 2, 1, 1)
        return F.scaled_dot_product_attention(heads, keys, keys.cos(), enable_gqa=True)

    return {
        "linear": nn.Linear(21, 70),
        "sparse": thinned(nn.Sequential(nn.Linear(21, 1100), nn.GELU(), nn.Linear(1100, 9)), 0.95),
        "batched": lambda x: (x @ x.mT, x @ x[0, 0], torch.einsum("bld,ble->de", x, x[..., :3])),
        "attention": attend(scale=0.1),
        "causal": attend(is_causal=True),
        "masked": masked,
        "grouped": grouped,
    }


def recurrent():
    return {
        "lstm": nn.LSTM(21, 9, 2, batch_first=True, bidirectional=True, proj_size=5),
        "sparse": thinned(nn.LSTM(21, 64, batch_first=True), 0.95),
        "gru": nn.GRU(21, 17),
        "plain": nn.RNN(21, 6, nonlinearity="relu", bias=False),
    }


@pytest.mark.parametrize("family", [elementwise, moving, reducing, multiplying, recurrent])
def test_operations_on_sequences(tmp_path, family):
    torch.manual_seed(0)
    model = Formulas(family())
    free = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},)
    result = export(model, torch.randn(2, 6, 21), tmp_path / "model", dynamic_shapes=free)
    for shape in ((1, 5), (3, 70)):
        assert_like_torch(result, model, torch.randn(*shape, 21))


def convolving():
    def on_lines(layer):
        return nn.Sequential(nn.Flatten(2), layer)

    return {
        "plain": nn.Conv2d(12, 20, (3, 2), (2, 1), (1, 2), (1, 2)),
        "same": nn.Conv2d(12, 5, 4, padding="same", padding_mode="circular"),
        "groups": nn.Conv2d(12, 24, 3, groups=3),
        "depthwise": nn.Conv2d(12, 12, 3, 2, 1, groups=12),
        "1-D": on_lines(nn.Conv1d(12, 7, 5, 3)),
        "3-D": nn.Sequential(
            nn.Unflatten(1, (3, 4)), nn.Conv3d(3, 4, 2, padding=1), nn.MaxPool3d(2)
        ),
        "transposed": nn.ConvTranspose2d(
            12, 6, (4, 3), (2, 3), 1, (1, 2), groups=2, dilation=(1, 2)
        ),
        **{f"sparse {s}": thinned(nn.Conv2d(12, 64, 3, s, 1), 0.95) for s in (1, 2, 3)},
        "sparse groups": thinned(nn.Conv2d(12, 64, 3, groups=2), 0.95),
    }


def pooling():
    return {
        "max": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        "average": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        "uncounted": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        "adaptive": nn.AdaptiveAvgPool2d((5, 3)),
        "group norm": nn.GroupNorm(3, 12),
        "instance norm": nn.InstanceNorm2d(12, affine=True),
        "batch norm": nn.BatchNorm2d(12, affine=False),
        "nearest": nn.Upsample(scale_factor=2),
        "bilinear": nn.Upsample((7, 20), mode="bilinear"),
        "shuffle": nn.PixelShuffle(2),
    }


@pytest.mark.parametrize("family", [convolving, pooling])
def test_operations_on_images(tmp_path, family):
    torch.manual_seed(0)
    model = Formulas(family())
    result = export(model, torch.randn(1, 12, 10, 19), tmp_path / "model")
    assert_like_torch(result, model, torch.randn(4, 12, 10, 19))


def test_functions_keep_their_digits_and_their_special_values(tmp_path):
    names = ["exp", "expm1", "tanh", "sigmoid", "erf", "log", "log1p", "relu"]
    model = Formulas({name: getattr(torch, name) for name in names})
    sizes = torch.logspace(-20, 1.5, 500)
    x = torch.cat([sizes, -sizes, torch.tensor([0, torch.inf, -torch.inf, torch.nan])])
    found = export(model, torch.rand(4), tmp_path / "model")(x.numpy())
    found = {name: torch.from_numpy(y).double() for name, y in found.items()}
    torch.testing.assert_close(found, model(x.double()), rtol=3e-6, atol=0, equal_nan=True)
