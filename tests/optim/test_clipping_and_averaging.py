"""`max_grad_norm=` and `ema=`, against torch's separate calls."""

import copy
import math

import pytest
import torch
from support import (
    ELEMENTWISE,
    ON_SETS,
    among,
    feed,
    identical,
    noise,
    parameters,
    params_of,
    snapshot,
)
from torch import nn

import wolfling as wf

full_precision_builds = pytest.mark.parametrize(
    "build",
    among(ELEMENTWISE, "SGD-auto-float32", "GSRMSprop-torch-float32", "FWAdaBound-auto-float32")
    + among(ON_SETS, "AdamW-torch-float32-L2Ball", "SGD-auto-float32-GroupKSupport"),
)


def two_groups():
    return [{"params": parameters()}, {"params": parameters((9, 2), dtype=torch.float64)}]


@full_precision_builds
def test_clipping_is_clip_grad_norm_over_all_groups(build):
    fused, separate = build(two_groups(), max_grad_norm=30), build(two_groups())
    for step, size in enumerate([1, 3, 0.1, 5]):
        for optimizer in (fused, separate):
            for param in params_of(optimizer):
                param.grad = size * noise(param.shape, step, param.dtype)
        params_of(fused)[1].grad = params_of(separate)[1].grad = None
        norm = nn.utils.clip_grad_norm_(params_of(separate), 30)
        fused.step()
        separate.step()
        assert fused.grad_norm == pytest.approx(norm.item(), rel=1e-5)
        identical(params_of(fused)[0].grad, size * noise((6, 4, 5, 3), step))
    torch.testing.assert_close(params_of(fused), params_of(separate), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_norm_that_is_not_finite_is_refused(bad, backend):
    optimizer = wf.Adam(two_groups(), max_grad_norm=1, ema=0.9, backend=backend)
    feed(optimizer, 2)
    before = snapshot(optimizer)
    params_of(optimizer)[2].grad[0, 0] = bad
    with pytest.raises(RuntimeError, match=r"parameter 0 of group 1: .*max_grad_norm"):
        optimizer.step()
    identical(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("name", "value"), [("max_grad_norm", 0), ("max_grad_norm", "1"), ("ema", 1), ("ema", -0.1)]
)
def test_a_value_out_of_range_is_named(name, value):
    with pytest.raises(ValueError, match=rf"{name} must be a number in \(0, "):
        wf.SGD(parameters(), **{name: value})


@full_precision_builds
def test_the_average_is_corrected_for_its_start_and_saved(build):
    """It rests at lr=0, and goes on for a tensor that has lost its gradient."""
    model = nn.ParameterList(parameters())
    optimizer, history = build(model.parameters(), ema=0.8), []
    lr = optimizer.param_groups[0]["lr"]
    for step in range(6):
        optimizer.param_groups[0]["lr"] = lr * (step != 2)
        for index, param in enumerate(model):
            param.grad = None if index and step > 3 else noise(param.shape, step)
        optimizer.step()
        history += [nn.utils.parameters_to_vector(model).detach().double()] * (step != 2)
        if step == 3:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    shares = 0.8 ** torch.arange(4, -1, -1.0).double()
    with optimizer.averaged(model):
        average = nn.utils.parameters_to_vector(model).detach().double()
        with pytest.raises(RuntimeError, match="leave averaged"):
            optimizer.step()
    torch.testing.assert_close(
        average, shares @ torch.stack(history) / shares.sum(), rtol=0, atol=1e-6
    )
    identical(nn.utils.parameters_to_vector(model).detach().double(), history[-1])


def test_the_average_of_bfloat16_weights_has_full_precision():
    optimizer = wf.Adam(
        params := parameters(dtype=torch.bfloat16), ema=0.999, state_dtype=torch.int8
    )
    feed(optimizer, 1)
    assert optimizer.state[params[0]]["average"].dtype == torch.float32


def test_batch_norm_needs_data_and_gets_its_statistics_back():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    optimizer, batch = wf.SGD(model.parameters(), lr=1, ema=0.9), noise((50, 3), 0)
    feed(optimizer, 3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="pass data="), optimizer.averaged(model):
        pass
    with pytest.raises(KeyError), optimizer.averaged(model, data=[batch]):  # noqa: PT012
        torch.testing.assert_close(model[1].running_mean, model[0](batch).mean(0).detach())
        raise KeyError
    identical(model.state_dict(), before)


def test_averaged_names_what_is_missing():
    with pytest.raises(ValueError, match="ema="), wf.SGD(parameters()).averaged(nn.Linear(1, 1)):
        pass
    optimizer = wf.SGD(parameters(), ema=0.9)
    with (
        pytest.raises(ValueError, match="none of the parameters"),
        optimizer.averaged(nn.Linear(1, 1)),
    ):
        pass


def test_one_autocast_block_sees_the_average_and_then_the_weights():
    model, x = nn.Linear(3, 4), noise((5, 3), 0)
    optimizer = wf.SGD(model.parameters(), lr=1, ema=0.9)
    feed(optimizer, 3)
    with optimizer.averaged(model), torch.autocast("cpu"):
        expected = model(x)
    with torch.autocast("cpu"):
        before = model(x)
        with optimizer.averaged(model):
            identical(model(x), expected)
        identical(model(x), before)
    assert not torch.equal(before, expected)


class FrozenBatchNorm(nn.Module):
    """As in DETR and torchvision."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("running_mean", torch.full((size,), 3.0))
        self.register_buffer("running_var", torch.full((size,), 4.0))

    def forward(self, x):
        return (x - self.running_mean) / self.running_var.sqrt()


@pytest.mark.parametrize("data", [None, [noise((50, 3), 0)]])
def test_frozen_statistics_are_left_alone_and_need_no_data(data):
    model = nn.Sequential(nn.Linear(3, 4), FrozenBatchNorm(4))
    if data:
        model.append(nn.BatchNorm1d(4))
    optimizer = wf.SGD(model.parameters(), lr=1, ema=0.9)
    feed(optimizer, 3)
    with optimizer.averaged(model, data):
        identical(model[1].state_dict(), FrozenBatchNorm(4).state_dict())
        if data:
            torch.testing.assert_close(model[2].running_mean, model[:2](*data).mean(0).detach())
