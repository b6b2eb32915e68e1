"""Training goes on from weights that were reloaded without the optimizer."""

import copy

import pytest
import torch
from support import feed, identical, noise, parameters, snapshot
from torch import nn

import wolfling as wf
from wolfling.lab import evaluate, load_task


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 60), nn.Tanh(), nn.Linear(60, 30))


def train(model, optimizer, steps, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr
    for step in range(steps):
        optimizer.zero_grad()
        inputs = noise((16, 40), step)
        nn.functional.mse_loss(model(inputs), inputs[:, :30]).backward()
        optimizer.step()


def by_state_dict(model, saved):
    model.load_state_dict(saved)


def through_data(model, saved):
    for name, param in model.named_parameters():
        param.data.copy_(saved[name])


def in_new_memory(model, saved):
    for name, param in model.named_parameters():
        param.data = saved[name].t().contiguous().t()


def distance(model, saved):
    """Return the most that a matrix differs from the saved one, as a share of that one's norm.

    Even a perfect rollback leaves a little, as weights just above the threshold are shrunk.
    """
    return max((model[i].weight - (w := saved[f"{i}.weight"])).norm() / w.norm() for i in (0, 2))


def roll_back(model, optimizer, reload=by_state_dict):
    """Train, spike, reload, and take small steps. Return the weights that were reloaded."""
    train(model, optimizer, 10, lr=0.01)
    saved = copy.deepcopy(model.state_dict())
    train(model, optimizer, 3, lr=5.0)
    assert distance(model, saved) > 0.5
    reload(model, saved)
    train(model, optimizer, 3, lr=1e-5)
    return saved


@pytest.mark.parametrize(
    ("by", "reload", "options"),
    [
        ("weight", by_state_dict, {}),
        ("weight", through_data, {"state_dtype": torch.int8}),
        ("weight", in_new_memory, {"backend": "torch"}),
        ("block", through_data, {}),
    ],
)
def test_a_rollback_holds_under_sparsity(by, reload, options):
    model = network()
    optimizer = wf.AdamW(model, sparsity=wf.Sparsity(0.9, 8, by=by), **options)
    saved = roll_back(model, optimizer, reload)
    assert distance(model, saved) < 0.1
    assert sum(int(model[i].weight.count_nonzero()) for i in (0, 2)) == 420


def test_a_rollback_of_one_layer_holds():
    model = network()
    optimizer = wf.AdamW(model, sparsity=wf.Sparsity(0.9, 0, uniform=True))
    train(model, optimizer, 2, lr=0.01)
    saved = model[2].weight.detach().clone()
    train(model, optimizer, 20, lr=0.03)
    model[2].weight.data.copy_(saved)
    train(model, optimizer, 2, lr=1e-6)
    assert torch.equal(model[2].weight == 0, saved == 0)
    assert (model[2].weight - saved).norm() < 0.4 * saved.norm()


def test_a_rollback_holds_after_a_refused_step():
    def reload(model, saved):
        through_data(model, saved)
        model[0].weight.grad[0, 0] = torch.nan
        with pytest.raises(RuntimeError, match="NaN"):
            optimizer.step()

    optimizer = wf.AdamW(model := network(), sparsity=wf.Sparsity(0.9, 8))
    assert distance(model, roll_back(model, optimizer, reload)) < 0.1


@pytest.mark.parametrize(
    "options",
    [{"constraint": wf.KSupport(0.2)}, {"constraint": wf.L1Ball(scale=3), "sparsity": "fixed"}],
)
def test_a_rollback_holds_in_a_ball(options):
    optimizer = wf.AdamW(model := network(), **options)
    assert distance(model, roll_back(model, optimizer, through_data)) < 0.1


@pytest.mark.parametrize("box", [wf.Box(grows=True), wf.Box(low=-1, high=2)])
def test_the_move_that_is_still_owed_in_a_box_is_dropped(box):
    (weight,) = parameters((40, 40))
    saved = weight.detach().clone()
    optimizer = wf.FWAdaBound([weight], betas=(0.0, 0.999), constraint=box)
    feed(optimizer, 3, lambda grad: 1e4 * grad)
    assert optimizer.state[weight]["owed"].any()
    weight.data.copy_(saved)
    identical(feed(optimizer, 3, torch.zeros_like)[0], saved)


@pytest.mark.parametrize("spike", [100.0, torch.nan])
def test_the_average_forgets_a_spike(spike, backend):
    model = nn.ParameterList(parameters((40, 40), (7,)))
    saved, optimizer = copy.deepcopy(model.state_dict()), wf.SGD(model, ema=0.999, backend=backend)
    feed(optimizer, 3, lambda grad: 10 * spike * grad)
    through_data(model, saved)
    feed(optimizer, 1, torch.zeros_like)
    with optimizer.averaged(model):
        torch.testing.assert_close(model.state_dict(), saved)


def test_channels_that_went_during_the_spike_are_chosen_again():
    def gone(model):
        return set((~model[2].weight.any(0)).nonzero().flatten().tolist())

    model = network()
    sparsity = wf.Sparsity(0.5, 8, by=wf.channels(model, noise((1, 40), 0)))
    train(model, optimizer := wf.SGD(model, sparsity=sparsity), 1, lr=1e-3)
    saved, gone_early = copy.deepcopy(model.state_dict()), gone(model)
    train(model, optimizer, 3, lr=30.0)
    gone_in_spike = gone(model)
    model.load_state_dict(saved)
    scores = saved["0.weight"].square().sum(1) * saved["2.weight"].square().sum(0)
    train(model, optimizer, 1, lr=1e-5)
    assert gone_early < gone(model) != gone_in_spike
    assert gone(model) == set(scores.argsort()[: len(gone_in_spike)].tolist())


def test_a_swap_a_clamp_and_steady_noise_are_no_reloads():
    def run(between):
        model = nn.ParameterList(parameters((60, 50)))
        optimizer = wf.AdamW(model, lr=0.03, sparsity=wf.Sparsity(0.9, 4), ema=0.9)
        for step in range(5):
            feed(optimizer, [step])
            between(model, optimizer)
        return snapshot(optimizer)

    def swap(model, optimizer):
        with optimizer.averaged(model):
            pass

    identical(run(swap), plain := run(lambda *_: None))
    clamped = run(lambda model, _: model[0].data.clamp_(-0.2, 0.2))
    assert clamped[0]["owed"].norm() > 0.9 * plain[0]["owed"].norm()
    shaken = run(lambda model, _: model[0].data.add_(torch.randn(60, 50), alpha=0.005))
    assert shaken[0]["owed"].norm() > 0.8 * plain[0]["owed"].norm()


@pytest.mark.parametrize("past_the_loader", [False, True])
def test_a_rollback_of_the_state_too_repeats_the_run(past_the_loader):
    optimizer = wf.AdamW(model := network(), sparsity=wf.Sparsity(0.9, 0), ema=0.9)
    train(model, optimizer, 3, lr=0.03)
    weights, state = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, 5, lr=0.03)
    expected = snapshot(optimizer)
    if past_the_loader:
        for param, saved in zip(model.parameters(), state["state"].values(), strict=True):
            for name in saved.keys() - {"fitted_to"}:
                optimizer.state[param][name].copy_(saved[name])
    else:
        optimizer.load_state_dict(state)
    model.load_state_dict(weights)
    train(model, optimizer, 5, lr=0.03)
    identical(snapshot(optimizer), expected)


def test_steps_in_the_backward_pass_are_no_reloads():
    def run(early_steps):
        optimizer = wf.AdamW(model := network(), ema=0.9)
        train(model, optimizer, 2, lr=0.1)
        with wf.step_in_backward(optimizer):
            train(model, optimizer, early_steps, lr=0.1)
        train(model, optimizer, 3 - early_steps, lr=0.1)
        train(model, optimizer, 2, lr=0.1)
        return snapshot(optimizer)

    identical(run(3), run(0))


@pytest.mark.parametrize("uniform", [False, True])
def test_a_rollback_holds_under_an_optimizer_that_was_saved_after_the_spike(uniform):
    def reload(model, saved):
        optimizer.load_state_dict(optimizer.state_dict())
        model.load_state_dict(saved)

    optimizer = wf.AdamW(model := network(), sparsity=wf.Sparsity(0.9, 8, uniform=uniform))
    assert distance(model, roll_back(model, optimizer, reload)) < 0.1


@pytest.mark.parametrize(
    "option", [{"sparsity": wf.Sparsity(0.5, 0)}, {"constraint": wf.KSupport(0.2)}]
)
def test_what_was_owed_before_some_free_steps_is_dropped(option):
    optimizer = wf.SGD(params := parameters((60, 50)), lr=0.1, **option)
    feed(optimizer, 3)
    optimizer.param_groups[0].update(dict.fromkeys(option))
    before = feed(optimizer, 1, lambda _: 10 * params[0].detach() - 1e-4)[0].clone()
    optimizer.param_groups[0].update(option)
    assert feed(optimizer, 1, torch.zeros_like)[0].abs().max() <= 1.001 * before.abs().max()


def test_a_classifier_is_as_accurate_after_a_spike_and_a_rollback():
    task = load_task("digits")
    torch.manual_seed(0)
    hidden = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(128, 10))
    batches = [batch for _ in range(20) for batch in task.train]
    optimizer = wf.AdamW(model, sparsity=wf.Sparsity(0.97, len(batches)))
    spike = range(start := int(0.8 * len(batches)), start + 5)
    for step, (inputs, targets) in enumerate(batches):
        if step == spike.start:
            saved = copy.deepcopy(model.state_dict())
        elif step == spike.stop:
            model.load_state_dict(saved)
        optimizer.param_groups[0]["lr"] = (3 if step in spike else 0.01) * (1 - step / len(batches))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert evaluate(model, task, task.test)["accuracy"] > 95
