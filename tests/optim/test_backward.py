"""`step_in_backward`."""

import warnings

import pytest
import torch
from support import every_build, identical, noise
from torch import nn

import wolfling as wf


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
    model[2].weight = model[0].weight
    return model


def backward(model, step=0, **options):
    model(noise((5, 8), step)).square().mean().backward(**options)


@every_build
def test_the_weights_are_those_of_the_ordinary_loop(build):
    def train(early):
        model = tied_model()
        model[3].requires_grad_(False)
        optimizer = build(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        if early:
            wf.step_in_backward(optimizer)
        for step in range(5):
            model[3].requires_grad_(step > 1)
            backward(model, step)
            if early:
                assert not any(type(param.grad) is torch.Tensor for param in model.parameters())
            else:
                optimizer.step()
                optimizer.zero_grad()
            schedule.step()
        return model.state_dict()

    with warnings.catch_warnings(action="error", category=UserWarning):
        identical(train(early=True), train(early=False))


def test_closing_it_restores_ordinary_steps():
    model = tied_model()
    optimizer = wf.Adam(model.parameters())
    with wf.step_in_backward(optimizer):
        backward(model)
        optimizer.step()
    backward(model)
    assert all(param.grad is not None for param in model.parameters())
    assert optimizer.state[model[0].weight]["step"] == 1


@pytest.mark.filterwarnings("ignore:Using backward")
def test_it_refuses_what_it_cannot_do():
    model = tied_model()
    optimizer = wf.Adam(model.parameters())
    with pytest.raises(TypeError, match="wolfling optimizer"):
        wf.step_in_backward(torch.optim.Adam(model.parameters()))
    wf.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="already"):
        wf.step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="before adding a group"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    backward(model)
    backward(model)
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="create_graph"):
        backward(model, create_graph=True)


@pytest.mark.parametrize("late", ["clip", "scale"])
def test_what_comes_too_late_raises_an_error(late):
    model, scaler = tied_model(), torch.amp.GradScaler("cpu")
    optimizer = wf.SGD(model.parameters(), lr=1e-9)
    with wf.step_in_backward(optimizer):
        scaler.scale(model(noise((5, 8), 0)).sum()).backward()
        with pytest.raises(RuntimeError, match="too late to clip, unscale"):
            nn.utils.clip_grad_norm_(model.parameters(), 1) if late == "clip" else scaler.step(
                optimizer
            )
        optimizer.zero_grad(set_to_none=False)
    assert all(param.grad is None for param in model.parameters())


@pytest.mark.parametrize(
    "option", [{"max_grad_norm": 1}, {"sparsity": wf.Sparsity(0.5, 9, min_size=0)}]
)
def test_what_needs_every_gradient_is_refused(option):
    with pytest.raises(ValueError, match="needs all the gradients at once"):
        wf.step_in_backward(wf.Adam(tied_model().parameters(), **option))
