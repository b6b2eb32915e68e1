"""`step_in_backward`."""

import warnings

import pytest
import torch
from support import identical, noise, some_builds
from torch import nn
from torch.utils.checkpoint import checkpoint

import wolfling as wf


def tied_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3))
    model[2].weight = model[0].weight
    return model


def backward(model, step=0, **options):
    model(noise((5, 8), step)).square().mean().backward(**options)


@some_builds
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


class Recomputed(torch.autograd.Function):
    """A home-made checkpoint."""

    @staticmethod
    def forward(ctx, layer, x):
        ctx.layer, ctx.x = layer, x.detach().requires_grad_()
        return layer(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.layer(ctx.x).backward(gradient)
        return None, ctx.x.grad


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


TWO_USES = {
    "both inside": lambda layer, x: reentrant(layer, reentrant(layer, x)),
    "inside, then outside": lambda layer, x: layer(reentrant(layer, x)),
    "outside, then inside": lambda layer, x: reentrant(layer, layer(x)),
    "nested": lambda layer, x: reentrant(lambda y: layer(reentrant(layer, y)), x),
    "home-made": lambda layer, x: layer(Recomputed.apply(layer, x)),
    "not reentrant": lambda layer, x: layer(checkpoint(layer, x, use_reentrant=False)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("uses", TWO_USES)
def test_a_layer_that_checkpoints_share_takes_one_step(uses):
    def train(early):
        layer = tied_model()[:2]
        optimizer = wf.Adam(layer.parameters(), lr=0.1)
        if early:
            wf.step_in_backward(optimizer)
        for step in range(3):
            TWO_USES[uses](layer, noise((5, 8), step).requires_grad_()).square().sum().backward()
            if not early:
                optimizer.step()
                optimizer.zero_grad()
        return layer.state_dict()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        identical(train(early=True), train(early=False))
    is_told = any("use_reentrant=False" in str(one.message) for one in caught)
    assert is_told == (uses != "not reentrant")
