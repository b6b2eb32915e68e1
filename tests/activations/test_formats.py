"""The codes of activations, in both back ends."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import identical, needs_kernels, noise

from wolfling.activations import encodings, formats, in_torch
from wolfling.activations.encodings import Codes

either_width = pytest.mark.parametrize("bits", [4, 8])


@pytest.fixture(autouse=True)
def chosen_backend(backend, monkeypatch):
    if backend == "torch":
        monkeypatch.setattr(encodings, "_backend", lambda run: in_torch)


def through(form, x, seed=0):
    return Codes(x, form, seed=seed).decode()


def mean_through(form, x, count=2000):
    """Each repeat of `x` has noise of its own."""
    return through(form, x.repeat(count)).view(count, -1).double().mean(0)


@either_width
@settings(max_examples=25)
@given(size=st.integers(1, 700), power=st.integers(-30, 30), shift=st.sampled_from([0, 50]))
def test_each_number_is_within_a_step_of_its_block(bits, size, power, shift):
    x = (noise(size, size) + shift) * 10.0**power
    for block, found in zip(x.split(64), through(formats.linear(bits), x).split(64), strict=True):
        step = (block.max() - block.min()) / (2**bits - 1) if len(block) == 64 else 0
        assert (found - block).abs().max() <= 1.01 * step


@either_width
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_rounding_has_no_bias(bits, dtype):
    x = noise(64, 0, dtype)
    step = float(x.max() - x.min()) / (2**bits - 1)
    resolution = torch.finfo(dtype).eps / 2
    found = mean_through(formats.linear(bits), x)
    torch.testing.assert_close(found, x.double(), rtol=resolution, atol=0.05 * step)


@either_width
def test_after_a_relu_zero_stays_zero_and_the_rest_positive_without_bias(bits):
    x = noise(192, 0).relu()
    x[:3], x[64:128], x[128:] = torch.tensor([1e-30, 1e-6, 1e-3]), 0, x[128:] * 1e-40
    for seed in range(20):
        identical(through(formats.rectified(bits), x, seed).sign(), x.sign())
    step = float(x.max()) / (2**bits - 2)
    found = mean_through(formats.rectified(bits), x)
    torch.testing.assert_close(found, x.double(), rtol=0, atol=0.05 * step)


@pytest.mark.parametrize(("bits", "error"), [(8, 0.25), (16, 1e-3)])
def test_a_probability_keeps_its_distance_from_either_end(bits, error):
    small, form = torch.logspace(-8, math.log10(0.5), 64), formats.probability(bits)
    torch.testing.assert_close(through(form, small), small, rtol=error, atol=2e-10)
    torch.testing.assert_close(mean_through(form, small), small.double(), rtol=0.02, atol=0)
    large = 1 - torch.logspace(-4, math.log10(0.5), 64)
    torch.testing.assert_close(1 - through(form, large), 1 - large, rtol=error, atol=1e-7)
    ends = torch.tensor([0.0, 1.0]).repeat(32)
    identical(through(form, ends), ends)


@pytest.mark.parametrize("bad", [math.nan, -math.nan, math.inf])
@pytest.mark.parametrize("form", [formats.linear(4), formats.rectified(4), formats.probability(8)])
@pytest.mark.parametrize("position", [0, 37, 63])
def test_what_is_not_finite_shows_and_stays_in_its_block(form, bad, position):
    x = torch.rand(128)
    x[position] = bad
    found = through(form, x)
    assert not found[position].isfinite()
    assert found[64:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.bool])
def test_a_mask_comes_back_exactly_and_nothing_else_is_taken_for_one(dtype):
    mask = ((noise(5000, 0) > -1) / 0.9).to(dtype)
    identical(encodings.TWO_VALUED.encode(mask, None)(), mask)
    for other in (0.5, -1.0, math.nan) if dtype != torch.bool else ():
        mask[3000] = other
        assert encodings.TWO_VALUED.encode(mask, None) is None


@needs_kernels
@pytest.mark.parametrize("backend", ["auto"])
@pytest.mark.parametrize("form", [formats.linear(4), formats.rectified(8), formats.probability(16)])
def test_back_ends_and_thread_counts_agree(form, monkeypatch):
    x = torch.rand(300_000)
    expected = through(form, x, seed=5)
    torch.set_num_threads(2)
    identical(through(form, x, seed=5), expected)
    torch.set_num_threads(1)
    monkeypatch.setattr(encodings, "_backend", lambda run: in_torch)
    assert ((through(form, x, seed=5) - expected).abs() > 1e-6).float().mean() < 1e-4
