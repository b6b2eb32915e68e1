"""`wolfling reproduce channels` and its rival, on a tiny network."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import zoo

import wolfling as wf
from wolfling.lab import models
from wolfling.studies.reproduce import narrow_models
from wolfling.studies.reproduce.study import Study
from wolfling.studies.reproduce.torch_pruning import TorchPruning

pytest.importorskip("torch_pruning")


def test_torch_pruning_reaches_our_widths_and_keeps_the_moments_of_what_remains():
    model, example = zoo.build("resnet")
    ours = wf.shrink(wf.prune(model, 0.5, by="filter", data=[example]), example)
    optimizer = TorchPruning(model, example, 0.5, total_steps=4, lr=0, cuts=1)
    model(example).square().sum().backward()
    optimizer.step()
    gradient = model[0][1].weight.grad
    optimizer.step()
    assert [p.shape for p in model.parameters()] == [p.shape for p in ours.parameters()]
    kept = torch.isin(zoo.build("resnet")[0][0][1].weight, model[0][1].weight)
    moment = optimizer.state[model[0][1].weight]["exp_avg"]
    torch.testing.assert_close(moment, (1 - 0.9**2) * gradient[kept])


def test_the_study_trains_each_method_and_a_narrow_network(toy, tmp_path):
    task = replace(toy, model=partial(models.mlp, 4, 40, 40, 2), epochs=10)
    study = Study("channels", 1, tmp_path)
    narrow_models.run_accuracy(study, task, narrow_models.Case(0.5, [1e-2], [1e-2], []))
    outcomes = [outcome for outcomes in study.data.values() for outcome in outcomes]
    sizes = [outcome.runs[0].state_bytes for outcome in outcomes]
    assert [outcome.name for outcome in outcomes][:2] == ["Sparsity by channels", "Torch-Pruning"]
    assert sizes[1] == sizes[3] < sizes[2] / 2
    assert all(outcome.runs[0].test["accuracy"] > 80 for outcome in outcomes)
