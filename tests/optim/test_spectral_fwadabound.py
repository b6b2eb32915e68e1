"""`SpectralFWAdaBound`: its formulas, its balls, its state and its defaults."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from support import feed, identical, noise, parameters, params_of
from torch import float64, nn

import wolfling as wf
from wolfling.lab import models


def network(width=48):
    torch.manual_seed(0)
    return models.mlp(24, width, width, 4)


def train(model, optimizer, steps, loss_scale=1):
    """Learn a fixed random classifier on fresh batches, and return the losses."""
    dtype, losses = next(model.parameters()).dtype, []
    for step in range(steps):
        inputs = noise((64, 24), step, dtype)
        loss = nn.functional.cross_entropy(model(inputs), inputs[:, :4].abs().argmax(1))
        optimizer.zero_grad()
        (loss_scale * loss).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def spectral_norm(tensor):
    return float(torch.linalg.matrix_norm(tensor.detach().flatten(1).double(), 2))


def polar(u, blocks):
    """The exact polar factor of each block of rows, scaled into the unit ball."""
    factors = []
    for block in np.split(u.reshape(len(u), -1), blocks):
        left, _, right = np.linalg.svd(block, full_matrices=False)
        factors.append(left @ right)
    return np.concatenate(factors).reshape(u.shape) / math.sqrt(blocks)


@pytest.mark.parametrize(("shape", "blocks"), [((6, 4, 5, 3), 1), ((20, 5), 1), ((12, 30), 3)])
def test_each_step_matches_a_transcription(shape, blocks, backend):
    matrix, vector = parameters(shape, (7,), dtype=float64)
    matrix.data *= 5
    ball = wf.SpectralBall(scale=4, min_size=0, block_rows=shape[0] // blocks)
    options = {"betas": (0.7, 0.9), "gamma": 0.3, "adam_multiple": 2, "constraint": ball}
    optimizer = wf.SpectralFWAdaBound([matrix, vector], **options, backend=backend)
    radius = 4 * spectral_norm(matrix)
    x, b, u, m, v = matrix.detach().numpy().copy(), vector.detach().numpy().copy(), 0, 0, 0
    for t in range(1, 13):
        optimizer.param_groups[0]["lr"] = lr = 0.5 * (1 - t / 13)
        size = lr * (1 - 1 / (0.3 * t + 1)) / math.sqrt(t)
        u = 0.7 * u + 0.3 * noise(shape, t, float64).numpy()
        x = x + size * (-radius * polar(u, blocks) - x)
        g = noise((7,), t, float64).numpy()
        m, v = 0.7 * m + 0.3 * g, 0.9 * v + 0.1 * g**2
        b = b - 2 * size * m / (1 - 0.7**t) / np.sqrt(v / (1 - 0.9**t))
        for found, expected in zip(feed(optimizer, [t]), (x, b), strict=True):
            np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=2e-5)


def test_it_is_fwadabound_with_a_very_large_eta():
    ours, papers = (parameters((6, 20), dtype=float64) for _ in range(2))
    shared = {"betas": (0.8, 0.95), "gamma": 0.02, "constraint": wf.SpectralBall(min_size=0)}
    feed(wf.SpectralFWAdaBound(ours, lr=0.3, **shared), 30)
    feed(wf.FWAdaBound(papers, lr=1e-9, gain=1e22, final_lr=0.3, **shared), 30)
    assert (ours[0] - parameters((6, 20), dtype=float64)[0]).abs().max() > 0.05
    torch.testing.assert_close(ours, papers, rtol=0, atol=1e-8)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("lr", [2, 1e4])
def test_matrices_stay_in_their_balls_when_pushed_to_the_edge(lr, state_dtype):
    model = network(96)
    optimizer = wf.SpectralFWAdaBound(model, lr=lr, state_dtype=state_dtype)
    for step in range(60):
        for param in model.parameters():  # Every block of rows pulls the same way.
            param.grad = noise(param.shape[1:], 0).expand_as(param) + 1e-3 * noise((), step)
        optimizer.step()
        fills = [spectral_norm(layer.weight) for layer in (model[1], model[3])]
        radii = [float(optimizer.state[layer.weight]["radius"]) for layer in (model[1], model[3])]
        assert all(norm <= radius for norm, radius in zip(fills, radii, strict=True))
    assert all(tensor.fill > 0.9 for tensor in wf.diagnose(optimizer))


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**30])
def test_the_scale_of_the_loss_does_not_matter(scale):
    plain, scaled = network(), network()
    train(plain, wf.SpectralFWAdaBound(plain), 10)
    train(scaled, wf.SpectralFWAdaBound(scaled), 10, scale)
    torch.testing.assert_close(scaled.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_its_defaults_train_with_no_scheduler(state_dtype):
    model = network()
    losses = train(model, wf.SpectralFWAdaBound(model, state_dtype=state_dtype), 150)
    assert max(losses) < 1.1 * losses[0]
    assert np.mean(losses[-10:]) < 0.4 * losses[0]


def test_the_first_step_leaves_a_trained_model_nearly_as_it_was():
    model = network()
    train(model, torch.optim.Adam(model.parameters(), 1e-2), 100)
    before = copy.deepcopy(model)
    train(model, wf.SpectralFWAdaBound(model, lr=0.025), 1)
    for old, new in ((before[1], model[1]), (before[3], model[3])):
        assert 0 < spectral_norm(new.weight - old.weight) < 0.03 * spectral_norm(old.weight)


@pytest.mark.parametrize(
    "given",
    [
        lambda model: model,
        nn.Module.parameters,
        nn.Module.named_parameters,
        lambda model: (param for param in model.parameters()),
        lambda model: list(model.named_parameters()),
        lambda model: [{"params": model[:2].parameters()}, {"params": model[2:].parameters()}],
    ],
)
def test_the_default_rate_fine_tunes_a_trained_model(given):
    model = network()
    assert wf.SpectralFWAdaBound(given(model)).defaults["lr"] == 0.025
    before = train(model, torch.optim.Adam(model.parameters(), 1e-2), 100)
    optimizer = wf.SpectralFWAdaBound(given(model))
    assert optimizer.defaults["lr"] == 0.001
    assert len(params_of(optimizer)) == 6
    assert np.mean(train(model, optimizer, 100)[-20:]) < np.mean(before[-20:])


@pytest.mark.parametrize(
    "start", [nn.init.orthogonal_, nn.init.xavier_normal_, nn.init.zeros_, nn.init.eye_]
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_no_usual_start_looks_trained(start, device):
    model = network()
    for layer in model[1::2]:
        start(layer.weight)
    assert wf.SpectralFWAdaBound(model.to(device)).defaults["lr"] == 0.025


@pytest.mark.parametrize(("state_dtype", "most"), [(torch.float32, 4.5), (torch.int8, 1.3)])
def test_a_convolutional_network_needs_about_one_number_a_weight(state_dtype, most):
    model = models.densenet121(16, (2, 2))
    optimizer = wf.SpectralFWAdaBound(model, state_dtype=state_dtype)
    feed(optimizer, 1)
    assert wf.state_bytes(optimizer) < most * sum(param.numel() for param in model.parameters())


def test_only_hidden_matrices_get_balls_and_muons_groups_give_the_same():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(50, 80), nn.Linear(80, 80), nn.Linear(80, 2))

    ours = wf.SpectralFWAdaBound(build())
    identical(feed(ours, 2), feed(wf.SpectralFWAdaBound(wf.muon_groups(build())), 2))
    assert [
        set(state) & {"radius", "exp_avg_sq"} for state in map(dict, ours.state.values())
    ].count({"radius"}) == 1


def test_an_example_finds_a_head_that_is_defined_first():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            return self.a(self.b(x))

    optimizer = wf.SpectralFWAdaBound(model := HeadFirst(), example=torch.ones(2, 8))
    feed(optimizer, 1)
    assert [tensor.name for tensor in wf.diagnose(optimizer)] == ["b.weight"]
    with pytest.raises(ValueError, match="needs the model itself"):
        wf.SpectralFWAdaBound(list(model.parameters()), example=torch.ones(2, 8))


def test_a_transposed_convolution_has_a_row_for_each_output():
    layers = nn.ConvTranspose2d(6, 10, 3, bias=False), nn.Conv2d(6, 10, 3, bias=False)
    layers[1].weight.data = layers[0].weight.data.transpose(0, 1).clone()
    gradient = noise(layers[1].weight.shape, 0)
    for layer, grad in zip(layers, (gradient.transpose(0, 1), gradient), strict=True):
        layer.weight.grad = grad.contiguous()
        wf.SpectralFWAdaBound(nn.Sequential(layer, nn.Conv2d(10, 2, 1)), lr=1).step()
    torch.testing.assert_close(layers[0].weight.transpose(0, 1), layers[1].weight)


@pytest.mark.parametrize("by", ["weight", "block", "channel"])
def test_it_trains_a_sparse_model(by):
    model = network()
    grouping = wf.channels(model, torch.ones(2, 24)) if by == "channel" else by
    sparsity = wf.Sparsity(0.6, 150, by=grouping)
    optimizer = wf.SpectralFWAdaBound(model, sparsity=sparsity, state_dtype=torch.int8)
    losses = train(model, optimizer, 150)
    assert np.mean(losses[-10:]) < 0.4 * losses[0]
    weights = torch.cat([model[1].weight.flatten(), model[3].weight.flatten()])
    assert float((weights == 0).float().mean()) > 0.58
    assert "exp_avg_sq" not in optimizer.state[model[3].weight]


def test_sparsity_at_level_zero_and_excluded_matrices_take_the_dense_step():
    dense, sparse = network().double(), network().double()
    train(dense, wf.SpectralFWAdaBound(dense), 1)
    sparsity = wf.Sparsity(1e-9, 10**6, exclude=[sparse[1]])
    train(sparse, wf.SpectralFWAdaBound(sparse, sparsity=sparsity), 1)
    identical(sparse[1].weight, dense[1].weight)
    torch.testing.assert_close(sparse[3].weight, dense[3].weight, rtol=0, atol=1e-4)


def test_fixed_zeros_stay():
    model = wf.prune(network(), 0.5)
    zeros = model[3].weight == 0
    losses = train(model, wf.SpectralFWAdaBound(model, sparsity="fixed"), 60)
    assert torch.equal(model[3].weight == 0, zeros)
    assert losses[-1] < 0.7 * losses[0]


def test_a_sparse_run_resumes_bit_for_bit():
    build = partial(wf.SpectralFWAdaBound, sparsity=wf.Sparsity(0.6, 12))
    feed(first := build(model := network()), 4)
    second = build(copy.deepcopy(model))
    second.load_state_dict(first.state_dict())
    identical(feed(second, range(4, 8)), feed(first, range(4, 8)))


def test_a_rule_that_owes_its_move_still_cannot_be_sparse_in_a_ball():
    with pytest.raises(ValueError, match="one or the other"):
        wf.Adam(network(), constraint=wf.SpectralBall(), sparsity=wf.Sparsity(0.5, 10))
