"""Each rival of `Sparsity` reaches its level, on the tensors that `Sparsity` covers."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from wolfling.lab import models
from wolfling.lab.compression.gradual import GradualPruning
from wolfling.lab.compression.pat import pruning_aware
from wolfling.lab.tasks import TASKS
from wolfling.lab.training import train
from wolfling.studies.reproduce import sparsity

RIVALS = {
    "magnitude": lambda model: GradualPruning(model, 0.8, 20, 1e-3),
    "lamp": lambda model: GradualPruning(model, 0.8, 20, 1e-3, score="lamp"),
    "pat": partial(pruning_aware, level=0.8, total_steps=20, lr=1e-3),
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


def test_the_study_divides_our_loss_by_the_best_rivals(results, toy, tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    task = replace(toy, model=partial(models.mlp, 4, 40, 40, 2), metric="loss")
    monkeypatch.setitem(TASKS, "lookup", lambda _: task)
    monkeypatch.setitem(sparsity.CASES, "lookup", sparsity.Case(0.99, [1e-2], [1e-2]))
    tables = results("reproduce", "sparsity", "--task", "lookup", "--seeds", 1, out=tmp_path)
    finalists, losses = (
        {row["optimizer"]: row["loss"]["mean"] for row in tables["tables"][title]}
        for title in ("toy", "toy, rivals")
    )
    dense, ours = finalists["AdamW"], finalists["Sparsity"]
    [row] = tables["tables"]["Ratios"]
    assert losses.keys() == {"magnitude", "lamp", "pat"}
    assert row["ratio"] == pytest.approx((ours - dense) / (min(losses.values()) - dense))
