"""`Sparsity` covers weight matrices alone, however the optimizer is given them."""

import pytest
import torch
from support import feed, identical
from torch import nn

import wolfling as wf

WAYS = {
    "model": lambda model: model,
    "generator": lambda model: model.parameters(),
    "named list": lambda model: list(model.named_parameters()),
    "unnamed groups": lambda model: [
        {"params": [param]} for param in model.parameters() if param.requires_grad
    ],
}
every_way = pytest.mark.parametrize("give", WAYS.values(), ids=WAYS)


class Mixer(nn.Module):
    """It has a state space model's decays, a bias for each position, and complex filters."""

    def __init__(self):
        super().__init__()
        self.A_log = nn.Parameter(torch.arange(1, 17.0).log().repeat(80, 1))
        self.position_bias = nn.Parameter(torch.randn(40, 40))
        self.filters = nn.Parameter(torch.randn(40, 40, dtype=torch.complex64))
        self.norm = nn.LayerNorm([32, 8, 8])
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(40, 40))
        self.body, self.classifier = nn.Linear(40, 40), nn.Linear(40, 40)


@every_way
def test_gains_biases_and_weight_norm_stay_dense(give):
    model = Mixer()
    feed(wf.AdamW(give(model), sparsity=wf.Sparsity(0.9, 0, exclude="classifier")), 1)
    assert [name for name, param in model.named_parameters() if not param.all()] == ["body.weight"]
    assert model.body.weight.count_nonzero() == 160


def test_the_layers_of_a_group_that_is_added_are_known_too():
    first, second = nn.Linear(40, 40), Mixer()
    optimizer = wf.AdamW(first, sparsity=wf.Sparsity(0.9, 0))
    optimizer.add_param_group({"params": list(second.parameters())})
    feed(optimizer, 1)
    assert second.norm.weight.all()
    assert not second.body.weight.all()


def test_fixed_zeros_do_not_hold_a_gain():
    model = Mixer()
    assert not model.A_log.all()
    feed(wf.AdamW(list(model.parameters()), sparsity="fixed"), 1)
    assert model.A_log.all()


class Adapted(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.base = nn.Linear(100, 80).requires_grad_(False)
        self.add_module(first, nn.Linear(100, 16, bias=False))
        self.add_module(second, nn.Linear(16, 80, bias=False))


@every_way
@pytest.mark.parametrize("names", [("lora_A", "lora_B"), ("down", "up")])
def test_a_low_rank_adapter_is_refused_unless_it_is_excluded(give, names):
    model = nn.Sequential(Adapted(*names), nn.Linear(80, 80))
    with pytest.raises(ValueError, match=rf"0\.{names[0]}\.weight .* Merge the adapters"):
        wf.AdamW(give(model), sparsity=wf.Sparsity(0.9, 0))
    feed(wf.AdamW(give(model), sparsity=wf.Sparsity(0.9, 0, exclude=Adapted)), 1)
    assert model[1].weight.count_nonzero() == 640


def test_a_bottleneck_after_a_frozen_layer_is_no_adapter():
    model = nn.Sequential(nn.Linear(80, 80), nn.Linear(80, 20), nn.Linear(20, 80))
    model[0].requires_grad_(False)
    feed(wf.AdamW(model, sparsity=wf.Sparsity(0.5, 0, uniform=True)), 1)
    assert model[1].weight.count_nonzero() == 800


def test_channels_of_a_second_model_get_a_ramp_of_their_own():
    def sparse_group(width):
        model = nn.Sequential(nn.Linear(30, width), nn.Linear(width, 30))
        sparsity = wf.Sparsity(0.5, 0, by=wf.channels(model, torch.ones(1, 30)))
        return model, {"params": model.parameters(), "sparsity": sparsity}

    (first, group), (second, added) = sparse_group(64), sparse_group(48)
    (optimizer := wf.AdamW([group])).add_param_group(added)
    feed(optimizer, 1)
    identical([int(model[1].weight.any(0).sum()) for model in (first, second)], [32, 24])


def test_by_channel_a_gain_with_several_dimensions_is_not_zeroed():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv1d(8, 32, 3, padding=1), nn.Conv1d(32, 8, 3)
            self.gain = nn.Parameter(torch.ones(32, 5))

        def forward(self, x):
            return self.second(self.gain * self.first(x))

    model = Scaled()
    sparsity = wf.Sparsity(0.5, 0, by=wf.channels(model, torch.randn(2, 8, 5)))
    feed(wf.AdamW(model, sparsity=sparsity), 1)
    assert model.gain.all()
    assert model.second.weight.flatten(2).any(2).any(0).sum() == 16


def test_the_search_for_the_layers_runs_no_other_modules_code():
    class Unrelated(nn.Module):
        def named_parameters(self, *args, **kwargs):
            raise NotImplementedError

    others, model = [Unrelated(), object.__new__(nn.Linear)], Mixer()
    feed(wf.AdamW(list(model.parameters()), sparsity=wf.Sparsity(0.9, 0)), 1)
    assert model.norm.weight.all()
    del others
