"""Standard streams of convex losses, in float64."""

from functools import partial

import torch
from torch import Tensor

import wolfling as wf
from wolfling.lab.online.game import Stream

_zeros = partial(torch.zeros, dtype=torch.float64)
_normal = partial(torch.randn, dtype=torch.float64)


def noisy_quadratics(size: int = 10) -> Stream:
    """`½‖x − z‖²` in the box [−1, 1], with Gaussian `z` whose mean is partly outside it."""
    mean = torch.linspace(-1.5, 1.5, size, dtype=torch.float64)
    return Stream(
        _zeros(size),
        wf.Box(radius=1.0),
        draw=lambda rounds: [mean + _normal(rounds, size)],
        loss=lambda x, targets: (x - targets).square().sum() / 2,
    )


def logistic_regression(size: int = 10) -> Stream:
    """Noisy labels of Gaussian features, in an L2 ball that excludes the true weights."""
    truth = torch.full((size,), 3 / size**0.5, dtype=torch.float64)

    def draw(rounds: int) -> list[Tensor]:
        features = _normal(rounds, size)
        return [features, torch.bernoulli(torch.sigmoid(features @ truth))]

    def loss(x: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        logits = features @ x
        return (torch.nn.functional.softplus(logits) - labels * logits).sum()

    return Stream(_zeros(size), wf.L2Ball(radius=2.0), draw, loss)


def matrix_completion(size: int = 12, rank: int = 2, seen: int = 16) -> Stream:
    """Squared error on `seen` noisy entries a round of a low-rank matrix, in its nuclear ball."""
    left, right = _normal(2, size, rank, generator=torch.Generator().manual_seed(0))
    truth = left @ right.T / rank**0.5
    radius = torch.linalg.matrix_norm(truth, "nuc").item()

    def draw(rounds: int) -> list[Tensor]:
        entries = torch.randint(size * size, (rounds, seen))
        return [entries, truth.take(entries) + 0.5 * _normal(rounds, seen)]

    return Stream(
        _zeros(size, size),
        wf.NuclearBall(radius=radius, min_size=0),
        draw,
        loss=lambda x, entries, values: (x.take(entries) - values).square().sum() / 2,
    )


def reddi() -> Stream:
    """Reddi et al.'s (2018) counterexample on [−1, 1]: `1010x` once in 101 rounds, else `−10x`.

    The best point is −1, and Adam with betas (0.9, 0.99) goes to +1.
    """
    return Stream(
        _zeros(1),
        wf.Box(radius=1.0),
        draw=lambda rounds: [torch.where(torch.arange(rounds) % 101 == 0, 1010.0, -10.0).double()],
        loss=lambda x, slopes: (slopes * x).sum(),
    )
