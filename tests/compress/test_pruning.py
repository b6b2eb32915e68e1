"""`prune`, against `torch.nn.utils.prune`, the definition of LAMP and a plain sort."""

import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as reference

import wolfling as wf
from wolfling.compress import prune
from wolfling.sparsity.magnitudes import zero_smallest


def large(model):
    return {n: p for n, p in model.named_parameters() if p.ndim >= 2 and p.numel() > 1024}


def test_by_magnitude_it_matches_torchs_global_pruning(build):
    model, _ = build()
    holder = nn.ParameterList(p.detach().contiguous().clone() for p in large(model).values())
    names = [str(index) for index in range(len(holder))]
    reference.global_unstructured(
        [(holder, n) for n in names], reference.L1Unstructured, amount=0.9
    )
    masks = {key: getattr(holder, f"{n}_mask") for key, n in zip(large(model), names, strict=True)}
    expected = {name: p * masks.get(name, 1) for name, p in model.named_parameters()}
    zero_smallest(list(large(model).values()), 0.9, "magnitude")
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=0)


@zoo.every_model
def test_the_weights_of_least_lamp_score_go(name):
    model, example = zoo.build(name)
    pruned = prune(model, 0.8, data=[example], refit=False)
    scores = []
    for weight in large(model).values():
        squares, order = weight.detach().double().flatten().square().sort()
        scores.append((squares / squares.flip(0).cumsum(0).flip(0))[order.argsort()])
    scores = torch.cat(scores)
    removed = torch.cat([weight.flatten() == 0 for weight in large(pruned).values()])
    assert removed.sum() == round(0.8 * len(scores))
    assert scores[removed].max() <= scores[~removed].min() * (1 + 1e-6)
    assert all(output.isfinite().all() for output in zoo.run(pruned, example))


@pytest.mark.parametrize("scale", [2.0**-60, 2.0**-10, 2.0**70])
def test_a_tensors_scale_does_not_sway_what_it_loses(scale):
    model, _ = zoo.build("lstm")
    expected = [weight == 0 for weight in prune(model, 0.8).parameters()]
    model.table.weight.data *= scale
    assert all(map(torch.equal, expected, [w == 0 for w in prune(model, 0.8).parameters()]))


def test_zeros_go_first_so_a_sparse_model_stays_as_it_is():
    model, _ = zoo.build("lora")
    model[0].lora_B.weight.data.zero_()
    sparse = prune(model, 0.9)
    for level in (0.5, 0.9):
        torch.testing.assert_close(prune(sparse, level).state_dict(), sparse.state_dict())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.integers(-3, 3), min_size=1, max_size=12), min_size=1, max_size=4),
    st.floats(0, 1),
    st.permutations([torch.float32, torch.float64, torch.bfloat16, torch.float16]),
)
def test_exactly_the_smallest_go_despite_ties_and_mixed_types(rows, sparsity, dtypes):
    tensors = [
        torch.tensor([row], dtype=dtype) / 3 for row, dtype in zip(rows, dtypes, strict=False)
    ]
    before = torch.cat([p.double().flatten() for p in tensors])
    layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in tensors)
    for layer, tensor in zip(layers, tensors, strict=True):
        layer.weight = nn.Parameter(tensor)
    by_lamp = prune(layers, sparsity, min_size=0).parameters()
    zeros = max(round(sparsity * len(before)), (before == 0).sum())
    assert sum((p == 0).sum() for p in by_lamp) == zeros
    zero_smallest(tensors, sparsity, "magnitude")
    after = torch.cat([p.double().flatten() for p in tensors])
    expected = before.clone()
    kept = len(before) - round(sparsity * len(before))
    expected[before.abs().argsort(stable=True, descending=True)[kept:]] = 0
    assert torch.equal(after, expected)


def test_by_filter_the_channels_that_are_read_least_go():
    model = nn.Sequential(nn.Conv2d(8, 20, 3), nn.Flatten(), nn.Linear(20 * 3, 30))
    model[0].weight.data = nn.functional.normalize(model[0].weight.data, dim=(1, 2, 3))
    weakest = model[2].weight.view(30, 20, 3).norm(dim=(0, 2)).argsort()[:15]
    pruned = prune(model, 0.75, by="filter", data=[torch.randn(1, 8, 3, 5)])
    model[0].weight.data[weakest] = 0
    model[2].weight.data.view(30, 20, 3)[:, weakest] = 0
    torch.testing.assert_close(pruned.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_by_filter_outputs_keep_every_row_and_each_group_keeps_a_channel():
    model, example = zoo.build("two_heads")
    pruned = prune(model, 1, by="filter", data=[example])
    layers = pruned.classes, pruned.boxes, pruned.body[0], pruned.body[2]
    assert [int(layer.weight.any(1).sum()) for layer in layers] == [20, 24, 1, 1]


@pytest.mark.parametrize("name", ["resnet", "frozen"])
def test_by_filter_finds_the_channels_on_the_first_batch(name):
    model, example = zoo.build(name)
    expected = prune(model, 0.5, by=wf.channels(model, example), data=[example])
    by_data = prune(model, 0.5, by="filter", data=iter([example]))
    torch.testing.assert_close(by_data.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_by_filter_asks_for_data_unless_the_layers_state_their_input():
    model, example = zoo.build("frozen")
    found, expected = (prune(model, 0.5, by="filter", data=data) for data in (None, [example]))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"Pass data=.* or by=wf.channels\(model, example\)"):
        prune(zoo.build("two_heads")[0], 0.5, by="filter")


def test_by_filter_a_gain_that_covers_an_image_is_left_alone():
    model = nn.Sequential(nn.Conv2d(8, 20, 3), gate := nn.Identity(), nn.Conv2d(20, 5, 1))
    gate.gain = nn.Parameter(1 + torch.rand(20, 2, 2))
    gate.register_forward_hook(lambda gate, _, x: x / gate.gain)
    pruned = prune(model, 0.5, by="filter", data=[x := torch.randn(2, 8, 4, 4)])
    assert torch.equal(pruned[1].gain, gate.gain)
    assert wf.shrink(pruned, x)[1].gain.shape == (10, 2, 2)


def test_by_filter_a_group_that_touches_an_excluded_layer_stays_whole():
    model, example = zoo.build("two_heads")
    pruned = prune(model, 0.5, by="filter", data=[example], exclude="boxes")
    assert [int(pruned.body[i].weight.any(1).sum()) for i in (0, 2)] == [32, 64]


def test_the_channels_of_another_model_are_refused():
    with pytest.raises(ValueError, match="another model's"):
        prune(zoo.build("frozen")[0], 0.5, by=wf.channels(*zoo.build("two_heads")))


def test_excluded_layers_and_parameters_stay_whole():
    model = nn.Sequential(*(nn.Linear(40, 40) for _ in range(3)))
    pruned = prune(model, 0.5, exclude=[model[0], model[2].weight])
    assert [int(layer.weight.count_nonzero()) for layer in pruned] == [1600, 800, 1600]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 95}, r"sparsity must be a number in \[0, 1\]"),
        ({"sparsity": float("nan")}, "sparsity must be"),
        ({"by": "channel"}, "by must be one of 'weight', 'block', 'filter'"),
        ({"by": "filter"}, "no group of hidden channels"),
        ({"min_size": 1600}, "Lower min_size"),
        ({"exclude": ["wait"]}, "matches no parameter"),
        ({"exclude": [nn.Linear(2, 2)]}, "own layers and parameters"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        prune(nn.Linear(40, 40), **{"sparsity": 0.5, **options})
