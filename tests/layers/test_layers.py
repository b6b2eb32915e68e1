"""Single sparse layers, against torch's dense ones."""

import ctypes
import mmap
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pruned import assert_same_outputs, converted, thinned
from support import needs_kernels
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import wolfling as wf
from wolfling.kernels.sparse import tiling
from wolfling.kernels.sparse.caches import Caches
from wolfling.kernels.sparse.job import MAX_DEPTH, OFFSET_UNIT
from wolfling.kernels.sparse.window import MAX_TAPS, Window
from wolfling.layers import SparseLayer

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
    monkeypatch.setattr(tiling, "_WORK_PER_THREAD", 1)


def check(dense, shape, density, threads=1):
    """Compare the outputs, and the gradients with those of the dense layer under its mask."""
    torch.manual_seed(0)
    x = torch.randn(shape)
    thinned(dense, density).weight.data[(-1,) * dense.weight.dim()] = 0.5
    sparse = wf.to_sparse(dense, x, min_sparsity=0)
    assert isinstance(sparse, SparseLayer)
    torch.set_num_threads(threads)
    for one, dy in zip(layouts(x), layouts(torch.randn_like(dense(x))), strict=True):
        assert_same_outputs(sparse, dense, one)
        one = one.detach().requires_grad_()
        found, expected = (
            list(torch.autograd.grad(layer(one), (one, *layer.parameters()), dy))
            for layer in (sparse, dense)
        )
        expected[1] = expected[1][dense.weight != 0]
        torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-4)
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
                window, caches = Window((height, width), (stride, 1)), Caches(48 * 1024)
                channels, planes, pitch, *_ = tiling.Tiling(window, 999, 8, 1, 16, caches).packing
                assert 64 * (MAX_DEPTH + channels * planes * pitch) <= 2**16 * OFFSET_UNIT


def test_a_single_nonzero_and_an_empty_batch():
    assert len(check(nn.Linear(9, 5), (9,), 1e-9).values) == 1
    assert converted(nn.Linear(9, 5), torch.ones(9))(torch.ones(0, 9)).shape == (0, 5)
    conv = converted(nn.Conv2d(2, 5, 3), torch.ones(2, 4, 4))
    assert conv(torch.ones(0, 2, 6, 6)).shape == (0, 5, 4, 4)


@given(st.permutations(range(4)), st.tuples(*[st.sampled_from([1, 3])] * 4), st.data())
@settings(max_examples=60)
def test_the_output_has_torchs_memory_format(order, shape, data):
    layout = data.draw(st.sampled_from([torch.contiguous_format, torch.channels_last]))
    dense = nn.Conv2d(shape[1], 6, data.draw(st.sampled_from([1, 3])), padding=1)
    sparse = converted(dense.to(memory_format=layout), torch.randn(shape), density=0.9)
    x = torch.empty_permuted(shape, order).normal_()
    for one in (x, x[0], x[0].permute(1, 2, 0).contiguous().permute(2, 0, 1)[None]):
        assert sparse(one).is_contiguous() == dense(one).is_contiguous()
        assert_same_outputs(sparse, dense, one)


@pytest.mark.parametrize(
    ("name", "value"), [("stride", 1), ("padding", [0, 2]), ("dilation", (2,))]
)
def test_settings_may_change_before_or_after_the_conversion(name, value):
    dense, x = nn.Conv2d(4, 6, 3, 2), torch.randn(2, 4, 9, 9)
    before = converted(dense, x)
    before(x)
    for layer in (dense, before):
        setattr(layer, name, value)
    for sparse in (before, wf.to_sparse(dense, x, min_sparsity=0)):
        assert isinstance(sparse, SparseLayer)
        assert_same_outputs(sparse, dense, x)


@pytest.mark.parametrize(
    "edit",
    [
        lambda layer: layer.bias.data[3:4].fill_(-1e4),
        lambda layer: layer.values.data.mul_(2),
        lambda layer: layer.values.detach().numpy().fill(1),
        lambda layer: setattr(layer.values, "data", layer.values.repeat(2)[::2]),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: layer.columns[:1].zero_(),
    ],
)
def test_every_call_sees_an_edit(edit):
    x = torch.randn(40, 30)
    sparse = converted(nn.Linear(30, 20), x)
    before = sparse(x), sparse(x[0])
    edit(sparse)
    assert not torch.equal(sparse(x), before[0])
    for one in (x, x[0]):
        assert_same_outputs(sparse, wf.to_dense(sparse), one)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.detach().T[0].zero_(),
        lambda weight: weight.chunk(2)[0].zero_(),
        lambda weight: weight.detach().numpy().fill(0),
        lambda weight: torch.zeros(5, 5, out=weight),
        nn.init.uniform_,
    ],
)
def test_an_edit_of_the_dense_weight_is_refused_as_it_would_be_lost(edit):
    sparse = converted(nn.Linear(5, 5), torch.ones(5))
    with pytest.raises((RuntimeError, ValueError), match=r"to_dense|read-only"):
        edit(sparse.weight)


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent


def second_derivative(layer, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)


def faked(layer, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return list(layer(x).shape)


def under_autocast(layer, x):
    with torch.autocast("cpu"):
        return layer(x), layer(x.bfloat16())


@pytest.mark.parametrize("make", [lambda: nn.Linear(6, 5), lambda: nn.Conv2d(4, 6, 3, 2, groups=2)])
@pytest.mark.parametrize(
    "use",
    [
        lambda layer, x: torch.func.functionalize(layer)(x[1:]),
        lambda layer, x: torch.func.vmap(layer)(x),
        lambda layer, x: torch.func.grad(lambda x: layer(x).square().sum())(x),
        lambda layer, x: torch.autograd.functional.jacobian(layer, x[:1], vectorize=True),
        lambda layer, x: layer(torch.complex(x, x).conj().imag),
        lambda layer, x: layer(nn.Parameter(x)).relu_(),
        lambda layer, x: layer.double()(x.double()),
        lambda layer, x: torch.jit.trace(layer, x)(x[:1]),
        *(tangent, second_derivative, faked, under_autocast),
    ],
)
def test_whatever_torchs_layer_takes(make, use):
    dense, x = make(), torch.randn(3, 4, 6, 6)
    sparse = converted(dense, x, density=0.5)
    tolerance = 0.05 if use is under_autocast else 1e-4
    torch.testing.assert_close(use(sparse, x), use(dense, x), atol=tolerance, rtol=tolerance)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_sparse_and_nested_inputs():
    dense, x = nn.Linear(6, 5), torch.randn(3, 6)
    sparse = converted(dense, x)
    assert_same_outputs(sparse, dense, x.to_sparse())
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([x, x[:1]], layout=layout)
        torch.testing.assert_close(sparse(nested).unbind(), dense(nested).unbind())


@pytest.mark.parametrize("channels", [2048, 8192])
def test_a_depthwise_layer_takes_memory_in_proportion_to_its_size(channels):
    dense, x = nn.Conv2d(channels, channels, 3, groups=channels), torch.randn(1, channels, 3, 3)
    check(nn.Conv2d(2, 2, 3), (1, 2, 3, 3), 0.5)  # This compiles the kernels.
    sparse = converted(dense, x, density=0.5)
    tracemalloc.start()  # It sees NumPy's arrays, in which the schedules are made.
    sparse(x.requires_grad_()).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * dense.weight.nbytes
    assert_same_outputs(sparse, dense, x)


@needs_kernels
def test_a_nan_stays_in_its_own_sample_and_threads_change_no_bit():
    x = torch.randn(5, 8, 7, 7)
    sparse = converted(nn.Conv2d(8, 300, 3, padding=1), x)
    alone = sparse.requires_grad_(False)(x)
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


@needs_kernels
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.ones(2, 4, 5, 5).double(), TypeError, "float32 on the CPU, not torch.float64"),
        (torch.ones(2, 4, 5, 5, device="meta"), TypeError, "on meta"),
        (torch.ones(2, 3, 5, 5), ValueError, "takes 4 features or channels"),
        (torch.ones(2, 4, 2, 5), ValueError, "smaller than the kernel"),
        (torch.ones(4, 5), ValueError, "takes 3 or 4 dimensions"),
        (torch.ones(()).expand(2**20, 4, 99, 99), ValueError, "Split the batch"),
    ],
)
def test_inputs_that_cannot_be_served_are_named(x, error, message):
    with pytest.raises(error, match=message):
        converted(nn.Conv2d(4, 6, 3), torch.ones(2, 4, 5, 5))(x)
