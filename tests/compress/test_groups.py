"""`sparse_groups` and `low_rank_groups`."""

from functools import partial

import pytest
import zoo
from torch import nn

import wolfling as wf
from wolfling.compress import low_rank_groups, sparse_groups


def balls(groups):
    return {p: group.get("constraint") for group in groups for p in group["params"]}


@zoo.every_model
@pytest.mark.parametrize("recipe", [sparse_groups, low_rank_groups])
def test_each_parameter_is_in_one_group_and_each_ball_applies(name, recipe):
    model, _ = zoo.build(name)
    groups = recipe(model, 0.9, lr=0.03, min_size=1100)
    members = [p for group in groups for p in group["params"]]
    assert sorted(map(id, members)) == sorted(map(id, model.parameters()))
    assert all(ball.covers(p) for p, ball in balls(groups).items() if ball)
    assert [group.get("lr") for group in groups] == [0.03] * (len(groups) - 1) + [None]


@pytest.mark.parametrize(("recipe", "multiple"), [(sparse_groups, 8), (low_rank_groups, 10)])
def test_the_default_rate_is_a_multiple_of_the_optimizers(recipe, multiple):
    optimizer = wf.Adam(recipe(nn.Linear(40, 40), 0.5), lr=5e-5)
    assert [group["lr"] for group in optimizer.param_groups] == [multiple * 5e-5, 5e-5]


def test_a_layer_of_16_times_the_size_keeps_4_times_the_weights():
    model = nn.Sequential(nn.Linear(400, 400), nn.Linear(100, 100), nn.Linear(100, 100))
    found = balls(sparse_groups(model, 0.9, exclude=[model[2]]))
    large, small = (found[layer.weight].fraction * layer.weight.numel() for layer in model[:2])
    assert large == pytest.approx(4 * small)
    assert large + small < 0.1 * 170_000
    assert found[model[2].weight] is None


@pytest.mark.parametrize("recipe", [sparse_groups, low_rank_groups])
def test_a_gain_with_three_dimensions_gets_no_ball(recipe):
    model, _ = zoo.build("wide_norm")
    found = balls(recipe(model, 0.8))
    assert found[model[3].weight]
    assert not any(found[parameter] for parameter in model[1].parameters())


def test_a_narrow_layer_is_free_and_the_others_share_the_rest_of_the_budget():
    model = nn.Sequential(*(nn.Linear(200, width, bias=False) for width in (200, 100, 6)))
    found = balls(low_rank_groups(model, (1200 + 10 * 700 + 1) / 61_200))
    assert [found[layer.weight].k(len(layer.weight)) for layer in model[:2]] == [10, 10]
    assert found[model[2].weight] is None


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (partial(sparse_groups, sparsity=1), r"sparsity must be a number in \[0, 1\)"),
        (partial(sparse_groups, sparsity=0.9, lr=-1), "lr must be"),
        (partial(low_rank_groups, budget=0.01), "is too small"),
    ],
)
def test_bad_options_are_named(recipe, message):
    with pytest.raises(ValueError, match=message):
        recipe(nn.Linear(40, 40))


def test_parameters_in_place_of_the_model_are_refused():
    with pytest.raises(TypeError, match=r"must be an nn\.Module, not generator"):
        sparse_groups(nn.Linear(40, 40).parameters(), 0.9)
