"""Oracles, projections and norms, against a convex solver and their defining properties."""

import math

import cvxpy as cp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sets.solver import solve
from support import SETS, noise

import wolfling as wf

every_set = pytest.mark.parametrize("name", SETS)
sizes = pytest.mark.parametrize("size", [(5, 4), (3, 6)])


@every_set
@sizes
def test_oracle_agrees_with_the_solver(name, size):
    shape, direction = SETS[name](radius=1.5), noise(size, 1, torch.float64)
    least, _ = solve(shape, size, lambda x: cp.sum(cp.multiply(direction.numpy(), x)))
    vertex = shape.lmo(direction)
    assert shape.contains(vertex)
    assert (vertex * direction).sum().item() == pytest.approx(least, rel=1e-5)


@every_set
@sizes
@pytest.mark.parametrize("spread", [0.05, 0.4, 3])
def test_projection_agrees_with_the_solver(name, size, spread):
    shape, point = SETS[name](radius=1.5), spread * noise(size, 2, torch.float64)
    _, nearest = solve(shape, size, lambda x: cp.sum_squares(x - point.numpy()))
    np.testing.assert_allclose(shape.project(point), nearest, atol=5e-4)
    assert shape.contains(point) == np.allclose(point, nearest, atol=5e-4)


@pytest.mark.parametrize("name", ["Box", "L1Ball", "L2Ball", "Simplex"])
def test_weighted_projection_agrees_with_the_solver(name):
    shape, point = SETS[name](radius=1.5), noise((5, 4), 3, torch.float64)
    weights = noise((5, 4), 4, torch.float64).exp()
    root = weights.sqrt().numpy()
    _, nearest = solve(
        shape, (5, 4), lambda x: cp.sum_squares(cp.multiply(root, x - point.numpy()))
    )
    np.testing.assert_allclose(shape.project(point, weights), nearest, atol=5e-4)


@every_set
@settings(max_examples=25)
@given(
    size=st.lists(st.integers(1, 6), min_size=2, max_size=4),
    power=st.sampled_from([-30, -3, 0, 1, 3]),
    levels=st.sampled_from([0, 1, 1000]),  # All zero, full of ties, or generic.
    fraction=st.sampled_from([1e-9, 0.3, 1]),
    seed=st.integers(0, 99),
)
def test_answers_are_feasible_and_optimal(name, size, power, levels, fraction, seed):
    shape = SETS[name](radius=2)
    if hasattr(shape, "fraction"):
        shape = type(shape)(fraction, radius=2)
    x = (levels * noise(size, seed)).round() / max(1, levels) * 10.0**power
    vertex, nearest = shape.lmo(x), shape.project(x)
    assert shape.contains(vertex)
    assert shape.contains(nearest)
    # No point of the set makes an acute angle with what the projection removed.
    removed = (x - nearest).double()
    angle = (removed * (shape.lmo(-removed) - nearest)).sum()
    assert angle <= 1e-4 * (removed.norm() + x.norm() + 1e-3)


def test_a_warm_started_oracle_converges_even_from_an_orthogonal_start():
    ball, direction = wf.NuclearBall(radius=1), torch.diag(torch.tensor([1.0, 2, 5]))
    warm = torch.eye(3)[:, :1].clone()
    for _ in range(10):
        vertex = ball.lmo(direction, warm)
        assert ball.contains(vertex)
    torch.testing.assert_close(vertex, ball.lmo(direction), atol=1e-3, rtol=0)


def test_k_is_rounded_up_but_not_by_float_error():
    assert wf.KSupport(0.07, radius=1).lmo(noise((10, 10), 0)).count_nonzero() == 7
    assert wf.KSupport(0.071, radius=1).lmo(noise((10, 10), 0)).count_nonzero() == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_box_bounds_are_rounded_inward(dtype):
    low, high = wf.Box(low=-0.1, high=0.6).project(torch.tensor([-9, 9], dtype=dtype)).tolist()
    assert -0.1 <= low < -0.099
    assert 0.595 < high <= 0.6


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: wf.Box(0), r"radius .* \(0, inf\)"),
        (lambda: wf.Box(1, low=0), "not both"),
        (lambda: wf.Box(low=1, high=0), r"high .* \(1, inf\]"),
        (lambda: wf.L2Ball(scale=math.nan), "scale"),
        (lambda: wf.KSupport(1.5), r"fraction .* \(0, 1\]"),
        (lambda: wf.KSupport(0.1, ramp=-1), "ramp"),
        (lambda: wf.LpBall(1), r"p .* \(1, inf\)"),
        (lambda: wf.L1Ball().lmo(torch.ones(3)), "needs radius="),
        (lambda: wf.register_set("Box")(wf.L2Ball), "already belongs to Box"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
