"""`shrink` on models that do more than their example shows."""

import copy

import pytest
import torch
import zoo
from torch import nn
from torch.nn.utils import prune

import wolfling as wf
from wolfling.compress.structured import rules
from wolfling.compress.structured.labels import Labels
from wolfling.model.operations import Operation

pytestmark = pytest.mark.filterwarnings("ignore:shrink left")

WIDTHS = {
    "second_method": [64],
    "early_exit": [48],
    "streaming": [32, 48],
    "wide_norm": [16],
    "one_key_head": [4],
    "experts": [32, 32, 32, 32],
    "one_token": [32, 48, 48],
}


def halved(model, *examples, **options):
    """Return the model with half of each group dead, and that model shrunk."""
    found = wf.channels(model, *examples)
    pruned = wf.prune(model, 0.5, by=found, data=[examples[:1]], min_size=0, **options)
    return pruned, wf.shrink(pruned, *examples)


def widths(model, *examples):
    return [group.width for group in wf.channels(model, *examples)]


@zoo.every_unusual_model
def test_every_group_halves_and_all_uses_give_the_same(name, tmp_path):
    model, example = zoo.build(name)
    uses = zoo.other_uses(name)
    examples = [example, uses[1]] if name == "second_method" else [example]
    pruned, small = halved(model, *examples)
    assert widths(model, *examples) == WIDTHS[name]
    assert [2 * width for width in widths(small, *examples)] == WIDTHS[name]
    zoo.assert_alike(small, pruned, uses)
    wf.save_pruned(small, tmp_path / "small")
    zoo.assert_alike(wf.load_pruned(model, tmp_path / "small"), pruned, uses)


def test_each_example_adds_its_path():
    class Routed(zoo.EarlyExit):
        def forward(self, x, route):
            return super().forward(x, early=route == "short")

    model, x = Routed(), torch.randn(4, 40)
    assert widths(model, (x, "long")) == [48, 48]
    pruned, small = halved(model, (x, "long"), {"x": x, "route": "short"})
    assert small.head.in_features == 24
    zoo.assert_alike(small, pruned, [lambda model: model(-x, "short")])


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_count_of_steps_is_varied_also_inside_a_wrapper(wrap):
    class Looped(zoo.EarlyExit):
        def forward(self, x, steps=1):
            hidden = self.first(x)
            for _ in range(steps):
                hidden = self.second(hidden).tanh()
            return self.head(hidden)

    model, x = wrap(Looped()), torch.randn(4, 40)
    assert widths(model, x) == [48]
    pruned, small = halved(model, x)
    zoo.assert_alike(small, pruned, [lambda model: model(x, steps=4)])


@pytest.mark.parametrize("convert", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_features_that_are_returned_as_other_numbers_stay(convert):
    model = zoo.Applied(
        lambda x, a, b: (b(a(x)), convert(a(x))), nn.Linear(4, 16), nn.Linear(16, 3)
    )
    assert widths(model, torch.randn(2, 4)) == []


def test_a_list_of_examples_gets_a_hint():
    with pytest.raises(TypeError, match="not in a list"):
        wf.channels(nn.Linear(4, 4), [torch.ones(4), torch.zeros(4)])


def test_a_computed_weight_does_not_keep_other_layers_whole():
    model, example = zoo.build("two_heads")
    prune.identity(model.body[0], "weight")
    assert "body.2" in [group.name for group in wf.channels(model, example)]


def test_features_that_an_argument_returns_stay_unless_the_example_rules_it_out():
    class Features(nn.Sequential):
        def forward(self, x, features=False):
            return self[0](x) if features else super().forward(x)

    model, x = Features(nn.Linear(4, 16), nn.Linear(16, 3)), torch.randn(2, 4)
    assert "they are outputs if features=True" in str(wf.channels(model, x))
    assert widths(model, (x, False)) == [16]


def test_channels_stay_if_they_fit_among_the_inputs_of_an_unreached_layer():
    model = nn.Sequential(nn.Linear(4, 16), nn.Linear(16, 24), nn.Linear(24, 3))
    model[2].side = nn.Linear(16 + 4, 2)
    found = wf.channels(model, torch.randn(2, 4))
    assert [group.name for group in found] == ["1"]
    reasons = {name: reason for name, _, reason in found.whole}
    assert reasons["0"] == "2.side, which the example does not reach, may read them"
    assert reasons["2.side"] == "the example does not reach it"


class Unrolled(nn.Module):
    """A recurrence whose number of steps is not an axis of its input."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.RNNCell(4, 16), nn.Linear(16, 3)

    def forward(self, x, steps):
        state = None
        for _ in range(steps):
            state = self.cell(x, state)
        return self.head(state)


def test_channels_stay_if_a_layer_that_met_only_zeros_may_read_them():
    model, x = Unrolled(), torch.randn(2, 4)
    model.head.weight.data[:, :8] = 0
    with pytest.warns(UserWarning, match="weight_hh, to which the example feeds only a constant"):
        small = wf.shrink(model, (x, 1))
    zoo.assert_alike(small, model, [lambda model: model(x, 5)])
    assert widths(model, (x, 2)) == [16]


def test_a_decoder_that_starts_from_an_encoders_state_and_gets_one_token():
    class Translator(nn.Sequential):
        def forward(self, source, target):
            return self[2](self[1](target, self[0](source)[1])[0])

    model = Translator(nn.GRU(4, 16), nn.GRU(4, 16), nn.Linear(16, 3))
    pruned, small = halved(model, (torch.randn(3, 1, 4), torch.randn(1, 1, 4)))
    assert small[1].hidden_size == 8
    x = torch.randn(6, 2, 4)
    zoo.assert_alike(small, pruned, [lambda model: model(x, -x)])


def test_what_one_call_leaves_for_the_next_is_followed():
    class Echo(nn.Sequential):
        last = None

        def forward(self, x):
            hidden = self[0](x) + (0 if self.last is None else self[2](self.last))
            self.last = hidden
            return self[1](hidden)

    model, x = Echo(nn.Linear(4, 16), nn.Linear(16, 3), nn.Linear(16, 16)), torch.randn(2, 4)
    pruned, small = halved(model, x)
    assert small.last is None
    assert small[2].in_features == 8
    zoo.assert_alike(small, pruned, [lambda model: [model(x), model(-x), model(x)]])


def test_a_blank_example_does_not_hide_a_difference():
    spread = zoo.Applied(lambda x: x + torch.tensor(max(x[0].tolist())))
    model = nn.Sequential(nn.Linear(4, 16, bias=False), spread, nn.Linear(16, 3))
    model[2].weight.data[:, 1:] = 0
    assert wf.shrink(model, torch.zeros(2, 4))[0].out_features == 16


def test_a_new_lora_keeps_its_rank_and_learns_after_shrinking():
    model, example = zoo.build("lora")
    for adapter in (model[0], model[2]):
        nn.init.zeros_(adapter.lora_B.weight)
    model[4].weight.data[:, :40] = 0
    small = wf.shrink(model, example)
    assert small[2].lora_B.weight.shape == (40, 16)
    assert small[0].lora_B.weight.shape == (80, 16)
    small(example).sum().backward()
    assert small[2].lora_B.weight.grad.any(0).all()


def test_a_moving_average_of_a_pruned_model_gets_a_warning_whose_remedy_works(recwarn):
    model, example = zoo.build("two_heads")
    found = wf.channels(model, example)
    average = copy.deepcopy(pruned := wf.prune(model, 0.75, by=found))
    for weight, first in zip(average.parameters(), model.parameters(), strict=True):
        weight.detach().lerp_(first.detach(), 0.01)
    with pytest.warns(UserWarning, match="96 of 128 channels whose weights are nearly"):
        wf.shrink(average, example)
    for other in (model, pruned, wf.prune(average, 0.75, by=found)):
        small = wf.shrink(other, example)
    assert small.boxes.in_features == 16
    assert not recwarn


def test_every_layer_is_in_a_group_or_in_the_table():
    model, example = zoo.build("transformer_encoder")
    model.append(zoo.Experts(30, stacked=True)).append(nn.Linear(30, 30))
    nn.utils.parametrizations.spectral_norm(model[-1])
    found = wf.channels(model, example)
    listed = {*found.shapes, *(whole.name for whole in found.whole)}
    for name, weight in model.named_parameters():
        assert weight.ndim < 2 or name in listed or name.removesuffix(".weight") in listed


def test_a_dense_layer_that_is_one_operation_as_on_mps():
    first, second = nn.Linear(4, 6), nn.Linear(6, 3)
    labels, x = Labels(dict(nn.Sequential(first, second).named_parameters())), torch.randn(2, 5, 4)
    for layer in (first, second):
        arguments, x = (x, layer.weight, layer.bias), layer(x)
        rules.apply(labels, Operation("linear", arguments, {}, x, arguments[0].shape))
    made, [bias], read = labels.own["0.weight"][0], labels.own["0.bias"], labels.own["1.weight"][1]
    assert labels.find(made).tolist() == labels.find(bias).tolist() == labels.find(read).tolist()
    assert labels.is_removable(made)
    assert labels.writes[made].all()
    assert labels.reads[read].all()
