"""Options, groups, schedules and the rest of torch's optimizer protocol."""

import math

import pytest
import torch
from support import (
    OPTIMIZERS,
    every_build,
    feed,
    identical,
    noise,
    parameters,
    params_of,
    some_builds,
    some_elementwise_builds,
)
from torch import nn
from torch.optim import lr_scheduler

import wolfling as wf

BAD_OPTIONS = [
    (wf.Adam, {"lr": -1}, r"lr .* \[0, inf\)"),
    (wf.Adam, {"lr": math.nan}, "lr must"),
    (wf.Adam, {"lr": "0.1"}, "lr must"),
    (wf.Adam, {"lr": torch.ones(2)}, "lr must"),
    (wf.Adam, {"betas": (0.9, 1.0)}, r"beta2 .* \[0, 1\)"),
    (wf.Adam, {"betas": 0.9}, "betas must be two"),
    (wf.Adam, {"weight_decy": 0.1}, "weight_decy.*weight_decay"),
    (wf.Adam, {"capturable": True}, "capturable"),
    (wf.Adam, {"differentiable": True}, "differentiable"),
    (wf.Adam, {"amsgrad": "no"}, "amsgrad must be one of False, True"),
    (wf.Adam, {"backend": "fast"}, "backend must be one of 'auto', 'torch'"),
    (wf.Adam, {"state_dtype": torch.float16}, "state_dtype must be one of"),
    (wf.Adam, {"constraint": wf.Box}, "constraint must be"),
    (wf.Adam, {"sensitivity": 15}, "sensitivity must be"),
    (wf.Adam, {"constraint": wf.NuclearBall(), "method": "project"}, "metric='euclidean'"),
    (wf.SGD, {"nesterov": True}, "nesterov"),
    (wf.AdaBound, {"lr": 0}, "warm up with a scheduler"),
    (wf.AdaBound, {"gamma": 0}, r"gamma .* \(0, inf\)"),
    (wf.GSAdam, {"base": 0.5}, r"base .* \[1, inf\)"),
    (wf.FWAdaBound, {"constraint": wf.Box(low=0), "safeguards": False}, "two finite bounds"),
]


@pytest.mark.parametrize(("cls", "options", "message"), BAD_OPTIONS)
def test_a_bad_option_is_named(cls, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cls(parameters(), **options)
    optimizer = cls(parameters())
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": parameters(), **options})
    assert len(optimizer.param_groups) == 1


def test_a_bad_value_set_later_is_refused_until_it_is_mended():
    optimizer = wf.Adam(parameters())
    feed(optimizer, [0])
    optimizer.param_groups[0]["lr"] = -1
    for _ in range(2):
        with pytest.raises(ValueError, match="lr must"):
            optimizer.step()
    optimizer.param_groups[0]["lr"] = 1e-3
    identical(feed(optimizer, [1]), feed(wf.Adam(parameters()), 2))


def test_groups_may_carry_other_keys():
    others = {"name": "head", "initial_lr": 1, "max_momentum": 1, "lr_scale": 1, "layer_decay": 1}
    optimizer = wf.SGD([{"params": parameters(), **others}])
    assert optimizer.param_groups[0].items() >= others.items()


@some_elementwise_builds
def test_each_group_has_its_own_options(build):
    own = {"lr": 0.02, "maximize": True, "weight_decay": 0.1, "constraint": wf.Box(0.15)}
    optimizer = build([{"params": parameters()}, {"params": []}])
    optimizer.add_param_group({"params": parameters(), **own})
    identical(
        feed(optimizer, 3), feed(build(parameters()), 3) + feed(build(parameters(), **own), 3)
    )


@some_builds
def test_a_late_gradient_meets_a_fresh_optimizer(build):
    early, late = parameters((6, 6), (7, 5))
    optimizer, early.grad = build([early, late]), noise((6, 6), 0)
    for _ in range(20):
        optimizer.step()
    identical(feed(optimizer, 3)[1], feed(build(parameters((6, 6), (7, 5))[1:]), 3)[0])


@every_build
def test_warm_up_from_zero(build):
    params = parameters()
    params[1].data[0] = -0.0
    before = [param.detach().view(torch.int32).clone() for param in params]
    optimizer = build(params)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: max(0, step - 1) / 10)
    feed(optimizer, 1)
    names = set(optimizer.state[params[0]])
    for step in range(4):
        weights = feed(optimizer, [step])
        still = all(map(torch.equal, (w.view(torch.int32) for w in weights), before))
        assert still == (step < 2)
        schedule.step()
    assert set(optimizer.state[params[0]]) == names


@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9}), ("NAdam", {})]
)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_schedules_are_followed_as_in_torch(name, options, rate, backend):
    def train(optimizer):
        schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
        for step in range(11):
            optimizer.param_groups[0]["lr"] *= step != 4
            feed(optimizer, [step])
            schedule.step()
        return params_of(optimizer)

    ours = getattr(wf, name)(parameters(), rate(0.1), backend=backend, **options)
    theirs = getattr(torch.optim, name)(parameters(), rate(0.1), **options)
    torch.testing.assert_close(train(ours), train(theirs))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_closure_runs_once_with_gradients(name):
    (x,), losses = parameters((3,)), []

    def closure():
        losses.append(x.square().sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        loss = OPTIMIZERS[name]([x]).step(closure)
    assert [loss] == losses
    assert x.square().sum() != loss


@some_elementwise_builds
def test_an_overflow_under_a_grad_scaler_is_as_if_no_step_happened(build):
    (x,), scaler = parameters((40,)), torch.amp.GradScaler("cpu")
    optimizer = build([x])
    for gradient in (noise(40, 0), torch.full((40,), math.inf), noise(40, 1)):
        optimizer.zero_grad()
        scaler.scale(x @ gradient).backward()
        scaler.step(optimizer)
        scaler.update()
    identical([x.detach()], feed(build(parameters((40,))), 2))


def test_step_hooks_run():
    optimizer, calls = wf.Adam(parameters()), []
    feed(optimizer, 1)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    feed(optimizer, 1)
    assert calls == ["before", "after"]


def test_a_replaced_set_is_fitted_afresh(backend):
    x = nn.Parameter(torch.full((5,), 0.9))
    optimizer = wf.FWAdaBound([x], constraint=wf.Box(1), backend=backend)
    feed(optimizer, 2)
    optimizer.param_groups[0]["constraint"] = wf.L2Ball(radius=0.5)
    assert feed(optimizer, 1)[0].norm() <= 0.5 + 1e-6


def test_state_may_be_reset():
    optimizer = wf.Adam(parameters())
    fresh = wf.Adam([nn.Parameter(weight.clone()) for weight in feed(optimizer, 3)])
    optimizer.state.clear()
    identical(feed(optimizer, 2), feed(fresh, 2))
