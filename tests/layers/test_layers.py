"""Single sparse layers, against torch's dense ones."""

import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pruned import assert_same_outputs, converted
from support import needs_kernels
from torch import nn

from wolfling.layers import plans
from wolfling.layers.job import OFFSET_UNIT
from wolfling.layers.tiling import MAX_TAPS, Tiling
from wolfling.layers.window import Window

widths = st.sampled_from([1, 3, 4, 7, 16, 37, 70, 300])
densities = st.sampled_from([0.01, 0.1, 1.0])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def layouts(x):
    """The same numbers with other strides: dimensions swapped in memory, and gaps."""
    gaps = torch.full([2 * size + 1 for size in x.shape], torch.nan)
    spread = gaps[(slice(1, None, 2),) * x.dim()].copy_(x)
    inner = x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x
    return x, spread, inner


@pytest.fixture(autouse=True)
def every_layer_is_threaded(monkeypatch):
    monkeypatch.setattr(plans, "_WORK_PER_THREAD", 1)


def check(dense, shape, density, threads=1):
    torch.manual_seed(0)
    x = torch.randn(shape)
    sparse = converted(dense, x, density)
    torch.set_num_threads(threads)
    for one in layouts(x):
        assert_same_outputs(sparse, dense, one)
    return sparse


@given(widths, widths, st.lists(st.integers(1, 9), max_size=4), st.booleans(), densities)
@settings(max_examples=40)
def test_linear(inputs, outputs, batch, bias, density):
    check(nn.Linear(inputs, outputs, bias), (*batch[:2], *[2] * len(batch[2:]), inputs), density)


@given(widths, widths, pairs(1, 4), pairs(1, 3), pairs(0, 3), pairs(1, 2), pairs(7, 20), st.data())
@settings(max_examples=60)
def test_conv2d(inputs, outputs, size, stride, padding, dilation, image, data):
    dense = nn.Conv2d(inputs, min(outputs, 3000 // inputs), size, stride, padding, dilation)
    batch = data.draw(st.sampled_from([(), (1,), (3,)]))
    check(dense, (*batch, inputs, *image), data.draw(densities), data.draw(st.integers(1, 2)))


@given(widths, st.integers(1, 9), st.integers(1, 5), st.integers(0, 4), st.integers(1, 3))
@settings(max_examples=20)
def test_conv1d(inputs, size, stride, padding, dilation):
    check(nn.Conv1d(inputs, 13, size, stride, padding, dilation), (2, inputs, 45), 0.1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", ["same", "valid", 2])
@pytest.mark.parametrize("groups", [1, 3, 6])
def test_padding_modes_and_groups(mode, padding, groups):
    options = {"padding": padding, "padding_mode": mode, "groups": groups}
    dense = nn.Conv2d(6, 12, (4, 3), dilation=(1, 2), **options)
    assert torch.equal(check(dense, (2, 6, 9, 8), 0.3).weight, dense.weight)
    check(nn.Conv1d(6, 12, 4, **options), (6, 9), 0.3)


@pytest.mark.parametrize(
    ("dense", "shape"),
    [
        (lambda: nn.Linear(20, 5000), (33, 20)),  # Several panels.
        (lambda: nn.Linear(70_000, 3), (1, 70_000)),  # Columns past 16 bits.
        (lambda: nn.Linear(40_000, 9), (40_000,)),
        (lambda: nn.Conv2d(5, 4, 32, 32), (1, 5, 64, 96)),  # The most taps.
        (lambda: nn.Conv2d(3, 4, 31, padding=15), (1, 3, 12, 9)),
        (lambda: nn.Conv2d(8, 600, 3, padding=1), (1, 8, 1, 1)),
    ],
)
def test_extreme_sizes(dense, shape):
    check(dense(), shape, 0.05, threads=2)


def test_offsets_fit_16_bits_on_the_widest_target():
    for height in (1, 2, 3, 5, 16, 32, 100, MAX_TAPS):
        for stride in range(1, min(height, 40) + 2):
            for width in (1, max(1, MAX_TAPS // height // 4), MAX_TAPS // height):
                tiling = Tiling(Window((height, width), (stride, 1)), 999, 8, lanes=16)
                assert 64 * tiling.block * tiling.planes * tiling.pitch <= 2**16 * OFFSET_UNIT


def test_a_layer_of_zeros_gives_its_bias_and_an_empty_batch_gives_nothing():
    assert not len(check(nn.Linear(9, 5), (3, 9), 1e-9).values)
    assert converted(nn.Linear(9, 5), torch.ones(9))(torch.ones(0, 9)).shape == (0, 5)
    conv = converted(nn.Conv2d(2, 5, 3), torch.ones(2, 4, 4))
    assert conv(torch.ones(0, 2, 6, 6)).shape == (0, 5, 4, 4)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("of_weight", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("of_input", [torch.contiguous_format, torch.channels_last])
def test_the_output_has_torchs_memory_format(size, of_weight, of_input):
    dense = nn.Conv2d(4, 6, size).to(memory_format=of_weight)
    x = torch.randn(2, 4, 5, 5).to(memory_format=of_input)
    assert converted(dense, x)(x).stride() == dense(x).stride()


@needs_kernels
def test_a_nan_stays_in_its_own_sample_and_threads_change_no_bit():
    x = torch.randn(5, 8, 7, 7)
    sparse = converted(nn.Conv2d(8, 300, 3, padding=1), x)
    alone = sparse(x)
    torch.set_num_threads(2)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(y, alone) for y in pool.map(sparse, [x] * 6))
    x[2] = torch.nan
    assert torch.equal(sparse(x)[[0, 1, 3, 4]], alone[[0, 1, 3, 4]])


@pytest.mark.skipif(sys.platform != "linux", reason="It calls mprotect.")
def test_no_byte_outside_the_input_is_read():
    """The input fills one page, between two that may not be touched."""
    page = mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, 3 * page), dtype=torch.float32)
    x = memory.view(3, -1)[1].normal_()
    for start in (0, 2 * page):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), page, 0)
    for image in (x.view(-1, 2, 4, 4), x.view(-1, 4, 4, 2).permute(0, 3, 1, 2)):
        for stride in (1, 2):
            dense = nn.Conv2d(2, 5, 3, stride, padding=2)
            assert_same_outputs(converted(dense, image.clone()), dense, image)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 4, 5, 5).double(), TypeError, "float32 on the CPU, not torch.float64"),
        (torch.ones(2, 4, 5, 5, device="meta"), TypeError, "on meta"),
        (torch.ones(2, 3, 5, 5), ValueError, "takes 4 features or channels"),
        (torch.ones(2, 4, 2, 5), ValueError, "smaller than the kernel"),
        (torch.ones(4, 5), ValueError, "takes 3 or 4 dimensions"),
        pytest.param(
            torch.ones(()).expand(2**20, 4, 99, 99),
            ValueError,
            "Split the batch",
            marks=needs_kernels,
        ),
    ],
)
def test_inputs_that_cannot_be_served_are_named(x, error, message):
    with pytest.raises(error, match=message):
        converted(nn.Conv2d(4, 6, 3), torch.ones(2, 4, 5, 5))(x)
