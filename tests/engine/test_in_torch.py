"""The back ends that run in torch's operations: few calls, bounded memory, no waiting."""

import weakref
from collections import Counter
from functools import partial

import pytest
import torch
from support import OPTIMIZERS, STATE_DTYPES, feed, identical, parameters, snapshot
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import wolfling as wf
from wolfling.engine import strides

PIECE = 2048


class Watching(TorchDispatchMode):
    """Counts the operations that would launch work on a device, and the memory that they take."""

    def __init__(self):
        super().__init__()
        self.calls, self.unfinished_copies, self.live, self.peak = Counter(), 0, 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given = [x for x in tree_leaves(args) if torch.is_tensor(x)]
        if not func.is_view and any(x.numel() > 1 for x in given):
            self.calls[func.__name__] += 1
        self.unfinished_copies += (kwargs or {}).get("non_blocking", False)
        result = func(*args, **kwargs or {})
        old = {x.untyped_storage() for x in given}
        for new in {x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)} - old:
            self.take(new.nbytes())
            weakref.finalize(new, self.take, -new.nbytes())
        return result

    def take(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


def second_step(build, tensors=1, shape=(8, 8), device="cpu"):
    params = [nn.Parameter(torch.ones(shape, device=device)) for _ in range(tensors)]
    optimizer = build(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    with Watching() as watching:
        optimizer.step()
    return watching


@pytest.fixture
def small_pieces(monkeypatch):
    return lambda: monkeypatch.setattr(strides, "piece_size", lambda tensor: PIECE)


@pytest.mark.parametrize(
    ("name", "options", "extra"),
    [
        ("SGD", {"momentum": 0.9}, 0),
        ("Adam", {}, 0),
        ("AdamW", {}, 0),
        ("RMSprop", {}, 1),
        ("Adagrad", {}, 0),
    ],
)
def test_multi_tensor_calls_are_about_as_few_as_torchs(name, options, extra):
    ours = second_step(partial(getattr(wf, name), backend="torch", **options), 30)
    theirs = second_step(partial(getattr(torch.optim, name), foreach=True, **options), 30)
    assert 0 < ours.calls.total() <= theirs.calls.total() + extra


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_calls_do_not_grow_with_the_number_of_tensors(name):
    state_dtype = torch.int8 if len(name) % 2 else torch.float32
    build = partial(OPTIMIZERS[name], backend="torch", state_dtype=state_dtype, max_grad_norm=1)
    assert second_step(build, 30).calls.total() == second_step(build, 3).calls.total()


def test_a_device_that_cannot_be_read_is_stepped_without_waiting():
    assert 0 < second_step(partial(wf.AdamW, ema=0.9), 3, device="meta").calls.total() < 15


def test_no_copy_to_a_device_outlives_its_source():
    step = second_step(partial(wf.Adam, state_dtype=torch.int8), 3, device="meta")
    assert step.calls["_to_copy.default"] > 0
    assert step.unfinished_copies == 0


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_temporaries_do_not_grow_with_a_tensor(state_dtype, small_pieces):
    small_pieces()
    build = partial(wf.AdamW, backend="torch", state_dtype=state_dtype, max_grad_norm=1, ema=0.9)
    small, large = (second_step(build, shape=(rows, PIECE)).peak for rows in (8, 16))
    assert 0 < large == small


@pytest.mark.parametrize("options", [{"backend": "eager"}, {"constraint": wf.L2Ball()}])
def test_small_state_lowers_the_peak_even_where_tensors_go_in_one_piece(options, small_pieces):
    small_pieces()
    count, peaks = 16 * PIECE, []
    for dtype in STATE_DTYPES:
        build = partial(wf.Adam, **{"backend": "torch", "state_dtype": dtype} | options)
        peaks.append(second_step(build, shape=(count,)).peak / count + 2 * dtype.itemsize)
    assert peaks == sorted(peaks, reverse=True)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float32, {"state_dtype": torch.int8}),
        (torch.float32, {"state_dtype": torch.int8, "backend": "eager"}),
        (torch.bfloat16, {"state_dtype": torch.bfloat16, "ema": 0.9}),
        (torch.complex64, {"state_dtype": torch.int8}),
    ],
)
def test_pieces_give_the_same_bits(dtype, options, small_pieces):
    def run():
        params = parameters((0,), (7, 15, 13, 11), (30,), dtype=dtype)
        params[1].data = params[1].data.to(memory_format=torch.channels_last)
        optimizer = wf.Adam(params, **{"backend": "torch"} | options)
        feed(optimizer, 3)
        return snapshot(optimizer)

    in_one = run()
    small_pieces()
    identical(run(), in_one)


def test_sums_and_lists_span_the_pieces(small_pieces):
    def run():
        options = {"sparsity": wf.Sparsity(0.8, 4), "max_grad_norm": 1, "backend": "torch"}
        return feed(wf.Adam(parameters((90, 101), (40, 50), dtype=torch.float64), **options), 4)

    in_one = run()
    small_pieces()
    torch.testing.assert_close(run(), in_one, rtol=1e-9, atol=0)
