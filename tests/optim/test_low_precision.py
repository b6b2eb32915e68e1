"""bf16 and int8 state."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import OPTIMIZERS, feed, move_error, noise, parameters
from torch import nn

import wolfling as wf
from wolfling.engine import stored as storage

small_states = pytest.mark.parametrize("state_dtype", [torch.bfloat16, torch.int8])


def stored(optimizer, param, name, kind="signed"):
    return storage.read(optimizer.state[param], name, torch.float64, kind == "square")


@pytest.mark.parametrize(
    ("cls", "options", "size"),
    [
        (wf.FWAdaBound, {}, 12),
        (wf.FWAdaBound, {"constraint": wf.KSupport(0.1)}, 8),
        (wf.FWAdaBound, {"constraint": wf.NuclearBall()}, 8),
        (wf.FWAdaBound, {"state_dtype": torch.int8}, 3.05),
        (wf.GSAdam, {"state_dtype": torch.int8}, 3.05),
        (wf.Adam, {"state_dtype": torch.int8}, 2.03),
        (wf.Adam, {"state_dtype": torch.bfloat16}, 4),
        (wf.Adam, {"constraint": wf.Box()}, 8),
        (wf.Adam, {"constraint": wf.KSupport(0.1), "state_dtype": torch.int8}, 4.03),
    ],
)
def test_bytes_of_state_per_weight(cls, options, size):
    optimizer = cls(parameters((500, 500)), **options)
    feed(optimizer, 1)
    assert wf.state_bytes(optimizer) / 500**2 == pytest.approx(size, abs=0.01)


@small_states
def test_rounding_is_unbiased_for_each_entry_and_keeps_zero(state_dtype, backend):
    x = nn.Parameter(torch.zeros(256))
    x.grad = torch.logspace(-4, 0, 256) * (-1) ** torch.arange(256)
    x.grad[5] = 0
    optimizer = wf.Adam([x], lr=0, betas=(0, 0), state_dtype=state_dtype, backend=backend)
    m = v = 0
    for _ in range(1000):
        optimizer.step()
        m += stored(optimizer, x, "exp_avg") / 1000
        v += stored(optimizer, x, "exp_avg_sq", "square") / 1000
    error = 0.02 if state_dtype == torch.int8 else 1e-3
    torch.testing.assert_close(m, x.grad.double(), rtol=error, atol=0)
    torch.testing.assert_close(v, x.grad.double() ** 2, rtol=error, atol=0)


@small_states
@given(size=st.integers(1, 700), power=st.integers(-30, 30), seed=st.integers(0, 99))
def test_both_back_ends_store_the_same_close_values(state_dtype, size, power, seed):
    grad, results = noise(size, seed) * 10.0**power, []
    for backend in ("auto", "torch"):
        x = nn.Parameter(torch.zeros(size))
        x.grad = grad
        optimizer = wf.SGD([x], momentum=0.5, state_dtype=state_dtype, backend=backend)
        optimizer.step()
        results.append(stored(optimizer, x, "momentum_buffer"))
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], grad.double(), rtol=1 / 8, atol=grad.abs().max() / 2**16)


@small_states
@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "RMSprop", "GSAdam", "Adagrad"])
def test_a_block_of_tiny_and_huge_entries_takes_no_wild_step(name, state_dtype):
    def longest_step(dtype):
        (x,), longest = parameters((256,)), 0
        optimizer = OPTIMIZERS[name]([x], lr=1e-3, state_dtype=dtype)
        for step in range(300):
            before = x.detach().clone()
            feed(optimizer, [step], lambda grad: grad * torch.logspace(-9, 6, 256))
            longest = max(longest, (x - before).abs().max())
        return longest

    assert longest_step(state_dtype) <= 1.5 * longest_step(torch.float32)


@small_states
def test_a_tiny_move_still_owed_is_not_lost_beside_a_huge_one(state_dtype):
    def moved(dtype):
        x = nn.Parameter(torch.zeros(100, 256))
        x.grad = torch.full_like(x, 1e-5).index_fill(1, torch.tensor(0), 1)
        options = {"constraint": wf.Box(low=-1e3, high=1e3), "final_lr": 1e-9, "gamma": 1}
        optimizer = wf.FWAdaBound([x], state_dtype=dtype, **options)
        for _ in range(300):
            optimizer.step()
        return (x - stored(optimizer, x, "owed").neg())[:, 1:].mean().item()

    assert moved(state_dtype) == pytest.approx(moved(torch.float32), rel=0.03)


@small_states
def test_small_state_finds_the_same_point_on_a_balls_edge(state_dtype):
    """What is owed there is long, and rounding it coarsely would shake the weights loose."""

    def distance(dtype):
        (x,), target = parameters((50, 40)), noise((50, 40), 5)
        ball = wf.KSupport(0.02, radius=5)
        optimizer = wf.SGD([x], lr=0.01, constraint=ball, state_dtype=dtype)
        for _ in range(600):
            x.grad = x.detach() - target
            optimizer.step()
        return (x - ball.project(target)).norm().item()

    assert distance(state_dtype) < distance(torch.float32) + 0.25


RATES = {"SGD": 0.01, "Adagrad": 0.01, "Adadelta": 1.0}


@small_states
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_small_state_trains_as_full_state_does(name, state_dtype):
    (start,), target = parameters((2000,)), 0.1 * noise(2000, 5)

    def trained(dtype):
        (x,) = parameters((2000,))
        optimizer = OPTIMIZERS[name]([x], lr=RATES.get(name, 2e-3), state_dtype=dtype)
        for step in range(100):
            feed(optimizer, [step], lambda grad: x.detach() - target + 0.1 * grad)
        return x

    full = trained(torch.float32)
    assert (full - target).norm() < 0.7 * (start - target).norm()
    assert move_error(trained(state_dtype), full, start) < 0.1
