"""`Sparsity(by="block")`, and the blocks' sums, on any width and layout."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FASTEST, feed, identical, noise, parameters, params_of, snapshot
from torch import nn

import wolfling as wf
from wolfling.sparsity import block_sums, spread_blocks, zero_smallest_blocks


def kept_blocks(weight, axis=1):
    """Tell for each block whether it is kept, having checked that none is kept in part."""
    blocks = (weight != 0).split(4, axis)
    assert all(torch.equal(block.any(axis), block.all(axis)) for block in blocks)
    return torch.stack([block.any(axis) for block in blocks], axis)


def laid_out(tensor, order):
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)


@given(st.data(), st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 17, 70]), min_size=2, max_size=3))
def test_sums_and_their_spread_are_right_in_any_shape_and_layout(data, shape):
    axis = data.draw(st.integers(0, len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    dtype = data.draw(st.sampled_from([torch.float32, torch.float32, torch.float64]))
    values = laid_out((8 * noise(shape, 0, dtype)).round(), order)
    expected = torch.stack([block.sum(axis) for block in values.split(4, axis)], axis)
    identical(block_sums(values, axis), expected)
    spread = expected.repeat_interleave(4, axis).narrow(axis, 0, shape[axis])
    for blocks in (expected, laid_out(expected, order)):
        identical(spread_blocks(blocks, values, axis), spread)


class TransposedLinear(nn.Module):
    """It is stored as GPT-2's dense layers are, and goes by their name."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(noise((30, 50), 0))


TransposedLinear.__module__, TransposedLinear.__name__ = "transformers.pytorch_utils", "Conv1D"


def test_blocks_run_along_each_layers_inputs_and_spare_a_table(backend):
    layers = {
        nn.Linear(43, 30): 1,
        nn.Conv2d(10, 16, 3): 1,
        nn.Conv2d(10, 16, 3).to(memory_format=torch.channels_last): 1,
        nn.Conv2d(128, 128, 3, groups=128): 1,
        nn.ConvTranspose1d(22, 18, 3): 0,
        TransposedLinear(): 0,
    }
    model = nn.ModuleList([*layers, table := nn.Embedding(50, 40)])
    optimizer = wf.AdamW(model, sparsity=wf.Sparsity(0.8, 4, by="block"), backend=backend)
    feed(optimizer, 3)
    kept = torch.cat([kept_blocks(layer.weight, axis).flatten() for layer, axis in layers.items()])
    assert (~kept).sum() == round(0.8 * len(kept))
    assert table.weight.all()
    assert optimizer.backends() == {FASTEST if backend == "auto" else "torch"}


def test_any_layout_and_thread_count_give_the_same_weights():
    def train(order, threads=1):
        torch.set_num_threads(threads)
        params = [nn.Parameter(laid_out(x.detach(), order)) for x in parameters((70, 66, 9))]
        return feed(wf.Adam(params, sparsity=wf.Sparsity(0.8, 4, by="block")), 3)

    identical(train((0, 1, 2), threads=3), expected := train((0, 1, 2)))
    for order in ((0, 2, 1), (1, 0, 2), (2, 1, 0)):
        torch.testing.assert_close(train(order), expected)


@pytest.mark.parametrize(
    ("make", "options", "dtype"),
    [
        (wf.AdamW, {"state_dtype": torch.int8, "ema": 0.9}, torch.bfloat16),
        (wf.Muon, {}, torch.float32),
        (wf.FWAdaBound, {"backend": "eager"}, torch.float32),
    ],
)
def test_a_run_resumes_bit_for_bit(make, options, dtype):
    sparsity = wf.Sparsity(0.75, 6, by="block", uniform=True)
    optimizer = make(parameters((40, 38), (7,), dtype=dtype), sparsity=sparsity, **options)
    feed(optimizer, 2)
    resumed = make(copy.deepcopy(params_of(optimizer)), **options)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    weight, _ = feed(optimizer, range(2, 5))
    feed(resumed, range(2, 5))
    identical(snapshot(resumed), snapshot(optimizer))
    assert kept_blocks(weight).sum() == 100


def test_ties_go_to_the_earliest_blocks_and_each_tensor_keeps_one():
    params = [nn.Parameter(torch.ones(40, 40)) for _ in range(2)]
    optimizer = wf.Adam(params, lr=0.01, sparsity=wf.Sparsity(0.9, 0, by="block"))
    first, second = feed(optimizer, 1, torch.ones_like)
    assert kept_blocks(first).flatten().nonzero().flatten().tolist() == list(range(79))
    assert kept_blocks(second).flatten().nonzero().flatten().tolist() == [0]


def test_a_tensor_at_a_rate_of_zero_keeps_its_blocks_and_the_level_stays_exact():
    groups = [{"params": parameters((60, 48))}, {"params": parameters((40, 40))}]
    optimizer = wf.Adam(groups, sparsity=wf.Sparsity(0.5, 4, by="block"))
    before = feed(optimizer, 1)[1].clone()
    groups[1]["lr"] = 0.0
    moved, unmoved = feed(optimizer, 1)
    identical(unmoved, before)
    assert kept_blocks(moved).sum() + kept_blocks(unmoved).sum() == 560


def test_a_checkpoint_with_a_wrong_axis_is_refused():
    optimizer = wf.Adam(parameters((40, 40)), sparsity=wf.Sparsity(0.5, 4, by="block"))
    saved = optimizer.state_dict()
    saved["param_groups"][0]["sparsity_input_axes"] = [2]
    with pytest.raises(ValueError, match="does not list an axis"):
        optimizer.load_state_dict(saved)


def test_in_one_shot_the_blocks_with_the_least_norms_go():
    weight = noise((30, 10, 3), 0)
    norms = torch.stack([block.double().norm(dim=1) for block in weight.split(4, 1)], 1)
    zero_smallest_blocks({weight: 1}, 0.6)
    assert torch.equal(kept_blocks(weight), norms > norms.flatten().kthvalue(162).values)
