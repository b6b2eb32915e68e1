"""Regret against closed forms and SciPy, and the behaviour that the theory predicts."""

from functools import partial

import numpy as np
import pytest
import scipy
import torch

import wolfling as wf
from wolfling.lab import online
from wolfling.lab.errors import InputError
from wolfling.lab.training import seed_generators

STILL = partial(torch.optim.SGD, lr=0)


def drawn(stream, rounds):
    seed_generators(0)
    return stream.draw(rounds)


def test_regret_on_quadratics_has_a_closed_form():
    stream = online.noisy_quadratics()
    targets = drawn(stream, 50)[0].numpy()
    optimizer = partial(wf.SGD, lr=0.3, constraint=stream.constraint, method="project")
    game = online.play(stream, optimizer, 50)
    x, paid = np.zeros(10), 0
    for target in targets:
        paid += ((x - target) ** 2).sum() / 2
        x = np.clip(x - 0.3 * (x - target), -1, 1)
    best = targets.mean(0).clip(-1, 1)
    assert game.regret == pytest.approx(paid - ((best - targets) ** 2).sum() / 2)
    assert game.gap < 1e-3


def test_the_best_classifier_is_scipys():
    stream = online.logistic_regression()
    features, labels = (tensor.numpy() for tensor in drawn(stream, 200))
    solution = scipy.optimize.minimize(
        lambda x: np.logaddexp(0, (1 - 2 * labels) * (features @ x)).sum(),
        np.zeros(10),
        constraints={"type": "ineq", "fun": lambda x: 4 - x @ x},
        tol=1e-10,
    )
    game = online.play(stream, STILL, 200)
    assert game.best.numpy() == pytest.approx(solution.x, abs=1e-4)
    assert game.regret == pytest.approx(200 * np.log(2) - solution.fun)


def test_the_best_matrix_is_optimal_by_duality():
    stream = online.matrix_completion(size=6)
    best = online.play(stream, STILL, 40).best.requires_grad_()
    stream.loss(best, *drawn(stream, 40)).backward()
    radius = stream.constraint.radius
    assert torch.linalg.matrix_norm(best, "nuc") <= radius * (1 + 1e-6)
    assert (best * best.grad).sum() + radius * torch.linalg.matrix_norm(best.grad, 2) < 1e-2


def test_conditional_gradient_follows_hazans_algorithm():
    stream = online.logistic_regression()
    optimizer = partial(online.OnlineConditionalGradient, lr=0.1, constraint=stream.constraint)
    points = online.play(stream, optimizer, 12).points
    x = total = torch.zeros(10, dtype=torch.float64)
    for t, (features, label) in enumerate(zip(*drawn(stream, 12), strict=True), 1):
        torch.testing.assert_close(points[t - 1], x)
        total = total + (torch.sigmoid(features @ x) - label) * features
        gradient = 0.1 * total + 2 * x
        x = x + min(1, 2 / t**0.5) * (-2 * gradient / gradient.norm() - x)


def test_the_best_point_of_a_loss_with_kinks_is_the_linear_programs():
    stream = online.Stream(
        torch.zeros(5, dtype=torch.float64),
        wf.Box(radius=2.0),
        draw=lambda rounds: list(torch.randn(rounds, 6, dtype=torch.float64).split([5, 1], 1)),
        loss=lambda x, features, targets: (features @ x - targets[:, 0]).abs().sum(),
    )
    features, targets = (tensor.numpy() for tensor in drawn(stream, 12))
    least = scipy.optimize.linprog(
        np.r_[np.zeros(5), np.ones(24)],
        A_eq=np.c_[features, np.eye(12), -np.eye(12)],
        b_eq=targets[:, 0],
        bounds=[(-2, 2)] * 5 + [(0, None)] * 24,
    ).fun
    game = online.play(stream, STILL, 12)
    regret = np.abs(targets).sum() - least
    assert game.regret == pytest.approx(regret, abs=2e-3)
    assert regret <= game.regret + game.gap < regret + 0.2


def test_a_player_that_leaves_the_set_is_refused():
    with pytest.raises(InputError, match=r"outside the stream's set.*constraint=stream"):
        online.play(online.noisy_quadratics(), partial(torch.optim.SGD, lr=0.3), 50)


def test_the_slope_and_its_error_are_scipys():
    rounds, regrets = [10, 100, 1000, 10000], [3, 11, 29, 105]
    fit = scipy.stats.linregress(np.log(rounds), np.log(regrets))
    assert online.fit_slope(rounds, regrets) == pytest.approx((fit.slope, fit.stderr))
    with pytest.raises(InputError, match="positive regrets"):
        online.fit_slope(rounds, [3, 11, 29, -1])
