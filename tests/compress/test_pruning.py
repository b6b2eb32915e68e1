"""`prune`, against `torch.nn.utils.prune` and a plain sort."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as reference

from wolfling.compress import prune


def large(model):
    return {n: p for n, p in model.named_parameters() if p.ndim >= 2 and p.numel() > 1024}


def test_it_matches_torchs_global_pruning(build):
    model, _ = build()
    holder = nn.ParameterList(p.detach().contiguous().clone() for p in large(model).values())
    names = [str(index) for index in range(len(holder))]
    reference.global_unstructured(
        [(holder, n) for n in names], reference.L1Unstructured, amount=0.9
    )
    masks = {key: getattr(holder, f"{n}_mask") for key, n in zip(large(model), names, strict=True)}
    expected = {name: p * masks.get(name, 1) for name, p in model.named_parameters()}
    torch.testing.assert_close(dict(prune(model, 0.9).named_parameters()), expected, rtol=0, atol=0)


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
    before, after = (
        torch.cat([p.double().flatten() for p in model])
        for model in (tensors, prune(nn.ParameterList(tensors), sparsity, min_size=0))
    )
    expected = before.clone()
    expected[before.abs().argsort(stable=True)[: round(sparsity * len(before))]] = 0
    assert torch.equal(after, expected)


def test_filters_match_torchs_structured_pruning_and_spare_the_output_layer():
    model = nn.Sequential(nn.Conv2d(8, 20, 3), nn.Flatten(), nn.Linear(60, 40), nn.Linear(40, 30))
    pruned = prune(model, 0.75, by="filter")
    for layer in (model[0], model[2]):
        reference.remove(reference.ln_structured(layer, "weight", 0.75, n=2, dim=0), "weight")
    torch.testing.assert_close(pruned.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_every_layer_keeps_a_filter_and_a_tied_embedding_keeps_its_tokens():
    model = nn.Sequential(nn.Embedding(40, 40), *(nn.Linear(40, 40) for _ in range(3)))
    model[1].weight = model[0].weight
    rows = [int(layer.weight.any(1).sum()) for layer in prune(model, 1, by="filter")]
    assert rows == [40, 40, 1, 40]


def test_excluded_layers_and_parameters_stay_whole():
    model = nn.Sequential(*(nn.Linear(40, 40) for _ in range(3)))
    pruned = prune(model, 0.5, exclude=[model[0], model[2].weight])
    assert [int(layer.weight.count_nonzero()) for layer in pruned] == [1600, 800, 1600]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sparsity": 95}, r"sparsity must be a number in \[0, 1\]"),
        ({"sparsity": float("nan")}, "sparsity must be"),
        ({"by": "channel"}, "by must be one of 'weight', 'filter'"),
        ({"by": "filter"}, "no hidden dense or convolutional weight"),
        ({"min_size": 1600}, "Lower min_size"),
        ({"exclude": ["weight"]}, "own layers and parameters"),
        ({"exclude": [nn.Linear(2, 2)]}, "own layers and parameters"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        prune(nn.Linear(40, 40), **{"sparsity": 0.5, **options})
