"""The loop does what a hand-written one does."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from wolfling.lab import evaluate, train
from wolfling.lab.errors import InputError
from wolfling.lab.training import seed_generators

ADAM = partial(torch.optim.Adam, lr=0.03)


def test_it_matches_a_hand_written_loop(toy):
    seed_generators(5)
    model = toy.model()
    optimizer = ADAM(model.parameters())
    for epoch in range(4):
        seed_generators(5, epoch + 1)
        for step, (inputs, labels) in enumerate(toy.train, 5 * epoch):
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / 20)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    trained = train(replace(toy, clip=0.1), ADAM, seed=5).model
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_scores_weigh_a_short_last_batch_by_its_size(toy):
    model = train(toy, ADAM).model
    inputs, labels = toy.test.dataset.tensors
    loss = torch.nn.functional.cross_entropy(model(inputs), labels).item()
    accuracy = 100 * (model(inputs).argmax(1) == labels).float().mean().item()
    assert evaluate(model, toy, toy.test) == pytest.approx({"loss": loss, "accuracy": accuracy})
    scores = evaluate(model, replace(toy, metric="perplexity"), toy.test)
    assert scores["perplexity"] == pytest.approx(math.exp(loss))


def test_after_step_sees_every_step(toy):
    seen = []
    train(toy, ADAM, after_step=lambda run: seen.append((run.steps, run.total_steps)))
    assert seen == [(step, 20) for step in range(1, 21)]


class Refusing(torch.optim.SGD):
    def step(self):
        raise RuntimeError("refused")


def test_a_refused_step_is_divergence_only_if_the_gradient_overflowed(toy):
    steep = replace(toy, loss=lambda outputs, _: (0 * outputs).sqrt().sum())
    assert train(steep, Refusing).history.diverged
    with pytest.raises(RuntimeError, match="refused"):
        train(toy, Refusing)


def test_accuracy_of_a_regression_is_refused(toy):
    batches = [(torch.ones(2, 4), torch.ones(2, 2))]
    with pytest.raises(InputError, match='metric="loss"'):
        train(replace(toy, train=batches, loss=torch.nn.functional.mse_loss), ADAM)
