"""`Sparsity` against its documented formulas, written out in float64 around torch's optimizers."""

import numpy as np
import pytest
import torch
from support import noise
from torch import nn

import wolfling as wf

SHAPES = [(40, 30), (8, 16, 3, 3), (70, 50)]
LEVEL, STEPS = 0.9, 12


class Reference:
    def __init__(self, weights, cls, block, **options):
        self.block = block
        self.z = [nn.Parameter(weight.detach().clone()) for weight in weights]
        self.optimizer, self.lr = cls(self.z, **options), options["lr"]
        self.decay = options["weight_decay"] if cls is torch.optim.AdamW else 0
        self.x = [z.detach().clone() for z in self.z]
        self.norm = np.array([float(x.norm()) for x in self.x])
        self.travel, self.mean, self.is_table = np.zeros((3, len(weights)))
        self.density = np.ones(len(weights))

    @torch.no_grad()
    def step(self, grads, t):
        decayed = [z * (1 - self.lr * self.decay) for z in self.z]
        for z, grad in zip(self.z, grads, strict=True):
            z.grad = grad
        self.optimizer.step()
        rigidity, roots, saliencies = 1 / (1 + self.travel**2), [], []
        for i, z in enumerate(self.z):
            z += (self.x[i] != 0) * (z - decayed[i]) * (max(self.density[i], 0.01) ** -0.25 - 1)
            roots.append(self.optimizer.state[z].get("exp_avg_sq", torch.zeros_like(z)).sqrt())
            sensitivity = (
                roots[i] / self.mean[i] + 0.1 if self.mean[i] and not self.is_table[i] else 1
            )
            saliencies.append(z.abs() * (1 - rigidity[i] + rigidity[i] * sensitivity))
        factors = (1 + 2 * rigidity * self.is_table) / self.norm
        scores = [saliency * factor for saliency, factor in zip(saliencies, factors, strict=True)]
        groups = [torch.stack([x.norm(dim=1) for x in s.split(self.block, 1)], 1) for s in scores]
        ascending = torch.cat([group.flatten() for group in groups]).sort().values
        level = 1 - (1 - LEVEL) ** min(1, 2 * t / STEPS)
        threshold = ascending[round(level * len(ascending))]
        for i, z in enumerate(self.z):
            scores[i] = groups[i].repeat_interleave(self.block, 1)[:, : z.shape[1]]
            kept = scores[i] >= threshold
            shrink = (1 - (threshold / scores[i]) ** 3).clamp(min=2**-18) ** (1 / 3)
            self.x[i] = z * kept * (rigidity[i] + (1 - rigidity[i]) * shrink)
            self.norm[i] = self.norm[i] ** 0.8 * float(saliencies[i][kept].norm()) ** 0.2
            self.density[i], self.mean[i] = kept.double().mean(), roots[i].mean()
            self.is_table[i] = 0 < (roots[i] > 0).double().mean() < 0.9
            self.travel[i] += self.lr / float(z.square().mean().sqrt())


@pytest.mark.parametrize("lr", [1e-4, 3e-2], ids=["fine-tuning", "from scratch"])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize(("by", "block"), [("weight", 1), ("block", 4)])
def test_every_step_follows_the_formulas(backend, by, block, name, options, lr):
    options = {"lr": lr, "weight_decay": 0.1, **options}
    weights = [nn.Parameter(noise(shape, i).double() / 5**i) for i, shape in enumerate(SHAPES)]
    reference = Reference(weights, getattr(torch.optim, name), block, **options)
    sparsity = wf.Sparsity(LEVEL, STEPS, by=by)
    optimizer = getattr(wf, name)(weights, sparsity=sparsity, backend=backend, **options)
    for t in range(1, STEPS + 1):
        for i, weight in enumerate(weights):
            weight.grad = (noise(weight.shape, 10 * t + i) * noise(weight.shape, 7).exp()).double()
        weights[2].grad[6 * t :] = 0  # More of its rows are reached on each step.
        reference.step([weight.grad for weight in weights], t)
        optimizer.step()
        for weight, expected in zip(weights, reference.x, strict=True):
            assert torch.equal(weight == 0, expected == 0)
            torch.testing.assert_close(weight.detach(), expected, rtol=1e-3, atol=1e-9)


@pytest.mark.parametrize(("lr", "is_rigid"), [(1e-4, True), (1.0, False)])
def test_only_fine_tuning_prefers_the_weights_with_large_gradients(lr, is_rigid):
    weight = nn.Parameter(noise((40, 100), 0))
    optimizer = wf.Adam([weight], lr=lr, sparsity=wf.Sparsity(0.7, 20))
    for t in range(20):
        weight.grad = noise((40, 100), 1 + t) * torch.tensor([100.0, 1.0]).repeat(50)
        optimizer.step()
    share = weight[:, ::2].count_nonzero() / weight.count_nonzero()
    assert share > 0.99 if is_rigid else 0.4 < share < 0.6


def test_fine_tuning_keeps_as_much_of_the_tokens_that_it_never_meets():
    table = nn.Embedding(200, 32)
    optimizer = wf.AdamW(table.parameters(), lr=1e-4, sparsity=wf.Sparsity(0.7, 20))
    for t in range(20):
        optimizer.zero_grad()
        table(torch.arange(50)).backward(noise((50, 32), t))
        optimizer.step()
    assert 0.27 < table.weight[50:].count_nonzero() / table.weight[50:].numel() < 0.33
