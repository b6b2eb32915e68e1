"""The Frank-Wolfe step with its safeguards, against a float64 transcription of its formulas."""

import numpy as np
import pytest
from support import feed, noise, parameters
from torch import float64

import wolfling as wf

SHAPE, RADIUS = (5, 4), 0.6


def in_l2(pull):
    return pull / np.linalg.norm(pull)


def in_l1(pull):
    return np.sign(pull) * (np.abs(pull) == np.abs(pull).max())


def in_k_support(pull):
    return in_l2(pull * (np.abs(pull) >= np.sort(np.abs(pull), None)[-5]))


def adam(g, t, memory, lr):
    memory[0], memory[1] = 0.9 * memory[0] + 0.1 * g, 0.999 * memory[1] + 0.001 * g**2
    scale = np.sqrt(memory[1] / (1 - 0.999**t)) + 1e-8
    return -lr * memory[0] / (1 - 0.9**t) / scale, scale, 1


def fwadabound(g, t, memory, lr):
    before = memory[1]
    memory[0], memory[1] = 0.9 * memory[0] + 0.1 * g, 0.999 * before + 0.001 * np.mean(g**2)
    rate = lr / (np.sqrt(max(before, memory[1])) + 1e-8)
    rate = np.clip(rate, 2 * (1 - 1 / (0.01 * t + 1)), 2 * (1 + 1 / (0.01 * t)))
    return -100 * lr * memory[0], 1, min(1, rate / np.sqrt(t))


@pytest.mark.parametrize(
    ("ball", "vertex"),
    [
        (wf.L2Ball(radius=RADIUS), in_l2),
        (wf.L1Ball(radius=RADIUS), in_l1),
        (wf.KSupport(0.25, radius=RADIUS, min_size=0), in_k_support),
    ],
)
@pytest.mark.parametrize(
    ("cls", "rule", "lr"), [(wf.Adam, adam, 0.2), (wf.FWAdaBound, fwadabound, 5e-3)]
)
def test_each_step_on_a_ball(cls, rule, lr, ball, vertex, backend):
    (param,), drift = parameters(SHAPE, dtype=float64), noise(SHAPE, 77, float64)
    param.data *= 0.1
    optimizer = cls([param], lr=lr, constraint=ball, metric="adaptive", backend=backend)
    x, owed, memory, bounded = param.detach().numpy().copy(), 0, [0, 0], 0
    for t in range(1, 25):
        move, weights, limit = rule((noise(SHAPE, t, float64) + drift).numpy(), t, memory, lr)
        owed = owed + move
        corner = RADIUS * vertex(weights * owed)
        bound = min(1, 4 * np.linalg.norm(corner) / np.linalg.norm(owed))
        owed, path, bounded = bound * owed, corner - x, bounded + (bound < 1)
        size = np.clip((weights * owed * path).sum() / ((weights * path**2).sum() or 1), 0, limit)
        x, owed = x + size * path, owed - size * path
        (stepped,) = feed(optimizer, [t], lambda grad: grad + drift)
        np.testing.assert_allclose(stepped.numpy(), x, rtol=0, atol=1e-9)
    assert 0 < bounded < 24
