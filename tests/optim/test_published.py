"""The rules that torch lacks, against worked figures and float64 transcriptions."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import lsq_linear
from support import feed, identical, noise, parameters
from torch import nn

import wolfling as wf

GRADIENTS = [(1, -2, 0), (-30, -2, 0.5), (-30, 1, 0.5), (3, 1, 0.5)]
WORKED = {
    True: [
        (0.49, -0.233168317, 0),
        (0.493050265, -0.210064828, -0.005),
        (0.496647204, -0.182820683, -0.0145),
        (0.500622311, -0.15602, -0.02805),
    ],
    False: [
        (0.478, -0.236560322, 0),
        (0.478575114, -0.229945079, -0.006363961),
        (0.479100899, -0.224890825, -0.010933773),
        (0.479584495, -0.220762037, -0.014615437),
    ],
}


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def minimise(build, gradient, start, steps):
    x = nn.Parameter(doubles(start))
    optimizer = build([x])
    for _ in range(steps):
        x.grad = torch.as_tensor(gradient(x.detach().numpy()))
        optimizer.step()
    return x.detach().numpy()


@pytest.mark.parametrize("safeguards", [True, False])
def test_fwadabound_worked_example(safeguards, backend):
    x = nn.Parameter(doubles([0.5, -0.25, 0]))
    box = wf.Box(radius=0.6)
    optimizer = wf.FWAdaBound([x], constraint=box, safeguards=safeguards, backend=backend)
    for gradient, expected in zip(GRADIENTS, WORKED[safeguards], strict=True):
        x.grad = doubles(gradient)
        optimizer.step()
        assert x.tolist() == pytest.approx(expected, abs=1e-9)


def test_printed_fwadabound_is_algorithm_1(backend):
    """The paper keeps the first point and the sum of the momenta, where we keep what is owed."""
    (x,) = parameters((50,), dtype=torch.float64)
    first = point = x.detach().numpy().copy()
    total = u = d = 0
    for t in range(1, 41):
        g, beta = noise(50, t, torch.float64).numpy(), 0.9 * 0.99 ** (t - 1)
        u = beta * u + (1 - beta) * g
        total, before, d = total + u, d, 0.999 * d + 0.001 * g**2
        corner = -np.sign(0.2 * total + 2 * (point - first))
        rate = 1e-3 / (np.sqrt(np.maximum(d, before)) + 1e-8)
        rate = np.clip(rate, 0.01 * (1 - 1 / (t + 1)), 0.01 * (1 + 1 / t)) / math.sqrt(t)
        point = point + rate * (corner - point)
    options = {"constraint": wf.Box(1), "safeguards": False, "beta1_decay": 0.99}
    feed(wf.FWAdaBound([x], backend=backend, **options), range(1, 41))
    np.testing.assert_allclose(x.detach(), point, rtol=1e-10)


def booth(x, y):
    return (x + 2 * y - 7) ** 2 + (2 * x + y - 5) ** 2


def beale(x, y):
    return sum((c - x + x * y**n) ** 2 for n, c in enumerate((1.5, 2.25, 2.625), 1))


def styblinski_tang(x, y):
    return sum(z**4 - 16 * z**2 + 5 * z for z in (x, y)) / 2


END_POINTS = {
    "Adagrad": (wf.Adagrad, 38.22, 7.432, -13.30),
    "DiffGrad": (wf.DiffGrad, 0.9043, 0.1438, -78.332),
    "Adam": (wf.Adam, 0.1264, 0.01412, -78.332),
    "GSAdam": (partial(wf.GSAdam, base=math.e), 0.01006, 0.004024, -78.332),
    "RMSprop": (partial(wf.RMSprop, alpha=0.9), 0.000450, 0.0009, -78.331),
    "GSRMSprop": (partial(wf.GSRMSprop, alpha=0.9, base=math.e), 0.000446, 0.0008, -78.331),
}


@pytest.mark.parametrize("name", END_POINTS)
def test_end_points_on_the_test_functions(name):
    build, *ends = END_POINTS[name]
    for function, end in zip((booth, beale, styblinski_tang), ends, strict=True):

        def gradient(x, function=function):  # By a complex step, which is exact to rounding.
            return np.array([function(*(x + 1e-30j * axis)).imag / 1e-30 for axis in np.eye(2)])

        reached = minimise(partial(build, lr=0.01), gradient, [0, 0], 1000)
        oscillates = "RMSprop" in name and function is beale
        assert function(*reached) == pytest.approx(end, rel=0.2 if oscillates else 1.2e-3)


def transcription(name, x, steps):
    m = v = h = q = 0
    for t in range(1, steps + 1):
        g = noise(x.shape, t - 1, torch.float64).numpy() + 0.1 * x
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        h = 0.5 * h * h + 0.3 * v
        c, adam = math.sqrt(1 - 0.999**t) / (1 - 0.9**t), m / (1 - 0.9**t)
        adam = adam / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        x = (
            x
            - 1e-3
            * {
                "DiffGrad": c * m / (np.sqrt(v) + 1e-8) / (1 + np.exp(-np.abs(g - q))),
                "AdaHMG": c * m / (np.sqrt(h) + 1e-8),
                "GSAdam": adam * 2 / (1 + 15.0 ** -(g * q)),
                "normalized": adam * 2 / (1 + 15.0 ** -(2 * g * q / (g * g + q * q))),
            }[name]
        )
        q = g
    return x


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-13), (torch.float32, 3e-7)])
@pytest.mark.parametrize("name", ["DiffGrad", "AdaHMG", "GSAdam", "normalized"])
def test_rule_matches_its_formula(name, dtype, error, backend):
    (x,) = parameters((300,), dtype=dtype)
    expected = transcription(name, x.detach().double().numpy().copy(), 20)
    build = getattr(wf, name, partial(wf.GSAdam, normalize=True))
    optimizer = build([x], weight_decay=0.1, backend=backend)
    for step in range(20):
        x.grad = noise(x.shape, step, torch.float64).to(dtype)
        optimizer.step()
    np.testing.assert_allclose(x.detach(), expected, rtol=0, atol=error)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_the_gs_classes_are_the_factor_and_no_more(name):
    composed = getattr(wf, name)(parameters(), sensitivity=wf.GradientSensitive(5, True))
    grouped = getattr(wf, f"GS{name}")([{"params": parameters(), "base": 5}], normalize=True)
    identical(feed(grouped, 5), feed(composed, 5))


def test_adahmg_recovers_from_gradients_that_overflow_the_published_rule(backend):
    x = nn.Parameter(torch.zeros(1))
    optimizer = wf.AdaHMG([x], betas=(0.9, 0.9), backend=backend)
    for size in [100.0] * 50 + [0.1] * 200:
        before, x.grad = x.item(), torch.full((1,), size)
        optimizer.step()
    assert before - x.item() == pytest.approx(1e-3 / math.sqrt(0.3), rel=0.01)


@pytest.mark.parametrize(("box", "optimum"), [(wf.Box(), 1), (wf.Box(0.5), 0.5)])
def test_fwadabound_converges_on_a_parabola(box, optimum, backend):
    build = partial(wf.FWAdaBound, constraint=box, backend=backend)
    assert minimise(build, lambda x: 3 * (x - 1), [0], 1000) == pytest.approx(optimum, abs=1e-6)


@pytest.mark.parametrize("radius", [10, 0.3])
def test_fwadabound_converges_on_least_squares(radius):
    a, truth, error = (
        noise(size, seed, torch.float64).numpy() for seed, size in enumerate([(60, 10), 10, 60])
    )
    b = a @ truth + 0.1 * error
    build = partial(wf.FWAdaBound, constraint=wf.Box(radius))
    reached = minimise(build, lambda x: 2 * a.T @ (a @ x - b) / 60, [0] * 10, 3000)
    np.testing.assert_allclose(reached, lsq_linear(a, b, (-radius, radius), tol=1e-14).x, atol=1e-5)


@pytest.mark.parametrize("rescale", ["gradient", None])
def test_sfw_matches_its_formula(rescale, backend):
    (x,) = parameters((20,), dtype=torch.float64)
    point, m = x.detach().clone(), 0
    for step in range(10):
        m = 0.9 * m + 0.1 * noise(20, step, torch.float64)
        path = -2 * m / m.norm() - point
        point += (min(1, 0.1 * m.norm() / path.norm()) if rescale else 0.1) * path
    feed(wf.SFW([x], constraint=wf.L2Ball(radius=2), rescale=rescale, backend=backend), 10)
    torch.testing.assert_close(x.detach(), point, rtol=1e-12, atol=0)
