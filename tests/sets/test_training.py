"""Optimizers inside sets: they stay in, reach the optimum, and do not stick to the boundary."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import cycle

import cvxpy as cp
import pytest
import torch
from sets.solver import solve
from support import OPTIMIZERS, SETS, STATE_DTYPES, feed, identical, noise, parameters
from torch import nn

import wolfling as wf

ALL = {**OPTIMIZERS, "SFW": wf.SFW, "Scion": partial(wf.SFW, rescale=None)}
WEIGHT_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float32, torch.float16]


def combinations():
    """Each set with a quarter of the optimizers, which rotate, as do the other choices."""
    for row, set_name in enumerate(SETS):
        for column, name in enumerate(ALL):
            turn, remainder = divmod(5 * row + column, 4)
            if remainder:
                continue
            options = {
                "state_dtype": STATE_DTYPES[turn % 3],
                "method": "project" if (turn + row) % 4 == 3 else "frank-wolfe",
                "metric": "euclidean" if (turn + row) % 4 == 3 else None,
                "backend": "torch" if (row + 2 * column) % 5 < 3 else "auto",
            }
            yield pytest.param(
                name,
                set_name,
                options,
                WEIGHT_DTYPES[(2 * row + column) % 5],
                id=f"{name}-{set_name}",
            )


@pytest.mark.parametrize(("name", "set_name", "options", "dtype"), list(combinations()))
def test_weights_are_inside_after_every_step(name, set_name, options, dtype):
    shape, (x,) = SETS[set_name](radius=0.2), parameters((6, 3, 2, 2), dtype=dtype)
    optimizer = ALL[name]([x], lr=0.05, constraint=shape, **options)
    assert not shape.contains(x.detach())
    for step in range(25):
        feed(optimizer, [step], lambda grad: grad + noise(x.shape, 99, dtype))
        assert shape.contains(x.detach())


def least_squares():
    a = noise((40, 12), 0, torch.float64) * torch.logspace(-0.3, 0.3, 12)
    return a, a @ noise(12, 1, torch.float64)


def solvers():
    """Each set with two of the Frank-Wolfe steps in turn, and with both projections."""
    turns = cycle([("SGD", 0.01), ("FWAdaBound", 1e-3), ("Adam", 0.02), ("SFW", 0.1)])
    for set_name in SETS:
        yield from ((*next(turns), "frank-wolfe", set_name) for _ in range(2))
        yield from (("SGD", 0.01, "project", set_name), ("Adam", 0.02, "project", set_name))


@pytest.mark.parametrize(("name", "lr", "method", "set_name"), list(solvers()))
def test_a_convex_problem_is_solved(name, lr, method, set_name):
    shape, (a, b) = SETS[set_name](radius=1), least_squares()
    if (name, method) == ("Adam", "project") and not shape.weighted_projection:
        with pytest.raises(ValueError, match="only a Euclidean projection"):
            wf.Adam(parameters(), constraint=shape, method=method, metric="adaptive")
        return
    residual = lambda x: a.numpy() @ cp.vec(x, order="C") - b.numpy()  # noqa: E731
    least, _ = solve(shape, (4, 3), lambda x: cp.sum_squares(residual(x)) / 40)
    x = nn.Parameter(torch.zeros(4, 3, dtype=torch.float64))
    optimizer = ALL[name]([x], lr=lr, constraint=shape, method=method, metric="adaptive")
    steps = 300 if method == "project" else 1500
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * (1 - step / steps)
        x.grad = (a.T @ (a @ x.detach().flatten() - b) / 20).view(4, 3)
        optimizer.step()
    assert (a @ x.flatten() - b).square().mean().item() == pytest.approx(least, rel=0.01)


@pytest.mark.parametrize(
    ("name", "set_name"), [("AdamW", "Box"), *zip(cycle(["FWAdaBound", "AdamW"]), SETS)]
)
def test_a_reversed_gradient_frees_weights_long_held_at_the_boundary(name, set_name):
    shape, (x,), push = SETS[set_name](radius=1), parameters((4, 3)), noise((4, 3), 0)
    optimizer = ALL[name]([x], lr=0.01, constraint=shape, metric="adaptive")
    for x.grad, steps in ((push, 2000), (-push, 400)):
        for _ in range(steps):
            optimizer.step()
    assert (x * push).sum() > 0.5 * (shape.lmo(-push) * push).sum()


@pytest.mark.parametrize("set_name", sorted(SETS.keys() - {"Simplex"}))
def test_a_zero_start_gets_the_radius_of_a_fresh_layer(set_name):
    def radius(weight):
        optimizer = wf.SGD([weight], constraint=SETS[set_name](scale=100))
        feed(optimizer, 1)
        return wf.diagnose(optimizer)[0].radius

    zeros = nn.Parameter(torch.zeros(60, 90))
    assert radius(zeros) == pytest.approx(radius(nn.Linear(90, 60).weight), rel=0.05)
    assert zeros.any()


def test_a_scaled_radius_starts_at_the_tensor_and_tightens_to_its_target(backend):
    (x,) = parameters((50, 40))
    start, ball = x.detach().clone(), wf.KSupport(0.02, ramp=10)
    optimizer, radii = wf.SGD([x], lr=1e-9, constraint=ball, backend=backend), []
    for step in range(13):
        feed(optimizer, [step])
        radii.append(wf.diagnose(optimizer)[0].radius)
        assert ball.with_radius(radii[-1]).contains(x.detach())
        assert step or torch.allclose(x, start)
    first, last = ball.norm(start).item(), 1.5 * start.norm().item()
    expected = [first * (last / first) ** min(1, step / 10) for step in range(13)]
    assert radii == pytest.approx(expected, rel=1e-5)


def test_biases_and_small_tensors_take_the_plain_move():
    shapes = (32, 32), (2000,)
    constrained = wf.Adam(parameters(*shapes), constraint=wf.KSupport(0.01, radius=0.1))
    identical(feed(constrained, 3), feed(wf.Adam(parameters(*shapes)), 3))
    assert wf.diagnose(constrained) == []


@wf.register_set("Ellipsoid")
@dataclass(frozen=True)
class Ellipsoid(wf.Ball):
    stretch: float = 2

    def axes(self, x):
        return torch.linspace(1, self.stretch, x.numel()).view(x.shape)

    def norm(self, x):
        return (x / self.axes(x)).norm()

    def lmo(self, direction):
        pull = -direction * self.axes(direction)
        return self.radius * self.axes(pull) * pull / pull.norm()


def test_a_users_ball_trains_and_is_saved_without_pickle(backend, tmp_path):
    ball, (x,), push = Ellipsoid(3, radius=0.5), parameters((4, 5)), noise((4, 5), 0)
    optimizer = wf.Adam([x], lr=0.05, constraint=ball, backend=backend)
    feed(optimizer, 5)
    torch.save(optimizer.state_dict(), tmp_path / "saved.pt")
    optimizer = wf.Adam([x], backend=backend)
    optimizer.load_state_dict(torch.load(tmp_path / "saved.pt", weights_only=True))
    feed(optimizer, 300, lambda _: push)
    torch.testing.assert_close(x.detach(), ball.lmo(push), atol=0.02, rtol=0)
    with pytest.raises(ValueError, match="has no projection"):
        wf.SGD([x], constraint=ball, method="project")
    with pytest.raises(ValueError, match="Nameless is not registered"):
        wf.SGD([x], constraint=type("Nameless", (Ellipsoid,), {})())


@pytest.mark.parametrize("make", [wf.Box, wf.L2Ball])
def test_diagnose_tells_a_radius_that_binds_from_one_that_does_not(make):
    def diagnosis(radius):
        x = nn.Parameter(torch.zeros(1))
        optimizer = wf.FWAdaBound([("x", x)], constraint=make(radius=radius))
        for _ in range(300):
            x.grad = x.detach() - 1
            optimizer.step()
        x.grad = torch.ones(1)
        return wf.diagnose(optimizer)[0]

    tight, loose = diagnosis(0.5), diagnosis(4)
    assert (tight.name, tight.radius, tight.fill, tight.gap) == (
        "x",
        0.5,
        pytest.approx(1),
        pytest.approx(1),
    )
    assert (loose.fill, loose.owed, loose.gap) == pytest.approx((0.25, 0, 5), abs=1e-3)
    assert tight.owed == pytest.approx(0 if make is wf.Box else 4, abs=1e-3)


def test_weights_that_are_not_finite_cannot_be_fitted():
    optimizer = wf.FWAdaBound([nn.Parameter(torch.tensor([1, math.nan]))])
    with pytest.raises(RuntimeError, match="weights hold NaN"):
        feed(optimizer, 1)
