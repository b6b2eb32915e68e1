"""`summary`, against the saved file and torch's count of operations."""

import pytest
import torch
import zoo
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import wolfling as wf
from wolfling.model.operations import unfused


@zoo.every_model
def test_the_totals_are_those_of_the_file_and_of_torchs_counter(name, tmp_path, capsys):
    model, example = zoo.build(name)
    with unfused(), FlopCounterMode(display=False) as counter:
        zoo.run(model, example)
    dense = wf.summary(model, example)
    assert dense.total.multiply_adds == pytest.approx(counter.get_total_flops() / 2, rel=0.02)
    assert capsys.readouterr().out == f"{dense}\n"

    pruned = wf.prune(model, 0.9, data=[example])
    wf.save_pruned(pruned, tmp_path / "model")
    found = wf.summary(pruned)
    assert found.total.bytes == (tmp_path / "model").stat().st_size
    assert found.total.nonzero == sum(p.count_nonzero() for p in pruned.parameters())
    assert list(found.tensors) == [key for key, _ in model.named_parameters()]
    assert found.total.multiply_adds is None


def test_each_nonzero_weight_counts_once_for_each_use():
    model = nn.Sequential(nn.Conv2d(8, 20, 3), nn.ConvTranspose2d(20, 30, 2), nn.Linear(4, 300))
    model = wf.prune(model, 0.7)
    found = wf.summary(model, torch.randn(2, 8, 5, 5)).tensors
    for index, uses in enumerate([2 * 9, 2 * 9, 2 * 30 * 4]):
        assert found[f"{index}.weight"].multiply_adds == uses * model[index].weight.count_nonzero()


class Masked(nn.Module):
    def forward(self, weight):
        return weight * (torch.arange(len(weight)) < 5).view(-1, 1)


@pytest.mark.parametrize(
    "mask",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.9),
        lambda layer: parametrize.register_parametrization(layer, "weight", Masked()),
    ],
)
def test_a_weight_behind_a_mask_counts_with_its_zeros(mask):
    mask(layer := nn.Linear(20, 50, bias=False))
    [counts] = wf.summary(layer, torch.randn(3, 20)).tensors.values()
    assert (counts.weights, counts.nonzero, counts.multiply_adds) == (1000, 100, 300)
