"""Each rival of `Sparsity` reaches its level, on the tensors that `Sparsity` covers."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from wolfling.lab.compression.gradual import GradualPruning
from wolfling.lab.compression.pat import pruning_aware
from wolfling.lab.training import train

RIVALS = {
    "magnitude": lambda model: GradualPruning(model, "weight", 0.8, 20, 1e-3),
    "lamp": lambda model: GradualPruning(model, "weight", 0.8, 20, 1e-3, score="lamp"),
    "pat": partial(pruning_aware, sparsity=0.8, steps=20, lr=1e-3),
}


@pytest.mark.parametrize("name", RIVALS)
def test_only_lamp_spares_a_layer_of_small_weights(toy, name):
    if name == "pat":
        pytest.importorskip("torchao")
    frozen, large, small = (nn.Conv2d(40, 40, 1) for _ in range(3))
    frozen.requires_grad_(False)
    large.weight.data *= 20
    image = nn.Unflatten(1, (40, 1, 1))
    model = nn.Sequential(nn.Linear(4, 40), image, frozen, large, small, nn.Flatten())
    model.to(memory_format=torch.channels_last)
    train(replace(toy, model=lambda: model), lambda _: RIVALS[name](model))
    kept = [int(layer.weight.count_nonzero()) for layer in (frozen, large, small)]
    assert kept[0] == 1_600
    assert kept[1] + kept[2] == 640
    assert kept[2] == (pytest.approx(320, abs=30) if name == "lamp" else 0)
