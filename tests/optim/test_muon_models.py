"""Muon on models whose layers store their outputs otherwise, and checkpoints of other groupings."""

import copy
from pathlib import Path

import pytest
import torch
from muon_models import MODELS, HeadFirst, TwoHeads, decay, train
from support import identical, snapshot
from torch import nn

import wolfling as wf

STORED = torch.load(Path(__file__).parent / "checkpoints/format-2-muon.pt", weights_only=True)


def orthogonalized(model, optimizer):
    found = {p for group in optimizer.param_groups if group["use_muon"] for p in group["params"]}
    return [name for name, param in model.named_parameters() if param in found]


def move_of(layer, grad, give=lambda model: model, **options):
    """The first move of a layer's weight, where it lies between two others."""
    model = nn.Sequential(nn.Conv1d(2, 2, 1), layer, nn.Conv1d(2, 2, 1))
    model, optimizer = copy.deepcopy((model, wf.Muon(give(model), weight_decay=0, **options)))
    before, model[1].weight.grad = model[1].weight.detach().clone(), grad
    optimizer.step()
    return model[1].weight.detach() - before


@pytest.mark.parametrize("give", [lambda model: model, wf.muon_groups])
def test_a_transposed_convolution_moves_as_the_convolution_with_its_outputs(give, backend):
    grad = torch.randn(6, 20, 3)
    expected = move_of(nn.Conv1d(6, 20, 3), grad.transpose(0, 1).contiguous())
    found = move_of(nn.ConvTranspose1d(6, 20, 3), grad, give, backend=backend)
    torch.testing.assert_close(found, expected.transpose(0, 1), atol=2e-6, rtol=0)


def test_gpt2s_dense_layer_moves_as_a_linear_one():
    from transformers.pytorch_utils import Conv1D

    grad, options = torch.randn(6, 20), {"adjust_lr_fn": "original", "block_rows": 10}
    expected = move_of(nn.Linear(6, 20), grad.T.contiguous(), **options)
    found = move_of(Conv1D(20, 6), grad, **options)
    torch.testing.assert_close(found, expected.T, atol=2e-6, rtol=0)


def test_a_stack_of_experts_takes_adamw():
    experts = nn.Module()
    experts.weight = nn.Parameter(torch.randn(4, 8, 8))
    model = nn.Sequential(nn.Linear(8, 8), experts, nn.Linear(8, 2))
    assert orthogonalized(model, wf.Muon(model)) == ["0.weight"]


@pytest.mark.parametrize("example", [None, torch.ones(1, 5)])
def test_every_head_takes_adamw(example):
    model = TwoHeads()
    optimizer = wf.Muon(model, example=example)
    assert orthogonalized(model, optimizer) == ["body.0.weight", "body.2.weight"]


def test_an_example_needs_the_model():
    with pytest.raises(ValueError, match="the model itself"):
        wf.Muon(TwoHeads().parameters(), example=torch.ones(1, 5))


@pytest.mark.parametrize("give", [lambda model: model, wf.muon_groups])
@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_of_release_0_2_0_goes_on_in_its_own_groups(name, give):
    saved, model = copy.deepcopy(STORED[name]), MODELS[name]()
    schedule = decay(optimizer := wf.Muon(give(model)))
    for part, key in ((model, "model"), (optimizer, "optimizer"), (schedule, "schedule")):
        part.load_state_dict(saved[key])
    train(model, optimizer, schedule, range(3, 6))
    for key, expected in saved["later"].items():
        if (name, key) != ("decoder", "1.weight"):  # Its rows were its inputs.
            torch.testing.assert_close(model.state_dict()[key], expected, atol=1e-5, rtol=0)


def test_a_grouping_that_was_loaded_is_saved_again():
    first, second = HeadFirst(), HeadFirst()
    (loaded := wf.Muon(first)).load_state_dict(STORED["head first"]["optimizer"])
    (again := wf.Muon(second)).load_state_dict(copy.deepcopy(loaded).state_dict())
    assert orthogonalized(second, again) == ["head.weight", "first.weight"]
    again.load_state_dict(wf.Muon(first).state_dict())
    assert orthogonalized(second, again) == ["first.weight", "last.weight"]


def test_a_dense_checkpoint_of_another_grouping_can_start_a_sparse_run():
    model = TwoHeads()
    optimizer = wf.Muon(model, sparsity=wf.Sparsity(0.5, 0, min_size=30, exclude="body.0"))
    optimizer.load_state_dict(STORED["two heads"]["optimizer"])
    train(model, optimizer, decay(optimizer), range(2))
    assert [int((model.body[i].weight == 0).sum()) for i in (0, 2)] == [0, 32]


def test_a_refused_checkpoint_leaves_the_grouping_as_it_was():
    model, saved = TwoHeads(), copy.deepcopy(STORED["two heads"]["optimizer"])
    schedule = decay(optimizer := wf.Muon(model))
    train(model, optimizer, schedule, range(1))
    before = snapshot(optimizer)
    saved["param_groups"][1]["momentum"] = 7
    with pytest.raises(ValueError, match="momentum"):
        optimizer.load_state_dict(saved)
    identical(snapshot(optimizer), before)
    train(model, optimizer, schedule, range(1))
    assert orthogonalized(model, optimizer) == ["body.0.weight", "body.2.weight"]
