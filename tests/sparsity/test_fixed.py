"""`sparsity="fixed"`, against torch's optimizers on masked layers."""

import copy
import math

import pytest
import torch
from support import FASTEST, OPTIMIZERS, feed, identical, noise, parameters, params_of, snapshot
from torch import nn
from torch.nn.utils import prune

import wolfling as wf


def pruned(*shapes, dtype=torch.float32):
    params = parameters(*shapes, dtype=dtype)
    for param in params:
        param.data[noise(param.shape, 5) < 0.5] = 0
    return params


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 30)).double()
    return wf.prune(model, 0.7)


def train(model, optimizer, steps=range(5)):
    for step in steps:
        optimizer.zero_grad()
        inputs = noise((8, 30), step, torch.float64)
        nn.functional.mse_loss(model(inputs), inputs).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("SGD", {"momentum": 0.9}), ("RMSprop", {"maximize": True})],
)
def test_it_takes_torchs_steps_on_a_masked_layer(name, options, backend):
    model, masked, options = network(), network(), {"lr": 0.01, "weight_decay": 0.1, **options}
    for layer in masked[::2]:
        prune.custom_from_mask(layer, "weight", layer.weight != 0)
    optimizer = getattr(wf, name)(model, sparsity="fixed", backend=backend, **options)
    train(model, optimizer)
    train(masked, getattr(torch.optim, name)(masked.parameters(), **options))
    for layer in masked[::2]:
        prune.remove(layer, "weight")
    torch.testing.assert_close(model.state_dict(), masked.state_dict(), rtol=1e-9, atol=1e-12)
    assert optimizer.backends() == {FASTEST if backend == "auto" else "torch"}


def test_muon_orthogonalizes_the_masked_gradient():
    (ours,), (plain,) = pruned((40, 40), dtype=torch.float64), pruned((40, 40), dtype=torch.float64)
    mask, fixed, free = plain != 0, wf.Muon([ours], sparsity="fixed"), wf.Muon([plain])
    for step in range(3):
        feed(fixed, [step])
        feed(free, [step], mask.mul)[0].mul_(mask)
    torch.testing.assert_close(ours, plain)


EVERY_OPTIMIZER = {
    **OPTIMIZERS,
    "Muon": wf.Muon,
    "SFW": lambda params, **options: wf.SFW(params, constraint=wf.L2Ball(), **options),
    "in a ball": lambda params, **options: wf.AdamW(params, constraint=wf.KSupport(0.2), **options),
}


@pytest.mark.parametrize("name", EVERY_OPTIMIZER)
def test_every_optimizer_keeps_the_zeros_and_moves_the_rest(name):
    params = pruned((40, 40), (1500,), (20, 20))
    before = [param.detach().clone() for param in params]
    weight, *uncovered = feed(EVERY_OPTIMIZER[name](params, sparsity="fixed", backend="eager"), 3)
    assert torch.equal(weight == 0, before[0] == 0)
    assert (weight != before[0]).sum() > 0.9 * weight.count_nonzero()
    assert all(tensor.all() for tensor in uncovered)


def test_a_ball_still_holds():
    (weight,) = pruned((40, 40))
    feed(wf.AdamW([weight], lr=1, constraint=(ball := wf.L2Ball(radius=3)), sparsity="fixed"), 9)
    assert ball.contains(weight)
    assert weight.norm() > 2


def test_it_needs_no_buffer():
    optimizer = wf.SGD(pruned((300, 300)), sparsity="fixed", ema=None)
    feed(optimizer, 2)
    assert wf.state_bytes(optimizer) < 100
    assert wf.diagnose(optimizer)[0].sparsity == pytest.approx(0.69, abs=0.01)


def test_it_steps_in_the_backward_pass():
    def run(is_early):
        model = nn.Sequential(nn.Unflatten(1, (1, 30)), nn.Linear(30, 40 * 30), nn.Flatten())
        model.extend([nn.Unflatten(1, (40, 30)), nn.LayerNorm([40, 30]), nn.Flatten()])
        model = wf.prune(model.append(nn.Linear(1200, 30)).double(), 0.7)
        model[4].weight.data[0] = 0
        optimizer = wf.AdamW(model, sparsity="fixed")
        if is_early:
            wf.step_in_backward(optimizer)
        train(model, optimizer, range(3))
        assert model[4].weight.all()
        assert (model[1].weight == 0).any()
        return model.state_dict()

    early = run(True)
    torch.manual_seed(0)
    identical(run(False), early)


def test_a_tensor_of_zeros_stays_free_also_after_a_checkpoint():
    def build():
        return wf.SGD([nn.Parameter(torch.zeros(40, 40)), *pruned((40, 40))], sparsity="fixed")

    feed(optimizer := build(), 1, torch.tril)
    resumed = wf.SGD(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    fresh, held = feed(resumed, range(1, 3))
    feed(optimizer, range(1, 3))
    identical(snapshot(resumed), snapshot(optimizer))
    assert fresh.all()
    assert torch.equal(held == 0, params_of(build())[1] == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_weight_that_lands_on_zero_goes_on(dtype, backend):
    weight = nn.Parameter(torch.ones(40, 40, dtype=dtype).tril())
    optimizer = wf.SGD([weight], lr=0.5, sparsity="fixed", backend=backend)
    feed(optimizer, 3, torch.ones_like)
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, -0.5).tril())


def test_a_nan_is_not_hidden(backend):
    weight = nn.Parameter(torch.ones(40, 40).tril())
    weight.grad = torch.zeros(40, 40)
    weight.grad[0, 1] = math.nan
    wf.SGD([weight], sparsity="fixed", backend=backend).step()
    assert weight.isnan().nonzero().tolist() == [[0, 1]]


@pytest.mark.parametrize("constraint", [wf.Simplex(), wf.NuclearBall(), wf.Box(low=1, high=2)])
def test_a_set_that_zeros_would_leave_is_refused(constraint):
    with pytest.raises(ValueError, match="one or the other"):
        wf.SGD(pruned((40, 40)), sparsity="fixed", constraint=constraint)


def test_a_misspelling_is_refused():
    with pytest.raises(ValueError, match="None, 'fixed' or"):
        wf.SGD(pruned((40, 40)), sparsity="fix")
